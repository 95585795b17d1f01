import json
import os
import sys
from pathlib import Path

import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell

from course.lessons import rehearse
from course.lessons.render import render
from course.lessons.verify import examples_of
from course.runner import engine, notebooks
from tests.lessons.rendered import LESSONS, find_lesson
from tests.support import course, printed, without_apt


def shown_by(result):
    return {cell.id: printed(cell) for cell in notebooks.read(Path(result["notebook"])).cells if "outputs" in cell}


@pytest.mark.slow
@pytest.mark.lesson
@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)
def test_the_solution_passes_offline_with_its_jobs_and_after_a_restart(lesson, cluster, store):
    os.environ["HF_ENDPOINT"] = "http://127.0.0.1:1"
    # A restart at each section repeats the cells above it, which takes too long where those compute.
    restarts = "end" if {"torch", "tensorflow", "apptainer"} & set(lesson.needs) else "sections"
    done = course("rehearse", lesson.number, "--json", "--keep", "kept here", "--restarts", restarts)
    (result,) = json.loads(done.stdout)
    assert (result["status"], result["failures"], result["skipped"]) == ("passed", [], [])
    assert result["passed"] == result["checks"] == len(lesson.exercises)
    assert done.returncode == 0
    assert not cluster.slurm().run("squeue", "--noheader")
    examples_of(lesson)["evidence"](shown_by(result), Path(result["notebook"]).parents[1])


@pytest.mark.slow
@pytest.mark.parametrize("number", ["01", "02", "05"])
def test_with_no_cluster_the_exercises_still_work_and_the_rest_is_skipped(number, tmp_path):
    without_apt(tmp_path / "bin")
    done = course("rehearse", number, "--json")
    (result,) = json.loads(done.stdout)
    assert (done.returncode, result["status"], result["failures"]) == (0, "skipped", [])
    assert "has no apt" in result["skipped"][0]
    assert result["passed"] == {"01": 7, "02": 2, "05": 6}[number]


def rehearse_with(monkeypatch, change, restarts=None):
    def damaged(*args, **kwargs):
        notebook = render(*args, **kwargs)
        notebook.cells = change([cell for cell in notebook.cells if "demo" not in notebooks.tags(cell)])
        return notebook

    monkeypatch.setattr(rehearse, "render", damaged)
    (result,) = rehearse.rehearse(["01"], keep=Path("kept"), restarts=restarts)
    return result


def test_a_check_that_never_ran_has_failed(cluster, monkeypatch):
    result = rehearse_with(monkeypatch, lambda cells: [cell for cell in cells if cell.id != "check-where"])
    assert (result.status, result.passed, result.failures) == ("failed", 6, ["01.where: its check never ran"])


@pytest.mark.parametrize(
    ("source", "restarts", "message"),
    [
        ("!sbatch --wrap=true", "sections", "The cell twice submitted a second job"),
        ("!sbatch --parsable --wrap=true", "end", "A cell submitted a second job"),
        ("import os; os.mkdir('folder')", "end", "FileExistsError"),
    ],
)
def test_a_cell_that_cannot_be_run_again_fails_after_a_restart(source, restarts, message, cluster, monkeypatch):
    added = [new_code_cell("course.connect('x')"), new_code_cell(source, id="twice"), new_markdown_cell("## Next")]
    result = rehearse_with(
        monkeypatch, lambda cells: [*cells[:4], new_markdown_cell("## A"), *added, new_code_cell("1")], restarts
    )
    assert result.failures[0].startswith("After a restart")
    assert message in result.failures[0]


def test_a_failing_shell_line_fails_the_lesson(cluster, monkeypatch):
    result = rehearse_with(monkeypatch, lambda cells: [*cells, new_code_cell("!false\n!true")])
    assert (result.status, result.passed) == ("failed", 7)
    assert "exited with status 1" in result.failures[0]


def test_a_rehearsal_counts_the_cells_and_their_children_but_not_their_jobs(cluster, monkeypatch):
    def burn(megabytes, seconds):
        code = f"import time; held = b'x' * ({megabytes} << 20)\nwhile time.process_time() < {seconds}: pass"
        Path(f"{megabytes}.py").write_text(code)
        return f"{sys.executable} {Path.cwd()}/{megabytes}.py"

    job = f"#!/bin/bash\n#SBATCH --time=2 --mem=2G\n{burn(1200, 1)}\n"
    cells = [
        new_code_cell("import course\ncourse.connect('01_first_job')"),
        new_code_cell(f"!{burn(600, 3)}"),
        new_code_cell(f"assert course.submit({job!r}).wait().state == 'COMPLETED'"),
    ]
    result = rehearse_with(monkeypatch, lambda lesson: lesson + cells)
    assert result.status == "passed"
    assert result.core_seconds > 3
    assert 600 < result.peak_mb < 1200


def test_rehearse_stops_a_cluster_that_it_started(spare, monkeypatch):
    assert rehearse_with(monkeypatch, lambda cells: cells).status == "passed"
    assert not spare.is_up()


def test_running_an_untouched_lesson_stops_at_the_first_demo_that_needs_an_answer(cluster, workspace):
    outcome = engine.execute(render(find_lesson("01"), workspace.site, solved=False), Path("out.ipynb"))
    assert "needs exercise 01.hello_script" in outcome.failure
    assert {result["status"] for result in workspace.results()} == {"missing"}
