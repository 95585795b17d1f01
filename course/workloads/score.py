"""Apply the model of a sentiment or classify run to texts, or to images.

    python -m course.workloads.score --run latest "A wonderful film."
    python -m course.workloads.score --run 1234
    python -m course.workloads.score --run 1234 --data texts.csv --out scores.csv [--shard K --shards N]

The second asks you for texts. If the third is run again, it continues where it stopped.
For a model of images, give files' paths in place of texts, or a folder as --data.
Each function imports its own framework, since a centre's Python may have only one.
"""

import argparse
import os
import re
import sys
import zipfile
from typing import Any

from course.errors import CourseError
from course.workloads import inference, runs, saved, shards
from course.workloads.saved import SavedRun

COLUMNS = ("label", "probability", "logit", "note")
# A sentiment model removes only ASCII punctuation, and a word processor writes these in its place.
TYPOGRAPHIC = str.maketrans(dict.fromkeys("‘’‚“”„‹›«»", "'") | dict.fromkeys("–—…\xa0", " "))  # noqa: RUF001


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    return inference.parse(inference.parser(__doc__, batch=256), argv)


def load_sentiment(run: SavedRun, cores: int) -> shards.Answer:
    """The probability and the logit are those of the second label."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # or TensorFlow's notices hide the answers. 0 brings them back
    import keras
    import tensorflow as tf

    from course.workloads.sentiment import use_gpu, words

    use_gpu(cores)
    try:
        model = keras.models.load_model(run.folder / "model.keras")
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise CourseError(f"Cannot load the model of {run.folder}: {str(error).splitlines()[0]}") from None
    labels: list[str] = run.record["labels"]
    length: int = run.record["settings"]["length"]
    known = {word.encode() for word in model.layers[0].get_vocabulary()}
    # One graph for batches of any size. `predict` would set up a data pipeline for each call.
    logits_of = tf.function(lambda texts: model(texts)[:, 0], input_signature=[tf.TensorSpec([None], tf.string)])

    def plain(word: re.Match[str]) -> str:
        """A word that the model learned with its curly quotation marks keeps them."""
        return word[0] if known.issuperset(words(word[0])) else word[0].translate(TYPOGRAPHIC)

    def note(text: str) -> str:
        """The model gives a number for anything. This says when to doubt it."""
        found = words(text)
        if not found:
            return "no words"
        if 2 * sum(word in known for word in found[:length]) <= len(found[:length]):
            return "mostly unknown words"
        return f"only the first {length} words were read" if len(found) > length else ""

    def answer(texts: list[str], numbers: list[int]) -> list[tuple[str, float, float, str]]:
        texts = [text.lstrip(" \t\r\n")[: 100 * length] for text in texts]  # far more than the model reads
        texts = [text if text.isascii() else re.sub(r"\S+", plain, text, flags=re.ASCII) for text in texts]
        logits = logits_of(tf.constant(texts))
        scores = zip(texts, logits.numpy().tolist(), tf.sigmoid(logits).numpy().tolist(), strict=True)
        return [(labels[logit > 0], round(chance, 4), round(logit, 3), note(text)) for text, logit, chance in scores]

    return answer


def load_classify(run: SavedRun, cores: int) -> shards.Answer:
    """The probability and the logit are those of the label that is chosen."""
    import torch

    from course.workloads import classify

    torch.set_num_threads(cores)
    gpu = runs.use_gpu("torch", torch.cuda.get_device_name() if torch.cuda.is_available() else None)
    record, folder, device = run.record, run.folder / "model", "cuda" if gpu else "cpu"
    labels, pixels, length = record["labels"], record["pixels"], record["settings"]["length"]
    try:
        is_small = record["model"] == classify.SMALL
        model, helper, encode = classify.load(classify.SMALL if is_small else str(folder), labels, pixels, length)
        if is_small:
            model.load_state_dict(torch.load(folder / "weights.pt", weights_only=True))
    except Exception as error:  # a damaged file raises its own library's error
        raise CourseError(f"Cannot load the model of {run.folder}: {str(error).splitlines()[0]}") from None
    model.to(device).eval()

    def note(text: str) -> str:
        most = min(length, helper.model_max_length)
        count = len(helper(text[: 100 * most], verbose=False)["input_ids"])
        return f"only the first {most} tokens were read" if count > most else "" if text.strip() else "no words"

    @torch.inference_mode()
    def answer(items: list[str], numbers: list[int]) -> list[Any]:
        usable = [item for item in dict.fromkeys(items) if not pixels or classify.fingerprint(item)]
        found, size = {}, record["settings"]["batch"]  # what fitted in training
        for start in range(0, len(usable), size):
            chosen = usable[start : start + size]
            logits = classify.logits_of(model, *(part.to(device) for part in encode(chosen)))
            for item, row, chances in zip(chosen, logits.tolist(), logits.softmax(1).tolist(), strict=True):
                best = row.index(max(row))
                found[item] = labels[best], round(chances[best], 4), round(row[best], 3), "" if pixels else note(item)
        return [found.get(item, (None, None, None, "not an image that can be read")) for item in items]

    return answer


def score(args: argparse.Namespace) -> None:
    run = saved.find(args.runs, ("sentiment", "classify"), args.run)
    is_sentiment = run.record["workload"] == "sentiment"

    def start() -> shards.Answer:
        cores = runs.cores() if args.data else min(runs.cores(), 2)  # typing may be on a login node, which is shared
        return load_sentiment(run, cores) if is_sentiment else load_classify(run, cores)

    def show(text: str, label: str | None, probability: float, logit: float, note: str) -> str:
        if is_sentiment:
            return f"{label}  (logit {logit:+.2f}, {probability:.0%} {run.record['labels'][1]})  {note}".rstrip()
        return f"{text}: {note}" if label is None else f"{label}  ({probability:.0%})  {note}".rstrip()

    inference.serve(args, run, start, COLUMNS, show, settings={})


def main(argv: list[str] | None = None) -> int:
    return inference.exit_status(lambda: score(parse_arguments(argv)))


if __name__ == "__main__":
    sys.exit(main())
