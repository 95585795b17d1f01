"""Lesson 08: a Keras sentiment classifier."""

import math
import tempfile
from collections import Counter
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from typing import Any

from course.authoring import JOB_ID, JobScript, Site, Wrong, call, choices, exercise, require_tensorflow, short

_TEXTS = ["A good film, a very good film.", "a BAD film", "a very very good plot"]
_LAYERS = ("Embedding", "Conv1D", "MaxPooling1D", "Bidirectional", "GlobalMaxPooling1D", "Dense")


def _frameworks() -> tuple[Any, Any]:
    require_tensorflow()
    return import_module("keras"), import_module("tensorflow")


@exercise(
    "Create the layer, adapt it to the texts, and then return the layer itself.",
    "The table above has the names of the two settings. `adapt` changes the layer, and returns nothing.",
)
def make_vectorizer(answer: Any, site: Site) -> None:
    keras, tf = _frameworks()
    layer = call(answer, list(_TEXTS), 6, 5, shown="make_vectorizer(three texts, words=6, length=5)")
    if not isinstance(layer, keras.layers.TextVectorization):
        raise Wrong(f"make_vectorizer returned {type(layer).__name__}, and should return the layer itself.")
    known = [str(word) for word in layer.get_vocabulary()]
    if len(known) <= 2:
        raise Wrong("The layer knows no words yet. Call its method adapt with the texts.")
    if len(known) != 6 or set(known[2:]) != {"a", "good", "film", "very"}:
        raise Wrong(
            f"With words=6, the vocabulary is {short(known)}. It should have 6 entries: padding, the unknown word, "
            "and the four most common words of the texts, in lower case and without punctuation."
        )
    for text in ("good", _TEXTS[0]):
        if (shape := tuple(layer(tf.constant([text])).shape)) != (1, 5):
            raise Wrong(f"With length=5, {text!r} became ids of shape {shape}. Every text should give 5 ids.")
    if (ids := layer(tf.constant(["GOOD, film!"])).numpy()[0].tolist()) != [
        known.index("good"),
        known.index("film"),
        0,
        0,
        0,
    ]:
        raise Wrong(f"'GOOD, film!' became {ids}, and should become the ids of 'good' and 'film', and then padding.")


@exercise(
    "Each method returns a new data set, so assign it or chain the calls. Use the order of the table.",
    "The function that you give to `map` takes two arguments, the texts and the labels, and returns two.",
    "The buffer must hold all the texts. Shuffle single texts, before they are put in batches.",
    points=2,
)
def make_batches(answer: Any, site: Site) -> None:
    keras, tf = _frameworks()
    count = 64 * 20 + 10
    # Sorted by label, like the reviews. Text n is one word, whose id is n + 2.
    texts, labels = [f"w{n}" for n in range(count)], [int(n >= count / 2) for n in range(count)]
    vectorizer = keras.layers.TextVectorization(vocabulary=texts, output_sequence_length=2)

    def one_pass(data: Any) -> list[list[int]]:
        if not isinstance(data, tf.data.Dataset):
            raise Wrong(f"make_batches returned {type(data).__name__}, and should return a tf.data.Dataset.")
        if not isinstance(spec := data.element_spec, tuple) or len(spec) != 2:
            raise Wrong("Each element should be a pair: the ids, and the labels. Does `map` return both?")
        if spec[0].dtype == tf.string:
            raise Wrong("The batches still hold text, and the network takes ids.")
        if spec[0].shape.rank != 2:
            raise Wrong("The ids should have two dimensions: 64 texts, and the ids of each. Call `batch` exactly once.")
        found = [((ids[:, 0] - 2).tolist(), ys.ravel().tolist()) for ids, ys in data.take(99).as_numpy_iterator()]
        if len(found[0][0]) != 64:
            raise Wrong(f"The first batch has {len(found[0][0])} texts, and should have 64.")
        if Counter(n for rows, _ in found for n in rows) != Counter(range(count)):
            total = sum(len(rows) for rows, _ in found)
            why = f"gave only {total:,}. Keep the smaller last batch" if total < count else "repeated some of them"
            raise Wrong(f"A pass over {count:,} texts should give each of them once, but it {why}.")
        if any([labels[n] for n in rows] != ys for rows, ys in found):
            raise Wrong("Some texts have the wrong labels. Keep them together, as pairs, from the start.")
        if not _ends_with_prefetch(data):
            raise Wrong(
                "The pipeline does not end with prefetch, so the network would wait for each batch. "
                "Prefetch after `batch` and `map`, whether `training` is true or false, and return the result."
            )
        return [rows for rows, _ in found]

    advice = {AttributeError: "from_tensor_slices takes one argument, a pair, so write from_tensor_slices((a, b))."}

    def made(training: bool) -> Any:
        return call(answer, list(texts), list(labels), vectorizer, training, shown="make_batches", advice=advice)

    if [n for rows in one_pass(made(False)) for n in rows] != list(range(count)):
        raise Wrong("With training=False the order changed, so predictions could not be matched with their texts.")
    first, second = one_pass(data := made(True)), one_pass(data)
    if first[0] == list(range(64)) and first == second:
        raise Wrong("With training=True the texts are still in their order, which is sorted by label.")
    if all(rows == sorted(rows) for rows in first):
        raise Wrong("Whole batches were shuffled, but each still has only one label. What must come before `batch`?")
    if first == second:
        raise Wrong(
            "Two passes gave the same batches, but each pass needs a new order. Use the data set's own `shuffle`, "
            "keep its default reshuffle_each_iteration=True, and do not put `cache` after it."
        )
    # With a buffer that holds them all, about 25 of the last 1,000 texts are among the first 640.
    texts, labels = ["w0"] * 25_000, [0] * 24_000 + [1] * 1_000
    if not any(ys.any() for _, ys in made(True).take(10).as_numpy_iterator()):
        raise Wrong(
            "With 25,000 texts, the first ten batches had none of the last 1,000 texts. "
            "The shuffle buffer must hold all the texts."
        )


def _ends_with_prefetch(data: Any) -> bool:
    """TensorFlow has no public way to list the steps of a pipeline."""
    while "Prefetch" not in (step := type(data).__name__):
        if "Batch" in step or "Map" in step or not (earlier := data._inputs()):
            return False
        data = earlier[0]
    return True


@exercise(
    "`compile` takes an optimizer, a loss and a list of metrics. Create each as an object, not from a string.",
    "By default, both the loss and the metric expect probabilities. Which logit means a probability of 50%?",
    points=2,
)
def compile_network(answer: Any, site: Site) -> None:
    keras, tf = _frameworks()
    # Its output is its input, so the logits are known.
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    if call(answer, network, 0.03, shown="compile_network") is not network or not network.compiled:
        raise Wrong("compile_network should compile the network that it is given, and return that network.")
    if not isinstance(network.optimizer, keras.optimizers.Adam) or isinstance(
        network.optimizer, keras.optimizers.AdamW
    ):
        raise Wrong(f"The optimizer is {type(network.optimizer).__name__}, and should be Adam.")
    if not math.isclose(rate := float(network.optimizer.learning_rate), 0.03, rel_tol=1e-4):
        raise Wrong(f"With rate=0.03, the optimizer's learning rate is {rate:.4g}. Give `rate` to Adam.")
    logits, labels = [0.02, 0.3, 2.0, -0.02, -1.0], [1, 1, 0, 0, 0]
    scores = network.test_on_batch(tf.constant(logits)[:, None], tf.constant(labels)[:, None], return_dict=True)
    right = sum(math.log1p(math.exp(-x if y else x)) for x, y in zip(logits, labels, strict=True)) / len(labels)
    seen = f"For the logits {logits} and the labels {labels}"
    if not math.isclose(loss := float(scores.pop("loss")), right, rel_tol=1e-3):
        raise Wrong(
            f"{seen}, the loss is {loss:.3f}, not {right:.3f}. Use BinaryCrossentropy, and tell it that it gets logits."
        )
    if not scores:
        raise Wrong("There is no metric, so training would report only the loss.")
    if not any(math.isclose(float(value), 0.8, rel_tol=1e-3) for value in scores.values()):
        found = ", ".join(f"{name} is {float(value):.0%}" for name, value in scores.items())
        raise Wrong(f"{seen}, {found}, but four of five are right. Give BinaryAccuracy the `threshold` for logits.")
    for name, value in scores.items():
        if "acc" in name and not math.isclose(float(value), 0.8, rel_tol=1e-3):
            raise Wrong(
                f"{seen}, one metric gives the correct 80%, but {name!r} gives {float(value):.0%}. "
                "Remove that metric, or the log would show an incorrect accuracy too."
            )


@exercise(
    "It is a keras.Sequential like `usual_network`, with an Input first and then a layer for each row of the table.",
    "The LSTM goes inside Bidirectional. The layer after it needs the LSTM's output at every step.",
    points=2,
)
def make_network(answer: Any, site: Site) -> None:
    keras, _ = _frameworks()
    layers = keras.layers
    advice = {ValueError: "If a layer got too few dimensions: by default, an LSTM gives only its last step."}
    network = call(answer, 30_000, 60, advice=advice)
    if not isinstance(network, keras.Model):
        raise Wrong(f"make_network returned {type(network).__name__}, and should return a Keras model.")
    if not network.built or network.input_shape[1:] != (60,):
        raise Wrong("With length=60, the network should begin with an Input of 60 ids.")
    stack: list[Any] = []
    activations: list[str] = []
    for layer in network.layers:
        if isinstance(layer, layers.Activation | layers.ReLU) and activations and activations[-1] == "linear":
            activations[-1] = layer.get_config().get("activation", "relu")  # the same as a setting of the layer before
        elif not isinstance(layer, layers.InputLayer):
            stack.append(layer)
            activations.append(getattr(getattr(layer, "activation", None), "__name__", "linear"))
    names = [type(layer).__name__ for layer in stack]
    for number, (found, wanted) in enumerate(zip_longest(names, _LAYERS, fillvalue="nothing"), 1):
        if found != wanted:
            why = " The LSTM must read in both directions." if wanted == "Bidirectional" else ""
            raise Wrong(
                f"As layer {number} after the Input, your network has {found}, but the table has {wanted}.{why}"
            )
    embedding, convolution, pooling, both_ways, _, dense = stack
    if not 30_000 <= embedding.input_dim <= 30_002:  # it is common, and harmless, to add rows for the reserved ids
        raise Wrong(f"With words=30000, the Embedding has {embedding.input_dim:,} rows. It needs one for each id.")
    if not isinstance(both_ways.forward_layer, layers.LSTM):
        raise Wrong(f"Bidirectional contains {type(both_ways.forward_layer).__name__}, and should contain an LSTM.")
    for setting, given, expected in (
        ("The length of the Embedding's rows", embedding.output_dim, 32),
        ("Conv1D's `filters`", convolution.filters, 32),
        ("Conv1D's `kernel_size`", convolution.kernel_size[0], 3),
        ("Conv1D's `strides`", convolution.strides[0], 1),
        ("Conv1D's `padding`", convolution.padding, "same"),
        ("Conv1D's `activation`", activations[1], "relu"),
        ("MaxPooling1D's `pool_size`", pooling.pool_size[0], 10),
        ("MaxPooling1D's `strides`", pooling.strides[0], 10),
        ("The LSTM's `units`", both_ways.forward_layer.units, 32),
        ("Bidirectional's `merge_mode`", both_ways.merge_mode, "concat"),
        ("Dense's `units`", dense.units, 1),
    ):
        if given != expected:
            raise Wrong(f"{setting} is {given!r}, and should be {expected!r}.")
    if activations[-1] != "linear":
        raise Wrong(f"The output goes through {activations[-1]}, so it is not a logit. Give Dense no activation.")


@exercise(
    "Start from the cell that failed. Only the vectorizer in it has to change.",
    "Create a second TextVectorization. Do not adapt it, but give it the first one's words as `vocabulary`.",
    "The new layer needs `output_sequence_length` too, or short and long texts will give the wrong number of ids.",
    points=2,
)
def save_model(answer: Any, site: Site) -> None:
    keras, tf = _frameworks()
    layers, texts = keras.layers, tf.constant([*_TEXTS, "well \x85 good\x85 film", "", "très bon"])
    vectorizer = layers.TextVectorization(output_sequence_length=7)
    vectorizer.adapt(texts.numpy())
    embedding = layers.Embedding(vectorizer.vocabulary_size(), 2)
    network = keras.Sequential([keras.Input((7,), dtype="int64"), embedding, layers.Flatten(), layers.Dense(1)])
    expected = network(vectorizer(texts))
    advice = {
        ValueError: "Does the new layer give as many ids for each text as the network takes? It is not always 400."
    }
    with tempfile.TemporaryDirectory() as folder:
        returned = call(answer, vectorizer, network, path := f"{folder}/model.keras", shown="save_model", advice=advice)
        if not Path(path).exists():
            raise Wrong("Nothing was saved at `path`.")
        if str(returned) != path:
            raise Wrong(f"save_model returned {short(returned)}, and should return `path`.")
        try:
            loaded = keras.models.load_model(path)
        except (TypeError, ValueError) as error:
            why = "Its vocabulary comes from adapt or set_vocabulary. Give the words when you create the layer."
            why = why if "could not be loaded" in str(error) else ""
            said = str(error).splitlines()[0].partition(" Example error")[0][:200]
            raise Wrong(f"The file does not load: {said}\n{why}".strip()) from None
    if not loaded.built or loaded.inputs[0].dtype != "string":
        raise Wrong("The saved model does not take text. It needs an Input of strings, and then a vectorizer.")
    try:
        for text in ("good", "very " * 20):
            loaded(tf.constant([text]))
    except (ValueError, tf.errors.OpError):
        raise Wrong("The file loads, but fails on a short or long text. Set its output_sequence_length.") from None
    if not tf.reduce_all(abs(loaded(texts) - expected) < 1e-6):
        raise Wrong("The file loads, but gives different logits. Every word must keep its id, even an unusual one.")


@exercise(
    "The directives are those of any job with one GPU: account, partition, time, log, the GPU, its cores and memory.",
    "%j works only in directives. In the commands, the job's id is $SLURM_JOB_ID.",
    "The last line is `cp FROM TO`. Put FROM in double quotes, because the path of the runs can contain a space.",
    points=3,
)
def sentiment_script(answer: Any, site: Site) -> None:
    wanted = f"curves-{JOB_ID}.svg"
    with JobScript(answer, site, most_minutes=60, one_gpu=True) as job:
        if (job.asked.minutes or 0) < 5:
            raise Wrong("The time limit is under 5 minutes, which may be too short for this job. Ask for 10 minutes.")
        run = f'"$COURSE_RUNS/sentiment-{JOB_ID}"'
        job.workloads(train := f"mkdir -p {run}; echo plot >{run}/curves.svg")
        job.submit("workshop")  # "full" is the default, which a script that drops its argument would get too
        training = job.workload("sentiment")
        job.must_train_on_the_reviews(training.options, "workshop")
        job.must_use("tensorflow", training.call)
        if wanted not in (copies := _plots(job.work)):
            found = f"copied as {copies[0]}" if copies else "not copied to the folder that you submit from"
            why = " Slurm replaces %j only in directives." if "%j" in found else ""
            raise Wrong(
                f"When the check ran your script as job {JOB_ID}, the plot was {found}. "
                f"The copy should be {wanted}.{why} {job.ran.complaint}".strip()
            )
        if not _plots(job.runs / f"sentiment-{JOB_ID}"):
            raise Wrong("The plot is no longer in the run's folder. Copy it, and do not move it.")
        # The other runs come both before and after this one in the order of names, and are newer.
        job.clear()
        other = '"$COURSE_RUNS/sentiment-$id"'
        job.workloads(
            f"{train}; touch -t 202001010000 {run} {run}/curves.svg\n"
            f"for id in 1 99999999; do mkdir -p {other}; echo other >{other}/curves.svg; done"
        )
        if job.submit("workshop").status or wanted not in _plots(job.work):
            raise Wrong(
                "The script works if $COURSE_RUNS has only one run, but not if it also has the runs of other jobs. "
                f"Use $SLURM_JOB_ID to name this job's folder. {job.ran.complaint}".strip()
            )


def _plots(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if path.is_file() and path.read_bytes() == b"plot\n"]


@exercise(
    "For each case, first ask whether the machine has a GPU, and whether the program needs one.",
    "Two of them are about the toolkit's compiler and its files, and one is about the libraries that run on the GPU.",
)
def remedies(answer: Any, site: Site) -> None:
    right = {
        "A": ("toolkit", "The GPU was found, and XLA is compiling for it. Which part of CUDA contains libdevice?"),
        "B": ("nothing", "This is a login node. Do you expect a GPU there?"),
        "C": ("growth", "Each model is very small. How much memory had the first process already reserved?"),
        "D": ("libraries", "It is only a warning, but the job now trains on the CPU. What could it not load?"),
        "E": (
            "toolkit",
            "ptxas is a program, and not a library that TensorFlow loads. Which part of CUDA contains it?",
        ),
    }
    choices(answer, ("growth", "libraries", "nothing", "toolkit"), right)
