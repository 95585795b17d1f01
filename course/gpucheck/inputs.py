"""Made-up text, a tokenizer that is trained on it, and models with random weights. Nothing is downloaded."""

import itertools
import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from course.gpucheck.model import Figures, Machine

END = "<|endoftext|>"

_TOKENS = {"bos_token_id": 0, "eos_token_id": 0}
_TINY = {"vocab_size": 1000, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
# The type of each model, its real shape, and its shape on the CPU. GPT-2, BERT and GPT-Neo default to 124M, 110M
# and 1.3B parameters. The Llama has 135M, and its heads share keys.
_SHAPES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "gpt2": ("gpt2", _TOKENS, _TOKENS | _TINY),
    "bert": ("bert", {}, _TINY | {"intermediate_size": 256}),
    "gpt-neo": (
        "gpt_neo",
        _TOKENS,
        _TOKENS
        | {
            "vocab_size": 1000,
            "hidden_size": 64,
            "num_layers": 2,
            "num_heads": 4,
            "attention_types": [[["global", "local"], 1]],
            "max_position_embeddings": 128,
        },
    ),
    "llama": (
        "llama",
        {
            "vocab_size": 49_152,
            "hidden_size": 576,
            "num_hidden_layers": 30,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "intermediate_size": 1536,
            "tie_word_embeddings": True,
        },
        _TINY | {"num_key_value_heads": 2, "intermediate_size": 256},
    ),
}


def config(model: str, gpu: bool) -> Any:
    kind, real, tiny = _SHAPES[model]
    return transformers.AutoConfig.for_model(kind, **real if gpu else tiny)


def made_up_texts(count: int, vocabulary: int) -> list[str]:
    """Some words are common, and each is mostly followed by one of two others. So a model has something to learn."""
    chance = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    words = chance.sample([first + second for first in syllables for second in syllables], vocabulary)
    weights = list(itertools.accumulate(1 / (rank + 1) for rank in range(vocabulary)))
    followers = {word: chance.choices(words, cum_weights=weights, k=2) for word in words}
    texts = []
    for _ in range(count):
        text = chance.choices(words, cum_weights=weights, k=chance.randrange(60, 140))
        for at in range(1, len(text)):
            if chance.random() < 0.6:
                text[at] = chance.choice(followers[text[at - 1]])
        texts.append(" ".join(text))
    return texts


def trained_tokenizer(texts: list[str], most: int) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=most, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END)


def write_images(folder: Path) -> None:
    """Noise in which one colour is brighter than the others, as PPM files."""
    chance = random.Random(0)
    for bright, label in enumerate(("red", "green", "blue")):
        (folder / label).mkdir(parents=True, exist_ok=True)
        for number in range(40):
            pixels = bytes(chance.randrange(128) + 120 * (at % 3 == bright) for at in range(3 * 16 * 16))
            (folder / label / f"{number}.ppm").write_bytes(b"P6 16 16 255\n" + pixels)


def make(machine: Machine, figures: Figures) -> str:
    texts = made_up_texts(10_000, 3000) if machine.gpu else made_up_texts(200, 100)
    prompts = [" ".join(text.split()[: 1 + at % 20]) for at, text in enumerate(texts[: 256 if machine.gpu else 8])]
    for name, rows in (("texts", texts), ("prompts", prompts)):
        (machine.folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    halves = ({"user": text[:100], "assistant": text[100:]} for text in texts[:1000])
    chats = ({"messages": [{"role": role, "content": text} for role, text in turns.items()]} for turns in halves)
    (machine.folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    write_images(machine.folder / "images")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config("gpt2", machine.gpu))
    model.save_pretrained(machine.folder / "gpt2")
    trained_tokenizer(texts, model.config.vocab_size).save_pretrained(machine.folder / "gpt2")
    figures |= {"texts": len(texts), "parameters": model.num_parameters()}
    return f"{len(texts):,} texts, and a GPT-2 with {figures['parameters']:,} parameters"
