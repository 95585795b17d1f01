"""Train ELMo on your own text: a bidirectional LSTM language model that builds each word from its characters.

    python -m course.workloads.elmo --data texts.txt --out runs
    torchrun --standalone --nproc-per-node=4 -m course.workloads.elmo --data texts.txt --out runs

It writes OUT/elmo-JOBID/, with the model and run.json. Without --size or --steps, it passes over all of the data.
Afterwards, `load("runs/elmo-JOBID").vectors(["the", "river", "bank"])` gives each word's vectors in its context.
At SIGUSR1 or SIGTERM it saves a checkpoint and exits with 75. A requeued job continues from there.
"""

import argparse
import json
import math
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from course.workloads import data, runs
from course.workloads.ranks import Learner, Ranks, launch
from course.workloads.runs import Run, between, require

SIZES: dict[str, dict[str, Any]] = {
    "small": {"width": 64, "hidden": 128, "vocabulary": 2000, "batch": 48, "steps": 150, "rate": 1e-2},
    "workshop": {"width": 256, "hidden": 1024, "vocabulary": 20_000, "batch": 192, "steps": 2000, "rate": 2e-3},
    "full": {"width": 512, "hidden": 4096, "vocabulary": 100_000, "batch": 384, "steps": 100_000, "rate": 1e-3},
}
WORD = re.compile(r"\w+(?:'\w+)?|\S")
WORD_BYTES = 16  # of a longer word, only the start is read
BORDER = "\n"  # the "word" between two texts
WORD_START, WORD_END, PADDING = 256, 257, 258  # 0 to 255 are bytes of UTF-8


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    data.add_arguments(parser := runs.parser(__doc__))
    parser.add_argument("--size", choices=SIZES, help="gives the defaults of what follows, and so limits the data")
    parser.add_argument("--width", type=between(8, 4096), help="of a word's vector in one direction")
    parser.add_argument("--hidden", type=between(8, 16_384), help="the size of an LSTM's state")
    parser.add_argument("--vocabulary", type=between(2, 10**6), help="how many words it predicts. It reads any word")
    parser.add_argument("--batch", type=between(1, 65_536), help="rows in a step, over all ranks")
    parser.add_argument("--steps", type=between(1), help="without --size, enough for one pass, and at least 150")
    parser.add_argument("--rate", type=between(0.0), help="the peak learning rate")
    parser.add_argument("--length", type=between(2, 1000), default=20, help="words in a row")
    parser.add_argument("--held-out", type=between(1), default=50, help="texts kept for evaluation")
    size = parser.parse_args(argv).size
    parser.set_defaults(**SIZES[size] if size else SIZES["small"] | {"steps": None})
    return parser.parse_args(argv)


def spell(words: list[str]) -> torch.Tensor:
    """A row of character numbers for each word."""
    table = np.full((len(words), WORD_BYTES + 2), PADDING, np.int16)
    for row, word in zip(table, words, strict=True):
        letters = [WORD_START, *word.encode()[:WORD_BYTES], WORD_END]
        row[: len(letters)] = letters
    return torch.from_numpy(table)


class Elmo(nn.Module):
    def __init__(self, width: int, hidden: int, vocabulary: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(PADDING + 1, 16)
        self.filters = nn.ModuleList(nn.Conv1d(16, width // 2, size) for size in (2, 3, 4, 5))
        self.highway = nn.Linear(4 * (width // 2), 8 * (width // 2))
        self.project = nn.Sequential(nn.Linear(4 * (width // 2), width), nn.LayerNorm(width))
        # Two layers for each direction. One bidirectional LSTM would let its second layer see the word to predict.
        self.lstms = nn.ModuleList(nn.LSTM(width, hidden, batch_first=True) for _ in range(4))
        self.narrow = nn.ModuleList(nn.Linear(hidden, width) for _ in range(4))
        self.output = nn.Linear(width, vocabulary)

    def embed(self, spellings: torch.Tensor) -> torch.Tensor:
        """From the characters of each word to one vector, which does not depend on the context."""
        characters = self.characters(spellings.long()).transpose(1, 2)
        found = torch.cat([convolve(characters).amax(2) for convolve in self.filters], dim=1).relu()
        gate, changed = self.highway(found).chunk(2, dim=1)
        return torch.as_tensor(self.project(found + gate.sigmoid() * (changed.relu() - found)))

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        """From rows x length x width, to 3 layers x 2 directions x rows x length x width."""
        left, right = [words], [words.flip(1)]
        for at, states in enumerate((left, left, right, right)):
            states.append(states[-1] + self.narrow[at](self.lstms[at](states[-1])[0]))
        return torch.stack([torch.stack(left), torch.stack(right).flip(2)], dim=1)

    @torch.no_grad()
    def vectors(self, words: list[str]) -> torch.Tensor:
        """3 layers x words x (2 * width), for the words of one text. Layer 0 has no context, and layer 2 the most."""
        embedded = self.embed(spell([BORDER, *words, BORDER]).to(self.output.weight.device))
        left, right = self(embedded.unsqueeze(0))[:, :, 0, 1:-1].unbind(1)
        return torch.cat([left, right], dim=2)


def load(run: str | Path) -> Elmo:
    model = Elmo(**json.loads(Path(run, "model/config.json").read_bytes()))
    model.load_state_dict(torch.load(Path(run, "model/weights.pt"), weights_only=True))
    return model.eval()


def numbered(texts: list[str], numbers: dict[str, int], most: float) -> tuple[torch.Tensor, int]:
    """The number of each word, until there are `most` of them, and how many texts that took. New words are added."""
    parts, count = [], 0
    for text in texts:
        parts.append(np.array([numbers.setdefault(x, len(numbers)) for x in (BORDER, *WORD.findall(text))], np.int32))
        if (count := count + len(parts[-1])) >= most:
            break
    return torch.from_numpy(np.concatenate(parts)), len(parts)


def in_rows(words: torch.Tensor, length: int) -> torch.Tensor:
    """Each row has one more word at each end, which is only predicted. The first words fill the last row."""
    count = math.ceil(len(words) / length) * length + 2
    return torch.from_numpy(np.resize(words.numpy(), count)).unfold(0, length + 2, length)


def prepare(args: argparse.Namespace, run: Run) -> tuple[torch.Tensor, ...]:
    """The rows to train on and to hold out, each word's spelling, and its place among the outputs (0 if rare)."""
    (train_texts, held_out_texts), numbers = data.texts(args, run), dict[str, int]()
    words, taken = numbered(train_texts, numbers, args.batch * args.length * (args.steps or math.inf))
    data.say_left_out(len(train_texts) - taken, len(train_texts), "do not fit into the steps of --size or --steps")
    require(len(words) > args.length, f"The texts have only {len(words)} words. Use more text or a lower --length.")
    held_out, _ = numbered(held_out_texts, numbers, 200 * args.held_out)
    common = words.bincount().argsort(descending=True, stable=True)[: args.vocabulary - 1]
    classes = torch.zeros(len(numbers), dtype=torch.long).index_put((common,), torch.arange(1, len(common) + 1))
    print(f"text: {len(words):,} words. It learns to predict the {len(common):,} most common ones", flush=True)
    return in_rows(words, args.length), in_rows(held_out, args.length), spell(list(numbers)), classes


def train(args: argparse.Namespace, ranks: Ranks, run: Run) -> None:
    rows, held_out, spellings, classes = ranks.from_first(lambda: prepare(args, run))
    spellings, classes = spellings.to(ranks.device), classes.to(ranks.device)
    config = {"width": args.width, "hidden": args.hidden, "vocabulary": int(classes.max()) + 1}
    model = Elmo(**config).to(ranks.device)
    print(f"model: ELMo with {sum(map(torch.numel, model.parameters())):,} parameters", flush=True)
    learner = Learner(args, ranks, run, model, torch.optim.AdamW(model.parameters(), fused=True))

    def summed_loss(model: Elmo, words: torch.Tensor) -> torch.Tensor:
        """From the left, it predicts each next word. From the right, it predicts each previous word."""
        distinct, places = words[:, 1:-1].unique(return_inverse=True)  # so that each word is spelled only once
        logits = model.output(model(nn.functional.embedding(places, model.embed(spellings[distinct])))[-1])
        targets = classes[torch.stack([words[:, 2:], words[:, :-2]])]
        return nn.functional.cross_entropy(logits.flatten(0, 2), targets.flatten(), reduction="sum")

    def evaluate(step: int) -> float:
        own = held_out[ranks.rank :: ranks.size]
        (total,) = ranks.total(float(sum(learner.predict(summed_loss, [own]))) if len(own) else 0)
        run.report(step, eval_loss=(loss := total / (2 * held_out[:, 2:].numel())))
        return float(loss)

    def save(folder: Path) -> None:
        torch.save(model.cpu().state_dict(), folder / "weights.pt")
        (folder / "config.json").write_text(json.dumps(config))

    steps = args.steps or max(150, math.ceil(len(rows) / args.batch))
    if not run.checkpoint:
        run.update(metrics={"eval_loss_before": evaluate(0)})
    for step in learner.steps(steps):
        words = rows[learner.rows(step, len(rows))]
        learner.learn(summed_loss, [words], targets=2 * args.length * len(words))
    learner.finish(save, eval_loss_after=evaluate(steps), tokens_per_second=learner.speed(args.batch * args.length))
    print("held-out loss: {eval_loss_before:.3f} before, {eval_loss_after:.3f} after".format_map(run.record["metrics"]))


def main(argv: list[str] | None = None) -> int:
    return runs.exit_status(lambda: launch("elmo", parse_arguments(argv), train))


if __name__ == "__main__":
    sys.exit(main())
