"""How long the core of a lesson takes a participant. The core is all that comes before the first optional section."""

import re

from nbformat import NotebookNode

from course.curriculum.lesson import OPTIONAL, Lesson
from course.lessons.render import render
from course.runner.notebooks import tags
from course.sites import Site

WORDS_A_MINUTE = 120  # careful reading in a second language
CELL_MINUTES = 0.5  # to read a cell that is given, run it and look at its output
EXERCISE_MINUTES, LINE_MINUTES = 2, 1 / 3  # for an exercise, and more for each line that its solution adds


def core_cells(notebook: NotebookNode) -> list[NotebookNode]:
    starts = (
        at for at, cell in enumerate(notebook.cells) if cell.cell_type == "markdown" and OPTIONAL.match(cell.source)
    )
    return list(notebook.cells[: next(starts, None)])


def core_minutes(lesson: Lesson, site: Site) -> float:
    minutes = lesson.wait_seconds / 60
    for starter, cell in zip(*(core_cells(render(lesson, site, solved)) for solved in (False, True)), strict=True):
        if cell.cell_type == "markdown":
            minutes += sum(bool(re.search(r"\w", word)) for word in cell.source.split()) / WORDS_A_MINUTE
        elif "answer" in tags(cell):
            added = {line.strip() for line in cell.source.splitlines()} - {
                "",
                *map(str.strip, starter.source.splitlines()),
            }
            minutes += EXERCISE_MINUTES + LINE_MINUTES * len(added)
        elif "check" not in tags(cell):
            minutes += CELL_MINUTES
    return minutes
