"""TensorFlow can be set up only once, so each use of a workload is a process."""

import csv
import json
import os
import pty
import random
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from course import export
from course.errors import CourseError
from course.widgets.scorer import Scorer
from course.workloads.runs import Problem
from course.workloads.saved import SavedRun
from tests.support import eventually

LABELS = ["<i>no</i>", "yes"]


def command(workload, *args):
    return [sys.executable, "-m", f"course.workloads.{workload}", *map(str, args)]


def workload(*args, **env):
    return subprocess.run(command(*args), env=os.environ | env, capture_output=True, text=True)


def read(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, private_home):
    """From a spreadsheet's file, by the exported copy of the workloads. A tenth of the labels are wrong."""
    folder, dice = tmp_path_factory.mktemp("my sentiment"), random.Random(0)
    rows = []
    for n in range(300):
        words = [*dice.choices(["a", "film", "\x85", "très", "Ёж", "«bon»"], k=9), ("dull", "wonderful")[n % 2]]
        rows.append((" ".join(dice.sample(words, 10)), LABELS[(n + (dice.random() < 0.1)) % 2]))
    with (data := folder / "my reviews.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Review", "Mood"), *rows, *rows[:40], ("no label", "")])
    options = ["--data", data, "--out", folder, "--text-column=review", "--label-column=mood", "--epochs=8"]
    env = {"SLURM_JOB_ID": "41", "SLURM_JOB_GPUS": "0", "COURSE_PLACEHOLDER_GPUS": "1"}
    done = workload("sentiment", *options, PYTHONPATH=str(export.library(folder / "lib")), **env)
    assert done.returncode == 0, done.stderr
    return SavedRun(folder / "sentiment-41"), data, done.stdout


@pytest.fixture
def run(trained):
    os.environ["COURSE_RUNS"] = str(trained[0].folder.parent)
    return trained[0]


def test_a_run_says_what_it_used_and_plots_its_metrics(trained):
    run, _, log = trained
    assert log.startswith("device: CPU, because the practice cluster's GPUs are placeholders")
    assert "1 of 341 examples, which have no label" in log
    assert "of 340 examples, which repeat" in log
    assert (run.record["labels"], run.record["precision"]) == (LABELS, "fp32")
    picture = ElementTree.parse(run.folder / "curves.svg")
    for name in ("accuracy", "loss", "eval_accuracy", "eval_loss"):
        assert len(picture.findall(f".//{{*}}g[@id='{name}']//{{*}}use")) == len(run.metrics) == 10  # the markers


def test_without_matplotlib_the_picture_says_why_it_has_no_curves(monkeypatch, capsys):
    from course.workloads import sentiment

    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    sentiment.draw_curves([{"step": 1}], Path("curves.svg"))
    picture = ElementTree.parse("curves.svg")
    assert "no working matplotlib" in picture.findtext("{*}text")
    assert "matplotlib could not be imported" in capsys.readouterr().err


def test_plain_keras_loads_the_model_and_finds_the_same_logits_and_accuracy(trained):
    from course.workloads import sentiment

    run, data, _ = trained
    options = [f"--data={data}", "--text-column=review", "--label-column=mood"]
    _, held_out, _ = sentiment.read_examples(sentiment.parse_arguments(options))
    code = """import json, sys, keras, tensorflow as tf
model = keras.models.load_model(sys.argv[1])
print(json.dumps([model(tf.constant(texts)).numpy()[:, 0].tolist() for texts in json.load(sys.stdin)]))"""
    given = json.dumps([list(run.record["samples"]), [text for text, _ in held_out], [""]]).encode()
    output = subprocess.check_output([sys.executable, "-c", code, run.folder / "model.keras"], input=given)
    samples, logits, _ = json.loads(output)
    assert samples == list(run.record["samples"].values())
    accuracy = sum((logit > 0) == label for logit, (_, label) in zip(logits, held_out, strict=True)) / len(logits)
    assert 0.75 < run.record["metrics"]["accuracy"] == accuracy < 1
    assert run.metrics[-1]["eval_accuracy"] == pytest.approx(accuracy)


def test_there_must_be_two_labels_and_only_the_fetched_reviews_get_new_names():
    from course.workloads import sentiment

    def labels(*found):
        Path("a.csv").write_text("text,label\n" + "".join(f"film {n},{x}\n" for n, x in enumerate(found * 9)))
        return sentiment.read_examples(sentiment.parse_arguments(["--data=a.csv"]))[2]

    with pytest.raises(Problem, match=r"'so-so' \(9\).*`classify`"):
        labels("pos", "neg", "so-so")
    assert (labels("POS", "Neg"), labels(1, 0)) == (["neg", "pos"], ["0", "1"])
    Path("a.source").write_text("IMDb reviews (Maas et al., 2011), from somewhere")
    assert labels(1, 0) == ["negative", "positive"]


def test_a_granted_gpu_that_tensorflow_cannot_use_stops_the_job_before_anything_is_read():
    done = workload("sentiment", "--data=absent", "--out=runs", SLURM_JOB_GPUS="0", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, "cannot use it" in done.stderr, Path("runs").exists()) == (2, True, False)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_a_network_that_trained_in_16_bits_is_saved_in_32(policy):
    import keras

    from course.workloads import sentiment

    examples = [("Très BON, film!\x85 a\u2003b", 1), ("dull", 0)]
    vectorizer = sentiment.make_vectorizer(examples, 100, None)
    assert 1 not in vectorizer([examples[0][0]]).numpy()  # our words are TensorFlow's
    keras.config.set_dtype_policy(policy)
    try:
        sentiment.compile_network(network := sentiment.make_network(vectorizer), 0.05, 20)
        network.fit(sentiment.batches(examples, vectorizer, 2, True), steps_per_epoch=20, shuffle=False, verbose=0)
    finally:
        model = sentiment.on_raw_text(vectorizer, network)
    assert network.layers[1].compute_dtype == policy.removeprefix("mixed_")
    assert {layer.compute_dtype for layer in model.layers[1].layers} == {"float32"}
    good, bad = model(keras.ops.convert_to_tensor([text for text, _ in examples])).numpy()[:, 0]
    assert bad < 0 < good


def test_the_prompt_answers_each_line_and_ends_at_ctrl_d(run):
    ours, theirs = pty.openpty()
    with subprocess.Popen(command("score", "--run=41"), stdin=theirs, stdout=subprocess.PIPE, text=True) as prompt:
        for typed, answer in ((b"a wonderful film", "> yes "), (b"", "no words"), (b"\xff\xfe", "unknown words")):
            os.write(ours, typed + b"\n")
            assert answer in prompt.stdout.readline()
        os.write(ours, b"\x04")
        assert prompt.wait(60) == 0
    os.close(ours)
    os.close(theirs)


def test_a_killed_file_resumes_to_the_results_of_an_unbroken_one(run):
    odd = ["", "很好看", "wonderful " * 500_000, '=HYPERLINK("x")', "two\nlines"]
    given = odd + [f"a {('dull', 'wonderful')[n % 3 > 0]} film {n}" for n in range(1500)]
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in given))
    assert workload("score", "--data=in.jsonl", "--out=whole.csv").returncode == 0
    options, part = ["score", "--data=in.jsonl", "--out=broken.csv"], Path("broken.csv.parts/0.part")
    with subprocess.Popen(command(*options, "--batch=1")) as process:
        eventually(lambda: part.exists() and part.stat().st_size > 50_000, seconds=120)
        process.kill()
    assert not Path("broken.csv").exists()
    assert "of which 0 were" not in workload(*options).stdout
    whole, broken = read("whole.csv"), read("broken.csv")
    assert [row["text"] for row in broken] == [row["text"] for row in whole]
    assert [row["text"] for row in broken[3:]] == ["'" + odd[3], *given[4:]]
    assert [float(row["logit"]) for row in broken] == pytest.approx([float(row["logit"]) for row in whole], abs=0.002)
    assert [row["label"] for row in broken[5:8]] == [LABELS[0], "yes", "yes"]
    assert [row["note"] for row in broken[:3]] == [
        "no words",
        "mostly unknown words",
        "only the first 10 words were read",
    ]


def test_the_box_follows_what_is_typed_and_says_when_its_program_is_gone(run):
    box = Scorer(run)
    box.text.value = "a\ndull\r\nfilm"
    assert "<b>&lt;i&gt;no&lt;/i&gt;</b>" in box.verdict.value
    box.text.value = "très wonderful"
    assert "<b>yes</b>" in box.verdict.value
    assert box.ask("“wonderful” film…") == box.ask('"wonderful" film...')
    assert (box.ask("«bon»")["note"], box.ask("bon")["note"]) == ("", "mostly unknown words")  # as it was learned
    box.process.kill()
    box.process.wait()
    box.text.value = "more"
    assert "has stopped" in box.verdict.value
    box.close()


def test_a_damaged_model_is_explained(run):
    copy = SavedRun(shutil.copytree(run.folder, Path("copy")))
    (copy.folder / "model.keras").write_bytes(b"half")
    with pytest.raises(CourseError, match="Cannot load the model"):
        Scorer(copy)
