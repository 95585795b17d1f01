import ast
import dis
import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import course
from course import sites
from course.authoring import DryRun, dryrun
from course.errors import CourseError
from course.lessons.verify import examples_of, verify
from course.software import optional
from tests.lessons.rendered import LESSONS, answer_cell, at, bound, evaluate, find_exercise, find_lesson
from tests.support import without_apt

EXERCISES = [id for lesson in LESSONS for id in lesson.exercises]
PRACTICE, LUMI = at("practice"), at("lumi")
every_exercise = pytest.mark.parametrize("id", EXERCISES)
pytestmark = pytest.mark.usefixtures("packages")


def differs(id, site):
    """Whether the exercise can go otherwise than at the practice site: its answer differs, or its judge looks."""
    uses = (step.argval for step in dis.get_instructions(find_exercise(id).judge) if step.opname.startswith("LOAD"))
    looks = any(name == "site" or (isinstance(name, tuple) and "site" in name) for name in uses)
    return looks or answer_cell(id, site) != answer_cell(id, PRACTICE)


def fully_tested(id):
    return [PRACTICE, LUMI] if differs(id, LUMI) else [PRACTICE]


def unsupported(verdict, site):
    lesson = find_lesson(verdict.exercise[:2])
    return verdict.status == "ungraded" and not site.is_practice and optional.PROGRAMS.keys() & set(lesson.needs)


@every_exercise
def test_an_untouched_exercise_is_unanswered(id):
    for site in fully_tested(id):
        verdict = evaluate(id, bound(id, site, solved=False), site)
        assert verdict.status == "missing" or unsupported(verdict, site)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)
def test_right_answers_pass_and_wrong_ones_are_named(lesson):
    report = verify(lesson, PRACTICE)
    assert (report.failures, report.skipped, report.notes) == ([], [], [])
    at_lumi = {id: exercise for id, exercise in lesson.exercises.items() if differs(id, LUMI)}
    assert verify(replace(lesson, exercises=at_lumi), LUMI).failures == []


@every_exercise
def test_an_exercise_has_a_second_right_answer_and_two_wrong_ones(id):
    right, wrong = examples_of(find_lesson(id[:2]))[find_exercise(id).answer](bound(id, PRACTICE, True), PRACTICE)
    assert len(right) >= 1
    assert len(wrong) >= 2


@pytest.mark.parametrize("name", sorted(set(sites.names()) - {"practice", "lumi"}))
def test_the_solutions_pass_at_every_other_site(name):
    site = at(name)
    verdicts = [evaluate(id, bound(id, site, solved=True), site) for id in EXERCISES if differs(id, site)]
    assert len(verdicts) > 5
    assert [verdict for verdict in verdicts if verdict.status != "passed" and not unsupported(verdict, site)] == []


@every_exercise
def test_nonsense_never_passes_and_never_raises(id):
    for answer in (None, 7, "", b"x", [], {}, object, lambda *args: sys.exit(0), lambda *args: True):
        assert evaluate(id, answer, PRACTICE).status != "passed"


@every_exercise
def test_an_exercise_has_one_to_three_hints(id):
    assert 1 <= len(find_exercise(id).hints) <= 3


def test_a_script_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(dryrun, "SECONDS", 0.5)
    assert "never ends" in evaluate("01.copy_command", "while :; do :; done", PRACTICE).message
    assert evaluate("01.copy_command", "yes", PRACTICE).status == "failed"


def test_a_dry_run_does_not_see_the_participants_tokens():
    os.environ["HF_TOKEN"] = "hf_secret"
    with DryRun() as dry_run:
        assert "hf_secret" not in dry_run.run("env").stdout


def test_without_lmod_a_module_answer_is_ungraded(tmp_path):
    without_apt(tmp_path / "bin")
    assert evaluate("02.load_version", "module load wordcount/2.0", PRACTICE).status == "ungraded"


def test_check_shows_and_records_each_verdict(workspace, capsys):
    course.check("01.partition", "cpu")
    course.check("01.partition", "gpu-old")
    assert "✗ 01.partition: not yet\nYou chose 'cpu'" in capsys.readouterr().out
    assert [(r["exercise"], r["status"]) for r in workspace.results()] == [
        ("01.partition", "failed"),
        ("01.partition", "passed"),
    ]


def test_check_does_not_raise_for_a_bad_id_or_workspace(workspace, capsys):
    course.check("01.partiton", "gpu-old")
    assert "Did you mean 01.partition?" in capsys.readouterr().out
    shutil.rmtree(workspace.private)
    workspace.private.write_text("a file in the way")
    course.check("01.partition", "gpu-old")
    assert "passed\n\n(Your progress could not be saved" in capsys.readouterr().out
    (workspace.root / "course.toml").write_text("broken")
    course.check("01.partition", "gpu-old")
    assert "not valid" in capsys.readouterr().out


def test_check_works_outside_a_workspace_and_writes_nothing(capsys):
    course.check("01.partition", "gpu-old")
    assert "passed" in capsys.readouterr().out
    assert not list(Path().iterdir())


def test_hints_come_one_at_a_time(capsys):
    first, second = find_exercise("01.partition").hints
    course.hint("01.partition")
    shown = capsys.readouterr().out
    assert (first in shown, second in shown) == (True, False)
    course.hint("01.partition")
    course.hint("01.partition")
    assert capsys.readouterr().out.count("Hint 2 of 2") == 2


def test_a_demo_names_the_exercise_that_it_needs():
    course.needs("01.partition", "gpu-old")
    with pytest.raises(CourseError, match=r"needs exercise 01\.partition"):
        course.needs("01.partition", ...)


SCRIPTS = [id for id in EXERCISES if id.endswith(("_script", "_job"))]


def solution_alone(id, site):
    """Without the lesson's other answers, which import a framework."""
    exec(answer_cell(id, site), scope := {})
    return scope[find_exercise(id).answer]


@pytest.mark.parametrize("id", SCRIPTS)
def test_every_job_script_is_linted_and_its_programs_read_their_own_arguments(id):
    solution = solution_alone(id, PRACTICE)
    header = "".join(re.findall(r"(?m)^#(?:!|SBATCH).*\n", solution))
    commands = re.sub(r"(?m)^#(?:!|SBATCH).*\n", "", solution)
    wrong = {
        f"{header}#SBATCH --mem=2\n{commands}": "this is 2 MB",
        f"{header}#SBATCH --mem=2\n# course-lint: ignore memory-unit\n{commands}": "this is 2 MB",
        f"{header}#SBATCH --bogus\n{commands}": "--bogus",
        f"{header}srun --bogus true\n{commands}": "srun has no option --bogus",
        f"{header}course run in.ipynb out.ipynb --bogus\n{commands}": "No such option",
    }
    for workload in re.findall(r"course\.workloads\.\w+", solution):
        wrong[solution.replace(workload, f"{workload} --bogus")] = "unrecognized arguments: --bogus"
        wrong[solution.replace(workload, f"{workload} --batch banana")] = "'banana'"
    for answer, words in wrong.items():
        verdict = evaluate(id, answer, PRACTICE)
        assert (verdict.status, words in verdict.message) == ("failed", True), verdict


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)
def test_checks_import_only_course_authoring_and_public_names(lesson):
    imported = []
    for node in ast.walk(ast.parse(lesson.files("checks.py")[0].read_text())):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported += [f"{node.module}.{alias.name}" for alias in node.names]
    public = {"course", "course.memory", *(f"course.{name}" for name in course.__all__)}
    ours = [name for name in imported if name.partition(".")[0] == "course"]
    assert ours
    assert [name for name in ours if name not in public and not name.startswith("course.authoring.")] == []
