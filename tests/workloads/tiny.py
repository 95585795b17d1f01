"""Data and models with which each PyTorch workload trains in a moment. None has dropout."""

import json
import random
import signal
from importlib import import_module
from pathlib import Path

import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import load_file

from course.authoring import models
from course.workloads import ranks
from course.workloads.saved import SavedRun

PAIRS = {"red": "wine", "hyvää": "päivää", "good": "film", "long": "night"}
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}


def language_model(folder="lm"):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=7, eos_token_id=0, tie_word_embeddings=True, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return f"--model={folder}"


def encoder():
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=7, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **shape)
    transformers.BertModel(config).save_pretrained("encoder")
    (tokenizer := models.tokenizer()).pad_token = models.END
    tokenizer.save_pretrained("encoder")
    return "--model=encoder"


def vision_model():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained("vision")
    processor = {"image_processor_type": "ConvNextImageProcessor", "image_mean": [0.4] * 3, "image_std": [0.3] * 3}
    Path("vision/preprocessor_config.json").write_text(json.dumps(processor))
    return "--model=vision"


def phrases():
    """Each pair's first word decides its second."""
    chance = random.Random(0)
    lines = (" ".join(f"{word} {PAIRS[word]}" for word in chance.choices(list(PAIRS), k=8)) for _ in range(200))
    Path("phrases.txt").write_text("\n".join(lines), encoding="utf-8")
    return "--data=phrases.txt"


def sentences(count):
    chance = random.Random(0)
    return [" ".join(chance.choices(["a", "film", "very"], k=chance.randint(4, 9))) for _ in range(count)]


def reviews():
    rows = (" ".join(f"a {word} film" for word in random.Random(n).choices(["good", "bad"], k=9)) for n in range(80))
    Path("reviews.txt").write_text("\n".join(rows))
    return "--data=reviews.txt"


def tickets():
    labels = {"Good": "good", "bad": "bad", "<neither>": ""}
    rows = (f"{text} {labels[label]};{label}\n" for text, label in zip(sentences(150), [*labels] * 50, strict=True))
    Path("tickets.csv").write_text("text;label\n" + "".join(rows))
    return "--data=tickets.csv"


def chats():
    def chat(n, text):
        word = ("good", "bad")[n % 2]
        return [{"role": "user", "content": f"{text} {word}"}, {"role": "assistant", "content": f"very {word}"}]

    lines = (json.dumps({"messages": chat(n, text) * (1 + n % 3 // 2)}) for n, text in enumerate(sentences(90)))
    Path("chats.jsonl").write_text("\n".join(lines))
    return "--data=chats.jsonl"


def photo(colour, seed, size=(24, 20)):
    chance, image = random.Random(seed), Image.new("RGB", size, (200 + seed % 50, 220, 220))
    x, y = chance.randrange(size[0] // 3), chance.randrange(size[1] // 3)
    ImageDraw.Draw(image).ellipse((x, y, x + size[0] * 0.6, y + size[1] * 0.6), COLOURS[colour])
    return image


def photos(count=20):
    for colour in COLOURS:
        Path("photos", colour).mkdir(parents=True, exist_ok=True)
        for n in range(count):
            photo(colour, n).save(f"photos/{colour}/{n}.png")
    return "--data=photos"


# Each takes a workload's name and then its options. Batches of 7 cannot be shared equally.
CASES = {
    "loop": lambda: ["loop", "--batch=7"],
    "finetune": lambda: ["finetune", reviews(), language_model(), "--length=16", "--batch=7", "--no-samples"],
    "lora": lambda: [*CASES["finetune"](), "--lora=4"],
    "pretrain": lambda: ["pretrain", phrases(), "--width=64", "--layers=1", "--short=12", "--long=24", "--batch=7"],
    "texts": lambda: ["classify", tickets(), encoder(), "--batch=7"],
    "images": lambda: ["classify", photos(), "--batch=7"],
    "vision": lambda: ["classify", photos(), vision_model(), "--pixels=16", "--batch=7"],
    "chat": lambda: ["chat", chats(), language_model(), "--batch=6", "--lora=4"],
    "elmo": lambda: ["elmo", phrases(), "--width=16", "--hidden=16", "--length=6", "--batch=7"],
}


def command(case):
    return [*CASES[case](), "--steps=10", "--rate=0.002"]


def main(workload, *options):
    return import_module(f"course.workloads.{workload}").main(list(options))


def newest(out="runs"):
    return SavedRun(max(Path(out).glob("*/run.json"), key=lambda path: path.stat().st_mtime_ns).parent)


def train(*words, out="runs"):
    assert main(*words, f"--out={out}") == 0
    return newest(out)


def weights(run):
    if (plain := run.folder / "model/weights.pt").exists():
        return torch.load(plain)
    return load_file(run.folder / "model/model.safetensors")


def in_each_step(monkeypatch, action):
    """`action(learner, step)` comes before the step's work."""

    def steps(self, count):
        for step in REAL_STEPS(self, count):
            action(self, step)
            yield step

    monkeypatch.setattr(ranks.Learner, "steps", steps)


REAL_STEPS = ranks.Learner.steps


def signal_at(monkeypatch, steps):
    in_each_step(monkeypatch, lambda _, step: step in steps and signal.raise_signal(signal.SIGUSR1))
