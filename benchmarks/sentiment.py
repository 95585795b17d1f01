"""How soon the sentiment workload reaches 80% held-out accuracy, beside the usual recipe, and where it ends up.

Both have all the reviews, the same split, fp32 and the same threads. The clock covers making the vocabulary, tracing
and training, and stands still during evaluation. Each runs until it reaches the goal, or for all of its epochs.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import tensorflow as tf
from keras import layers

from course.assets.store import Store
from course.workloads import runs, saved, sentiment
from course.workloads.sentiment import Example

GOAL = 0.8


class Race(keras.callbacks.Callback):
    def __init__(self, look_every: float) -> None:
        super().__init__()
        self.look_every, self.since = look_every, time.perf_counter()
        self.seconds = self.accuracy = 0.0

    def run(self, network: Any, train: Any, held_out: Any, steps: int) -> None:
        self.held_out = held_out
        network.fit(train, steps_per_epoch=steps, callbacks=[self], shuffle=False, verbose=0)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (lap := time.perf_counter() - self.since) < self.look_every or batch < 10:
            return
        self.seconds, self.steps = self.seconds + lap, batch + 1
        right = [(self.model.predict_on_batch(ids)[:, 0] > 0) == (labels.numpy() > 0) for ids, labels in self.held_out]
        self.accuracy = float(sum(map(sum, right)) / sum(map(len, right)))
        self.model.stop_training = self.accuracy >= GOAL
        self.since = time.perf_counter()

    def __str__(self) -> str:
        return f"{self.accuracy:.1%} after {self.seconds:.1f} s and {self.steps} steps"


def workload(race: Race, train: list[Example], held_out: list[Example]) -> Race:
    args = sentiment.parse_arguments(["--data=-", "--out=-"])
    steps = 2 * len(train) // args.batch
    vectorizer = sentiment.make_vectorizer(train, args.vocabulary, args.length)
    sentiment.compile_network(network := sentiment.make_network(vectorizer), args.rate, steps)
    batches = sentiment.batches(train, vectorizer, args.batch, training=True)
    race.run(network, batches, sentiment.batches(held_out, vectorizer, 256, training=False), steps)
    return race


def usual(race: Race, train: list[Example], held_out: list[Example]) -> Race:
    vectorizer = layers.TextVectorization(max_tokens=1000)
    vectorizer.adapt(tf.data.Dataset.from_tensor_slices([text for text, _ in train]).batch(1024))
    network = keras.Sequential(
        [
            layers.Embedding(1000, 64, mask_zero=True),
            layers.Bidirectional(layers.LSTM(64)),
            layers.Dense(64, activation="relu"),
            layers.Dense(1),
        ]
    )
    network.compile(keras.optimizers.Adam(1e-4), keras.losses.BinaryCrossentropy(from_logits=True))

    def batches(examples: list[Example], training: bool) -> Any:
        data = tf.data.Dataset.from_tensor_slices(([text for text, _ in examples], [float(y) for _, y in examples]))
        data = data.shuffle(len(examples)).repeat() if training else data
        return data.batch(64).map(lambda text, label: (vectorizer(text), label)).prefetch(tf.data.AUTOTUNE)

    by_length = sorted(held_out, key=lambda example: len(example[0]))  # which only shortens the untimed part
    race.run(network, batches(train, True), batches(by_length, False), steps=10 * len(train) // 64)
    return race


def main() -> None:
    (store := Store.at(None)).fetch("small")
    warnings.filterwarnings("ignore", ".*mask attached")  # nothing after the LSTM needs the mask
    keras.config.disable_interactive_logging()
    sentiment.use_gpu(cores := runs.cores())
    keras.utils.set_random_seed(0)
    train, held_out, _ = sentiment.read_examples(sentiment.parse_arguments([f"--data={store.reviews}"]))
    print(f"{len(train):,} reviews to train on, {len(held_out):,} held out, {cores} threads, fp32")

    print("workload:    ", ours := workload(Race(look_every=0.5), train, held_out), flush=True)
    print("usual recipe:", theirs := usual(Race(6 * ours.seconds), train, held_out))
    bound = "at least " if theirs.accuracy < GOAL else ""
    gain = f"{bound}{theirs.seconds / ours.seconds:.0f} times sooner" if ours.accuracy >= GOAL else "never"
    print(f"reaches {GOAL:.0%}:  {gain}  (target 10)", flush=True)

    with tempfile.TemporaryDirectory() as out:
        for size, target in (("small", 80), ("full", 87)):
            command = ["course.workloads.sentiment", f"--data={store.reviews}", f"--out={out}", f"--size={size}"]
            subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)
            metrics = saved.find(Path(out), ["sentiment"], "latest").record["metrics"]
            print(f"--size {size}: {metrics['accuracy']:.1%} after {metrics['train_seconds']} s  (target {target}%)")


if __name__ == "__main__":
    main()
