"""Train a small masked language model with TensorFlow and Horovod, one rank for each GPU.

    srun python horovod_mlm.py reviews.jsonl

The data is JSON Lines with a "text" in each line. This file stands alone, and runs on Python 3.9 with TensorFlow 2.15:
Horovod lives in an environment of its own, which is too old for the rest of the course.
The five numbered comments mark all that Horovod adds to a script for one GPU.
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import json
import os
import socket
import sys
from pathlib import Path
from typing import Any, NoReturn

import horovod.tensorflow as hvd  # type: ignore[import-not-found]
import tensorflow as tf

TEXTS, WORDS, LENGTH, WIDTH = 2_000, 1_000, 32, 32
BATCH = 16  # for each rank
UNKNOWN, MASK = 1, WORDS


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    return args


def refuse(message: str) -> NoReturn:
    print(f"horovod_mlm: {message}", file=sys.stderr)
    sys.exit(2)


def read_ids(path: Path) -> Any:
    try:
        with path.open(encoding="utf-8-sig") as file:
            texts = [json.loads(line)["text"] for line in itertools.islice(filter(str.strip, file), TEXTS)]
    except (OSError, ValueError, KeyError, TypeError) as error:
        refuse(f'{path} must be JSON Lines in UTF-8, with a "text" in each line. {type(error).__name__}: {error}')
    texts = [text for text in texts if isinstance(text, str) and text.strip()]
    if len(texts) < hvd.size():
        refuse(f"{path} has {len(texts)} texts, which is not one for each of {hvd.size()} ranks.")
    vectorizer = tf.keras.layers.TextVectorization(WORDS, output_sequence_length=LENGTH)
    vectorizer.adapt(texts, batch_size=TEXTS)
    return vectorizer(texts)


def make_model() -> Any:
    """One transformer layer. From word ids and their positions, to a logit for every word at every position."""
    layers = tf.keras.layers
    ids, positions = tf.keras.Input((LENGTH,), dtype="int64"), tf.keras.Input((LENGTH,), dtype="int64")
    x = layers.Embedding(WORDS + 1, WIDTH)(ids) + layers.Embedding(LENGTH, WIDTH)(positions)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, WIDTH // 2)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(x)))
    return tf.keras.Model([ids, positions], layers.Dense(WORDS)(x))


def masked_loss(model: Any, ids: Any) -> Any:
    hidden = (tf.random.uniform(ids.shape) < 0.15) & (ids > UNKNOWN)
    positions = tf.broadcast_to(tf.range(LENGTH, dtype=tf.int64), ids.shape)
    logits = model([tf.where(hidden, tf.constant(MASK, tf.int64), ids), positions])
    losses, weights = tf.nn.sparse_softmax_cross_entropy_with_logits(ids, logits), tf.cast(hidden, tf.float32)
    return tf.math.divide_no_nan(tf.reduce_sum(weights * losses), tf.reduce_sum(weights))


def main() -> None:
    args = parse_arguments(None)
    hvd.init()  # 1. Meet the other ranks. MPI knows where they are.
    if hvd.size() != (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", hvd.size()))):
        refuse(
            f"srun started {tasks} tasks, but MPI sees {hvd.size()}, so each would train alone. "
            "Give srun the --mpi option that the centre documents; `srun --mpi=list` has the choices."
        )
    tf.config.threading.set_intra_op_parallelism_threads(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
    if gpus := tf.config.list_physical_devices("GPU"):  # 2. Take one GPU.
        tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")
    tf.keras.utils.set_random_seed(hvd.rank())  # so that each rank hides other words

    data = tf.data.Dataset.from_tensor_slices(read_ids(args.data))
    data = data.shard(hvd.size(), hvd.rank())  # 3. Take a share of the data.
    batches = iter(data.shuffle(TEXTS).repeat().batch(BATCH, drop_remainder=True))

    model, optimizer = make_model(), tf.keras.optimizers.legacy.Adam(0.01)
    hvd.broadcast_variables(model.variables, root_rank=0)  # 4. Start from rank 0's weights.

    def train_on(ids: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = masked_loss(model, ids)
        tape = hvd.DistributedGradientTape(tape, sparse_as_dense=True)  # 5. Average the gradients over the ranks.
        optimizer.minimize(loss, model.trainable_variables, tape=tape)
        return hvd.allreduce(loss)

    step = tf.function(train_on)
    if hvd.rank() == 0:
        print(f"Horovod: {hvd.size()} ranks x {BATCH} texts, on {'GPUs' if gpus else 'CPUs'}", flush=True)
        print(f"data: at most the first {TEXTS:,} texts, since this example saves no model", flush=True)
    for done in range(1, args.steps + 1):
        loss = step(next(batches))
        if hvd.rank() == 0 and (done in (1, args.steps) or done % max(1, args.steps // 4) == 0):
            print(f"step {done:>4}  loss {float(loss):.3f}", flush=True)
    fingerprint = hashlib.sha256(b"".join(weights.tobytes() for weights in model.get_weights())).hexdigest()[:12]
    print(f"rank {hvd.rank()} on {socket.gethostname()}: weights {fingerprint}", flush=True)
    if len(set(hvd.allgather_object(fingerprint))) > 1:
        refuse("The ranks ended with different weights, so they did not share all of their gradients.")


if __name__ == "__main__":
    main()
