"""`make gpu`, as a centre runs it."""

import json
import os
import socket
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from course.gpucheck import report
from course.gpucheck.checks import CHECKS
from tests.support import REPOSITORY, eventually, put_on_path

TOKEN = "hf_" + "MadeUp" * 6
ABSENT = ("pydantic", "typer", "nbformat", "papermill", "tensorflow", "keras", "datasets", "platformdirs")


def make_gpu(arguments="", python=sys.executable):
    out = Path("report.json").absolute()
    command = ["make", "-C", REPOSITORY, "gpu", f"PYTHON={python}", f"ARGS=--out '{out}' {arguments}"]
    return subprocess.run(command, capture_output=True, text=True), json.loads(out.read_text())


def with_status(found, status):
    return {name for name, check in found["checks"].items() if check["status"] == status}


@pytest.mark.slow
def test_every_check_passes_on_the_cpu_with_only_the_frameworks(tmp_path):
    Path("sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    os.environ |= {"PYTHONPATH": str(tmp_path), "HF_HOME": str(tmp_path / "empty cache")}
    os.environ |= {"SLURM_JOB_ID": "7", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4"}  # as under srun
    done, found = make_gpu("--cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert with_status(found, "skipped") == {"finetune-fp16", "generate-fp16", "pretrain-fp16"}
    assert len(with_status(found, "passed")) == len(CHECKS) - 3
    assert (found["device"], found["passed"]) == ("cpu", True)
    figures = {name: check["figures"] for name, check in found["checks"].items()}
    assert figures["finetune-srun"]["world_size"] == figures["collectives"]["ranks"] == 2
    for name, plain in (("finetune-resume", "finetune"), ("pretrain-torchrun", "pretrain")):
        assert figures[name]["eval_loss_after"] == pytest.approx(figures[plain]["eval_loss_after"], abs=1e-3)
    text = Path("report.json").read_text()
    assert not [private for private in ("/tmp", str(REPOSITORY), f'"{socket.gethostname()}"') if private in text]


def test_without_a_gpu_it_says_so_and_fails():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    done, found = make_gpu()
    assert "Nothing was checked. No GPU" in done.stderr
    assert "Error 1" in done.stderr
    assert (found["passed"], with_status(found, "failed"), with_status(found, "passed")) == (False, {"hardware"}, set())


def test_each_check_names_the_packages_that_it_lacks(tmp_path):
    venv.create(bare := tmp_path / "bare python", symlinks=True)
    done, found = make_gpu(python=bare / "bin/python")
    assert done.returncode
    assert len(with_status(found, "not run")) == len(CHECKS)
    assert found["checks"]["bf16"]["detail"] == "This Python lacks torch."
    assert "tokenizers, peft." in found["checks"]["finetune-lora"]["detail"]


@pytest.mark.parametrize(
    ("compiler", "detail"),
    [
        (f'echo "$USER: {TOKEN} in $PWD/add.cpp:3" >&2; exit 3', "c++ ended with exit status 3."),
        ("kill -SEGV $PPID", "Its process crashed, with exit status -11."),
        ('echo $$ > "$0.pid"; exec sleep 600', "It did not end in 6 s."),
    ],
    ids=["error", "crash", "hang"],
)
def test_it_goes_on_after_a_failure_and_the_file_stays_anonymous(tmp_path, compiler, detail):
    put_on_path(tmp_path / "bin", "c++", f'[ -e "$0.used" ] && exec /usr/bin/c++ "$@"; touch "$0.used"; {compiler}')
    os.environ |= {"USER": "kari", "PYTHONPATH": str(REPOSITORY)}
    program = """
from course.gpucheck import command, processes
from course.gpucheck.model import Check
processes.PRELOADED.clear()
command.chosen = lambda _: [
    Check(name, "kernels:benchmark", after=after) for name, after in (("a", ()), ("b", ("a",)), ("hardware", ()))
]
raise SystemExit(command.main(["--cpu", "--minutes=0.4"]))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 1
    checks = json.loads(Path("gpu-report.json").read_text())["checks"]
    assert [check["status"] for check in checks.values()] == ["failed", "not run", "passed"]
    assert checks["a"]["detail"] == detail
    if "status 3" in detail:
        assert checks["a"]["log"] == ["<name>: REDACTED in <path>/add.cpp:3"]
    if "did not end" in detail:
        pid = int((tmp_path / "bin/c++.pid").read_text())
        eventually(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)


def test_a_report_that_cannot_be_written_is_refused_before_any_check():
    Path("file").touch()
    command = [sys.executable, "-m", "course.gpucheck", f"--out={Path('file/report.json').absolute()}"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Cannot write" in done.stderr


@given(
    st.sampled_from(['File "{}/x.py", line 3', "outputs: {}", "--out={}", "No such file: '{}'", "({})", "a:{}:b"]),
    st.lists(st.from_regex(r"secret[a-z0-9_.-]{0,5}", fullmatch=True), min_size=1, max_size=4),
)
def test_no_folder_stays_in_a_line(line, folders):
    assert "secret" not in report.anonymous(line.format("/" + "/".join(folders)))


def test_names_and_addresses_go_and_figures_stay():
    os.environ |= {"HOME": "/home/Kari Nordmann", "SLURM_JOB_ACCOUNT": "nn9999k"}
    line = f"{socket.gethostname()}:12 NCCL WARN 10.1.2.3 nn9999k /home/Kari Nordmann/x at 2.5 GB/s"
    assert report.anonymous(line) == "<name>:12 NCCL WARN <address> <name> <path> at 2.5 GB/s"
