import ast
import re
import shutil

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager

from course import sites
from course.curriculum import BUILT_IN, Curriculum
from course.errors import CourseError
from course.lessons import render, timing
from course.lessons.build import build
from course.runner.notebooks import tags
from course.slurm.script import parse
from tests.lessons.rendered import LESSONS, at, rendered
from tests.support import REPOSITORY, course

every_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)


@pytest.fixture(params=sites.names())
def site(request):
    return at(request.param)


@pytest.fixture
def sources(tmp_path):
    return shutil.copytree(BUILT_IN, tmp_path / "notebooks/lessons")


def test_the_committed_notebooks_match_their_sources():
    assert build(REPOSITORY, check=True) == []
    for folder in ("exercises", "solutions"):
        committed = {str(p.relative_to(REPOSITORY / folder)) for p in (REPOSITORY / folder).glob("[!.]*.ipynb")}
        assert committed <= render.files(Curriculum(), sites.load("practice"), solved=True).files.keys()


def test_build_check_reports_drift_and_writes_nothing(sources):
    assert course("build").returncode == 0
    lesson = sources / "01_first_job/lesson.md"
    lesson.write_text(lesson.read_text() + "\nA new sentence.\n")
    for _ in range(2):
        done = course("build", "--check")
        assert (done.returncode, done.stdout.count("01_first_job.ipynb")) == (1, 2)


@every_lesson
def test_exercise_and_solution_differ_only_in_their_answers(lesson, site):
    exercise, solution = (rendered(lesson, site, solved) for solved in (False, True))
    nbformat.validate(exercise)
    assert exercise.metadata.course == {"format": 1, "lesson": lesson.name, "site": site.name}
    for gap, filled in zip(exercise.cells, solution.cells, strict=True):
        assert gap.id == filled.id
        assert (gap.source != filled.source) == ("answer" in tags(gap))
        if gap.cell_type == "code":
            ast.parse(TransformerManager().transform_cell(gap.source))


@every_lesson
def test_no_solution_leaks_into_an_exercise_or_a_hint(lesson, site):
    exercise, solution = (rendered(lesson, site, solved) for solved in (False, True))
    visible = "\n".join([*(c.source for c in exercise.cells), *(h for e in lesson.exercises.values() for h in e.hints)])
    assert not re.search("(begin|end) solution", visible)
    for gap, filled in zip(exercise.cells, solution.cells, strict=True):
        hidden = [line.strip() for line in filled.source.splitlines() if line not in gap.source.splitlines()]
        if hidden:
            assert "\n".join(hidden) not in re.sub(r"(?m)^ +", "", visible)
            # A lesson has to teach short commands and directives, but no longer line of an answer may appear.
            assert [line for line in hidden if len(line) > 40 and line in visible and line not in given(site)] == []


def given(site):
    """Lines that the lesson hands out for copying."""
    tables = (site.python, site.tensorflow, site.horovod, site.cuda, site.containers)
    directives = (f"#SBATCH {option}" for option in (*site.billing(), site.gpu_request(1)))
    return [*directives, *(line for table in tables if table for line in table.setup)]


@every_lesson
def test_code_cell_ids_are_the_same_at_every_site(lesson, site):
    def ids(site):
        return [cell.id for cell in rendered(lesson, site, False).cells if cell.cell_type == "code"]

    assert ids(site) == ids(at("practice"))


@every_lesson
def test_a_lesson_has_the_parts_of_a_lesson(lesson, site):
    text = "\n".join(cell.source for cell in rendered(lesson, site, False).cells)
    for part in (
        f"{lesson.minutes} minutes",
        "Predict, then run",
        "## Key points",
        "## Optional: Questions people ask",
    ):
        assert part in text
    assert len(lesson.exercises) >= 4
    assert not re.search(r"\{\{|\{%|\bNone\b", text)


@every_lesson
def test_the_core_fits_the_lessons_minutes_and_ends_with_its_key_points(lesson):
    for site in (at("practice"), at("lumi")):
        assert 0.6 * lesson.minutes < timing.core_minutes(lesson, site) < lesson.minutes + 0.5
        cells = rendered(lesson, site, False).cells
        titles = [cell.source.partition("\n")[0] for cell in cells if cell.source.startswith("## ")]
        assert all(title.startswith("## Optional: ") for title in titles[titles.index("## Key points") + 1 :])
        core = [
            cell.id.removeprefix("check-")
            for cell in timing.core_cells(rendered(lesson, site, False))
            if "check" in tags(cell)
        ]
        assert [f"{lesson.number}.{name}" for name in core] == lesson.core
    assert len(lesson.core) >= 3
    assert lesson.wait_seconds > 0


@every_lesson
def test_another_sites_lessons_say_nothing_of_the_practice_cluster(lesson):
    cells = rendered(lesson, sites.load("lumi", "project_465"), solved=True).cells
    text = "\n".join(cell.source for cell in cells)
    assert not re.search(r"practice cluster|placeholder|=training|--partition=gpu\b", text)
    for script in re.findall(r'(?s)#!/bin/bash\n+#SBATCH.*?(?=""")', "\n".join(c.source for c in cells if tags(c))):
        parsed = parse(re.sub(r"\{\w+\.id\}", "1", script))  # an f-string puts a job's id there
        assert (parsed.problems, parsed.value("account")) == ([], "project_465")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"gpu-old"\n# end solution', '"gpu-old"', "needs matching"),
        (":answer: partition", ":id: leak", "`:answer:`, since it has a solution"),
        (":answer: partition", ":answer: other", "needs a cell with `:answer: partition`"),
        ("figures/cluster.svg", "figures/clutter.svg", "no file figures/clutter.svg"),
        (":id: sinfo", ":id: cancel", "two cells have the id"),
        ("site.partition }}", "site.partiton }}", r"lesson.md, line \d+: .*partiton"),
    ],
)
def test_an_authors_mistake_stops_the_build(sources, old, new, message):
    path = sources / "01_first_job/lesson.md"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(CourseError, match=message):
        render.render(Curriculum(built_in=sources).lesson("1"), sites.load("practice"), False)
