"""Train a Keras classifier of texts with two labels, on a CPU or on one GPU.

    python -m course.workloads.sentiment --data reviews.jsonl --out runs

It writes OUT/sentiment-JOBID/, which holds model.keras, curves.svg, run.json, metrics.jsonl and usage.jsonl.
The model takes raw text, and plain `keras.models.load_model` loads it.
"""

import argparse
import math
import os
import string
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from course.workloads import data, runs
from course.workloads.runs import Run, between, require

SIZES = {"small": 5_000, "workshop": 25_000, "full": None}  # the most texts
SPAN = 10  # words for each step of the LSTM
LONGEST_WORD = 60  # bytes
ROUNDS = 10  # of training and evaluation, and so points on each curve
SAMPLES = ("A wonderful film, and I loved it.", "Dull, and a waste of time.")

PUNCTUATION = string.punctuation.encode()
POLICIES = {"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}
NO_PLOT = """<svg xmlns="http://www.w3.org/2000/svg" width="760" height="40" font-family="sans-serif">
<text x="10" y="25">There is no plot: the job's Python has no working matplotlib. See metrics.jsonl.</text></svg>
"""

Example = tuple[str, int]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    data.add_arguments(parser := runs.parser(__doc__, checkpoints=False))
    parser.add_argument("--label-column", help='its name, if not "label"; in a table with no header, its number')
    parser.add_argument("--size", choices=SIZES, default="full", help="5,000 texts, 25,000, or all (the default)")
    parser.add_argument("--texts", type=between(5), help="the most texts to use, of which a fifth is held out")
    parser.add_argument("--vocabulary", type=between(3, 1_000_000), default=20_000)
    parser.add_argument("--length", type=between(SPAN, 10_000), help="words read; enough for most texts, up to 400")
    parser.add_argument("--batch", type=between(1, 65_536), default=64, help="texts in a step")
    parser.add_argument("--epochs", type=between(1), help="passes over the data; 2, or enough for 100 steps")
    parser.add_argument("--rate", type=between(0.0), default=0.01, help="the first learning rate, which falls to 0")
    parser.set_defaults(texts=SIZES[parser.parse_args(argv).size])
    return parser.parse_args(argv)


def use_gpu(cores: int, every: bool = False) -> str | None:
    """Set TensorFlow up before any operation, and return its GPU's name. It gets one GPU, unless `every` is true."""
    require(
        keras.backend.backend() == "tensorflow", "Keras has another backend. Run `export KERAS_BACKEND=tensorflow`."
    )
    # Left alone, TensorFlow may start threads for cores that are not this job's.
    tf.config.threading.set_intra_op_parallelism_threads(cores)
    tf.config.threading.set_inter_op_parallelism_threads(min(cores, 2))  # one for each direction of an LSTM
    gpus = tf.config.list_physical_devices("GPU")[: None if every else 1]
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU") if gpus else None
    gpus = gpus if runs.use_gpu(f"TensorFlow {tf.__version__}", name) else []
    tf.config.set_visible_devices(gpus, "GPU")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)  # or it takes nearly all of the memory at once
    return name if gpus else None


def gpu_precision() -> str:
    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
    major, _ = details.get("compute_capability", (7, 0))  # AMD's have none, and their LSTM kernel takes fp16
    return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"  # a P100 has no tensor cores, a V100 no bf16


def words(text: str) -> list[bytes]:
    """As TextVectorization makes them: only ASCII letters, punctuation and spaces are treated as such."""
    return text.encode().lower().translate(None, PUNCTUATION).split()


def make_vectorizer(train: Sequence[Example], size: int, length: int | None) -> Any:
    counts: Counter[bytes] = Counter()
    lengths = []
    for text, _ in train:
        counts.update(found := words(text))
        lengths.append(len(found))
    length = length or min(400, max(SPAN, sorted(lengths)[len(lengths) * 95 // 100]))
    common = [word.decode() for word, _ in counts.most_common() if len(word) <= LONGEST_WORD][: size - 2]
    require(common, "The texts have no words. In a language that is written without spaces, put some in.")
    # Not `adapt`. A vocabulary that is given is saved as JSON, and an adapted one as lines of text, which no longer
    # load if a word has a character such as U+0085 in it.
    return layers.TextVectorization(vocabulary=common, output_sequence_length=SPAN * math.ceil(length / SPAN))


def make_network(vectorizer: Any, width: int = 32) -> Any:
    """From word ids to one logit."""
    return keras.Sequential(
        [
            keras.Input((vectorizer.get_config()["output_sequence_length"],), dtype="int64"),
            layers.Embedding(vectorizer.vocabulary_size(), width),
            # An LSTM takes its steps one after another. These two look at all phrases at once, and leave it a tenth.
            layers.Conv1D(width, 3, padding="same", activation="relu"),
            layers.MaxPooling1D(SPAN),
            # With its default activations and no recurrent dropout, it runs as one fused kernel on a GPU.
            layers.Bidirectional(layers.LSTM(width, return_sequences=True)),
            layers.GlobalMaxPooling1D(),
            layers.Dense(1, dtype="float32"),
        ]
    )


def compile_network(network: Any, rate: float, steps: int) -> None:
    network.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps), global_clipnorm=1.0),
        keras.losses.BinaryCrossentropy(from_logits=True),
        # Not "accuracy", which cuts at 0.5. A logit's middle is 0.
        metrics=[keras.metrics.BinaryAccuracy("accuracy", threshold=0.0)],
        jit_compile=False,  # XLA cannot compile the fused LSTM
    )


def with_scraps(ids: Any) -> Any:
    """Cut every eighth text of a batch to a few words or none.

    A model that has seen only whole reviews takes a page of padding for an opinion, and calls any one line positive.
    """
    row, length = tf.range(tf.shape(ids)[0]), tf.shape(ids)[1]
    keep = tf.where(row % 8 == 7, row // 8 % 8 * 4, length)
    return ids * tf.sequence_mask(keep, length, ids.dtype)


def batches(examples: Sequence[Example], vectorizer: Any, batch: int, training: bool) -> Any:
    dataset = tf.data.Dataset.from_tensor_slices(([text for text, _ in examples], [float(y) for _, y in examples]))
    dataset = dataset.shuffle(len(examples)).repeat() if training else dataset
    cores, settings = runs.cores(), tf.data.Options()
    settings.threading.private_threadpool_size = cores
    dataset = dataset.batch(batch).map(lambda text, label: (vectorizer(text), label), num_parallel_calls=cores)
    dataset = dataset.map(lambda ids, label: (with_scraps(ids), label)) if training else dataset
    return dataset.prefetch(2).with_options(settings)


def on_raw_text(vectorizer: Any, network: Any) -> Any:
    """The model to save: with its vocabulary, in fp32 for whatever loads it, and without the optimizer's state."""
    keras.config.set_dtype_policy("float32")
    plain = make_network(vectorizer)
    plain.set_weights(network.get_weights())
    return keras.Sequential([keras.Input((), dtype="string"), vectorizer, plain])


class Report(keras.callbacks.Callback):
    def __init__(self, run: Run, steps_in_round: int) -> None:
        super().__init__()
        self.run, self.steps_in_round = run, steps_in_round

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        values = {name.replace("val_", "eval_"): float(value) for name, value in logs.items()}
        self.run.report((epoch + 1) * self.steps_in_round, **values)


def draw_curves(rows: list[dict[str, float]], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except Exception as error:  # a centre's Python may lack it, or have one that was built for another numpy
        print(f"The curves were not drawn, because matplotlib could not be imported: {error}", file=sys.stderr)
        path.write_text(NO_PLOT)
        return
    figure, steps = Figure(figsize=(8, 2.8), tight_layout=True), [row["step"] for row in rows]
    for axes, name in zip(figure.subplots(1, 2), ("accuracy", "loss"), strict=True):
        axes.plot(steps, [row[name] for row in rows], "o-", label="training", gid=name)
        axes.plot(steps, [row[f"eval_{name}"] for row in rows], "o-", label="held-out", gid=f"eval_{name}")
        axes.set(title=name.title(), xlabel="step")
        axes.legend()
    figure.savefig(path)


def read_examples(args: argparse.Namespace) -> tuple[list[Example], list[Example], list[str]]:
    """Texts with 0 or 1, to train on and to hold out, and the two labels in alphabetical order."""
    examples = [(text, label.casefold()) for text, label in data.labelled(args)]
    labels = sorted(counts := Counter(label for _, label in examples))
    found = ", ".join(f"{label[:40]!r} ({count:,})" for label, count in counts.most_common(8))
    fix = "Correct them, choose another --label-column, or use the workload `classify`, which takes any number"
    require(len(labels) == 2, f"{args.data} needs two different labels, and has {len(labels):,}: {found}. {fix}.")
    most = args.texts or len(examples)
    parts = data.split(examples, most // 5, args.seed)
    train, held_out = ([(text, labels.index(label)) for text, label in part] for part in parts)
    data.say_left_out(max(0, len(train) + len(held_out) - most), len(examples), "do not fit into --size or --texts")
    train = train[: most - len(held_out)]
    require(len({label for _, label in train}) == 2, "The texts that are left to train on all have the same label.")
    is_imdb = labels == ["0", "1"] and runs.describe(args.data)["source"].startswith("IMDb reviews")
    return train, held_out, ["negative", "positive"] if is_imdb else labels


def save(model: Any, run: Run, held_out: list[Example]) -> dict[str, float]:
    """The file gets its name once it is known to load, so that nobody finds half a model. Returns its accuracy."""
    model.save(staged := run.folder / "part.keras")
    texts, truth = zip(*held_out, strict=True)
    logits = keras.models.load_model(staged).predict(tf.constant(texts), batch_size=256, verbose=0)[:, 0]
    require(all(map(math.isfinite, logits)), "The model's output is not a finite number. Lower --rate.")
    staged.replace(run.folder / "model.keras")
    accuracy = sum(bool(logit > 0) == label for logit, label in zip(logits, truth, strict=True)) / len(truth)
    majority = max(Counter(truth).values()) / len(truth)
    print(f"held-out accuracy: {accuracy:.1%}, where one label for all gets {majority:.1%}")
    return {"accuracy": accuracy, "majority_accuracy": majority}


def sentiment(args: argparse.Namespace) -> Run:
    gpu = use_gpu(runs.cores())
    keras.utils.set_random_seed(args.seed)
    train, held_out, labels = read_examples(args)
    vectorizer = make_vectorizer(train, args.vocabulary, args.length)
    args.length = vectorizer.get_config()["output_sequence_length"]
    args.batch = min(args.batch, len(train))
    args.epochs = args.epochs or max(2, math.ceil(100 * args.batch / len(train)))
    steps_in_round = math.ceil(args.epochs * len(train) / args.batch / ROUNDS)
    run = Run("sentiment", args, labels=labels, device=gpu or "cpu", precision=gpu_precision() if gpu else "fp32")
    if run.completed:
        return run
    (run.folder / "metrics.jsonl").unlink(missing_ok=True)  # there only after a requeue, which starts again
    run.update(data=run.record["data"] | {"train": len(train), "held_out": len(held_out)})
    print(f"texts: {len(train):,} to train on and {len(held_out):,} held out")
    print(f"model: knows {vectorizer.vocabulary_size():,} words, and reads the first {args.length} of a text")

    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]  # Slurm counts as nvidia-smi does
    with run.recording(first_gpu if gpu and tf.test.is_built_with_cuda() else None):
        keras.config.set_dtype_policy(POLICIES[run.record["precision"]])
        network = make_network(vectorizer)
        compile_network(network, args.rate, ROUNDS * steps_in_round)
        began = time.monotonic()
        network.fit(
            batches(train, vectorizer, args.batch, training=True),
            validation_data=batches(held_out, vectorizer, 256, training=False),
            epochs=ROUNDS,
            steps_per_epoch=steps_in_round,
            callbacks=[Report(run, steps_in_round)],
            shuffle=False,
            verbose=0,
        )
        seconds = time.monotonic() - began
        model = on_raw_text(vectorizer, network)
        metrics = save(model, run, held_out) | {"train_seconds": round(seconds, 1)}
    samples = dict(zip(SAMPLES, model(tf.constant(SAMPLES)).numpy()[:, 0].tolist(), strict=True))
    draw_curves(run.metrics, run.folder / "curves.svg")
    run.update(status="completed", metrics=metrics, samples=samples)
    return run


def main(argv: list[str] | None = None) -> int:
    return runs.exit_status(lambda: sentiment(parse_arguments(argv)))


if __name__ == "__main__":
    sys.exit(main())
