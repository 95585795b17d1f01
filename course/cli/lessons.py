"""Commands for those who write lessons."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from course.cli.common import Account, Json, LessonsFrom, SiteOption, Size, group, print_json, say

app = group("Write and test a lesson of your own.")


@app.command()
def new(folder: Annotated[Path, typer.Argument(metavar="DIR/NN_topic", help="Such as lessons/50_storage.")]) -> None:
    """Make a small working lesson to edit."""
    from course.lessons.new import create

    create(folder)
    typer.echo(
        f"{folder} is a lesson. Edit its lesson.md and checks.py, and test it with `course lesson check {folder}`."
    )


@app.command()
def check(
    folder: Annotated[Path, typer.Argument(help="A lesson's folder, or a folder of lessons.")],
    site: SiteOption = None,
    account: Account = None,
    mutate: Annotated[
        bool, typer.Option("--mutate", help="List small changes to the solutions that still pass.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Test that starters fail, that solutions pass, and that answers.py is judged as it says. No job is run."""
    from course.lessons.verify import verify_folder
    from course.workspace import chosen_site

    reports = []
    for report in verify_folder(folder, chosen_site(site, account)[1], mutate):
        reports.append(report)
        if not as_json:
            tried = f"{report.answers} answer(s)" + (f", {report.mutants} mutant(s)" if mutate else "")
            core = f". Its core takes about {report.core_minutes} minutes" if report.core_minutes else ""
            typer.echo(f"{report.status:<8}{report.lesson}: {report.exercises} exercise(s), {tried}{core}")
            for line in (*report.failures, *report.skipped, *report.notes):
                typer.echo(f"        {line}")
    if as_json:
        print_json([asdict(report) for report in reports])
    raise typer.Exit(any(report.status == "failed" for report in reports))


def build(
    check: Annotated[bool, typer.Option("--check", help="Only report; exit 1 if out of date.")] = False,
    lessons_from: LessonsFrom = None,
) -> None:
    """Build exercises/, solutions/ and slurm/ from their sources."""
    from course.lessons.build import build

    stale = build(Path(), check, lessons_from)
    for path in stale:
        typer.echo(f"{'out of date' if check else 'wrote'}: {path}")
    if not stale:
        typer.echo("Everything is up to date.")
    raise typer.Exit(check and bool(stale))


def rehearse(
    lessons: Annotated[list[str] | None, typer.Argument(help="Lesson numbers. Default: all that are taught.")] = None,
    site: SiteOption = None,
    account: Account = None,
    lessons_from: LessonsFrom = None,
    size: Size = None,
    keep: Annotated[Path | None, typer.Option(help="Keep the executed notebooks and logs in this folder.")] = None,
    restarts: Annotated[
        Literal["end", "sections"] | None,
        typer.Option(help="Restart the kernel there, run all cells above again, and fail if that submits a job."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run the solutions, jobs included, and see every check pass."""
    from course.lessons.rehearse import rehearse

    results = []
    for result in rehearse(lessons or (), site, account, size, keep, say, lessons_from, restarts):
        results.append(result)
        if not as_json:
            typer.echo(
                f"{result.status:<8}{result.lesson}: {result.passed} of {result.checks} checks, {result.seconds} s, "
                f"of which {result.wait_seconds} s in the core. "
                f"Its own cells took {result.core_seconds} core-seconds and {result.peak_mb} MB"
            )
            for line in filter(None, (*result.failures, *result.skipped, result.notebook)):
                typer.echo(f"        {line}")
    if as_json:
        print_json([asdict(result) for result in results])
    raise typer.Exit(any(result.status == "failed" for result in results))
