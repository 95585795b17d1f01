"""Lesson 11's whole program, and the limits of the checks that imitate a GPU."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from course import sites
from course.authoring import cuda
from course.authoring.answers import edited
from course.lessons.render import render
from course.practice import gpus
from course.software import optional
from tests.lessons.rendered import bound, evaluate, find_lesson

PRACTICE = sites.load("practice")
GRIDS = ["one thread", "one block", "16 blocks", "full grid", "full grid, with copies"]


def program():
    scope = {}
    for cell in render(find_lesson("11"), PRACTICE, solved=True).cells:
        if cell.id.startswith("answer-") or cell.id == "benchmark":
            exec(cell.source, scope)
    return "".join(scope[name] for name in ("must_code", "add_kernel", "stride_kernel", "host_code", "benchmark"))


def rates(printed):
    return {name: float(rate) for name, rate in re.findall(r"(?m)^(.+?) +([\d.]+) GB/s$", printed)}


def test_the_benchmark_tests_the_sums_and_times_every_grid():
    one_gpu = "cudaError_t cudaGetDeviceCount(int *count) { *count = 1; return cudaSuccess; }"
    (ran,) = cuda.run_on_cpu(edited(program(), "50000001", "5001"), one_gpu, "", ("",))
    assert (ran.status, list(rates(ran.stdout))) == (0, GRIDS)
    assert "all 5001 sums are right" in ran.stdout


@pytest.mark.gpu
def test_on_a_gpu_the_full_grid_has_far_more_bandwidth_than_one_thread():
    if not (real := gpus.detect()) or real.vendor != "nvidia":
        pytest.skip("no NVIDIA GPU")
    nvcc = optional.require("nvcc")
    Path("add.cu").write_text("#include <stdio.h>\n#include <stdlib.h>\n" + program())
    subprocess.run([nvcc, "-ccbin", nvcc.with_name("g++"), "-O2", "-arch=native", "-o", "add", "add.cu"], check=True)
    measured = rates(subprocess.check_output(["./add"], text=True))
    assert list(measured) == GRIDS
    assert measured["full grid"] > 50 * measured["one thread"] > 0


def test_endless_and_oversized_code_is_refused(monkeypatch):
    monkeypatch.setattr(cuda, "CPU_SECONDS", 1)
    endless = edited(bound("11.stride_kernel", PRACTICE, solved=True), "i += stride", "i + stride")
    assert "never ends" in evaluate("11.stride_kernel", endless, PRACTICE).message
    assert "at most 20,000" in evaluate("11.add_kernel", " " * 20_001, PRACTICE).message


def test_without_nvcc_only_the_options_go_unchecked(tmp_path):
    os.environ["COURSE_PROGRAMS"] = str(tmp_path)
    cuda.run_on_cpu.cache_clear()
    verdicts = {id: evaluate(id, bound(id, PRACTICE, True), PRACTICE) for id in find_lesson("11").exercises}
    assert "course install nvcc" in verdicts.pop("11.arch_flags").message
    assert {verdict.status for verdict in verdicts.values()} == {"passed"}
    os.environ["PATH"] = str(tmp_path)
    assert evaluate("11.add_kernel", "// no compiler", PRACTICE).status == "ungraded"
