"""Commands that hand work in, and mark it."""

import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from course.cli.common import Account, Json, LessonsFrom, SiteOption, print_json, say
from course.cli.jobs import Partition, Time
from course.errors import CourseError

if TYPE_CHECKING:
    from course.grading.grade import Class
    from course.grading.reports import Summary
    from course.grading.roster import Roster


def handin(
    # Participants can write in a drop folder, but not list it.
    to: Annotated[Path | None, typer.Option(readable=False, help="Your instructor's folder for hand-ins.")] = None,
    name: Annotated[str | None, typer.Option(help="Default: your user name.")] = None,
) -> None:
    """Pack your lessons for marking, without outputs, secrets or other files."""
    from course.grading.handin import handin

    packed = handin(name, to)
    for line in (*packed.notebooks, *packed.notes):
        say(line)
    typer.echo(packed.path)


def grade(
    submissions: Annotated[Path, typer.Argument(help="A folder, or a zip from Moodle or Canvas.")],
    out: Annotated[Path, typer.Option(help="The folder for grades.csv, report.html and feedback/.")],
    site: SiteOption = None,
    account: Account = None,
    lessons: Annotated[str | None, typer.Option(help="Those that count, such as 01,02,05. It is remembered.")] = None,
    lessons_from: LessonsFrom = None,
    without: Annotated[str | None, typer.Option(help="Exercises that do not count. It is remembered.")] = None,
    optional: Annotated[
        str | None, typer.Option(help="Optional exercises that count, or all. It is remembered.")
    ] = None,
    lesson: Annotated[list[str] | None, typer.Option(help="Only this lesson, for this run. Repeat it.")] = None,
    roster: Annotated[Path | None, typer.Option(help="A CSV from Moodle or Canvas, to fill in a copy of.")] = None,
    column: Annotated[str | None, typer.Option(help="The roster's column for the marks.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Notebooks at once. Default: one a core.")] = None,
    timeout: Annotated[float, typer.Option(min=0.1, max=86_400, help="Seconds for each cell.")] = 60,
    memory: Annotated[str, typer.Option(help="For each notebook.")] = "4GB",
    cold: Annotated[bool, typer.Option("--cold", help="Start each kernel afresh, which is slower.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Run the notebooks that have marks, too.")] = False,
    allow_no_sandbox: Annotated[
        bool, typer.Option("--allow-no-sandbox", help="If bubblewrap cannot work, run submissions with your rights.")
    ] = False,
    slurm: Annotated[bool, typer.Option("--slurm", help="Mark in a job array, and wait for it.")] = False,
    partition: Partition = None,
    time: Time = None,
    share: Annotated[tuple[int, int] | None, typer.Option(hidden=True)] = None,  # a task's number, and their count
    as_json: Json = False,
) -> None:
    """Mark a class's notebooks. Run it again to go on after an interruption, or to add late work."""
    from course.grading import scratch
    from course.grading.grade import Class, Settings
    from course.grading.roster import Roster
    from course.grading.syllabus import Options, Syllabus
    from course.memory.sizes import to_bytes

    if (partition or time) and not slurm:
        raise CourseError("--partition and --time are for the job array. Add --slurm, or leave them out.")
    if column and not roster:
        raise CourseError("--column names a column of the roster. Add --roster FILE.")
    options = Options(site, account, lessons, without, lesson or (), bool(share), lessons_from, optional)
    syllabus = Syllabus.of(submissions, out, options)
    sheet = Roster.read(roster, column) if roster else None
    with scratch.folder() as folder:
        settings = Settings(syllabus, timeout, to_bytes(memory), jobs, cold, allow_no_sandbox, folder, say)
        group = Class(submissions, out, settings, roster)
        if not share:
            syllabus.remember(out)
        if again:
            group.forget()
        wanted = group.unmarked(share)
        say(f"{len(group.people)} participant(s), {len(group.notebooks)} different notebook(s), {len(wanted)} to run.")
        if wanted and slurm:
            from course.batch.submit import Target
            from course.grading.array import spread
            from course.jobscripts.resources import Resources

            spread(group, Target.choose(site, account), Resources(account, partition, time=time))
        elif wanted:
            quiet = not sys.stderr.isatty()
            with typer.progressbar(length=len(wanted), label="Marking", file=sys.stderr, hidden=quiet) as bar:
                group.mark(wanted, lambda: bar.update(1))
    if not share:
        summary = _report(group, as_json)
        if sheet:
            _fill(sheet, summary, group)
        elif (out / "roster.csv").exists():
            say(f"{out / 'roster.csv'} is from an earlier run. Add --roster to bring it up to date.")


def _report(group: "Class", as_json: bool) -> "Summary":
    from course.grading import reports

    counted, syllabus = group.counted(), group.settings.syllabus
    basis = syllabus.describe([lesson.number for lesson, _ in counted])
    for number, problem in group.broken.items():
        basis += f" Lesson {number} is not marked, so no total is complete. {problem}"
    summary = reports.write(group.results(), counted, basis, group.out)
    if as_json:
        print_json([row for result in group.results() for row in result.rows()])
    for line in summary.lines:
        if not as_json:
            so_far = "" if line.complete else ", not fully marked"
            typer.echo(f"{line.name}: {line.points} of {summary.max_points}{so_far}")
        for note in line.notes:
            say(f"  {line.name}: {note}")
    say(basis)
    for protection, count in summary.protection.items():
        say(f"Protection for {count} notebook(s): {protection}.")
    say(f"Wrote grades.csv, report.html and feedback/ in {group.out}.")
    return summary


def _fill(roster: "Roster", summary: "Summary", group: "Class") -> None:
    target = group.out / "roster.csv"
    if not group.settings.syllabus.lessons and not roster.shows_lessons(summary.lines):
        target.unlink(missing_ok=True)  # or an earlier one could be uploaded by mistake
        counts = Counter(number for line in summary.lines for number in line.worked_in)
        seen = ", ".join(f"{number} ({count})" for number, count in sorted(counts.items())) or "none"
        raise CourseError(
            "The roster is not filled, because the hand-ins do not show which lessons you taught. "
            f"The lessons that people worked in, and how many did: {seen}. "
            "Run again with your own list, as in --lessons 01,02,05. The marks so far are kept."
        )
    filled = roster.fill(summary.lines, summary.max_points, target)
    say(f"Wrote {filled.count} grade(s), out of {roster.out_of or summary.max_points:g}, in {target}.")
    lists = {
        "Missing, with nothing handed in": filled.missing,
        "Unmatched, with no row of their own (give it in changes.csv, under belongs_to)": filled.unmatched,
        "Left as they were, since they are not fully marked": filled.held_back,
        "Comments are only on their pages, since the roster has no column for them": filled.comments_left_out,
    }
    for title, people in lists.items():
        if people:
            say(f"{title}: {'; '.join(dict.fromkeys(people))}")
