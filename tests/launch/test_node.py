"""`course doctor --job`. There is no GPU here, so what a GPU node would report is written out, not recorded."""

import json
import os
from pathlib import Path

import pytest

from course import sites
from course.doctor import disk, node
from course.sites import Python, Storage
from tests.lessons.rendered import CURRICULUM
from tests.support import course, put_on_path

V100 = {"placeholders": False, "nvidia": ["535.104.05, Tesla V100-SXM2-32GB"]}
CU130 = {"version": "2.13.0", "cuda": "13.0", "rocm": None}
NO_CODE = {"gpu": "GPU", "error": "no kernel image is available", "built_for": [75, 80, 90]}


def examine(**changes):
    return {
        found.name: found
        for found in node.examine(sites.load("practice").model_copy(update=changes), CURRICULUM.needs, print)
    }


@pytest.mark.slow
def test_both_frameworks_compute_in_a_real_job(cluster, store, workspace):
    done = course("doctor", "--job", "--json")
    found = {finding["name"]: finding for finding in json.loads(done.stdout)}
    assert {name: f["status"] for name, f in found.items() if f["status"] != "ok"} == {"driver": "note"}
    of_node = {"job", "python", "driver", "torch", "tensorflow", "cache", "scratch", "quota", "home"}
    assert set(found) == of_node | {"finetune", "pretrain", "sentiment"}
    assert not list(workspace.root.glob("doctor-*"))
    assert "ran on node" in found["job"]["detail"]
    assert all("computed on the CPU" in found[name]["detail"] for name in ("torch", "tensorflow"))
    assert done.returncode == 0


def test_each_fault_of_a_node_is_named_and_hides_no_other(cluster, tmp_path):
    Path("torch.py").write_text("import os; print('illegal instruction', flush=True); os._exit(132)")
    Path("taken").touch()
    os.environ["COURSE_CACHE"] = str(tmp_path / "empty")
    found = examine(tensorflow=Python(setup=("module load absent",)), storage=Storage(scratch=f"{tmp_path}/taken/x"))
    lacking = {name: finding for name, finding in found.items() if finding.status == "missing"}
    assert set(lacking) == {"torch", "tensorflow", "cache", "scratch"}
    assert "illegal instruction" in lacking["torch"].detail
    assert "absent" in lacking["tensorflow"].detail
    assert all(finding.fix for finding in lacking.values())


@pytest.mark.slow
def test_a_python_in_which_a_workload_would_crash_is_not_ok(cluster, store):
    Path("transformers.py").write_text("import regex_of_another_age")
    Path("tensorflow.py").write_text("raise SystemExit('not this time')")
    found = examine(python=Python(setup=("true",)))
    assert [found[name].status for name in ("torch", "finetune", "pretrain", "sentiment")] == [
        "ok",
        "missing",
        "missing",
        "note",
    ]
    assert "pip install regex_of_another_age" in found["finetune"].fix


def test_a_wrong_profile_is_reported(cluster):
    assert "no-such-container" in examine(python=Python(launcher="no-such-container"))["python"].detail
    partitions = {"absent": sites.load("practice").partitions["gpu"]}
    assert "partition" in examine(partition="absent", partitions=partitions)["job"].detail


@pytest.mark.parametrize(
    ("name", "seen", "where", "fix"),
    [
        ("torch", CU130 | {"result": 512}, V100, "needs driver 580"),
        ("torch", CU130 | {"result": 512, "cuda": None}, V100, "no CUDA support"),
        ("torch", CU130 | {"result": 512}, {"placeholders": False, "amd": True}, "no ROCm support"),
        ("torch", CU130 | {"result": 512}, {"placeholders": False}, "driver first"),
        ("torch", CU130 | NO_CODE | {"capability": [7, 0]}, V100, "cu126"),
        ("torch", CU130 | NO_CODE | {"capability": [12, 0]}, V100, "cu130"),
        ("torch", CU130 | {"gpu": "GPU", "result": 0}, V100, "do not match"),
        ("torch", {"error": "No module named 'torch'"}, V100, "`torch` extra"),
        ("tensorflow", CU130 | {"cuda": True, "result": 512}, V100, "and-cuda"),
    ],
)
def test_a_framework_that_cannot_use_the_gpu_gets_its_own_fix(name, seen, where, fix):
    found = node.framework(name, seen, where)
    assert found.status == "missing"
    assert fix in found.fix


def test_a_container_without_a_driver_is_told_of_its_flag():
    assert "--rocm" in node.driver({"placeholders": False}, sites.load("lumi")).fix
    assert node.driver(V100, sites.load("lumi")).status == "ok"


@pytest.mark.parametrize(
    ("program", "row", "status", "words"),
    [
        ("lfs", "/a/long/name\n  20971520* 20971520 22020096 6d23h  10 100000 110000 -", "missing", "0.0 GB"),
        ("lfs", "/home  1024 20971520 0 -  99990 100000 0 -", "missing", " 10 files"),
        ("quota", "Disk quotas for user a (uid 1000):\n nfs:/home 0 0 3145728 0 5 0 0 0", "ok", "3.0 GB"),
    ],
)
def test_a_quota_counts_although_the_disk_has_room(program, row, status, words, tmp_path):
    for name in ("lfs", "quota"):
        put_on_path(tmp_path / "bin", name, f"echo '{row if name == program else ''}'; exit 1")
    found = disk.free("quota", tmp_path / "not/yet", disk.FOR_RUNS)
    assert found.status == status
    assert words in found.detail
