"""`loop` and `classify` beside the same model under the Trainer, MNIST from start to end, and a large folder's memory.

Each pair has the same examples, batch, steps, optimizer, threads and allocator. The clocks cover the steps, with the
loading of their batches.
"""

import contextlib
import io
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from course.assets.store import Store
from course.workloads import classify, loop, saved, tune_process

ROUNDS = 3


class WithLoss(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: list[torch.Tensor], labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.nn.functional.cross_entropy(classify.logits_of(self.model, *inputs), labels)}


def under_trainer(model: Any, examples: Any, collate: Any, record: dict[str, Any], folder: Path) -> float:
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=record["settings"]["batch"],
        max_steps=record["steps"],
        learning_rate=record.get("rate") or record["settings"]["rate"],
        save_strategy="no",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    return transformers.Trainer(WithLoss(model), settings, collate, examples).train().metrics["train_runtime"]


def loop_baseline(words: list[str], record: dict[str, Any], folder: Path) -> float:
    def collate(rows: list[Any]) -> dict[str, Any]:
        inputs, labels = torch.utils.data.default_collate(rows)
        return {"inputs": [inputs], "labels": labels}

    return under_trainer(loop.make_model(), loop.make_data(None), collate, record, folder)


def classify_baseline(words: list[str], record: dict[str, Any], folder: Path) -> float:
    args, labels = classify.parse_arguments(words), record["labels"]
    model, _, encode = classify.load(record["model"], labels, record["pixels"], args.length)

    def collate(rows: list[Any]) -> dict[str, Any]:
        return {"inputs": encode([x for x, _ in rows]), "labels": torch.tensor([labels.index(y) for _, y in rows])}

    return under_trainer(model, classify.read_examples(args)[0], collate, record, folder)


def compare(title: str, workload: Any, words: list[str], baseline: Callable[..., float], folder: Path) -> None:
    pairs, name = [], workload.__name__.rpartition(".")[2]
    for _ in range(ROUNDS):  # in turns, so that a slow spell of the machine falls on both
        with contextlib.redirect_stdout(io.StringIO()):
            assert workload.main([*words, f"--out={folder}"]) == 0
            record = saved.find(folder, [name], "latest").record
            pairs.append((record["metrics"]["train_seconds"], baseline(words, record, folder / "trainer")))
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(f"{title:<16}{ours:>7.2f} s, and {theirs:>6.2f} s under the Trainer: {theirs / ours:.2f}x; target 1x")


def as_program(folder: Path, *words: str) -> tuple[float, float, dict[str, Any]]:
    """Seconds from start to end, the peak of memory in MB, and the run's metrics."""
    command = [sys.executable, "-m", "course.workloads.classify", f"--out={folder}", *words]
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds = time.perf_counter() - began
    assert status == 0
    return seconds, usage.ru_maxrss / 1024, saved.find(folder, ["classify"], "latest").record["metrics"]


def main(folder: Path) -> None:
    (store := Store.at(None)).fetch("small")
    digits = f"--data={store.fetch_digits()}"
    for seed in range(ROUNDS):
        seconds, _, metrics = as_program(folder, digits, f"--seed={seed}")
        print(f"MNIST, seed {seed}: {metrics['accuracy']:.1%} in {seconds:.1f} s; target 97% in 15 s", flush=True)
    for count in (4000, 16_000):
        for number in range(count):
            (label := folder / f"photos-{count}" / str(number % 2)).mkdir(parents=True, exist_ok=True)
            Image.frombytes("RGB", (8, 8), os.urandom(192)).resize((128, 96)).save(label / f"{number}.jpg")
        _, peak, _ = as_program(folder, f"--data={label.parent}", "--model=small", f"--steps={count // 40}")
        print(f"one pass over {count:>6,} images: {peak:.0f} MB at the peak", flush=True)

    rows = map(json.loads, random.Random(0).sample(store.reviews.read_text().splitlines(), 400))
    short = (row | {"text": " ".join(row["text"].split()[:30])} for row in rows)
    (folder / "short.jsonl").write_text("\n".join(map(json.dumps, short)))
    compare("loop", loop, [], loop_baseline, folder)
    compare("classify images", classify, [digits], classify_baseline, folder)
    compare("classify texts", classify, [f"--data={folder / 'short.jsonl'}", "--steps=10"], classify_baseline, folder)


if __name__ == "__main__":
    tune_process()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
