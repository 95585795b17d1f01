import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import pipeline

from course.workloads import pretrain
from tests.workloads import tiny

pytestmark = pytest.mark.usefixtures("one_core")


def test_it_learns_from_context_in_two_phases_and_its_export_fills_masks(capsys):
    run = tiny.train(*tiny.command("pretrain"), "--steps=150", "--batch=32")
    log = capsys.readouterr().out
    assert log.index("phase 1: 32 sequences of 12") < log.index("step  135") < log.index("phase 2: 16 sequences of 24")
    assert [row["step"] for row in run.metrics if "eval_loss" in row] == [0, 135, 150]
    assert run.record["metrics"]["eval_loss_after"] < 0.7 * run.record["metrics"]["eval_loss_before"]
    fill = pipeline("fill-mask", model=str(run.folder / "model"), device="cpu")
    for first, second in tiny.PAIRS.items():
        assert fill(f"Red wine {first.upper()} [MASK] red wine")[0]["token_str"] == second
    assert {path.name for path in run.folder.iterdir() if path.is_dir()} == {"model"}


def test_without_a_size_every_token_is_read_and_a_size_says_what_it_leaves_out(monkeypatch, capsys):
    words, read = [*tiny.CASES["pretrain"](), "--batch=2"], set()

    def masked(tokens, pieces, seed, *shape, real=pretrain.masked):
        if seed[1]:  # not the held-out batch
            ids, chosen, labels = real(100 + np.arange(len(tokens)), pieces, seed, *shape)
            read.update(ids.scatter(1, chosen, labels)[:, 1:-1].flatten().tolist())
        return real(tokens, pieces, seed, *shape)

    monkeypatch.setattr(pretrain, "masked", masked)
    run, log = tiny.train(*words), capsys.readouterr().out
    assert f"text: {len(read):,} tokens" in log
    assert run.record["steps"] > 120
    assert (run.record["settings"]["characters"], "do not fit" in log) == (None, False)
    tiny.train(*words, "--size=small", "--steps=2", "--characters=0.01")
    assert capsys.readouterr().out.count("do not fit into --size or") == 2


def test_pass_tokens_limits_a_pass_and_leaves_the_step_the_same(monkeypatch):
    whole, sizes = tiny.train(*(words := tiny.command("pretrain"))), set()
    real = pretrain.summed_loss
    monkeypatch.setattr(pretrain, "summed_loss", lambda *args: sizes.add(args[1].numel()) or real(*args))
    split = tiny.train(*words, "--pass-tokens=36")
    assert max(sizes) == 36
    torch.testing.assert_close(tiny.weights(whole), tiny.weights(split), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("text", "extra", "message"),
    [
        ("a film\nthe end\n", [], "a lower --long than 24"),
        ("\x01\n\x02\n\x03\n", [], "gives 0 tokens"),
        ("same\nSAME\n", [], "1 different examples"),
        ("a\nb\n", ["--batch=1"], "Raise --batch to 2"),
        ("a\nb\n", ["--data=absent.txt"], "no file"),
    ],
)
def test_bad_input_is_explained(text, extra, message, capsys):
    words = tiny.command("pretrain")[1:]
    Path("phrases.txt").write_text(text)
    assert pretrain.main([*words, *extra]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--width=100", "--short=99", "--steps=1", "--rate=nan", "--seed=-1"])
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit):
        pretrain.parse_arguments([*tiny.command("pretrain")[1:], option])
    assert option.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_full_size_is_bert_base():
    args = pretrain.parse_arguments(["--data=-", "--out=-", "--size=full"])
    assert [pretrain.shape(args, step, args.steps)[:2] for step in (1, args.steps)] == [(256, 128), (64, 512)]
    assert (args.vocabulary, args.width, args.layers, args.width // pretrain.HEAD_WIDTH) == (30_522, 768, 12, 12)


def test_the_vocabulary_is_the_same_every_time_although_many_pairs_tie():
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefghijklmnop", k=6)) for _ in range(300)] * 2
    first, *others = (pretrain.learn_vocabulary(words, 200) for _ in range(4))
    assert list(first.values()) == list(range(200))
    assert others == [first] * 3


@settings(max_examples=25)
@given(st.lists(st.text(max_size=30), max_size=6))
def test_any_text_gives_tokens_of_its_vocabulary_and_never_a_mask(texts):
    texts = [*texts, "[MASK] [CLS]"]
    pieces = pretrain.learn_vocabulary(texts, 32)
    tokens = pretrain.token_stream(texts, pretrain.make_tokenizer(pieces, 16))
    assert tokens.max() < len(pieces) <= 32
    assert not np.isin(tokens, (pretrain.MASK, pretrain.START)).any()


def test_masks_follow_berts_recipe():
    ids, places, labels = pretrain.masked(np.array([*range(5, 1000), *[pretrain.END, 7] * 20]), 1000, [0, 1], 500, 42)
    seen = ids.gather(1, places)
    assert labels.shape == (500, 6)
    assert labels.min() >= len(pretrain.SPECIAL)
    shares = [float(found.float().mean()) for found in (seen == pretrain.MASK, seen == labels)]
    assert shares == pytest.approx([0.8, 0.1], abs=0.025)
