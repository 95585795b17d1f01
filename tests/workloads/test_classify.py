import csv
import json
import shutil
import tracemalloc
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import transformers
from PIL import Image

from course.workloads import classify, score
from tests.workloads import tiny

pytestmark = pytest.mark.usefixtures("one_core")


def scored(capsys, *words):
    capsys.readouterr()
    assert score.main(["--runs=runs", "--json", *words]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_three_labels_of_text_become_a_model_that_score_and_transformers_apply(capsys):
    run = tiny.train(*tiny.command("texts"), "--steps=200", "--batch=16", "--rate=0.003")
    assert (run.record["labels"], run.record["metrics"]["accuracy"]) == (["<neither>", "bad", "Good"], 1)
    assert "<neither>" in ElementTree.parse(run.folder / "confusion.svg").getroot().itertext()
    texts = ["a film very a good", "very film a a bad", "a very film a", "", "a " * 9000]
    found = scored(capsys, *texts)
    assert [row["label"] for row in found[:3]] == ["Good", "bad", "<neither>"]
    assert [row["note"] for row in found[2:]] == ["", "no words", "only the first 256 tokens were read"]
    plain = transformers.pipeline("text-classification", str(run.folder / "model"), device="cpu")(texts[:3])
    assert [row["label"] for row in plain] == [row["label"] for row in found[:3]]
    assert [row["score"] for row in plain] == pytest.approx([row["probability"] for row in found[:3]], abs=0.001)


def test_a_label_that_may_be_a_typing_mistake_is_named(capsys):
    words = tiny.command("texts")
    Path("tickets.csv").write_text(Path("tickets.csv").read_text() + "good good;Good.\n")
    assert "Good." in tiny.train(*words).record["labels"]
    assert "typing mistakes: ['Good.']" in capsys.readouterr().out


def test_precision_and_recall_come_from_the_confusion_matrix():
    class Notes:
        folder, writes, update = Path(), True, (record := {}).update

    pairs = Counter({(0, 0): 6, (0, 1): 2, (1, 1): 1, (2, 0): 1})
    assert classify.report(Notes, pairs, list("abcd")) == {"accuracy": 0.7, "majority_accuracy": 0.8}
    assert {label: tuple(row.values()) for label, row in Notes.record["per_label"].items()} == {
        "a": (8, 6 / 7, 6 / 8),
        "b": (1, 1 / 3, 1),
        "c": (1, None, 0),
        "d": (0, None, None),
    }
    cells = ElementTree.parse("confusion.svg").findall(".//{*}text[@text-anchor='middle']")
    by_row = sorted((int(cell.get("y")), int(cell.get("x")), cell.text) for cell in cells)
    assert [text for *_, text in by_row] == ["6", "2", "1", "1"]


def messy_photos():
    saving = [("RGB", "JPG"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "jpeg"), ("RGB", "webp"), ("RGB", "tif")]
    for colour in tiny.COLOURS:
        Path("photos", colour, "May 2026").mkdir(parents=True)
        for n in range(24):
            mode, ending = saving[n % 6]
            image = tiny.photo(colour, n, (30 + 3 * n, 60 - n)).convert(mode)
            image.save(f"photos/{colour}/{'May 2026/' * (n % 2)}kuva ä{n}.{ending}")
    for stray in ("README.txt", ".DS_Store", "red/Thumbs.db", "red/._1.jpg", "__MACOSX/red/a.jpg", ".git/x/config"):
        Path("photos", stray).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", stray).write_text("not an image")
    Path("photos/blue/.ipynb_checkpoints").mkdir()
    tiny.photo("red", 77).save("photos/blue/.ipynb_checkpoints/a.png")
    Path("photos/green/cut.jpg").write_bytes(Path("photos/green/kuva ä0.JPG").read_bytes()[:-200])
    shutil.copy("photos/red/kuva ä0.JPG", "photos/red/copy.jpg")
    shutil.move("photos/blue", "elsewhere")
    Path("photos/blue").symlink_to("../elsewhere")


@pytest.mark.parametrize("model", ["small", "vision"])
def test_a_folder_as_people_have_it_becomes_a_model_that_scores_a_folder(model, capsys):
    messy_photos()
    options = [tiny.vision_model(), "--pixels=24", "--rate=0.02"] if model == "vision" else ["--model=small"]
    run = tiny.train("classify", "--data=photos", "--steps=60", "--batch=16", *options)
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("left out")] == [
        "left out: 1 file(s) that are in no label's folder",
        "left out: 2 of 75 examples, which are empty or cannot be read",
        "left out: 1 of 75 examples, which repeat an earlier one",
    ]
    assert (run.record["labels"], run.record["metrics"]["accuracy"]) == (["blue", "green", "red"], 1)
    Path("new").mkdir()
    Path("new/notes.txt").write_text("not an image")
    for colour in tiny.COLOURS:
        tiny.photo(colour, 500, (300, 200)).save(f"new/{colour}.jpg")
    assert scored(capsys, "new/red.jpg")[0]["label"] == "red"
    assert score.main(["--runs=runs", "--data=new", "--out=new/out.csv"]) == 2
    assert score.main(["--runs=runs", "--data=new", "--out=out.csv"]) == 0
    rows = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert {Path(row["text"]).stem: row["label"] or row["note"] for row in rows} == {
        **{colour: colour for colour in tiny.COLOURS},
        "notes": "not an image that can be read",
    }


def test_depth_transparency_and_rotation_do_not_change_an_image():
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    Image.fromarray(grey).save("plain.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(grey.astype(np.float32) / 255).save("float.tif")
    Image.merge("LA", [Image.new("L", (16, 16)), Image.fromarray(255 - grey)]).save("clear.png")
    (exif := Image.Exif())[0x0112] = 6  # as a phone that was held upright notes it
    Image.fromarray(np.rot90(grey)).save("turned.png", exif=exif)
    for name in ("deep.png", "float.tif", "clear.png", "turned.png"):
        assert np.abs(classify.read_image(name, 16).astype(int) - classify.read_image("plain.png", 16)).max() <= 1, name


def test_images_in_memory_are_limited(monkeypatch):
    monkeypatch.setattr(classify, "CACHE_BYTES", 200_000)
    tiny.photos(100)
    *_, encode = classify.load("small", ["a", "b"], 64, 0)
    tracemalloc.start()
    for path in Path("photos").glob("*/*"):
        encode([str(path)])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 0.3 * 300 * 3 * 64 * 64


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/cat", "train/dog", "test/cat"], "Give --data photos/train"),
        (["cat"], "a folder of images for each label"),
        (["cat", "empty/.hidden"], "has 1 label(s)"),
    ],
)
def test_a_folder_that_would_give_wrong_labels_is_refused(folders, message, capsys):
    for at, folder in enumerate(folders):
        Path("photos", folder).mkdir(parents=True)
        for n in range(5):
            tiny.photo("red", 10 * at + n).save(f"photos/{folder}/{n}.png")
    assert classify.main(["--data=photos"]) == 2
    assert message in capsys.readouterr().err


def test_a_model_for_the_other_kind_of_data_is_refused(capsys):
    for words in (
        [tiny.photos(), tiny.encoder()],
        [tiny.tickets(), tiny.vision_model()],
        [tiny.tickets(), "--model=small"],
    ):
        assert classify.main(words) == 2
    said = capsys.readouterr().err
    assert (said.count("Cannot load the model"), said.count("takes images")) == (2, 1)
