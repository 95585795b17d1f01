"""Continue texts with the model of a finetune run, or talk to that of a chat run.

    python -m course.workloads.generate --run latest "The worst thing about"
    python -m course.workloads.generate --run 1234
    python -m course.workloads.generate --run 1234 --data prompts.txt --out written.csv [--shard K --shards N]

The second asks you for texts. If the third is run again, it continues where it stopped.
"""

import argparse
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessor, LogitsProcessorList

from course.errors import CourseError
from course.workloads import inference, runs, saved, shards
from course.workloads.runs import between

COLUMNS = ("continuation", "note")
TOP_K = 20  # sampling chooses among this many of the likeliest tokens
MEAN_PADDED = 64  # tokens of prompt in one call, for each text of the batch


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = inference.parser(__doc__, batch=64)
    parser.add_argument("--tokens", type=between(1), help="the most to add to each text: 40, or 200 in a chat")
    parser.add_argument("--temperature", type=between(0.0, 100), default=0, help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=between(0, 2**31), default=0)
    return inference.parse(parser, argv)


def load(folder: Path | str, gpu: bool) -> tuple[Any, Any]:
    # With no optimizer to feed, the weights themselves can be in 16 bits. Attention is fused where the model allows.
    half = torch.bfloat16 if gpu and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    dtype = half if gpu else torch.float32
    try:
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, local_files_only=True, trust_remote_code=False
        )
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # a damaged file raises its own library's error
        raise CourseError(f"Cannot load the model {folder}: {str(error).splitlines()[0]}") from None
    # A model goes on from the last position, so that must hold the prompt's end in every row.
    tokenizer.padding_side = "left"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model.to("cuda" if gpu else "cpu").eval(), tokenizer


class Sampler(LogitsProcessor):
    """Samples each row's next token from that row's own random state, so that no text depends on any other."""

    def __init__(self, temperature: float, seeds: Sequence[str]) -> None:
        self.temperature, self.states = temperature, [random.Random(seed) for seed in seeds]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        logits, tokens = scores.topk(min(TOP_K, scores.shape[1]))
        weights = ((logits - logits[:, :1]).double() / self.temperature).exp().tolist()
        rows = zip(self.states, tokens.tolist(), weights, strict=True)
        chosen = torch.tensor([state.choices(ids, chances) for state, ids, chances in rows], device=scores.device)
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0.0)  # greedy search then takes that token


@torch.inference_mode()
def continuations(
    model: Any,
    tokenizer: Any,
    prompts: list[str],
    tokens: int,
    temperature: float = 0,
    seeds: Sequence[str] = (),
    templated: bool = False,
) -> list[tuple[str, str]]:
    """What the model adds to each prompt, and a note if it could not read the whole. Sampling needs a seed for each."""
    longest = getattr(model.config, "max_position_embeddings", 2048) - tokens
    if longest < 1:
        raise CourseError(f"--tokens is {tokens}, but this model takes {longest + tokens}, the prompt included.")
    ends = [prompt[-100 * longest :] for prompt in prompts]  # far more than fits
    whole = tokenizer(ends, verbose=False, add_special_tokens=not templated)["input_ids"]
    # To the model, the end of one text is the start of another, which is what an empty prompt asks for.
    rows = [ids[-longest:] or [tokenizer.eos_token_id] for ids in whole]
    added: dict[int, str] = {}
    for group in _groups([len(ids) for ids in rows]):
        inputs = tokenizer.pad(
            {"input_ids": [rows[at] for at in group]}, return_attention_mask=True, return_tensors="pt"
        )
        inputs = inputs.to(model.device)
        sampling = [Sampler(temperature, [seeds[at] for at in group])] if temperature else []
        written = model.generate(
            input_ids=inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            do_sample=False,
            logits_processor=LogitsProcessorList(sampling),
            max_new_tokens=tokens,
            pad_token_id=tokenizer.pad_token_id,
        )
        texts = tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        added.update(zip(group, texts, strict=True))
    notes = [(f"only the last {longest} tokens were read" if len(ids) > longest else "") for ids in whole]
    return [(added[at], note) for at, note in enumerate(notes)]


def _groups(lengths: list[int]) -> list[list[int]]:
    """Short prompts go together. Long ones go in smaller groups, or all would be padded to the longest."""
    groups: list[list[int]] = []
    for at in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not groups or (len(groups[-1]) + 1) * lengths[at] > MEAN_PADDED * len(lengths):
            groups.append([])
        groups[-1].append(at)
    return groups


def generate(args: argparse.Namespace) -> None:
    run = saved.find(args.runs, ("finetune", "chat"), args.run)
    is_chat = run.record["workload"] == "chat"
    args.tokens = args.tokens or (200 if is_chat else 40)
    # Only what a person types is one conversation. Each argument, piped line or row begins a new one.
    remembers, history = is_chat and not (args.text or args.data) and sys.stdin.isatty(), list[dict[str, str]]()

    def start() -> shards.Answer:
        torch.set_num_threads(runs.cores())
        gpu = runs.use_gpu("torch", torch.cuda.get_device_name() if torch.cuda.is_available() else None)
        model, tokenizer = load(run.folder / "model", gpu)

        def answer(texts: list[str], numbers: list[int]) -> list[tuple[str, str]]:
            seeds, chats = (
                [f"{args.seed} {x}" for x in numbers],
                [[*history, {"role": "user", "content": x}] for x in texts],
            )
            prompts = (
                tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True) if is_chat else texts
            )
            found = continuations(model, tokenizer, prompts, args.tokens, args.temperature, seeds, is_chat)
            if remembers:
                history[:] = [*chats[0], {"role": "assistant", "content": found[0][0]}]
            return found

        return answer

    def show(text: str, continuation: str, note: str) -> str:
        written = continuation.strip() if is_chat else " ".join((text[-200:] + continuation).split())
        return written + (f"  ({note})" if note else "")

    settings = {name: getattr(args, name) for name in ("tokens", "temperature", "seed")}
    inference.serve(args, run, start, COLUMNS, show, settings)


def main(argv: list[str] | None = None) -> int:
    transformers.logging.disable_progress_bar()
    return inference.exit_status(lambda: generate(parse_arguments(argv)))


if __name__ == "__main__":
    sys.exit(main())
