"""Checks that need only PyTorch: the hardware, arithmetic, communication between ranks, and the usage sampler."""

import argparse
import multiprocessing
import os
import platform
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.cuda import nccl
from torch.nn import functional

from course.files import read_records
from course.gpucheck.model import Failed, Figures, Machine, Skipped, require
from course.workloads import runs
from course.workloads.ranks import Ranks

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Of the error's norm, relative to the exact result's. Each is several times what rounding causes.
TOLERANCES = {"fp32": 1e-3, "bf16": 3e-2, "fp16": 5e-3}


def hardware(machine: Machine, figures: Figures) -> str:
    figures |= {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": runs.cores(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "driver": _driver(),
        "forked": "ForkServer" in type(multiprocessing.current_process()).__name__,
        "gpus": [],
    }
    if not machine.gpu:
        return "the CPU"
    if not (torch.version.cuda or torch.version.hip):
        raise Failed(f"No GPU can be used: torch {torch.__version__} is a CPU build. Name another Python with PYTHON=.")
    require(
        torch.cuda.is_available(),
        f"No GPU was found by torch {torch.__version__}. On a cluster, run this in a job that asks for one.",
    )
    for index in range(torch.cuda.device_count()):
        gpu: Any = torch.cuda.get_device_properties(index)
        architecture = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        figures["gpus"].append({"name": gpu.name, "architecture": architecture, "memory_bytes": gpu.total_memory})
    figures["built_for"] = torch.cuda.get_arch_list()
    figures["bf16"] = torch.cuda.is_bf16_supported(including_emulation=False)
    require(torch.ones(8, device="cuda").sum().item() == 8, "The GPU gave a wrong sum.")
    return f"{len(figures['gpus'])} x {figures['gpus'][0]['name']}, torch {torch.__version__}"


def _driver() -> str | None:
    with suppress(OSError, IndexError, subprocess.SubprocessError):
        if torch.version.hip:
            return Path("/sys/module/amdgpu/version").read_text().strip()
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=20).split()[0]
    return None


def _seconds(machine: Machine, work: Callable[[], object], times: int) -> float:
    """For one call. A first call chooses kernels, so it does not count."""
    for count in (1, times):
        began = time.perf_counter()
        for _ in range(count):
            work()
        if machine.gpu:
            torch.cuda.synchronize()
    return (time.perf_counter() - began) / times


def arithmetic(machine: Machine, figures: Figures, precision: str) -> str:
    """A matrix product and attention, with their gradients, against the CPU's in 64 bits."""
    if machine.gpu and precision == "bf16" and not machine.hardware["bf16"]:
        raise Skipped("This GPU has no bf16.")
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 4, 128, 64).to(DTYPES[precision])

    def results(inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        query, key, value = inputs.requires_grad_()
        attention = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        (gradient,) = torch.autograd.grad(attention.square().sum(), inputs)
        return {"product": query @ key.mT, "attention": attention, "gradient": gradient}

    exact = results(inputs.double())
    figures["errors"] = {
        name: ((found.cpu().double() - exact[name]).norm() / exact[name].norm()).item()
        for name, found in results(inputs.to(machine.device)).items()
    }
    for name, error in figures["errors"].items():
        require(error < TOLERANCES[precision], f"The {name} is wrong by {error:.2%}.")
    width = 8192 if machine.gpu else 128
    matrix = torch.randn(width, width, device=machine.device, dtype=DTYPES[precision])
    figures["tflops"] = 2 * width**3 / _seconds(machine, lambda: matrix @ matrix, 10) / 1e12
    return f"{figures['tflops']:.3g} TFLOP/s"


def collectives(machine: Machine, figures: Figures) -> str:
    """Each kind of message that the workloads send."""
    rank, size = int(os.environ["RANK"]), machine.ranks
    device = torch.device("cuda", rank) if machine.gpu else torch.device("cpu")
    if machine.gpu:
        torch.cuda.set_device(device)
        figures["nccl"] = nccl.version()
    dist.init_process_group("nccl" if machine.gpu else "gloo", device_id=device if machine.gpu else None)
    figures |= {"backend": str(dist.get_backend()), "ranks": size}
    for dtype in (torch.float64, *DTYPES.values()):
        numbers = torch.full((1024,), rank + 1, dtype=dtype, device=device)
        dist.all_reduce(numbers)
        require((numbers == size * (size + 1) // 2).all(), f"all_reduce gave a wrong sum in {dtype}.")
    gathered, sent = [-1] * size, [rank]
    dist.all_gather_object(gathered, rank)
    dist.broadcast_object_list(sent)
    require((gathered, sent) == (list(range(size)), [0]), f"Rank {rank} received {gathered} and {sent}.")

    layer = torch.nn.Linear(1, 1, bias=False, device=device)
    shared = torch.nn.parallel.DistributedDataParallel(layer)
    shared(torch.full((1, 1), rank + 1.0, device=device)).sum().backward()
    gradient = layer.weight.grad
    require(gradient is not None and gradient.item() == (size + 1) / 2, "The gradients were not averaged.")
    summary = f"{figures['backend']}, {size} rank(s)"
    if size > 1:  # one rank sends nothing
        message = torch.zeros(1 << 26 if machine.gpu else 1 << 16, device=device)
        figures["all_reduce_gb_per_second"] = (
            1e-9 * message.nbytes / _seconds(machine, lambda: dist.all_reduce(message), 5)
        )
        summary += f", {figures['all_reduce_gb_per_second']:.3g} GB/s"
    del shared  # if it outlives the group, freeing it can hang
    dist.destroy_process_group()
    return summary


def usage(machine: Machine, figures: Figures) -> str:
    """The sampler must see a device that is kept busy."""
    run = runs.Run("usage", argparse.Namespace(out=machine.folder, seed=0))
    path, wanted = run.folder / "usage.jsonl", 4 if machine.gpu else 1
    width = 4096 if machine.gpu else 128
    matrix, deadline = torch.randn(width, width, device=machine.device), time.monotonic() + 20
    with run.recording(Ranks().gpu_id):
        while len(read_records(path)) < wanted and time.monotonic() < deadline:
            _seconds(machine, lambda: matrix @ matrix, 20)
    figures["samples"] = read_records(path)
    busy = [sample["gpu" if machine.gpu else "cpu"] for sample in figures["samples"]]
    require(busy, "The sampler wrote nothing.")
    require(None not in busy, "The sampler got no reading from nvidia-smi or amdgpu. A MIG slice gives none.")
    require(max(busy) > (50 if machine.gpu else 0), f"The device was kept busy, but the sampler saw {max(busy)}%.")
    return f"{max(busy):.0f}% busy"
