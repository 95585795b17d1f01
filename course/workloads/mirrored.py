"""Train the sentiment classifier on several GPUs, with TensorFlow's mirrored strategies.

One node, with one task that drives all its GPUs (MirroredStrategy):

    python -m course.workloads.mirrored --data reviews.jsonl --out runs

Several nodes, with one such task on each (MultiWorkerMirroredStrategy):

    srun python -m course.workloads.mirrored --data reviews.jsonl --out runs --workers $(scontrol show hostnames)

The first worker writes OUT/mirrored-JOBID/, which holds model.keras, run.json and metrics.jsonl.
"""

import argparse
import hashlib
import json
import math
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import keras
import tensorflow as tf

from course.workloads import data, runs, sentiment
from course.workloads.runs import Problem, Run, between, require
from course.workloads.sentiment import Example

REPORTS = 5
SIZES: dict[str, dict[str, int | None]] = {
    "small": {"texts": 2_500, "steps": 60, "length": 200},
    "workshop": {"texts": 25_000, "steps": 500, "length": 400},
    "full": {"texts": None, "steps": 650, "length": 400},
}
ALL_DATA: dict[str, int | None] = {"texts": None, "steps": None, "length": 400}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    data.add_arguments(parser := runs.parser(__doc__, checkpoints=False))
    parser.add_argument("--label-column", help='its name, if not "label"; in a table with no header, its number')
    parser.add_argument("--size", choices=SIZES, help="2,500 texts, 25,000, or all; without it, all")
    parser.add_argument("--workers", nargs="+", default=[], metavar="NODE", help="the node of each task, in order")
    parser.add_argument("--cpu-replicas", type=between(1, 8), default=1, help="for one worker that has no GPU")
    parser.add_argument("--steps", type=between(1), help="without --size, enough for two passes, and at least 60")
    parser.add_argument("--batch", type=between(1, 65_536), default=64, help="texts in a step, over all replicas")
    parser.add_argument("--rate", type=between(0.0), default=0.01, help="the first learning rate, which falls to 0")
    parser.set_defaults(**SIZES.get(parser.parse_args(argv).size, ALL_DATA))
    return parser.parse_args(argv)


def describe_cluster(workers: Sequence[str]) -> dict[str, Any]:
    """TF_CONFIG: every worker's address, which is the same for all, and which of them this one is."""
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks != max(1, len(workers)):
        raise Problem(
            f"{tasks} task(s) were started, and --workers names {len(workers)} node(s). For several nodes, start one "
            "task on each with srun, and add --workers $(scontrol show hostnames)."
        )
    addresses = []
    for index, node in enumerate(workers):
        port = 10_000 + (8 * int(os.environ.get("SLURM_JOB_ID", 0)) + index % 8) % 10_000  # jobs may share a node
        try:
            addresses.append(f"{socket.gethostbyname(node)}:{port}")  # gRPC's own look-up misses some centres' names
        except OSError:
            raise Problem(f"--workers: no node is called {node!r}. Give each name as a word of its own.") from None
    index = int(os.environ["SLURM_PROCID"]) if tasks > 1 else 0
    return {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}


def make_strategy(cluster: dict[str, Any], gpu: str | None, cpu_replicas: int) -> Any:
    """This must come before any operation. With several workers, it waits until all have arrived."""
    if len(cluster["cluster"]["worker"]) > 1:
        os.environ["TF_CONFIG"] = json.dumps(cluster)
        print(f"TF_CONFIG={os.environ['TF_CONFIG']}", flush=True)
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):  # or the workers call each other through the proxy
            os.environ.pop(name, None)
        return tf.distribute.MultiWorkerMirroredStrategy()
    if gpu:
        return tf.distribute.MirroredStrategy()
    parts = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    return tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(cpu_replicas)])


def shared_batches(strategy: Any, train: Sequence[Example], vectorizer: Any, batch: int, seed: int) -> Any:
    """All workers shuffle alike and each keeps its own share, so any number of replicas sees the same global batch."""
    pairs = vectorizer([text for text, _ in train]).numpy(), [[float(label)] for _, label in train]

    def for_worker(context: Any) -> Any:
        dataset = tf.data.Dataset.from_tensor_slices(pairs).shuffle(len(train), seed).repeat()
        dataset = dataset.shard(context.num_input_pipelines, context.input_pipeline_id)
        return dataset.batch(context.get_per_replica_batch_size(batch), drop_remainder=True).prefetch(2)

    return iter(strategy.distribute_datasets_from_function(for_worker))


def make_step(strategy: Any, network: Any, optimizer: Any, batch: int) -> Callable[[Any], Any]:
    """Not `fit`, which in Keras 3 fails with several workers."""

    def on_replica(ids: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            losses = keras.losses.binary_crossentropy(labels, network(ids, training=True), from_logits=True)
            loss = tf.reduce_sum(losses) / batch  # the global batch, since the replicas' gradients are added up
        # An embedding's gradient comes as a list of rows, and NCCL adds up only whole tensors.
        gradients = [tf.convert_to_tensor(part) for part in tape.gradient(loss, network.trainable_variables)]
        optimizer.apply(gradients, network.trainable_variables)  # the all-reduce is in here
        return loss

    def step(pair: Any) -> Any:
        return strategy.reduce("SUM", strategy.run(on_replica, pair), axis=None)

    return tf.function(step, autograph=False)  # type: ignore[no-any-return]


def fingerprints(strategy: Any, network: Any) -> list[str]:
    """A hash of the weights of each of this worker's replicas."""
    copies = zip(*(strategy.experimental_local_results(weight.value) for weight in network.weights), strict=True)
    return [hashlib.sha256(b"".join(part.numpy().tobytes() for part in copy)).hexdigest()[:12] for copy in copies]


def require_equal(strategy: Any, own: list[str]) -> None:
    """Compare the fingerprints of all workers' replicas. They travel as floats, which every backend can send."""
    values = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant([list(own[replica.replica_id_in_sync_group % len(own)].encode())], tf.float32)
    )
    if len({row.tobytes() for row in strategy.gather(values, axis=0).numpy()}) > 1:
        raise Problem("The replicas ended with different weights, so they did not share all of their gradients.")


def mirrored(args: argparse.Namespace) -> None:
    cluster = describe_cluster(args.workers)
    gpu = sentiment.use_gpu(runs.cores(), every=True)
    strategy = make_strategy(cluster, gpu, args.cpu_replicas)
    worker, replicas = cluster["task"]["index"], strategy.num_replicas_in_sync
    require(args.batch % replicas == 0, f"--batch {args.batch} must be a multiple of the {replicas} replicas.")
    keras.utils.set_random_seed(args.seed)
    train, held_out, labels = sentiment.read_examples(args)
    args.steps = args.steps or max(60, math.ceil(2 * len(train) / args.batch))
    data.say_left_out(max(0, len(train) - args.steps * args.batch), len(train), "do not fit into --size or --steps")
    vectorizer = sentiment.make_vectorizer(train, 20_000, args.length)
    with strategy.scope():  # a variable that is made in here has a copy on every replica
        network = sentiment.make_network(vectorizer)
        optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(args.rate, args.steps))
        optimizer.build(network.trainable_variables)
    batches = shared_batches(strategy, train, vectorizer, args.batch, args.seed)
    step = make_step(strategy, network, optimizer, args.batch)

    run = Run("mirrored", args, labels=labels, replicas=replicas, workers=args.workers) if worker == 0 else None
    if run:
        (run.folder / "metrics.jsonl").unlink(missing_ok=True)  # there only after a requeue, which starts again
        name = "MultiWorkerMirroredStrategy" if len(args.workers) > 1 else "MirroredStrategy"
        print(f"{name}: {replicas} replicas x {args.batch // replicas} texts", flush=True)
    with run.recording(None) if run else nullcontext():
        losses = []
        for done in range(1, args.steps + 1):
            losses.append(float(step(next(batches))))
            require(math.isfinite(losses[-1]), f"At step {done} the loss is not a finite number. Lower --rate.")
            if run and (done % math.ceil(args.steps / REPORTS) == 0 or done == args.steps):
                run.report(done, loss=sum(losses) / len(losses))
                losses.clear()
        for replica, fingerprint in enumerate(own := fingerprints(strategy, network)):
            print(f"replica {worker * len(own) + replica} on {socket.gethostname()}: weights {fingerprint}", flush=True)
        require_equal(strategy, own)
        if run:  # this model is made outside the strategy, so one worker can test and save it alone
            metrics = sentiment.save(sentiment.on_raw_text(vectorizer, network), run, held_out)
            run.update(status="completed", metrics=metrics)


def main(argv: list[str] | None = None) -> int:
    return runs.exit_status(lambda: mirrored(parse_arguments(argv)))


if __name__ == "__main__":
    sys.exit(main())
