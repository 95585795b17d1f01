"""Rehearse what the start page promises: after a restart, running all cells above works and submits no second job."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nbformat import NotebookNode

from course import clusters
from course.errors import CourseError
from course.runner import notebooks
from course.workspace import Workspace

Execute = Callable[[list[NotebookNode], Path], str | None]  # runs cells in a new kernel, and returns the failure


def by_section(notebook: NotebookNode, path: Path, run: Execute) -> str | None:
    """Each section runs in a new kernel, after all cells above it. `path` gets each cell as it first ran."""
    cells, first_runs, failure = notebook.cells, list[NotebookNode](), None
    starts = [at for at, cell in enumerate(cells) if cell.cell_type == "markdown" and cell.source.startswith("## ")]
    for end in (*starts[1:], len(cells)):
        if failure or (end < len(cells) and not any(x.cell_type == "code" for x in cells[len(first_runs) : end])):
            continue
        failure, executed, done = run(cells[:end], again := _again(path)), notebooks.read(again), len(first_runs)
        if failure := failure or _submitted(executed.cells[:done]):
            failure = f"After a restart at the cell {cells[done].id}: {failure}" if done else failure
        first_runs += executed.cells[done:]
    executed.cells = first_runs
    notebooks.write(executed, path)
    return failure


def at_the_end(notebook: NotebookNode, path: Path, run: Execute, workspace: Workspace | None) -> str | None:
    before = _jobs(workspace)
    failure = run(notebook.cells, again := _again(path)) or _submitted(notebooks.read(again).cells)
    if not failure and (new := _jobs(workspace) - before):
        failure = f"A cell submitted a second job, {min(new)}."
    return failure and f"After a restart at the end: {failure}"


def _again(path: Path) -> Path:
    (again := path.with_stem(f"{path.stem}-again")).unlink(missing_ok=True)
    return again


def _submitted(cells: list[NotebookNode]) -> str | None:
    for cell in cells:
        printed = "".join(output.get("text", "") for output in cell.get("outputs", ()))
        if "Submitted batch job" in printed and "its output from earlier" not in printed:
            return f"The cell {cell.id} submitted a second job."
    return None


def _jobs(workspace: Workspace | None) -> set[str]:
    """The batch jobs from this workspace that the controller knows. A cell need not print that it has submitted one."""
    with suppress(CourseError):
        if workspace:
            options = ("--me", "--noheader", "--states=all", "--Format=ArrayJobID:|,BatchFlag:|,WorkDir:")
            rows = (line.split("|", 2) for line in clusters.slurm_for(workspace).run("squeue", *options).splitlines())
            return {id for id, batch, folder in rows if batch == "1" and Path(folder).is_relative_to(workspace.root)}
    return set()
