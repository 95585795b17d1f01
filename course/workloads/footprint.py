"""Measure the memory and time of a language model's training step, with each of the usual fixes.

    python -m course.workloads.footprint --out runs --size small

It writes OUT/footprint-JOBID/run.json. Weights and tokens are random, since memory does not depend on their values.
"""

import argparse
import gc
import sys
import time
from dataclasses import asdict, replace
from typing import Any

import torch

from course import memory
from course.assets.catalog import LANGUAGE_MODELS
from course.errors import CourseError
from course.memory import configs, steps
from course.memory.sizes import written
from course.workloads import runs
from course.workloads.ranks import Ranks
from course.workloads.runs import Run

SHAPES = {"small": (8, 128), "workshop": (16, 512), "full": (8, 512)}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = runs.parser(__doc__, checkpoints=False)
    parser.add_argument("--size", choices=SHAPES, default="small", help="gives the defaults of what follows")
    parser.add_argument("--model", help="a name on the hub, a folder or a config.json")
    parser.add_argument("--batch", type=int, help="sequences in a step")
    parser.add_argument("--length", type=int, help="tokens in a sequence")
    size = parser.parse_args(argv).size
    parser.set_defaults(model=LANGUAGE_MODELS[size], batch=SHAPES[size][0], length=SHAPES[size][1])
    return parser.parse_args(argv)


def fixes(plain: memory.Setup, half: str) -> dict[str, memory.Setup]:
    one_by_one = replace(plain, batch=1, accumulation=plain.batch)
    return {
        "no fix": plain,
        "one row": replace(plain, batch=1),
        "accumulation": one_by_one,
        "mixed precision": replace(plain, precision=half),
        "checkpointing": replace(plain, checkpointing=True),
        "LoRA": replace(plain, lora=8),
        "LoRA and accumulation": replace(one_by_one, lora=8),
    }


def trial(config: Any, setup: memory.Setup, gpu: bool) -> tuple[memory.Report, float]:
    with torch.device("cuda" if gpu else "cpu"):
        model = configs.auto_class(config).from_config(config, dtype=getattr(torch, setup.weights))
    model, optimizer = steps.prepare(model, setup, gpu)
    # The optimizer has no state before its first step. A GPU also chooses its kernels then.
    steps.step(model, optimizer, setup if gpu else replace(setup, batch=1, seq=2, accumulation=1))
    with memory.measure(model, optimizer) as report:
        began = time.perf_counter()
        steps.step(model, optimizer, setup)
        if gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - began
    return report, seconds


def footprint(args: argparse.Namespace) -> Run:
    gpu = (ranks := Ranks()).gpu
    config, plain = configs.load(args.model), memory.Setup(args.batch, args.length)
    run = Run("footprint", args)
    predictor_device = "cuda" if gpu else "cpu"
    print(f"{args.model}: {plain}\n\n{'':<24}{'peak':>10}{'predicted':>12}  a step takes", flush=True)
    reports, times = {}, {}
    for name, setup in fixes(plain, ranks.precision if gpu else "bf16").items():
        report = predicted = memory.predict(config, setup, predictor_device)
        if not gpu and setup.precision != "fp32":
            note = "(predicted only: most CPUs are very slow in 16 bits)"
        else:
            try:
                report, times[name] = trial(config, setup, gpu)
                note = f"{times[name]:.2f} s"
            except torch.OutOfMemoryError:
                note = "(predicted only: it does not fit this GPU)"
            gc.collect()
        reports[name] = asdict(report)
        print(f"{name:<24}{written(report.peak_bytes):>10}{written(predicted.peak_bytes):>12}  {note}", flush=True)
    run.update(status="completed", reports=reports, metrics={"step_seconds": times})
    return run


def main(argv: list[str] | None = None) -> int:
    try:
        return runs.exit_status(lambda: footprint(parse_arguments(argv)))
    except CourseError as error:  # from course.memory
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
