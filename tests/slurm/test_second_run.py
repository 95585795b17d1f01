"""A cell that is run again finds its job, unless something that the job reads has changed."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import course
from course.errors import CourseError
from course.runner import engine, notebooks
from course.slurm import inputs
from tests.support import notebook, printed


def write(**files):
    for name, text in files.items():
        Path(name.replace("_", ".")).write_text(text)


def test_inputs_are_what_a_script_names_and_imports_and_not_what_it_writes(monkeypatch):
    write(train_py="import os, parts\nopen('config.json'); save('state.pt')", parts_py="from deep import x", deep_py="")
    write(config_json="", state_pt="", result_txt="", scores_csv="", old_out="", note_txt="", mod_py="", own_csv="")
    Path("my data.csv").touch()
    Path("folder").mkdir()
    Path("folder/a.bin").touch()
    monkeypatch.setenv("OWN", "own.csv")
    script = '# note.txt\npython "$SLURM_SUBMIT_DIR/train.py" --out=scores.csv old.out >result.txt'
    script += '; cat ./result.txt; python -m mod "$OWN"'
    found = inputs.fingerprints(Path.cwd(), script, ["my data.csv"], also=["folder"])
    assert set(found) == {
        "train.py",
        "parts.py",
        "deep.py",
        "config.json",
        "mod.py",
        "own.csv",
        "my data.csv",
        "folder/a.bin",
    }
    write(deep_py="x = 1", train_py=Path("train.py").read_text())
    Path("own.csv").unlink()
    assert set(inputs.changed(Path.cwd(), found)) == {"deep.py", "own.csv"}


@given(st.lists(st.sampled_from([*list("a.py \"'$>=-o\n\0/{}#"), "x" * 300])).map("".join))
def test_any_script_names_only_files_that_exist(script):
    Path("a.py").write_text("import a")
    assert set(inputs.fingerprints(Path.cwd(), script)) <= {"a.py"}


@pytest.mark.usefixtures("cluster", "workspace")
def test_a_changed_input_gives_a_new_job_and_the_jobs_own_output_does_not(capsys):
    def result():
        (job := course.submit("#!/bin/bash\ncp in.txt copy.txt; date +%N >>copy.txt; cat in.txt\n")).wait(120)
        return job.id, job.tail()

    write(in_txt="one")
    first = result()
    write(in_txt="one")
    assert result() == first
    write(in_txt="two")
    assert (second := result())[1] == "two"
    assert "in.txt changed after job" in capsys.readouterr().out
    assert result() == second


@pytest.mark.usefixtures("cluster", "workspace")
def test_a_command_runs_once_for_each_content_of_its_files():
    write(a_txt="one")
    outputs = [course.once("cat a.txt; date +%N") for _ in range(2)]
    write(a_txt="two")
    assert outputs[0] == outputs[1] != course.once("cat a.txt; date +%N")
    for _ in range(2):
        with pytest.raises(CourseError, match="exit status 3"):
            course.once("exit 3")


@pytest.mark.usefixtures("cluster", "workspace")
def test_a_new_kernel_shows_a_failed_job_and_only_a_second_run_of_the_cell_repeats_it():
    def ids(times):
        cell = "import course; job = course.submit('#!/bin/bash\\nfalse'); job.wait(); print(job.id)"
        Path("out.ipynb").unlink(missing_ok=True)
        assert not engine.execute(notebook(*[cell] * times), Path("out.ipynb"), {}, cwd=Path.cwd()).failure
        return [printed(cell).split()[-1] for cell in notebooks.read(Path("out.ipynb")).cells]

    (first,), (shown, repeated) = ids(1), ids(2)
    assert first == shown != repeated
