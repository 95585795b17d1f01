"""The data that workers use, and how they are told of each other. Lesson 10's rehearsal does the training."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from course.workloads.runs import Problem


def described(workers, **slurm):
    from course.workloads.mirrored import describe_cluster

    os.environ |= {f"SLURM_{name.upper()}": str(value) for name, value in slurm.items()}
    return describe_cluster(workers)


def test_workers_agree_on_their_addresses_and_share_none_with_the_next_job():
    first, second, next_job = (
        described(["localhost"] * 2, job_id=job, step_num_tasks=2, procid=task)
        for job, task in ((7, 0), (7, 1), (8, 0))
    )
    assert first["cluster"] == second["cluster"]
    assert (first["task"]["index"], second["task"]["index"]) == (0, 1)
    assert len({*first["cluster"]["worker"], *next_job["cluster"]["worker"]}) == 4


def test_without_a_size_all_texts_are_used():
    from course.workloads import mirrored, sentiment

    Path("a.csv").write_text("text,label\n" + "".join(f"film {n},{n % 2}\n" for n in range(6000)))
    for workload, small in ((sentiment, 5000), (mirrored, 2500)):
        for size, count in (([], 6000), (["--size=small"], small)):
            train, held_out, _ = sentiment.read_examples(workload.parse_arguments(["--data=a.csv", "--out=-", *size]))
            assert len(train) + len(held_out) == count


REPLICAS_APART = """
import sys
from course.workloads import mirrored

words = ["--data=a.csv", "--out=runs", "--cpu-replicas=2", "--batch=8"]
mirrored.fingerprints = lambda strategy, network: ["a" * 12, "b" * 12]
sys.exit(mirrored.main(words))
"""


@pytest.mark.slow
def test_it_takes_steps_for_all_of_the_data_and_fails_if_its_replicas_differ():
    Path("a.csv").write_text("text,label\n" + "".join(f"film {n},{n % 2}\n" for n in range(350)))
    done = subprocess.run([sys.executable, "-c", REPLICAS_APART], capture_output=True, text=True)
    assert "step   70  loss" in done.stdout, done.stderr
    assert (done.returncode, "different weights" in done.stderr) == (2, True)
    assert not list(Path("runs").glob("*/model.keras"))


@pytest.mark.parametrize(("workers", "tasks"), [(2, 1), (0, 2), (2, 8)])
def test_tasks_that_would_wait_for_ever_or_train_alone_are_refused(workers, tasks):
    with pytest.raises(Problem, match=f"{tasks} task.* names {workers} node"):
        described(["localhost"] * workers, step_num_tasks=tasks, procid=0)
