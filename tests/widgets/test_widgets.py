import html
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import course
from course.errors import CourseError
from course.files import append_record
from course.runner import notebooks
from course.widgets.job import Panel
from course.widgets.plots import training_figure
from course.workloads.saved import SavedRun
from tests.diagnose.samples import TOKEN
from tests.support import eventually, notebook, printed

pytestmark = pytest.mark.usefixtures("cluster", "workspace")


def test_the_panel_explains_a_wait_and_its_button_cancels():
    panel = Panel(course.submit("#!/bin/bash\n#SBATCH --begin=now+1hour\n"))
    follower = threading.Thread(target=panel.follow)
    follower.start()
    eventually(lambda: "may not start yet" in panel.heading.value)
    panel.cancel.click()
    follower.join(60)
    assert "CANCELLED" in panel.heading.value
    assert panel.cancel.disabled
    assert not panel.diagnosis.value


def test_the_panel_says_why_a_job_failed_and_keeps_its_log_as_text():
    complaint = f"ValueError: <img src=x onerror=alert(1)></pre> {TOKEN}"
    Path("said.txt").write_text(complaint)
    panel = Panel(job := course.submit("#!/bin/bash\ncat said.txt; exit 1\n"))
    panel.follow()
    assert f"$ course diagnose {job.id}" in panel.diagnosis.value
    for shown in (panel.diagnosis.value, panel.log.value):
        assert html.escape(complaint.replace(TOKEN, "REDACTED")) in shown
        assert "<img" not in shown


def test_the_panel_shows_a_log_as_text_and_plots_a_run_as_it_grows(workspace):
    job = course.submit("#!/bin/bash\necho '<script>alert(1)</script>'\nsleep 300\n")
    panel = Panel(job)
    eventually(lambda: panel.refresh() and "&lt;script&gt;" in panel.log.value)
    assert not panel.plot.value
    run, images = SavedRun(workspace.runs / f"finetune-{job.id}"), {b""}
    for step in (1, 2):
        append_record(run.metrics_file, {"step": step, "loss": 4 / step})
        eventually(lambda: panel.refresh() and bytes(panel.plot.value) not in images)
        images.add(bytes(panel.plot.value))
    assert training_figure(run).axes[0].lines[0].get_xydata().tolist() == [[1, 4], [2, 2]]
    append_record(run.metrics_file, {"step": 2, "loss": 3})  # as after a fall back to a checkpoint
    assert training_figure(run).axes[0].lines[0].get_xydata().tolist() == [[1, 4], [2, 3]]


def test_unattended_a_failed_job_fails_the_cell(capsys):
    job = course.submit("#!/bin/bash\necho oops; pyhton\n")
    course.watch(job, may_fail=True)
    assert "oops" in (said := capsys.readouterr().out)
    assert "A command was not found [command-not-found]" in said
    with pytest.raises(CourseError, match="ended as FAILED"):
        course.watch(job)


def test_under_plain_papermill_widgets_are_text():
    cells = (
        "import course; course.check('01.partition', 'gpu-old'); course.check('01.partition', ...)",
        "course.progress()",
        "course.watch(course.submit('#!/bin/bash\\nsleep 1; echo finished'))",
    )
    book = notebook(*cells)
    book.metadata.language_info = {"name": "python"}
    notebooks.write(book, Path("in.ipynb"))
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    subprocess.run([sys.executable, "-m", "papermill", "-k", "python3", "in.ipynb", "out.ipynb"], check=True)
    _, progress, panel = map(printed, notebooks.read(Path("out.ipynb")).cells)
    assert "1 of 7, next is 01.where" in progress
    assert "COMPLETED" in panel
    assert panel.endswith("finished\n")
    assert "widget-view" not in Path("out.ipynb").read_text()
