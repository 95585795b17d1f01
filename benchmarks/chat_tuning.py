"""Real tokens a second in instruction tuning: the workload `chat`, beside trl's SFTTrainer with its defaults.

Both make one pass over the same conversations, with the same model, LoRA, batch, rate, threads and allocator, in fp32,
and with the loss on the answers only.
"""

import contextlib
import io
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from course.assets.store import Store
from course.workloads import chat, tune_process
from course.workloads.saved import SavedRun

STEPS, BATCH, HELD_OUT, RATE = 12, 8, 24, 5e-4


def write_chats(reviews: Path, path: Path) -> None:
    """The user gives the start of a review, and the assistant continues it."""
    chance, lines = random.Random(0), []
    for line in chance.sample(reviews.read_text().splitlines(), STEPS * BATCH + HELD_OUT):
        words, given = json.loads(line)["text"].replace("<br />", " ").split(), chance.randint(10, 40)
        question, answer = (
            " ".join(words[:given]),
            " ".join(words[given : given + chance.randint(10, 100)]) or "The end.",
        )
        turns = [{"role": "user", "content": f"Continue: {question}"}, {"role": "assistant", "content": answer}]
        lines.append(json.dumps({"messages": turns}))
    path.write_text("\n".join(lines))


def main(folder: Path) -> None:
    (store := Store.at(None)).fetch("small")
    write_chats(store.reviews, folder / "chats.jsonl")
    words = [f"--data={folder / 'chats.jsonl'}", f"--out={folder}", f"--steps={STEPS}", f"--held-out={HELD_OUT}"]
    args = chat.parse_arguments(words := [*words, f"--batch={BATCH}", f"--rate={RATE}"])
    with contextlib.redirect_stdout(io.StringIO()):
        assert chat.main(words) == 0
    ours = SavedRun(next(folder.glob("chat-*"))).record["metrics"]
    train, held_out = chat.read_chats(args)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = sum(chat.encode(turns, tokenizer, args.length).shape[1] + 1 for turns in train)

    def held_out_loss(model: Any) -> float:
        chats = [chat.encode(turns, tokenizer, args.length) for turns in held_out]
        with torch.no_grad():
            total = sum(chat.summed_loss(model.eval(), *chat.padded([one])) for one in chats)
        return float(total / sum((one[1] != chat.IGNORED).sum() for one in chats))

    settings = trl.SFTConfig(
        folder / "trl", num_train_epochs=1, learning_rate=RATE, bf16=False, save_strategy="no", disable_tqdm=True
    )
    assert settings.per_device_train_batch_size == BATCH
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        settings,
        train_dataset=datasets.Dataset.from_list([{"prompt": turns[:1], "completion": turns[1:]} for turns in train]),
        peft_config=peft.LoraConfig(
            r=args.lora, lora_alpha=args.lora, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    with contextlib.redirect_stdout(io.StringIO()):
        seconds = trainer.train().metrics["train_runtime"]
    trainer.model.save_pretrained(folder / "theirs")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "theirs", dtype=torch.float32)
    print(f"{len(train)} conversations, {tokens:,} real tokens; the loss began at {ours['eval_loss_before']:.3f}")
    print(f"chat:       {tokens / ours['train_seconds']:>5.0f} tokens/s, held-out loss {ours['eval_loss_after']:.3f}")
    print(f"SFTTrainer: {tokens / seconds:>5.0f} tokens/s, held-out loss {held_out_loss(theirs):.3f}")
    print(f"{seconds / ours['train_seconds']:.2f}x; target 1.2x, at an equal loss")


if __name__ == "__main__":
    tune_process()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
