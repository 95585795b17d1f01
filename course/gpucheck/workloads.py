"""Checks of the PyTorch workloads. They use only each one's command line and the files that it writes."""

import csv
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from course.errors import STOPPED
from course.files import read_records
from course.gpucheck.device import DTYPES
from course.gpucheck.model import Figures, Machine, Skipped, require
from course.memory.sizes import written
from course.workloads.saved import SavedRun

# Each workload's options on a GPU, and on the CPU. On a GPU, the models are GPT-2 and BERT-base.
OPTIONS = {
    "finetune": (
        "--batch 16 --length 256 --steps 40 --rate 3e-4 --held-out 100",
        "--batch 8 --length 64 --steps 10 --rate 3e-3 --held-out 10",
    ),
    "pretrain": (
        "--size full --batch 64 --steps 100 --rate 2e-4 --dropout 0 --held-out 500",
        "--size small --width 64 --layers 1 --batch 16 --short 32 --long 64 --steps 40 --rate 5e-3 --held-out 20",
    ),
    "loop": ("--steps 200", "--steps 30"),
    "classify": ("--steps 200", "--steps 30 --batch 16"),
    "chat": ("--batch 16 --steps 30 --rate 2e-3 --held-out 32", "--batch 8 --steps 6 --rate 2e-2 --held-out 8"),
    "elmo": ("--size workshop --steps 60", "--size small --width 16 --hidden 16 --batch 8 --steps 20 --held-out 5"),
    "generate": ("--tokens 40", "--tokens 8"),
    "footprint": ("--batch 8 --length 512", "--batch 4 --length 64"),
}
SMALL_GPU = "4GB"  # too little for finetune's whole batch
# Two runs that should learn the same may end this far apart, as a share of the fall in the loss.
LOSS_TOLERANCE = 0.25


def finetune(machine: Machine, figures: Figures, variant: str = "plain") -> str:
    return _train(machine, figures, "finetune", variant, *_model(machine))


def pretrain(machine: Machine, figures: Figures, variant: str = "plain") -> str:
    return _train(machine, figures, "pretrain", variant)


def finetune_lora(machine: Machine, figures: Figures) -> str:
    return _train(machine, figures, "finetune", "lora", *_model(machine), "--lora=8", "--rate=2e-3")


def loop(machine: Machine, figures: Figures, variant: str = "plain") -> str:
    return _train(machine, figures, "loop", variant)


def elmo(machine: Machine, figures: Figures, variant: str = "plain") -> str:
    return _train(machine, figures, "elmo", variant)


def chat(machine: Machine, figures: Figures, variant: str = "plain") -> str:
    return _train(machine, figures, "chat", variant, *_model(machine), *(["--shard"] if variant == "torchrun" else []))


def classify(machine: Machine, figures: Figures) -> str:
    _command(machine, figures, "classify", *_data(machine, "classify"), f"--out={machine.folder / 'classify'}")
    figures |= _newest(machine.folder / "classify").record["metrics"]
    require(figures["accuracy"] > 0.9, f"Only {figures['accuracy']:.0%} of the held-out images got the right label.")
    return f"{figures['accuracy']:.0%} right, {figures['examples_per_second']:,} images/s"


def finetune_small_gpu(machine: Machine, figures: Figures) -> str:
    """After running out of memory, finetune must split its batch and learn the same."""

    def small_cpu(module: torch.nn.Module, inputs: Any) -> None:  # a CPU has no limit to set
        if not machine.gpu and inputs and len(inputs[0]) > 4:
            raise torch.OutOfMemoryError

    with torch.nn.modules.module.register_module_forward_pre_hook(small_cpu):
        summary = _train(machine, figures, "finetune", "small-gpu", *_model(machine), f"--gpu-memory={SMALL_GPU}")
    require("pass_rows" in figures, f"The whole batch ran at once in {SMALL_GPU}, so the limit had no effect.")
    return f"{summary}, in passes of {figures['pass_rows']} rows"


def finetune_stop(machine: Machine, figures: Figures) -> str:
    """Slurm's warning of the time limit comes once the first loss has been logged."""
    out = machine.folder / "finetune-resumed"

    def warn(*_: object) -> None:
        if any("loss" in row for path in out.glob("*/metrics.jsonl") for row in read_records(path)):
            signal.raise_signal(signal.SIGUSR1)

    with register_optimizer_step_post_hook(warn):
        options = (*_data(machine, "finetune"), *_model(machine), f"--out={out}")
        _command(machine, figures, "finetune", *options, status=STOPPED)
    saved = [path.name for path in _newest(out).folder.glob("checkpoint-*")]
    require(saved, "It stopped without a checkpoint.")
    return f"saved {saved[0]}"


def finetune_resume(machine: Machine, figures: Figures) -> str:
    stopped = _newest(machine.folder / "finetune-resumed").folder
    summary = _train(machine, figures, "finetune", "resumed", *_model(machine), f"--resume={stopped}")
    require(figures.get("resumed_at"), "It started again from the beginning.")
    return summary


def generate(machine: Machine, figures: Figures, variant: str = "plain") -> str:
    precision, run = _precision(machine, variant), _newest(machine.folder / "finetune-plain")
    prompts = machine.folder / "prompts.jsonl"
    for name, temperature in (("greedy", 0), ("sampled", 1)):
        out = machine.folder / f"{variant}-{name}.csv"
        options = (f"--run={run.folder}", f"--data={prompts}", f"--out={out}", f"--temperature={temperature}")
        _command(machine, figures, "generate", *options, precision=precision)
        with out.open(encoding="utf-8-sig", newline="") as file:
            texts = [row["continuation"] for row in csv.DictReader(file)]
        figures[name] = {"rows": len(texts), "with_text": sum(bool(text.strip()) for text in texts)}
        require(len(texts) == len(read_records(prompts)), f"Only {len(texts)} prompts were continued.")
        # Logits that are not numbers choose token 0, which ends a text.
        require(figures[name]["with_text"] > len(texts) / 2, f"Most {name} continuations are empty.")
    return f"{len(texts)} prompts in {precision}"


def footprint(machine: Machine, figures: Figures) -> str:
    out = machine.folder / "footprint"
    _command(machine, figures, "footprint", *_model(machine), f"--out={out}")
    record = _newest(out).record
    seconds = figures["step_seconds"] = record["metrics"]["step_seconds"]
    peaks = figures["peak_bytes"] = {name: record["reports"][name]["peak_bytes"] for name in seconds}
    require("no fix" in peaks, "The step with no fix was predicted, and not measured.")
    for fix in ("accumulation", "checkpointing", "LoRA"):
        require(fix in peaks and peaks[fix] < peaks["no fix"], f"With {fix}, the peak was no lower.")
    return f"{len(peaks)} peaks, from {written(min(peaks.values()))} to {written(max(peaks.values()))}"


def _train(machine: Machine, figures: Figures, workload: str, variant: str, *options: str) -> str:
    """The model must learn. Every variant but LoRA must learn about as much as the plain run did."""
    precision, out = _precision(machine, variant), machine.folder / f"{workload}-{variant}"
    _command(machine, figures, workload, *_data(machine, workload), f"--out={out}", *options, precision=precision)
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) != "0":
        return ""
    run = _newest(out)
    record = run.record
    figures |= {name: record[name] for name in ("precision", "world_size", "pass_rows", "resumed_at") if name in record}
    figures |= record["metrics"] | {"gpu_busy_percent": [sample["gpu"] for sample in run.usage]}
    require(record["status"] == "completed", f"The run's status is {record['status']}.")
    require(record["precision"] == precision, f"The run was in {record['precision']}, and should be in {precision}.")
    ranks = machine.ranks if variant in ("torchrun", "srun") else 1
    require(len(record["ranks"]) == ranks, f"{len(record['ranks'])} of {ranks} ranks took part.")
    require(len({rank["weights"] for rank in record["ranks"]}) == 1, "The ranks ended with different weights.")
    before, after = figures["eval_loss_before"], figures["eval_loss_after"]
    require(after < before, f"The held-out loss went from {before:.3f} to {after:.3f}.")
    if variant not in ("plain", "lora"):
        plain = _newest(machine.folder / f"{workload}-plain").record["metrics"]["eval_loss_after"]
        close = abs(after - plain) <= LOSS_TOLERANCE * (before - plain)
        require(close, f"The held-out loss ended at {after:.3f}, and at {plain:.3f} in the check {workload}.")
    if variant != "plain":
        shutil.rmtree(run.folder / "model")  # to save disk space
    unit = "examples" if workload == "loop" else "tokens"
    return f"{precision}, loss {before:.2f} to {after:.2f}, {figures[f'{unit}_per_second']:,} {unit}/s"


def _command(
    machine: Machine, figures: Figures, workload: str, *options: str, precision: str | None = None, status: int = 0
) -> None:
    """Run `python -m course.workloads.WORKLOAD` in this process, where its layers and its memory can be seen."""
    wanted, seen = (machine.device, DTYPES[precision or machine.precision]), set()

    def note(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if type(output) is torch.Tensor:  # not the fake tensors with which footprint predicts
            seen.add((output.device.type, output.dtype))
        if wanted in seen:
            hook.remove()

    sys.argv = [workload, *OPTIONS[workload][0 if machine.gpu else 1].split(), *options]
    ended: object = 0
    with torch.nn.modules.module.register_module_forward_hook(note) as hook:
        try:
            runpy.run_module(f"course.workloads.{workload}", run_name="__main__", alter_sys=True)
        except SystemExit as exit:
            ended = exit.code or 0
    require(ended == status, f"{workload} ended with exit status {ended}, and should end with {status}.")
    require(wanted in seen, f"No layer computed on {wanted[0]} in {wanted[1]}.")
    if machine.gpu and workload != "footprint":  # which resets the peak
        figures["peak_bytes"] = torch.cuda.max_memory_allocated()
        figures["reserved_bytes"] = torch.cuda.max_memory_reserved()


def _precision(machine: Machine, variant: str) -> str:
    """For the variant fp16, make this process's GPU look like one from before bf16."""
    if variant != "fp16":
        return machine.precision
    if machine.precision != "bf16":
        raise Skipped(f"On this device, every workload runs in {machine.precision}.")
    mock.patch.object(torch.cuda, "is_bf16_supported", return_value=False).start()
    return "fp16"


def _data(machine: Machine, workload: str) -> list[str]:
    name = {"chat": "chats.jsonl", "classify": "images"}.get(workload, "texts.jsonl")
    return [] if workload == "loop" else [f"--data={machine.folder / name}"]


def _model(machine: Machine) -> list[str]:
    return [f"--model={machine.folder / 'gpt2'}"]


def _newest(out: Path) -> SavedRun:
    return SavedRun(max(out.glob("*/run.json"), key=lambda path: path.stat().st_mtime_ns).parent)
