"""Pre-train a BERT on your own text, from scratch, on one process or many.

    python -m course.workloads.pretrain --data texts.txt --out runs
    sbatch slurm/multinode.sbatch -m course.workloads.pretrain --data texts.txt --out runs

It learns a WordPiece vocabulary, trains on short sequences and then on long ones, and writes OUT/pretrain-JOBID/.
Without --size or --steps, it passes over all of the data. Only rank 0 reads or writes a file.
At SIGUSR1 or SIGTERM it saves a checkpoint and exits with 75. A requeued job continues from there.
"""

import argparse
import bisect
import itertools
import math
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from course.workloads import data, runs
from course.workloads.ranks import Learner, Ranks, launch
from course.workloads.runs import Run, between, require

HEAD_WIDTH = 64  # of each attention head
SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_, UNKNOWN, START, END, MASK = range(len(SPECIAL))
SIZES = ("small", "workshop", "full")
# Each option's help and type, and then its default at each size.
OPTIONS: dict[str, tuple[Any, ...]] = {
    "characters": ("the most text to take, in millions", between(0.001), 2, 100, 2200),
    "vocabulary": ("the most word pieces", between(32, 500_000), 4000, 16_000, 30_522),
    "width": (f"of the model; a multiple of {HEAD_WIDTH}", between(64, 4096), 128, 256, 768),
    "layers": ("of the model", between(1, 64), 2, 4, 12),
    "dropout": ("above 0, the result depends on the number of ranks", between(0.0, 0.9), 0.0, 0.0, 0.1),
    "short": ("tokens in a sequence, for nine steps in ten", between(4, 8192), 32, 128, 128),
    "long": ("tokens in a sequence, for the last tenth", between(4, 8192), 128, 512, 512),
    "batch": ("short sequences in a step, over all ranks", between(1, 1 << 16), 96, 192, 256),
    "steps": ("in both phases together", between(2, 10**8), 120, 2000, 100_000),
    "rate": ("the peak learning rate", between(0.0, 1), 2e-3, 1e-3, 1e-4),
    "held_out": ("texts kept for evaluation", between(1), 200, 500, 2000),
}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    data.add_arguments(parser := runs.parser(__doc__))
    parser.add_argument("--size", choices=SIZES, help="gives the defaults of what follows, and so limits the data")
    for name, (help, kind, *_) in OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=help)
    parser.add_argument("--pass-tokens", type=between(1), help="the most that a rank computes at once")
    size = parser.parse_args(argv).size
    parser.set_defaults(**{name: row[2 + SIZES.index(size or "small")] for name, row in OPTIONS.items()})
    if not size:
        parser.set_defaults(characters=None, steps=None)
    args = parser.parse_args(argv)
    if args.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}")
    if args.short > args.long:
        parser.error(f"--short is {args.short}, and must not be above --long, which is {args.long}")
    return args


def learn_vocabulary(texts: Sequence[str], size: int) -> dict[str, int]:
    """Up to `size` word pieces and their ids. The same texts always give the same."""
    core = Tokenizer(models.WordPiece(unk_token=SPECIAL[UNKNOWN]))
    core.normalizer = normalizer = normalizers.BertNormalizer(strip_accents=False)
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    counts = Counter(itertools.chain.from_iterable(texts))
    common = "".join(normalizer.normalize_str(letter) for letter, _ in counts.most_common())
    letters = list(dict.fromkeys("".join(common.split())))[: size // 3]
    # Left to itself, the trainer numbers these in a random order, and then breaks ties by those numbers.
    fixed = [*SPECIAL, *letters, *(f"##{letter}" for letter in letters)]
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=fixed,
        initial_alphabet=letters,
        limit_alphabet=len(letters),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    return dict(sorted(core.get_vocab().items(), key=lambda item: item[1]))


def make_tokenizer(pieces: dict[str, int], longest: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text("".join(f"{piece}\n" for piece in pieces), encoding="utf-8")
        # Accents stay, since in many languages they tell one word from another.
        return transformers.BertTokenizerFast.from_pretrained(folder, strip_accents=False, model_max_length=longest)


def token_stream(texts: Sequence[str], tokenizer: Any) -> Any:
    """All the texts' tokens in one array, with [SEP] after each text."""
    kind, parts = np.min_scalar_type(len(tokenizer)), []
    for start in range(0, len(texts), 1024):
        # A "[MASK]" in the user's text is just text.
        plain = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        rows = tokenizer(texts[start : start + 1024], **plain)["input_ids"]
        parts.append(np.fromiter((id for row in rows if row for id in (*row, END)), kind))
    return np.concatenate(parts)


def masked(tokens: Any, pieces: int, seed: Sequence[int], rows: int, length: int, starts: Any = None) -> list[Any]:
    """A whole batch: the rows as the model sees them, the places to predict, and the tokens that were there.

    The rows begin at random places in the text, unless `starts` has a place for each.
    """
    generator, chosen = np.random.default_rng(seed), max(1, round(0.15 * (length - 2)))
    starts = generator.integers(len(tokens), size=(rows, 1)) if starts is None else starts[:, None]
    ids = tokens.take(starts + np.arange(length), mode="wrap").astype(np.int64)
    ids[:, 0], ids[:, -1] = START, END
    places = (generator.random((rows, length)) + np.isin(ids, (START, END))).argsort(axis=1)[:, :chosen]
    labels, draws = np.take_along_axis(ids, places, axis=1), generator.random((rows, chosen))
    random_tokens = generator.integers(len(SPECIAL), pieces, size=(rows, chosen))
    np.put_along_axis(ids, places, np.select([draws < 0.8, draws < 0.9], [MASK, random_tokens], labels), axis=1)
    return [torch.from_numpy(part) for part in (ids, places, labels)]


def make_model(args: argparse.Namespace, tokens: Any, pieces: int) -> Any:
    config = transformers.BertConfig(
        vocab_size=pieces,
        hidden_size=args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=args.width // HEAD_WIDTH,
        intermediate_size=4 * args.width,
        max_position_embeddings=args.long,
        hidden_dropout_prob=args.dropout,
        attention_probs_dropout_prob=args.dropout,
    )
    model, counts = transformers.BertForMaskedLM(config), np.ones(pieces)
    for start in range(0, len(tokens), 1 << 24):  # bincount makes a copy of eight bytes a token
        counts += np.bincount(tokens[start : start + (1 << 24)], minlength=pieces)
    counts[END] = 1
    with torch.no_grad():
        # From wholly random weights, a short run learns which pieces are common and never looks at the context.
        # It takes both of these to prevent that. They are only starting values, so the model is an ordinary BERT.
        model.cls.predictions.bias.copy_(torch.from_numpy(np.log(counts / counts.sum())))
        attend_to_neighbours(model.bert)
    return model


def attend_to_neighbours(encoder: Any, waves: int = 16) -> None:
    """Make positions out of waves, and point the first two heads at the token before and the token after."""
    table, attention = encoder.embeddings.position_embeddings.weight, encoder.encoder.layer[0].attention.self
    frequencies = torch.linspace(0.1, 3, waves) + 0.1 * torch.rand(waves)
    angles = torch.arange(len(table)).unsqueeze(1) * frequencies
    table.zero_()[:, : 2 * waves] = 0.05 * torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)
    for top, offset in zip(range(0, table.shape[1], HEAD_WIDTH), (-1, 1), strict=False):
        # Turning every wave by its own angle makes one position's vector into its neighbour's.
        turns = [torch.tensor([[a.cos(), -a.sin()], [a.sin(), a.cos()]]) for a in offset * frequencies]
        attention.query.weight[top : top + 2 * waves, : 2 * waves] = torch.block_diag(*turns)
        attention.key.weight[top : top + 2 * waves, : 2 * waves] = torch.eye(2 * waves)


def summed_loss(model: Any, ids: torch.Tensor, places: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The model's own forward scores every piece at every place. Here only the chosen places are scored."""
    states = model.bert(ids).last_hidden_state.take_along_dim(places.unsqueeze(2), dim=1)
    return torch.nn.functional.cross_entropy(model.cls(states).flatten(0, 1), labels.flatten(), reduction="sum")


def tokens_read(args: argparse.Namespace, steps: int) -> int:
    """Nine steps in ten have short rows. The first and last token of a row are [CLS] and [SEP]."""
    short, long_rows = steps * 9 // 10, args.batch * args.short // args.long
    return int(short * args.batch * (args.short - 2) + (steps - short) * long_rows * (args.long - 2))


def shape(args: argparse.Namespace, step: int, steps: int) -> tuple[int, int, Any]:
    """A step's rows, their length, and where they begin if the text is read in order. Steps have equal tokens."""
    short = steps * 9 // 10
    if step <= short:
        rows, length, before, count, done = args.batch, args.short, 0, short, step - 1
    else:
        rows, length = args.batch * args.short // args.long, args.long
        before, count, done = short * args.batch * (args.short - 2), steps - short, step - 1 - short
    return rows, length, before + (np.arange(rows) * count + done) * (length - 2) - 1  # [CLS] takes the first place


def prepare(args: argparse.Namespace, run: Run) -> tuple[Any, ...]:
    """The vocabulary, and the tokens to train on and to hold out."""
    # Texts that differ only in HTML's line breaks are duplicates too.
    texts, held_out_texts = data.texts(args, run, key=lambda text: data.words(text.replace("<br />", " ")))
    taken = 1 + bisect.bisect(list(itertools.accumulate(map(len, texts))), 1e6 * (args.characters or math.inf))
    data.say_left_out(max(0, len(texts) - taken), len(texts), "do not fit into --size or --characters")
    if run.checkpoint:
        pieces = torch.load(run.checkpoint / "state.pt", "cpu", weights_only=True, mmap=True)["pieces"]
    else:
        pieces = learn_vocabulary(texts[:taken], args.vocabulary)
    tokenizer = make_tokenizer(pieces, args.long)
    tokens, held_out = token_stream(texts[:taken], tokenizer), token_stream(held_out_texts, tokenizer)
    found = f"{args.data} gives {len(tokens)} tokens to train on and {len(held_out)} to hold out"
    require(len(tokens) >= args.long and len(held_out), f"{found}. Use more text, or a lower --long than {args.long}.")
    print(f"text: {len(tokens):,} tokens, from a vocabulary of {len(pieces):,} pieces", flush=True)
    return pieces, tokens, held_out


def train(args: argparse.Namespace, ranks: Ranks, run: Run) -> None:
    least = math.ceil(ranks.size * args.long / args.short)
    require(args.batch >= least, f"Each of {ranks.size} rank(s) needs a long sequence. Raise --batch to {least}.")
    os.environ.setdefault("RAYON_NUM_THREADS", str(runs.cores()))  # the tokenizer's
    pieces, tokens, held_out = ranks.from_first(lambda: prepare(args, run))
    steps = args.steps or next(count for count in itertools.count(120) if tokens_read(args, count) >= len(tokens))
    if (read := tokens_read(args, steps)) < len(tokens):
        print(f"left out: {len(tokens) - read:,} tokens or more, which do not fit into --size or --steps")
    print(f"steps: {steps:,}, which read {read:,} tokens")
    model = make_model(args, tokens, len(pieces)).to(ranks.device)
    print(f"model: BERT with {model.num_parameters():,} parameters", flush=True)
    groups = [
        {"params": [weight for weight in model.parameters() if (weight.ndim > 1) == matrix], "weight_decay": decay}
        for matrix, decay in ((True, 0.01), (False, 0.0))
    ]

    class Pretrainer(Learner):
        def state(self) -> dict[str, Any]:
            return super().state() | {"pieces": pieces}

    learner = Pretrainer(args, ranks, run, model, torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6, fused=True))

    def own_part(batch: list[torch.Tensor]) -> list[torch.Tensor]:
        if args.pass_tokens:
            learner.pass_rows = min(learner.pass_rows, max(1, args.pass_tokens // batch[0].shape[1]))
        return [part[ranks.rank :: ranks.size] for part in batch]

    def evaluate(step: int) -> float:
        batch = masked(held_out, len(pieces), [args.seed, 0], max(64, ranks.size), args.long)
        pass_rows, learner.pass_rows = learner.pass_rows, min(learner.pass_rows, shape(args, steps, steps)[0])
        (total,) = ranks.total(float(sum(learner.predict(summed_loss, own_part(batch)))))
        learner.pass_rows = pass_rows
        run.report(step, eval_loss=total / batch[2].numel())
        return float(total / batch[2].numel())

    def save(folder: Path) -> None:
        model.save_pretrained(folder)
        make_tokenizer(pieces, args.long).save_pretrained(folder)

    if not run.checkpoint:
        run.update(metrics={"eval_loss_before": evaluate(0)})
    for step in learner.steps(steps):
        rows, length, starts = shape(args, step, steps)
        if step == (second := steps * 9 // 10 + 1):
            evaluate(step - 1)
            learner.began = time.monotonic()  # evaluation is not a part of the step's time
        if step in (learner.first_step, second):
            print(f"phase {1 if step < second else 2}: {rows} sequences of {length} tokens in a step")
        batch = own_part(masked(tokens, len(pieces), [args.seed, step], rows, length, None if args.steps else starts))
        learner.learn(summed_loss, batch, targets=batch[2].numel())
    learner.finish(save, eval_loss_after=evaluate(steps), tokens_per_second=learner.speed(args.batch * args.short))
    print("held-out loss: {eval_loss_before:.3f} before, {eval_loss_after:.3f} after".format_map(run.record["metrics"]))


def pretrain(args: argparse.Namespace) -> Run:
    transformers.logging.disable_progress_bar()
    return launch("pretrain", args, train)


def main(argv: list[str] | None = None) -> int:
    return runs.exit_status(lambda: pretrain(parse_arguments(argv)))


if __name__ == "__main__":
    sys.exit(main())
