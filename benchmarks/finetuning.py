"""Fine-tuning's real tokens a second, beside a Trainer that pads, and beside the machine's rate of matrix products.

Both make one pass over the same reviews, with the same batch, rate, optimizer, precision, threads and allocator.
"""

import contextlib
import io
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import torch
import transformers

from course.assets.store import Store
from course.workloads import data, finetune, ranks, tune_process

LENGTH, BATCH, STEPS, RATE, HELD_OUT = 256, 4, 16, 1e-4, 24


def padded(reviews: list[list[int]], pad: int) -> datasets.Dataset:
    pieces = [ids[start : start + LENGTH] for ids in reviews for start in range(0, len(ids), LENGTH)]

    def filled(rows: list[list[int]], value: int) -> list[list[int]]:
        return [row + [value] * (LENGTH - len(row)) for row in rows]

    mask = [[1] * len(piece) for piece in pieces]
    columns = {"input_ids": filled(pieces, pad), "labels": filled(pieces, -100), "attention_mask": filled(mask, 0)}
    return datasets.Dataset.from_dict(columns)


def token_loss(model: Any, rows: list[list[int]]) -> float:
    total = count = 0.0
    with torch.no_grad():
        for row in rows:
            if (ids := torch.tensor([[id for id in row if id >= 0]], device=model.device)).shape[1] > 1:
                total, count = total + finetune.summed_loss(model.eval(), ids).item(), count + ids.shape[1] - 1
    return total / count


def product_rate() -> float:
    """Operations a second in the product of two large square matrices."""
    matrix, result, seconds = torch.randn(2048, 2048), torch.zeros(2048, 2048), []
    for _ in range(3):
        began = time.perf_counter()
        torch.mm(matrix, matrix, out=result)
        seconds.append(time.perf_counter() - began)
    return 2 * 2048**3 / statistics.median(seconds)


def operations(model: Any) -> float:
    """In the matrix products of one step: 6 for each token and weight of a matrix, and those of causal attention."""
    config, tokens = model.config, BATCH * (LENGTH - 1)
    weights = config.n_layer * 12 * config.n_embd**2 + config.vocab_size * config.n_embd
    return tokens * (6 * weights + 6 * config.n_layer * LENGTH * config.n_embd)


def main(folder: Path) -> None:
    (store := Store.at(None)).fetch("small")
    words = f"--size=small --length={LENGTH} --batch={BATCH} --steps={STEPS} --rate={RATE} --held-out=1"
    args = finetune.parse_arguments([*words.split(), "--no-samples", f"--data={store.reviews}", f"--out={folder}"])
    shares, learn = [], ranks.Learner.learn

    def timed(self: ranks.Learner, *given: Any, **named: Any) -> None:
        rate = product_rate()  # before each step, so that a slow spell of the machine falls on both
        self.began = time.monotonic()
        learn(self, *given, **named)
        shares.append((operations(self.model) / (time.monotonic() - self.began) / rate, rate))

    with mock.patch.object(ranks.Learner, "learn", timed), contextlib.redirect_stdout(io.StringIO()):
        run = finetune.finetune(args)
        texts, _ = data.texts(args, run)
    model, tokenizer = finetune.load(args, torch.float32)
    end, tokens = tokenizer.eos_token_id, STEPS * BATCH * LENGTH

    def apart(rows: torch.Tensor) -> list[list[int]]:
        """The very tokens of the packed rows, review by review."""
        reviews: list[list[int]] = [[]]
        for id in rows.flatten().tolist():
            reviews[-1].append(id)
            if id == end:
                reviews.append([])
        return reviews

    rows = finetune.packed(texts, tokenizer, LENGTH, STEPS * BATCH)
    test_rows = finetune.packed(texts[-2 * HELD_OUT :], tokenizer, LENGTH, HELD_OUT)  # training never gets that far
    pieces, test_pieces = padded(apart(rows), end), padded(apart(test_rows), end)

    def show(title: str, model: Any, speed: str) -> None:
        losses = (token_loss(model, test) for test in (test_pieces["labels"], test_rows.tolist()))
        print(f"{title:<12}{speed:>10}", *(f"{loss:>8.4f}" for loss in losses), flush=True)

    print(f"{tokens:,} real tokens; {tokens / (len(pieces) * LENGTH):.0%} of the padded rows are real")
    print(f"{'':<12}{'tokens/s':>10}   held-out loss, on padded and on packed rows")
    show("untrained", model, "")
    ours = tokens / run.record["metrics"]["train_seconds"]
    show("workload", transformers.AutoModelForCausalLM.from_pretrained(run.folder / "model"), f"{ours:.0f}")
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=RATE,
        warmup_steps=math.ceil(len(pieces) / BATCH) // 10,
        save_strategy="no",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    with contextlib.redirect_stdout(io.StringIO()):
        theirs = tokens / transformers.Trainer(model, settings, train_dataset=pieces).train().metrics["train_runtime"]
    show("padded", model, f"{theirs:.0f}")
    print(f"{ours / theirs:.2f}x; target 1.25x, with a loss that is no worse")
    share, rate = (statistics.median(column) for column in zip(*shares[1:], strict=True))
    print(f"the median step runs at {share:.0%} of the matrix-product rate of {rate / 1e9:.0f} GFLOP/s; target 75%")


if __name__ == "__main__":
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
