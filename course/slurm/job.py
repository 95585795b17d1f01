"""One submitted job."""

import itertools
import os
import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from course.errors import CourseError
from course.slurm.client import Slurm, SlurmError
from course.slurm.status import SACCT_FIELDS, UNKNOWN, Status, from_sacct, from_scontrol, with_forgotten_tasks

CONTROLLER_EVERY = 10  # polls of a running job
_TAIL_BYTES = 64 << 10
WHOLE_BYTES = 500_000  # of a log that is shown whole


class Job:
    """A Slurm job. `course.submit` returns one."""

    waited_for: ClassVar[list[str]] = []  # the ids that a call of `wait` is waiting for now

    def __init__(
        self,
        slurm: Slurm,
        id: str,
        last: Status | None = None,
        remember: Callable[[Status], None] = lambda status: None,
        locate: Callable[[Path], Path] = lambda log: log,
    ) -> None:
        self.id = id
        self._slurm = slurm
        self._last = last
        self._remember = remember
        self._locate = locate
        self._created = self._asked = time.monotonic()
        self._running_polls = itertools.count(1)

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def status(self) -> Status:
        """Ask Slurm now."""
        self._asked = time.monotonic()
        status = self._ask()
        before, self._last = self._last, status
        if before is None or (before.state, before.log, before.tasks) != (status.state, status.log, status.tasks):
            self._remember(status)
        return status

    def _ask(self) -> Status:
        """sacct where it works, which spares the controller.

        But sacct lags, has neither the log's path nor the reason for a wait, shows a job that is about to be
        requeued as PREEMPTED, and can show a lost one as RUNNING for ever. The controller settles those.
        """
        recorded = self._recorded(rows := self._sacct())
        if recorded.state == "RUNNING" and recorded.log and next(self._running_polls) % CONTROLLER_EVERY:
            return recorded
        try:
            status = from_scontrol(self._slurm.run("scontrol", "show", "job", self.id))
        except SlurmError as error:
            if "Invalid job id" not in str(error):
                raise
            if self._last and self._last.ended and self._last.state != UNKNOWN:
                return self._last
            recorded = recorded if recorded.state != UNKNOWN else self._recorded(self._sacct(force=True))
            if recorded.ended and recorded.state != UNKNOWN:
                return recorded
            return with_forgotten_tasks(Status(UNKNOWN, log=recorded.log), recorded.tasks)
        # The controller may have forgotten an array's early tasks, and their failures.
        status = with_forgotten_tasks(status, recorded.tasks)
        if status.state in ("COMPLETED", UNKNOWN) and rows.count("\n") > 1:
            settled = from_sacct(rows, only_ended=True)
            if settled.state not in (status.state, UNKNOWN):
                return replace(settled, log=status.log, tasks=status.tasks)
        return status

    def _sacct(self, force: bool = False) -> str:
        return self._slurm.sacct("--allocations", f"--jobs={self.id}", f"--format={SACCT_FIELDS}", force=force)

    def _recorded(self, rows: str) -> Status:
        last = self._last or Status(UNKNOWN)
        return replace(from_sacct(rows), log=last.log, tasks=last.tasks, restarts=last.restarts)

    def poll(self) -> Status:
        """The status, asked for less often as the job ages, because a whole class shares one controller."""
        now = time.monotonic()
        pause = min(self._slurm.slowest_poll, max(self._slurm.slowest_poll / 10, (now - self._created) / 10))
        if self._last is None or (not self._last.ended and now - self._asked >= pause):
            return self.status()
        return self._last

    def wait(self, timeout: float | None = None, *, until_running: bool = False) -> Status:
        """Wait for the job to end, or only to start. Interrupting the wait leaves the job alone."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        Job.waited_for.append(self.id)
        try:
            while not ((status := self.poll()).ended or (until_running and status.state == "RUNNING")):
                if time.monotonic() > deadline:
                    raise CourseError(f"Job {self.id} is still {status.state} after {timeout} s. {status.explanation}")
                time.sleep(0.1)
        finally:
            Job.waited_for.remove(self.id)
        return status

    def preemptions(self) -> int:
        """How often a job of higher priority has taken its node. Without accounting, only the log says so."""
        attempts = self._slurm.sacct("--allocations", "--duplicates", f"--jobs={self.id}", "--format=State", force=True)
        return max(
            attempts.split().count("PREEMPTED"), len(re.findall(r"\* JOB .* DUE TO PREEMPTION", self.tail(5000)))
        )

    def cancel(self) -> None:
        if not self.status().ended:
            print(f"$ scancel {self.id}")
            self._slurm.run("scancel", self.id)

    @property
    def log(self) -> Path | None:
        """Where the job's output goes. The file appears when the job starts."""
        path = (self._last or self.status()).log
        return self._locate(Path(path)) if path else None

    def tail(self, lines: int = 20) -> str:
        """The end of the log, as a terminal would show it."""
        return tail(self.log, lines) if self.log else ""


def tail(log: Path, lines: int, most_bytes: int = _TAIL_BYTES) -> str:
    if not (os.access(log, os.R_OK) and log.is_file()):
        return ""
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - most_bytes))
        text = file.read(most_bytes).decode(errors="replace")
    shown = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip("\n").split("\n")]
    return "\n".join(shown[-lines:])
