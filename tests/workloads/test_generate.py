import csv
import itertools
import json
from pathlib import Path

import pytest
import torch

from course.authoring import models
from course.workloads import generate
from course.workloads.saved import SavedRun

PROMPTS = ["film", "a very very good film", "", "Ужасный фильм", "very bad " * 50_000]
OPTIONS = ["--runs=runs", "--tokens=6"]


@pytest.fixture(autouse=True)
def run(isolated):
    torch.manual_seed(0)
    model, run = models.language_model(), SavedRun(Path("runs/finetune-7"))
    for weights in model.parameters():
        if weights.ndim == 2:  # large, so that every token of a prompt counts
            torch.nn.init.normal_(weights, std=0.5)
    model.generation_config.suppress_tokens = [0, 1]
    model.save_pretrained(run.folder / "model")
    models.tokenizer().save_pretrained(run.folder / "model")
    record = {"format": 1, "workload": "finetune", "status": "completed", "started": "today"}
    (run.folder / "run.json").write_text(json.dumps(record))
    return run


def test_a_prompt_gets_the_same_text_alone_in_a_batch_and_in_a_sharded_file(capsys, monkeypatch):
    monkeypatch.setattr(generate, "MEAN_PADDED", 20)
    assert generate.main([*OPTIONS, "--json", "--batch=1", *PROMPTS]) == 0
    alone = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [len(row["continuation"].split()) for row in alone] == [6] * 5
    assert len({row["continuation"] for row in alone}) > 2
    assert [row["note"] for row in alone] == [""] * 4 + ["only the last 58 tokens were read"]
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    for shard in (1, 0):
        assert generate.main([*OPTIONS, "--data=prompts.txt", "--out=out.csv", "--shards=2", f"--shard={shard}"]) == 0
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        assert [row["continuation"] for row in csv.DictReader(file)] == [row["continuation"] for row in alone]


def test_a_long_prompt_does_not_pad_the_short_ones():
    assert generate._groups([5, 900, 3, 20]) == [[2, 0, 3], [1]]


def test_sampling_follows_the_seed(capsys):
    for seed in (1, 1, 2):
        generate.main([*OPTIONS, "--tokens=30", "--temperature=5", f"--seed={seed}", "a"])
    first, again, other = capsys.readouterr().out.splitlines()
    assert first == again != other


def test_sampled_text_depends_on_neither_interruptions_nor_batches_nor_shards(monkeypatch):
    Path("prompts.txt").write_text("a film\n" * 9)
    options = [*OPTIONS, "--data=prompts.txt", "--temperature=5"]
    assert generate.main([*options, "--out=whole.csv"]) == 0
    real, calls = generate.continuations, itertools.count()

    def interrupted(*args):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(generate, "continuations", interrupted)
    assert [generate.main([*options, "--out=broken.csv", "--batch=2"]) for _ in range(2)] == [130, 0]
    for shard in (1, 0):
        assert generate.main([*options, "--out=shared.csv", "--shards=2", f"--shard={shard}"]) == 0
    whole, broken, shared = (Path(f"{name}.csv").read_text("utf-8-sig") for name in ("whole", "broken", "shared"))
    assert whole == broken == shared
    assert len({row["continuation"] for row in csv.DictReader(whole.splitlines())}) > 5


def test_tokens_are_sampled_by_their_probability_at_the_temperature():
    scores = (2 * torch.tensor([0.7, 0.0, 0.3]).log()).expand(2000, 3)
    chosen = generate.Sampler(2, [str(row) for row in range(2000)])(None, scores).argmax(1)
    assert (chosen.bincount() / 2000).tolist() == pytest.approx([0.7, 0, 0.3], abs=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tokens=64 a", "takes 64"),
        ("--tokens=0 a", "at least 1"),
        ("--temperature=nan a", "at least 0"),
        ("--data=in.csv", "go together"),
        ("--data=in.csv --out=out.csv --shard=2 --shards=2", "--array=0-1"),
        ("--data=in.csv --out=out.csv", "Its columns are: id, review"),
        ("--data=in.csv --out=in.csv --text-column=review", "left as it is"),
        ("--data=in.csv --out=out.xlsx", "end in .csv"),
        ("--data=runs --out=out.csv", "a folder or a pipe"),
    ],
)
def test_bad_input_is_explained_and_nothing_is_begun(options, message, capsys):
    Path("in.csv").write_text("id,review\n1,good\n")
    try:
        status = generate.main([*OPTIONS, *options.split()])
    except SystemExit as exit:
        status = exit.code
    assert (status, list(Path().glob("*.parts"))) == (2, [])
    assert message in capsys.readouterr().err


def test_a_damaged_model_is_explained(run, capsys):
    (run.folder / "model/model.safetensors").write_bytes(b"half")
    assert generate.main([*OPTIONS, "a"]) == 2
    assert "Cannot load the model" in capsys.readouterr().err
