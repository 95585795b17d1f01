"""Lesson 05: fine-tuning on one GPU."""

import math
import tempfile
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from typing import Any

from course.authoring import JobScript, Site, Wrong, call, choices, exercise, models, short

_UNDERFLOW = "The product of many probabilities is too small for a float, and becomes 0. Add up their logarithms."


def _number(got: Any, shown: str) -> float:
    if hasattr(got, "item") and getattr(got, "ndim", 0) == 0:  # from numpy or torch
        got = got.item()
    if not isinstance(got, Real):
        raise Wrong(f"{shown} gave {short(got)}, and should give one number.")
    return float(got)


@exercise(
    "The loss is the mean of -log(p) over the tokens, with the natural logarithm, math.log.",
    "Compute the mean first. The perplexity is e to the power of that mean, which math.exp computes.",
)
def perplexity(answer: Any, site: Site) -> None:
    for probabilities in ([0.5, 0.01, 0.2, 0.9], [0.25, 0.25, 0.25], [1.0, 0.00001], [0.02] * 1000):
        shown = f"perplexity({short(probabilities)})"
        advice = dict.fromkeys((ValueError, ZeroDivisionError), _UNDERFLOW) if len(probabilities) > 100 else None
        got = _number(call(answer, list(probabilities), shown=shown, advice=advice), shown)
        count = len(probabilities)
        loss = -sum(map(math.log, probabilities)) / count
        if math.isclose(got, math.exp(loss), rel_tol=2e-3):  # which allows rounding to two decimals
            continue
        base = "Use the same base for the logarithm and the power: math.log goes with math.exp."
        mistakes = (
            (loss, "That is the loss. The perplexity is e to the power of the loss."),
            (
                -loss,
                "That is the mean of log(p). The loss has the opposite sign, and the perplexity is e to its power.",
            ),
            (
                math.exp(-loss),
                "That is 1 divided by the perplexity. The loss is the mean of -log(p), with a minus sign.",
            ),
            (math.exp(min(loss * count, 700)), "The losses were added up, but not averaged."),
            (sum(1 / p for p in probabilities) / count, "Average the losses, not each token's own perplexity."),
            (count / sum(probabilities), "Average the logarithms, not the probabilities."),
            *((value, base) for b in (2, 10) for value in (b**loss, math.exp(loss / math.log(b)))),
        )
        nudge = next((words for value, words in mistakes if math.isclose(got, value, rel_tol=2e-3)), None)
        if count > 100 and (got == 0 or not math.isfinite(got)):
            nudge = _UNDERFLOW
        nudge = nudge or "Compute -log(p) for every token, then the mean of those, and then e to the power of the mean."
        raise Wrong(f"{shown} gave {got:.4g}, and should give {math.exp(loss):.4g}. {nudge}")


@exercise(
    "Start from the `map` call above. Your inner function gets one row, and returns a dict of new columns.",
    "The id to append is tokenizer.eos_token_id.",
    "`map` takes remove_columns=[...], and reviews.column_names is the list of the old columns.",
    points=2,
)
def tokenize_reviews(answer: Any, site: Site) -> None:
    tokenizer = models.tokenizer()
    from datasets import Dataset

    reviews = Dataset.from_dict({"text": ["a good film", "very bad", "very " * 1100], "label": [1, 0, 0]})
    got = call(answer, reviews, tokenizer, shown="tokenize_reviews, given three reviews,")
    if not isinstance(got, Dataset):
        raise Wrong(f"tokenize_reviews returned {type(got).__name__}, and should return the Dataset that map makes.")
    if "input_ids" not in got.column_names:
        raise Wrong(f"The result has the columns {got.column_names}, but no input_ids. `map` returns a new data set.")
    if "label" in got.column_names:
        raise Wrong("The column `label` is still there. The Trainer would use it as the training target.")
    if "text" in got.column_names:
        raise Wrong("The column `text` is still there. Strings cannot be made into a tensor.")
    if len(got) != len(reviews):
        raise Wrong(
            f"Three reviews became {len(got)} rows. Keep one row for each review. Packing is the next exercise."
        )
    for review, row in zip(reviews["text"], got.to_list(), strict=True):
        if row["input_ids"] is None:
            raise Wrong("input_ids is None. `list.append` changes its list and returns None; `+` returns a new list.")
        ids, plain = row["input_ids"], tokenizer(review)["input_ids"]
        if not isinstance(ids, list) or not all(isinstance(id, int) for id in ids):
            raise Wrong(f"{short(review)} became {short(ids)}. Each row's input_ids should be one flat list of ids.")
        if ids == plain:
            raise Wrong(f"{short(review)} became {short(ids)}, with no end-of-text token after it.")
        if ids[:-1] == plain and ids[-1] != tokenizer.eos_token_id:
            raise Wrong(
                f"{short(review)} ends with the id {ids[-1]}. The check uses a small tokenizer, whose end-of-text id "
                f"is {tokenizer.eos_token_id}. Get the id from the argument `tokenizer`."
            )
        if ids != [*plain, tokenizer.eos_token_id]:
            raise Wrong(
                f"{short(review)} became {len(ids)} ids, {short(ids)}. Expected its own {len(plain)} ids, neither cut "
                f"nor padded, and then the end-of-text id once. In the check's small tokenizer, that id is "
                f"{tokenizer.eos_token_id}."
            )
        if len(row.get("attention_mask", ids)) != len(ids):
            raise Wrong("attention_mask is not as long as input_ids. Add a 1 to its end, or leave that column out.")


@exercise(
    "First make one long list of all the tokens, in order. Then split that list into blocks.",
    "range(0, n, length) gives the position at which each block starts. Keep a block only if it has `length` ids.",
    points=2,
)
def pack(answer: Any, site: Site) -> None:
    cases: tuple[tuple[list[list[int]], int, list[list[int]], str], ...] = (
        (
            [[1, 2, 3], [4, 5, 6]],
            2,
            [[1, 2], [3, 4], [5, 6]],
            "Join before you split, and keep every full block.",
        ),
        (
            [[1, 2], [3], [4, 5, 6, 7]],
            3,
            [[1, 2, 3], [4, 5, 6]],
            "If the last block is not full, it must be dropped, and not padded.",
        ),
        ([[1, 2, 3, 4, 5, 6, 7]], 2, [[1, 2], [3, 4], [5, 6]], "One long review fills several blocks."),
        ([[0, 0], [], [7, 0]], 4, [[0, 0, 7, 0]], "0 is a normal id, and a review may be empty."),
        ([[1]], 4, [], "If there are too few ids for one block, return an empty list."),
    )
    for sequences, length, expected, nudge in cases:
        given = [list(sequence) for sequence in sequences]
        got = call(answer, given, length)
        blocks = [list(b) if isinstance(b, Iterable) else b for b in got] if isinstance(got, Iterable) else got
        if not isinstance(blocks, list) or not all(isinstance(block, list) for block in blocks):
            raise Wrong(f"pack({sequences}, {length}) gave {short(blocks)}, and should give a list of lists of ids.")
        if blocks != expected:
            raise Wrong(f"pack({sequences}, {length}) gave {short(blocks)}, and should give {expected}. {nudge}")
        if given != sequences:
            raise Wrong(f"pack changed its argument from {sequences} to {short(given)}. Build a new list.")


@exercise(
    "Make a TrainingArguments with the settings that the exercise names, and give it to Trainer as `args`.",
    "The table above has the name of each setting. The number of steps is not the number of epochs.",
    "Trainer also takes `model`, `train_dataset` and `eval_dataset`. Return it without calling train().",
    points=2,
)
def make_trainer(answer: Any, site: Site) -> None:
    model = models.language_model()
    from datasets import Dataset
    from transformers import Trainer

    train, held_out = (Dataset.from_dict({"input_ids": [[2, 3]] * n, "labels": [[2, 3]] * n}) for n in (16, 4))
    with tempfile.TemporaryDirectory() as folder:
        trainer = call(answer, model, train, held_out, folder, shown="make_trainer")
        if not isinstance(trainer, Trainer):
            raise Wrong(f"make_trainer returned {type(trainer).__name__}, and should return the Trainer itself.")
    args = trainer.args
    if trainer.model is not model:
        raise Wrong("The Trainer does not have the model that was passed in. Give it the argument `model`.")
    if trainer.train_dataset is not train:
        raise Wrong("The Trainer would not train on `train`. Give it that argument, unchanged, as train_dataset.")
    if trainer.eval_dataset is not held_out:
        raise Wrong(
            "The Trainer would not evaluate on `held_out`. Give it that argument as eval_dataset, "
            "so that the model is tested on text that it never trained on."
        )
    if trainer.state.global_step:
        raise Wrong("The Trainer has already trained. Return it without calling train().")
    settings = (
        (
            Path(args.output_dir) == Path(folder),
            f"would write to {args.output_dir!r}, and not to the folder in the argument `folder`",
        ),
        (
            args.max_steps == 40,
            "would not stop after 40 steps. Set max_steps. An epoch is a pass over all the data, not a step",
        ),
        (
            args.per_device_train_batch_size == 4,
            f"has {args.per_device_train_batch_size} rows in a batch, not 4",
        ),
        (
            args.gradient_accumulation_steps == 1,
            "would use several batches in a step. Remove gradient_accumulation_steps",
        ),
        (math.isclose(args.learning_rate, 0.01), f"has the learning rate {args.learning_rate}, not 0.01"),
        (
            args.save_strategy == "no",
            "would save checkpoints, each three times the size of the model. Set save_strategy",
        ),
        (args.use_cpu, "would use a GPU if it found one, but Slurm has not given this notebook a GPU. Set use_cpu"),
    )
    for right, complaint in settings:
        if not right:
            raise Wrong(f"The Trainer {complaint}.")
    default = "The rows are already packed and have labels, so leave out data_collator and processing_class."
    batch = call(
        trainer.data_collator, [train[0], train[1]], shown="The Trainer's collator", advice={Exception: default}
    )
    if "labels" not in batch or batch["labels"].tolist() != train[:2]["labels"]:
        raise Wrong(f"The Trainer's collator changes the labels. {default}")


@exercise(
    "Use the same directives as in lesson 01's GPU job: account, partition, time, log, one GPU, cores and memory.",
    "A variable reaches the program only if the script sets it with `export`, before the program starts.",
    'The word after the script\'s name on the sbatch command line is "$1". Quote variables, as paths can have spaces.',
    points=3,
)
def finetune_script(answer: Any, site: Site) -> None:
    with JobScript(answer, site, most_minutes=120, one_gpu=True) as job:
        if (minutes := job.asked.minutes or 0) < 10:
            raise Wrong(f"A time limit of {minutes:g} minutes may be too short for the training. Ask for 30 minutes.")
        for size in ("full", "small"):  # two sizes, so that a constant cannot pass
            job.submit(size)
            training = job.workload("finetune")
            job.must_train_on_the_reviews(training.options, size)
            job.must_use("python", training.call)
    if training.call.env.get("HF_HUB_OFFLINE", "").upper() not in ("1", "ON", "YES", "TRUE"):
        raise Wrong(
            "HF_HUB_OFFLINE was not 1 when the workload started, so it would try to reach the hub. "
            "The variable must be exported before the workload's line."
        )
    if training.options.model != "distilbert/distilgpt2":
        raise Wrong("Remove --model. The size chooses the model, and only that model has been downloaded.")
    if training.options.resume:
        raise Wrong("Remove --resume. There is no earlier run to continue.")
    if (column := training.options.text_column or "text").casefold() != "text":
        raise Wrong(f"Remove --text-column {column}. The reviews are in the column `text`, which is the default.")


@exercise(
    "Look at the GPU line first. Is it ever above zero? Is it steady?",
    "If the GPU works in short bursts while the cores are always busy, it is waiting for data from the cores.",
)
def diagnosis(answer: Any, site: Site) -> None:
    right = {
        "A": ("starved", "Its GPU works, but only in short bursts. Between them, it waits for the busy cores."),
        "B": (
            "unused",
            "Its GPU stays at zero all the time, so the cores are doing all the calculations.",
        ),
        "C": (
            "healthy",
            "After loading, its GPU stays near 100%. It is no problem that the cores are not always busy.",
        ),
    }
    choices(answer, ("healthy", "starved", "unused"), right)
