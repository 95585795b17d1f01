import io
import json
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from course.gpucheck import inputs
from course.workloads import chat, generate
from course.workloads.runs import Problem
from tests.workloads import tiny

pytestmark = pytest.mark.usefixtures("one_core")

CHATML = (
    "<|im_start|>system\nBe kind.<|im_end|>\n{% for turn in messages %}"
    "<|im_start|>{{ turn.role }}\n{{ turn.content | trim }}<|im_end|>{{ '\n' }}{% endfor %}"
)
SPACED = "{% for x in messages %}{{ '[INST] ' + x.content + ' [/INST]' if x.role == 'user' else x.content + ' <|im_end|>' }}{% endfor %}"  # noqa: E501


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = inputs.trained_tokenizer(["ab ba"], 257)  # single bytes
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    return tokenizer


TURN = st.sampled_from(["a", "assistant", "user\nyes", "ä 很好"])


@given(st.lists(st.tuples(TURN, TURN), min_size=1, max_size=3), st.sampled_from([CHATML, SPACED, chat.TEMPLATE]))
def test_the_targets_are_the_assistants_turns_with_their_ends_and_nothing_else(tokenizer, pairs, template):
    tokenizer.chat_template = template
    turns = [{"role": x, "content": y} for pair in pairs for x, y in zip(("user", "assistant"), pair, strict=True)]
    ids, targets = chat.encode(turns, tokenizer, 999)
    whole = tokenizer(tokenizer.apply_chat_template(turns, tokenize=False))["input_ids"]
    assert ids.tolist() == whole[:-1]
    assert all(target in (chat.IGNORED, id) for target, id in zip(targets.tolist(), whole[1:], strict=True))
    end = {CHATML: "<|im_end|>", SPACED: " <|im_end|>", chat.TEMPLATE: tokenizer.eos_token}[template]
    assert tokenizer.decode(targets[targets != chat.IGNORED]) == "".join(answer + end for _, answer in pairs)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "must alternate"),
        ("{{ messages[0].content | upper }}", "changes"),
    ],
)
def test_a_template_that_refuses_or_changes_a_conversation_is_named(tokenizer, template, message):
    tokenizer.chat_template = template
    with pytest.raises(Problem, match=message):
        chat.encode([{"role": "assistant", "content": "a"}], tokenizer, 99)


def test_the_loss_of_padded_conversations_is_the_models_own():
    model, tokenizer = chat.load(chat.parse_arguments(["--data=a", tiny.language_model(), "--lora=0"]), torch.float32)
    turns = [[{"role": "user", "content": x}, {"role": "assistant", "content": f"{x} good"}] for x in tiny.sentences(3)]
    chats, expected = [chat.encode(one, tokenizer, 99).long() for one in turns], 0
    for ids, targets in chats:
        expected += torch.nn.functional.cross_entropy(model(ids[None]).logits[0], targets, reduction="sum")
    torch.testing.assert_close(chat.summed_loss(model, *chat.padded(chats)), expected)


def test_the_tuned_model_answers_and_stops_and_remembers_only_what_is_typed(monkeypatch, capsys):
    run = tiny.train(*tiny.command("chat"), "--lora=0", "--steps=150", "--batch=16", "--rate=0.01")
    capsys.readouterr()
    assert generate.main(["--runs=runs", "a film very a good", "very a a film bad"]) == 0
    assert capsys.readouterr().out.splitlines() == ["very good", "very bad"]

    prompts, real = [], generate.continuations
    monkeypatch.setattr(generate, "continuations", lambda *args: prompts.extend(args[2]) or real(*args))
    for person in (True, False):
        monkeypatch.setattr(sys, "stdin", typed := io.TextIOWrapper(io.BytesIO(b"a film a a good\na film a a bad\n")))
        monkeypatch.setattr(typed, "isatty", lambda person=person: person)
        assert generate.main([f"--run={run.folder}"]) == 0
    assert ["very good" in prompt for prompt in prompts] == [False, True, False, False]


def test_the_adapter_alone_gives_the_merged_model():
    run, ids = tiny.train(*tiny.command("chat"), "--rate=0.05"), torch.tensor([[2, 3, 5, 6]])
    base, merged = map(transformers.AutoModelForCausalLM.from_pretrained, ("lm", run.folder / "model"))
    before = base(ids).logits
    adapted = peft.PeftModel.from_pretrained(base, run.folder / "model/adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits)
    assert not torch.allclose(before, merged(ids).logits, atol=0.01)


def test_a_table_of_questions_and_answers_is_the_same_as_its_conversations(capsys):
    pairs = [(text, "good") for text in tiny.sentences(20)] + [("a", "")]
    Path("faq.csv").write_text("Q;A\n" + "".join(f"{question};{answer}\n" for question, answer in pairs))
    turns = ([{"role": "User", "content": f"{q} "}, {"role": "assistant", "content": a}] for q, a in pairs)
    Path("faq.json").write_text(json.dumps([{"messages": one} for one in turns]))
    table = chat.read_chats(chat.parse_arguments(["--data=faq.csv", "--text-column=q", "--answer-column=a"]))
    assert table == chat.read_chats(chat.parse_arguments(["--data=faq.json"]))
    assert capsys.readouterr().out.count("left out: 1 of 21 examples, which are empty") == 2


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ('{"text": "hello"}', [], "line 91: A conversation looks like"),
        ('{"messages": [{"from": "human", "value": "hello"}]}', [], "line 91: A conversation looks like"),
        ('{"messages": [{"role": "gpt", "content": "hello"}]}', [], "line 91: A turn's role is 'gpt'"),
        ("", ["--length=3"], "Raise --length"),
    ],
)
def test_bad_input_is_explained(line, options, message, capsys):
    words = tiny.command("chat")
    Path("chats.jsonl").write_text(f"{Path('chats.jsonl').read_text()}\n{line}")
    assert tiny.main(*words, *options) == 2
    assert message in capsys.readouterr().err
