"""Each kind of check fails when what it checks is broken, and the settings for a GPU are valid."""

import os
import sys
from contextlib import nullcontext
from importlib import import_module

import pytest
import torch

import course.memory
from course.gpucheck import device, inputs, kernels, memory, workloads
from course.gpucheck.model import Failed, Machine, Skipped
from course.memory.sizes import to_bytes
from course.software import optional


@pytest.fixture
def cpu(tmp_path):
    os.environ["COURSE_PLACEHOLDER_GPUS"] = "1"
    return Machine(False, tmp_path)


def test_wrong_arithmetic_fails(cpu, monkeypatch):
    real = device.functional.scaled_dot_product_attention

    def forgets_the_mask(query, key, value, is_causal):
        return real(query, key, value, is_causal=query.dtype == torch.float64)

    monkeypatch.setattr(device.functional, "scaled_dot_product_attention", forgets_the_mask)
    with pytest.raises(Failed, match="attention is wrong"):
        device.arithmetic(cpu, {}, "bf16")


def test_a_cap_that_does_nothing_fails(cpu, monkeypatch):
    monkeypatch.setattr(course.memory, "measure", lambda model, budget: nullcontext())
    with pytest.raises(Failed, match="ran under that budget"):
        memory.cap(cpu, {})


def test_a_wrong_prediction_fails_and_keeps_its_figures(cpu, monkeypatch):
    monkeypatch.setattr(course.memory, "predict", lambda *_: course.memory.Report(peak_bytes=1 << 30))
    with pytest.raises(Failed, match=r"1\.00 GiB was predicted"):
        memory.peaks(cpu, figures := {}, "llama")
    assert [found["predicted_bytes"] for found in figures.values()] == [1 << 30]


def test_a_workload_fails_if_it_learns_nothing_or_is_not_on_the_gpu(cpu, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    inputs.make(cpu, {})
    on_cpu = workloads.OPTIONS["pretrain"][1] + " --steps 2 --rate 0"
    monkeypatch.setitem(workloads.OPTIONS, "pretrain", (on_cpu, on_cpu))
    with pytest.raises(Failed, match="held-out loss went"):
        workloads.pretrain(cpu, {})
    with pytest.raises(Failed, match=r"No layer computed on cuda in torch\.bfloat16"):
        workloads.pretrain(Machine(True, cpu.folder, {"bf16": True}), {})


def test_nvcc_builds_the_kernels_and_they_fail_without_a_gpu(tmp_path, capfd):
    nvcc, machine = optional.require("nvcc"), Machine(True, tmp_path, {"rocm": None})
    os.environ |= {"PATH": str(tmp_path), "CUDA_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    with pytest.raises(Skipped, match="no nvcc"):
        kernels.benchmark(machine, {})
    os.environ |= {"PATH": f"{nvcc.parent}:/usr/bin:/bin", "NVCC_CCBIN": str(nvcc.with_name("g++"))}
    with pytest.raises(Failed, match="add ended with exit status 1"):
        kernels.benchmark(machine, figures := {})
    assert figures["version"] == "12.9"
    assert "CUDA error while looking for a GPU" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["finetune", "pretrain", "loop", "chat", "elmo"])
def test_the_batches_for_a_gpu_can_be_shared_by_eight_ranks(name):
    options = [*workloads.OPTIONS[name][0].split(), "--data=texts", "--out=runs"]
    assert import_module(f"course.workloads.{name}").parse_arguments(options).batch % 8 == 0


def test_the_small_gpu_is_too_small_for_a_whole_batch():
    config = inputs.config("gpt2", True)
    whole, row = (course.memory.predict(config, course.memory.Setup(n, 256, "bf16"), "cuda") for n in (16, 1))
    assert 1.2 * row.peak_bytes < to_bytes(workloads.SMALL_GPU) < 0.8 * whole.peak_bytes
