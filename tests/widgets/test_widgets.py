import html
import os
import re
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
        append_record(run.folder / "metrics.jsonl", {"step": step, "loss": 4 / step})
        eventually(lambda: panel.refresh() and bytes(panel.plot.value) not in images)
        images.add(bytes(panel.plot.value))
    assert training_figure(run).axes[0].lines[0].get_xydata().tolist() == [[1, 4], [2, 2]]
    append_record(run.folder / "metrics.jsonl", {"step": 2, "loss": 3})  # as after a fall back to a checkpoint
    assert training_figure(run).axes[0].lines[0].get_xydata().tolist() == [[1, 4], [2, 3]]


def test_the_panel_gives_a_failure_that_the_exit_status_hides_and_can_show_the_whole_log():
    panel = Panel(course.submit("#!/bin/bash\npyhton train.py\nseq 50\n"))
    panel.follow()
    assert "COMPLETED" in panel.heading.value
    assert "The exit status was 0" in panel.diagnosis.value
    assert "command-not-found" in panel.diagnosis.value
    assert "pyhton" not in panel.log.value
    panel.whole.value = True
    assert "pyhton" in panel.log.value
    (healthy := Panel(course.submit("#!/bin/bash\nseq 50\n", "healthy.sh"))).follow()
    assert not healthy.diagnosis.value


def test_the_panel_says_that_a_job_was_preempted(slurm):
    panel = Panel(job := course.submit("#!/bin/bash\n#SBATCH --partition=preempt --requeue\nsleep 300\n"))
    job.wait(60, until_running=True)
    slurm.run("sbatch", "--partition=short", "--nodes=2", "--exclusive", "--time=1", "--wrap=true")
    eventually(lambda: panel.refresh() and "pre-empted 1 time" in panel.heading.value, 180)


def test_where_a_click_would_wait_behind_a_cell_the_button_says_so():
    panel = Panel(job := course.submit("#!/bin/bash\n#SBATCH --begin=now+1hour\n"))
    (waiting := threading.Thread(target=job.wait)).start()
    eventually(lambda: panel.refresh() and panel.cancel.disabled)
    assert "first interrupt the waiting cell" in panel.heading.value
    job.cancel()
    waiting.join(60)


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
    _, progress, panel = notebooks.read(Path("out.ipynb")).cells
    assert re.search(r"1 of \d, next is 01.where", progress.outputs[0].data["text/plain"])
    panel = printed(panel)
    assert "COMPLETED" in panel
    assert panel.endswith("finished\n")
    assert "widget-view" not in Path("out.ipynb").read_text()
