import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest

from course.errors import CourseError
from course.runner import engine, notebooks, results
from tests.support import COURSE, course, eventually, notebook, printed

OUT = Path("out {x}.ipynb")
NOT_WHOLE = '{"nbformat": 4.0, "nbformat_minor": 5.0, "cells": [], "metadata": {}}'


def statuses():
    saved = nbformat.read(OUT, 4)
    nbformat.validate(saved)
    return [cell.metadata.papermill.status for cell in saved.cells]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("exit(1)", "SystemExit: 1"),
        ("quit('no data')", "SystemExit: no data"),
        ("import os; os._exit(0)", "lost its kernel"),
        ("input()", "StdinNotImplementedError"),
        ("while True: pass", "deadline of 8 s"),
        ("while True: print('x' * 1000, flush=True)", "deadline of 8 s"),
    ],
)
def test_cells_after_a_failure_are_not_called_completed(source, cause):
    outcome = engine.execute(notebook("import os; print(os.getpid())", source, "1"), OUT, deadline=8)
    assert outcome.failure.startswith("Cell 2")
    assert cause in outcome.failure
    assert statuses() == ["completed", "failed", "pending"]
    assert not psutil.pid_exists(int(printed(outcome.notebook.cells[0])))


def test_tags_for_expected_errors_and_skipping_are_obeyed():
    book = notebook("1 / 0", "1 / 0", "1")
    book.cells[0].metadata.tags, book.cells[1].metadata.tags = ["raises-exception"], ["skip-execution"]
    assert engine.execute(book, OUT).failure is None
    assert statuses() == ["completed", "skipped", "completed"]


@pytest.mark.parametrize("call", ["sys.exit(0)", "sys.exit()", "exit()"])
def test_a_notebook_that_exits_with_zero_has_completed_with_its_metrics(call):
    notebooks.write(notebook(f"import sys\nmetrics = {{'rows': 0}}\n{call}\nprint('on')", "1 / 0"), Path("in.ipynb"))
    done = course("run", "in.ipynb", OUT, "--log-output")
    assert (done.returncode, "Cell 1 ended the notebook" in done.stdout, "SystemExit" in done.stdout) == (
        0,
        True,
        False,
    )
    assert [results.read(OUT)[key] for key in ("status", "metrics")] == ["completed", {"rows": 0}]
    assert (statuses(), notebooks.read(OUT).cells[0].outputs) == (["completed", "pending"], [])


def test_a_notebooks_own_kernel_is_used_where_it_is_installed(tmp_path):
    book = notebook("import os; print('in', os.environ.get('WHICH'))")
    book.metadata.kernelspec = {"name": "my-env", "display_name": "Mine"}
    notebooks.write(book, Path("in.ipynb"))
    os.environ["JUPYTER_PATH"] = str(tmp_path)
    said = course("run", "in.ipynb", OUT, "--log-output").stdout
    assert ("'my-env' is not installed" in said, "in None" in said) == (True, True)
    (folder := tmp_path / "kernels/my-env").mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": "Mine", "language": "python", "env": {"WHICH": "mine"}}
    (folder / "kernel.json").write_text(json.dumps(spec))
    os.environ["COURSE_KERNEL"] = sys.executable  # the site's
    assert "in mine" in course("run", "in.ipynb", OUT, "--log-output").stdout
    assert "in None" in course("run", "in.ipynb", OUT, "--log-output", "--kernel", sys.executable).stdout
    assert "--kernel my-env" in course("submit", "in.ipynb", "--dry-run").stdout


def test_only_an_earlier_output_that_nobody_has_edited_is_replaced():
    notebooks.write(notebook("print(1)"), Path("study.ipynb"))
    notebooks.write(notebook("'years of work'"), Path("thesis.ipynb"))
    Path("notes.txt").write_text("mine")
    OUT.touch(mode=0o600)
    assert [course("run", "study.ipynb", OUT).returncode for _ in range(2)] == [0, 0]
    assert OUT.stat().st_mode & 0o777 == 0o600
    (edited := notebooks.read(OUT)).cells.append(nbformat.v4.new_markdown_cell("What I conclude"))
    notebooks.write(edited, OUT)
    for path, words in (("thesis.ipynb", "not the output"), ("notes.txt", "not the output"), (OUT, "has been edited")):
        before, done = Path(path).read_bytes(), course("run", "study.ipynb", path)
        assert (done.returncode, words in done.stderr, Path(path).read_bytes()) == (2, True, before)


def test_a_disk_that_is_full_for_a_while_loses_nothing(monkeypatch):
    def fsync(file):
        if Path("full").exists():
            refused.append(file)
            Path("noticed").touch()
            if len(refused) == 3:
                Path("full").unlink()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    refused, said = [], []
    monkeypatch.setattr(os, "fsync", fsync)
    waits = "import os, time\nopen('full', 'w'); print(1)\nwhile not os.path.exists('noticed'): time.sleep(0.1)"
    assert engine.execute(notebook(waits, "metrics = {'a': 1}"), OUT, echo=said.append).failure is None
    assert (len(refused), results.read(OUT)["metrics"]) == (3, {"a": 1})
    assert "".join(said).count("No space left") == 1


def test_no_metric_is_dropped_without_a_word():
    values = "{f'm{n}': n for n in range(500)} | {'text': 'x' * 300, 'val': {'loss': 1.5}, 'curve': [1], 'no': None}"
    said = []
    engine.execute(notebook(f"metrics = {values}"), OUT, echo=said.append)
    others = {"text": "x" * 300, "val.loss": 1.5, "no": None}
    assert results.read(OUT)["metrics"] == {f"m{n}": n for n in range(500)} | others
    assert "not kept as metrics: curve" in said[-1]
    assert "Save large results" in engine.execute(notebook("metrics = {'a': 'x' * 10**7}"), OUT).failure


def test_the_kernel_has_its_folder_and_private_sockets(tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    source = """import os, ipykernel
info = ipykernel.get_connection_info(unpack=True)
print(os.getcwd(), info["transport"], oct(os.stat(os.path.dirname(info["ip"])).st_mode & 0o777))"""
    book = notebook(source)
    book.metadata.kernelspec = {"name": "from-another-machine", "display_name": "x"}
    assert printed(engine.execute(book, OUT, cwd=folder).notebook.cells[0]) == f"{folder} ipc 0o700\n"
    assert Path.cwd() == tmp_path


def test_a_terminated_run_leaves_a_valid_notebook_with_the_output_so_far():
    notebooks.write(notebook("print('early')", "import time; time.sleep(300)", "1"), Path("in.ipynb"))
    with subprocess.Popen([*COURSE, "run", "in.ipynb", OUT]) as run:
        try:
            eventually(lambda: OUT.exists() and statuses()[1] == "running")
            assert not OUT.stat().st_mode & 0o222  # so that a JupyterLab that opens it now will never save it
        finally:
            run.send_signal(signal.SIGTERM)
    assert (run.returncode, bool(OUT.stat().st_mode & 0o200)) == (1, True)
    assert statuses() == ["completed", "failed", "pending"]
    assert printed(notebooks.read(OUT).cells[0]) == "early\n"


def test_metrics_of_any_kind_are_kept_and_no_odd_letter_ends_the_run():
    values = "{'a': np.float32(0.5), 'b': np.nan, 'c': 'caf\\udce9', 'curve': np.ones(3)}"
    notebooks.write(notebook(f"import numpy as np\nprint('é')\nmetrics = {values}"), Path("in.ipynb"))
    done = course("run", "in.ipynb", OUT, "--log-output", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0, done.stderr
    assert results.read(OUT)["metrics"] == {"a": 0.5, "b": "nan", "c": "caf\udce9"}


def test_a_notebook_with_a_mark_windows_line_ends_and_copied_cells_is_read():
    book = notebook("1", "2")
    book.cells[1].id = book.cells[0].id
    OUT.write_bytes(b"\xef\xbb\xbf" + json.dumps(book, indent=1).replace("\n", "\r\n").encode())
    cells = notebooks.read(OUT).cells
    assert [cell.source for cell in cells] == ["1", "2"]
    assert cells[0].id != cells[1].id


@pytest.mark.parametrize(
    "content", ["", "<html>", "[]", "{}", '{"nbformat": 4, "cells": 3}', "[" * 100_000, NOT_WHOLE], ids=len
)
def test_a_file_that_is_no_notebook_is_named(content):
    OUT.write_text(content)
    with pytest.raises(CourseError, match="is not a valid notebook"):
        notebooks.read(OUT)
