"""A plain PyTorch training loop to make your own. Change `make_model`, `make_data` and `loss_of`.

    python -m course.workloads.loop --out runs
    torchrun --standalone --nproc-per-node=4 -m course.workloads.loop --out runs

As it is, it learns which of three spirals a point belongs to.
It writes OUT/loop-JOBID/, with model/weights.pt, run.json, metrics.jsonl and usage.jsonl.
At SIGUSR1 or SIGTERM it saves a checkpoint and exits with 75. A requeued job continues from there.
"""

import argparse
import math
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset, random_split

from course.workloads import runs
from course.workloads.ranks import Learner, Ranks, launch
from course.workloads.runs import Run, between


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = runs.parser(__doc__)
    parser.add_argument("--data", type=Path, help="a file or folder for your own make_data to read")
    parser.add_argument("--batch", type=between(1), default=96, help="examples in a step, over all ranks")
    parser.add_argument("--steps", type=between(1), default=600)
    parser.add_argument("--rate", type=between(0.0), default=0.01, help="the peak learning rate")
    parser.add_argument("--workers", type=between(0), default=0, help="processes that load the next batches")
    return parser.parse_args(argv)


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3))


def make_data(path: Path | None) -> Any:
    """A Dataset in which each example is an input and its target."""
    runs.require(path is None, "make_data does not read --data yet. Change that function so that it reads your data.")
    spiral, radius = torch.randint(3, (6000,)), torch.rand(6000)
    angle = 8 * radius + 2 * math.pi * spiral / 3 + 0.3 * torch.randn(6000)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), spiral)


def loss_of(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The mean loss of a batch."""
    return nn.functional.cross_entropy(outputs, targets)


@torch.no_grad()
def evaluate(model: nn.Module, examples: Any, batch: int, device: torch.device) -> float:
    model.eval()
    total = 0.0
    for inputs, targets in DataLoader(examples, batch):
        total += len(targets) * loss_of(model(inputs.to(device)), targets.to(device)).item()
    model.train()
    return total / len(examples)


def keep_working(worker: int) -> None:
    """Slurm sends SIGTERM to every process of a job. A loader worker that died then would spoil the checkpoint."""
    signal.signal(signal.SIGTERM, lambda *_: threading.Timer(10, os._exit, [0]).start())


def train(args: argparse.Namespace, ranks: Ranks, run: Run) -> None:
    train_set, held_out = random_split(make_data(args.data), [0.9, 0.1])
    model = make_model().to(ranks.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    learner = Learner(args, ranks, run, model, optimizer)
    scaler = learner.scaler  # in fp16 it keeps small gradients from becoming zero. Otherwise it does nothing
    parallel = DistributedDataParallel(model) if ranks.size > 1 else model  # it averages the ranks' gradients
    rows = (learner.rows(step, len(train_set)).tolist() for step in range(learner.first_step, args.steps + 1))
    options: dict[str, Any] = {"num_workers": args.workers, "worker_init_fn": keep_working, "pin_memory": ranks.gpu}
    batches = iter(DataLoader(train_set, batch_sampler=rows, **options))

    if not run.checkpoint:
        run.report(0, eval_loss=(before := evaluate(model, held_out, args.batch, ranks.device)))
        run.update(metrics={"eval_loss_before": before})
    for _ in learner.steps(args.steps):  # it resumes, sets the learning rate, reports the loss and saves checkpoints
        inputs, targets = (tensor.to(ranks.device, non_blocking=True) for tensor in next(batches))
        with torch.autocast(ranks.device.type, ranks.dtype, enabled=ranks.gpu):  # mixed precision
            loss = loss_of(parallel(inputs), targets) * len(targets) / args.batch  # this rank's part of the mean
        scaler.scale(loss * ranks.size).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        learner.loss = loss.item()

    def save(folder: Path) -> None:
        torch.save({name: value.cpu() for name, value in model.state_dict().items()}, folder / "weights.pt")

    run.report(args.steps, eval_loss=(after := evaluate(model, held_out, args.batch, ranks.device)))
    learner.finish(save, eval_loss_after=after, examples_per_second=learner.speed(args.batch))


def main(argv: list[str] | None = None) -> int:
    return runs.exit_status(lambda: launch("loop", parse_arguments(argv), train))


if __name__ == "__main__":
    sys.exit(main())
