"""`course submit`: choose the cluster, lint, submit and follow."""

import codecs
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from course import clusters, sites
from course.batch import site_rules
from course.credentials import envfile, tokens
from course.files import write_new
from course.jobscripts import scripts
from course.lint import Finding, lint
from course.practice.cluster import Cluster
from course.slurm.client import Slurm, SlurmError
from course.slurm.job import Job
from course.slurm.script import parse
from course.slurm.status import UNKNOWN, Status
from course.slurm.submission import sbatch
from course.workspace import Workspace

if TYPE_CHECKING:
    from course.batch.plans import Plan

RETRY_SECONDS = 900  # with a controller that does not answer, as during its restart


@dataclass(frozen=True)
class Target:
    site: sites.Site | None  # None for a cluster of which there is no profile
    named: bool  # by an option or a workspace; only then do its rules apply to a user's script

    @classmethod
    def choose(cls, site: str | None = None, account: str | None = None) -> Self:
        if workspace := Workspace.find():
            if site is None or sites.load(site).name == workspace.site.name:
                account = account or workspace.site.account
            site = site or workspace.site_reference
        if site:
            return cls(sites.load(site, account), named=True)
        if not (cluster := Cluster()).is_up():
            return cls(None, named=False)
        return cls(sites.with_account(cluster.site(), account), named=False)

    def slurm(self) -> Slurm:
        envfile.load(clusters.nearest_workspace().root)  # a job inherits it from sbatch
        if self.site and self.site.on_practice:
            (cluster := Cluster()).shell_setup()  # says why, if the cluster is down
            if (own := Workspace.find()) and own.site.name == cluster.site().name:
                cluster.up(like=own.site)  # which makes the workspace's account valid, and not one that is mistyped
        if not self.site:
            return clusters.slurm_for(None)
        workspace = replace(clusters.nearest_workspace(), site=self.site)
        slurm = clusters.slurm_for(workspace)
        if self.site.on_practice or Workspace.find():  # elsewhere, the user's jobs keep the user's own model cache
            slurm.env = clusters.variables(workspace) | slurm.env
        return slurm


def findings(plan: "Plan", target: Target) -> list[Finding]:
    """With the lines of the user's own file. What concerns an option or a generated script has none."""
    if plan.secrets:
        return list(plan.secrets)
    own = plan.added_after is not None
    site = target.site if target.named or not own else None
    found = lint(plan.text, site, file=str(plan.path) if own else "the job script", folder=Path.cwd())
    if not own:  # one that came another way, such as in --kernel, would stay in .jobs/ too
        found = [replace(f, severity="error") if f.rule == "secret" else f for f in found]

    def line(number: int | None) -> int | None:
        if number is None or plan.added_after is None:
            return None
        if number <= plan.added_after:
            return number
        return number - len(plan.options) if number > plan.added_after + len(plan.options) else None

    return [replace(finding, line=line(finding.line)) for finding in found]


class Submission:
    def __init__(self, plan: "Plan", slurm: Slurm, say: Callable[[str], object]) -> None:
        pinned = site_rules.stay_with_files(plan.site, parse(plan.text), slurm) if plan.site else []
        for path, text in plan.files.items():
            write_new(path, text, mode=0o600)
        script = str(plan.submitted or plan.path)
        if script.startswith("-"):
            script = f"./{script}"
        words = [*scripts.flags(plan.options), *pinned, script, *plan.args]
        say(f"$ sbatch {scripts.join(words)}")
        self.job = Job(slurm, id := sbatch(slurm, *words))
        say(f"Submitted batch job {id}")
        self._slurm, self._say, self._tasks = slurm, say, plan.tasks
        ids = [f"{id}_{task}" for task in range(len(plan.tasks))] or [id]
        here = Path.cwd()
        self.outputs = [here / f"executed/{plan.stem}-{id}.ipynb" for id in ids] if plan.stem else []
        self._logs = [here / f"{plan.name}-{id}.out" for id in ids] if plan.stem or plan.tasks else []
        self.status = Status("PENDING")
        self._poll()
        if tokens.known_values():
            self._make_log_private()

    def _make_log_private(self) -> None:
        """The job inherits a secret, and nothing masks what a user's own script prints. Slurm keeps a file's mode."""
        for log in self.logs if not self.outputs else ():
            with suppress(OSError):
                if "%" not in log.name:
                    log.touch(mode=0o600)
                if log.is_file():
                    log.chmod(0o600)

    @property
    def logs(self) -> list[Path]:
        return self._logs or ([Path(self.status.log)] if self.status.log else [])

    def follow(self, show: Callable[[str], object]) -> None:
        """Report each change until the job ends. `show` gets its log, unless it is a sweep with many."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        said, place, answered = None, 0, time.monotonic()
        while True:
            if self._poll():
                answered = time.monotonic()
            elif time.monotonic() - answered > RETRY_SECONDS:
                raise SlurmError(f"Slurm has stopped answering. Job {self.job.id} may still be running.")
            if not self._tasks and self.logs and self.logs[0].is_file():
                with self.logs[0].open("rb") as log:
                    log.seek(place if place <= log.seek(0, os.SEEK_END) else 0)  # a requeue may empty it
                    while chunk := log.read(1 << 20):
                        show(tokens.mask(decoder.decode(chunk)))
                    place = log.tell()
            if (news := f"Job {self.job.id} {self.status.state}. {self.status.explanation}") != said:
                self._say(said := news)
            if self.status.ended:
                return
            time.sleep(0.5)

    def rows(self) -> list[dict[str, Any]]:
        """The result of each notebook, or of each task in a script's sweep. A task that left none still has its row."""
        from course.runner import results

        if not self.outputs:
            return [self._row_of_task(number) for number in range(len(self._tasks))]
        absent = {"status": "missing", "failure": "It left no notebook. See its log.", "seconds": None}
        return [
            results.read(path)
            if path.exists()
            else {"notebook": str(path), "parameters": task, "metrics": {}, **absent}
            for path, task in zip(self.outputs, self._tasks or [{}], strict=False)
        ]

    def _row_of_task(self, number: int) -> dict[str, Any]:
        state = "COMPLETED" if self.status.state == "COMPLETED" else self.status.tasks.get(str(number), UNKNOWN)
        if state == UNKNOWN or not Status(state).ended:
            state = Job(self._slurm, f"{self.job.id}_{number}").status().state
        row = {"log": str(self._logs[number]), "status": state.lower(), "failure": None, "seconds": None}
        return row | {"parameters": self._tasks[number], "metrics": {}}

    def _poll(self) -> bool:
        try:
            self.status = self.job.poll()
        except SlurmError as error:
            self._say(f"Slurm did not answer, but the job is not affected: {error}")
            time.sleep(5)
            return False
        return True
