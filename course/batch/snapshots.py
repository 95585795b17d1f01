"""Keep an edit from changing a job that is already queued.

sbatch copies a job script, but not the notebook that it names, and runs nothing of ours at that moment. So the first
task to start takes a copy for the job's other tasks and attempts, if the notebook is still as it was submitted.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from nbformat import NotebookNode

from course.errors import CourseError
from course.files import write_atomic
from course.runner import notebooks
from course.slurm.client import Slurm

CLOCK_SECONDS = 2  # Slurm's times are whole seconds, and a file server has a clock of its own


def as_submitted(source: Path) -> NotebookNode:
    job = os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ.get("SLURM_JOB_ID")
    if not job:
        return notebooks.read(source)
    copy = Path(".jobs", f"{job}-{hashlib.sha256(os.fsencode(source.absolute())).hexdigest()[:10]}.ipynb")
    # A requeue gives the job a new time of submission.
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and copy.exists():
        return notebooks.read(copy)
    submitted = _submitted()
    # One that is older than the job belongs to an earlier job with the same id.
    if "SLURM_ARRAY_JOB_ID" in os.environ and copy.exists() and copy.stat().st_mtime >= submitted - CLOCK_SECONDS:
        return notebooks.read(copy)
    notebook = notebooks.read(source)
    if _changed_since(source, submitted) and not _only_outputs_changed(source, notebook, submitted):
        raise CourseError(
            f"{source} was changed after job {job} was submitted, and Slurm keeps no copy of it. This job does not run "
            "a version that you did not submit. Submit it again. `course submit` takes a copy at once, so that you "
            "can continue to edit."
        )
    write_atomic(copy, notebooks.to_text(notebooks.without_outputs(notebook)), mode=0o600)
    return notebook


def _submitted() -> int:
    slurm = Slurm("local", os.environ)
    slurm.env["SLURM_TIME_FORMAT"] = "%s"
    record = slurm.run("scontrol", "show", "job", os.environ["SLURM_JOB_ID"])
    return min(map(int, re.findall(r"(?m)^ +SubmitTime=(\d+) ", record)))


def _changed_since(path: Path, moment: int) -> bool:
    return path.stat().st_ctime > moment + CLOCK_SECONDS  # mv and rsync keep the time of modification


def _only_outputs_changed(source: Path, notebook: NotebookNode, submitted: int) -> bool:
    """JupyterLab saves by itself when a cell has been run. Its checkpoint is the version that the user last saved."""
    saved = source.parent / ".ipynb_checkpoints" / f"{source.stem}-checkpoint.ipynb"
    with suppress(CourseError, OSError):
        return not _changed_since(saved, submitted) and _code(notebooks.read(saved)) == _code(notebook)
    return False


def _code(notebook: NotebookNode) -> list[tuple[str, list[str]]]:
    return [(cell.source, notebooks.tags(cell)) for cell in notebook.cells if cell.cell_type == "code" and cell.source]
