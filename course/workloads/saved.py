"""Read the runs that workloads have saved, and find a finished one again."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from course.errors import CourseError
from course.files import read_records, require_format

FORMAT = 1


@dataclass(frozen=True)
class SavedRun:
    """The outputs of one run of a workload. `course.results` returns one."""

    folder: Path

    @classmethod
    def of_job(cls, runs: Path, job: str) -> Self | None:
        """The job's newest run. By its length, .10 comes after .9."""
        folders = [*runs.glob(f"*-{job}"), *runs.glob(f"*-{job}.*")]
        return cls(max(folders, key=lambda folder: (len(folder.suffix), folder.suffix))) if folders else None

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return read_records(self.folder / "metrics.jsonl")

    @property
    def usage(self) -> list[dict[str, Any]]:
        return read_records(self.folder / "usage.jsonl")

    @property
    def record(self) -> dict[str, Any]:
        path = self.folder / "run.json"
        if not path.exists():
            raise CourseError(f"{self.folder} has no run.json. The job's log says why.")
        record: dict[str, Any] = json.loads(path.read_bytes())
        require_format(record.get("format"), FORMAT, path)
        return record


def finished(runs: Path, workloads: Sequence[str]) -> list[SavedRun]:
    """These workloads' completed runs, in the order in which they ended. Job ids wrap round, so they cannot say."""
    found = []
    for path in (path for workload in workloads for path in runs.glob(f"{workload}-*/run.json")):
        with suppress(CourseError, OSError, ValueError):  # one damaged run must not hide the others
            record = (run := SavedRun(path.parent)).record
            if record.get("status") == "completed" and not _failure(record):
                found.append((path.stat().st_mtime_ns, path.parent.name, run))
    return [run for *_, run in sorted(found)]


def _failure(record: dict[str, Any]) -> str | None:
    if not math.isfinite(record.get("metrics", {}).get("eval_loss_after", 0)):
        return "Its loss is not a number."
    return record.get("failure")


def find(runs: Path | None, workloads: Sequence[str], name: str) -> SavedRun:
    """`name` is a job id, `latest`, or a run's folder."""
    kinds = " or ".join(workloads)
    if name == "latest" or not (Path(name) / "run.json").exists():
        if runs is None:
            raise CourseError(
                f"Say where to look for the run {name!r}: --runs is the folder that was training's --out."
            )
        known = finished(runs, workloads)
        for run in reversed(known):
            id = run.folder.name.partition("-")[2]
            if name in ("latest", id, id.partition(".")[0], run.folder.name):
                return run
        if not (begun := [folder for workload in workloads if (folder := runs / f"{workload}-{name}").is_dir()]):
            ids = ", ".join(run.folder.name.partition("-")[2] for run in known[-10:])
            fix = f"The newest are: {ids}." if ids else f"`python -m course.workloads.{workloads[0]}` makes one."
            which = "run" if name == "latest" else f"run {name!r}"
            raise CourseError(f"{runs} has no finished {kinds} {which}. {fix}")
        name = str(begun[0])
    try:
        record = (run := SavedRun(Path(name))).record
    except ValueError:
        raise CourseError(f"{name}/run.json is damaged. Choose another run.") from None
    if record.get("workload") not in workloads:
        raise CourseError(f"{run.folder} is a {record.get('workload')} run, and this needs a {kinds} run.")
    if failure := _failure(record):
        raise CourseError(f"{run.folder} failed, so its model cannot be used. {failure}")
    if record.get("status") != "completed":
        raise CourseError(f"{run.folder} has not finished, so it has no model. If its job has ended, the log says why.")
    return run
