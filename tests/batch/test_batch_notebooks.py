"""The notebooks of notebooks/batch/, as jobs."""

import csv
import json
import re
from pathlib import Path

import pytest

from course.runner import notebooks, results
from course.slurm.job import Job
from course.slurm.submission import sbatch
from course.workloads.saved import SavedRun
from tests.support import course, eventually
from tests.workloads.conftest import arguments  # noqa: F401  (a tiny model and its data)

pytestmark = pytest.mark.slow


def start(slurm, name, *options, **parameters):
    pairs = (word for name, value in parameters.items() for word in ("-p", name, str(value)))
    return Job(slurm, sbatch(slurm, "-c1", *options, "slurm/notebook.sbatch", f"notebooks/batch/{name}.ipynb", *pairs))


@pytest.fixture(autouse=True)
def project():
    """A researcher's own folder, which is no workspace."""
    assert course("wrappers", ".").returncode == 0


def preempt(slurm):
    sbatch(slurm, "--wait", "--partition=short", "--nodes=2", "--exclusive", "--wrap=true")


@pytest.mark.usefixtures("arguments")
def test_fine_tuning_and_then_generation_are_stopped_resume_and_complete(slurm):
    tiny = {"data": "data.jsonl", "model": "model", "length": 16, "rate": 0.005, "steps": 900}
    job = start(slurm, "finetune", "--partition=preempt", **tiny)
    eventually(lambda: re.search(r"step +\d+  loss", job.tail()) or job.poll().ended, 240)
    preempt(slurm)
    assert job.wait(300).state == "COMPLETED", job.tail()

    run = SavedRun(Path(f"runs/finetune-{job.id}"))
    (step,) = run.record["resumed_at"]
    assert 0 < step < 900
    assert re.search(rf"(?s)PREEMPTION.*step +{step}  checkpoint saved.*starts again", job.log.read_text())
    assert [row["step"] for row in run.metrics if "loss" in row] == list(range(30, 901, 30))
    assert results.read(Path(f"executed/stopped/finetune-{job.id}.1.ipynb"))["status"] == "stopped"
    metrics = results.read(executed := Path(f"executed/finetune-{job.id}.ipynb"))["metrics"]
    assert metrics["eval_loss_after"] < 0.7 * metrics["eval_loss_before"]
    assert "image/png" in next(cell for cell in notebooks.read(executed).cells if cell.id == "plot").outputs[0].data

    job = start(slurm, "inference", workload="finetune", run=job.id, data="data.jsonl", batch=1)
    part = Path(f"runs/results/{job.id}.csv.parts/0.part")
    eventually(lambda: (part.exists() and part.stat().st_size) or job.poll().ended, 240)
    slurm.run("scancel", "--batch", "--signal=USR1", job.id)
    assert job.wait(300).state == "COMPLETED", job.tail()
    first, second = map(int, re.findall(r"80 rows, of which (\d+) were done", job.log.read_text()))
    assert first == 0 < second < 80
    written = rows(f"runs/results/{job.id}.csv")
    assert [int(row["row"]) for row in written] == list(range(1, 81))
    assert "film" in written[0]["continuation"]


def rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_a_classifier_is_trained_and_an_array_scores_a_file_with_it(cluster):
    lines = (f"take {n} was {('bad', 'good')[n % 2]},{('no', 'yes')[n % 2]}\n" for n in range(200))
    Path("my texts.csv").write_text("review,label\n" + "".join(lines))
    common = ("-p", "data", "my texts.csv", "-p", "text_column", "review", "--cpus-per-task=1", "--wait", "--json")

    def submit(name, *args):
        done = course("submit", f"notebooks/batch/{name}.ipynb", *args, *common)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    trained = submit("sentiment")
    assert trained["results"][0]["metrics"]["accuracy"] > 0.9
    scored = submit("inference", "-p", "run", trained["job_id"], "-p", "shards", "2", "--sweep", "shard=0,1")
    (path,) = {task["metrics"]["results"] for task in scored["results"]}
    assert sum(row["label"] == ("yes" if "good" in row["text"] else "no") for row in rows(path)) > 180
