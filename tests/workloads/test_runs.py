import argparse
import os
from pathlib import Path

import pytest

from course.workloads import runs
from course.workloads.saved import SavedRun
from tests.support import eventually


def begin(**options):
    return runs.Run("w", argparse.Namespace(out=Path("runs"), seed=0, **options))


def test_after_a_requeue_each_run_of_a_job_gets_its_own_folder_again():
    os.environ["SLURM_JOB_ID"] = "5"
    assert [begin(name=name).folder.name for name in "aba"] == ["w-5", "w-5.2", "w-5.3"]
    os.environ["SLURM_RESTART_COUNT"] = "1"
    assert [begin(name=name).folder.name for name in "bcaaa"] == ["w-5.2", "w-5.4", "w-5", "w-5.3", "w-5.5"]
    assert (
        [begin(name=n).folder.name for n in range(5)][-1] == SavedRun.of_job(Path("runs"), "5").folder.name == "w-5.10"
    )
    assert SavedRun.of_job(Path("runs"), "55") is None


def test_a_granted_gpu_that_the_framework_cannot_use_stops_the_job():
    os.environ["SLURM_JOB_GPUS"] = "0"
    with pytest.raises(runs.Problem, match="torch cannot use it"):
        runs.use_gpu("torch", None)


def test_torchruns_ranks_divide_their_tasks_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    os.environ |= {"SLURM_CPUS_PER_TASK": "21", "LOCAL_WORLD_SIZE": "3"}
    assert runs.cores() == 21
    os.environ["TORCHELASTIC_RUN_ID"] = "x"
    assert runs.cores() == 7


def test_usage_has_what_the_gpus_driver_reports():
    Path("gpu_busy_percent").write_text("83\n")
    with (run := begin()).recording("./gpu_busy_percent"):
        (first, *_) = eventually(lambda: SavedRun(run.folder).usage)
    assert first["gpu"] == 83
    assert first["cpu"] >= 0


@pytest.mark.parametrize("value", ["0", "1.5", "nan", "inf", "11"])
def test_a_number_out_of_its_range_is_refused(value):
    with pytest.raises((argparse.ArgumentTypeError, ValueError)):
        runs.between(1, 10)(value)
