"""Tokens a second of greedy generation in batches, beside one prompt at a time, with the same model and threads."""

import sys
import time

import torch
import transformers

from course.assets.catalog import LANGUAGE_MODELS
from course.assets.store import Store
from course.workloads import data, generate, runs

PROMPTS = 64


def main() -> None:
    (store := Store.at(None)).fetch("small")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(cores := runs.cores())
    model, tokenizer = generate.load(LANGUAGE_MODELS["small"], torch.cuda.is_available())
    model.generation_config.suppress_tokens = [tokenizer.eos_token_id]  # so that every token that is counted is real
    args = generate.parse_arguments(["--tokens=40", f"--data={store.reviews}", "--out=unused.csv"])
    # The first 3 to 10 words of reviews, so that the batch has padding in it.
    prompts = [" ".join(text.split()[: 3 + n % 8]) for n, (text,) in enumerate(data.read(args)[::350][:PROMPTS])]
    print(f"{len(prompts)} prompts, {args.tokens} new tokens each, {cores} threads, {model.dtype}")

    def timed(batch: int) -> tuple[float, list[tuple[str, str]]]:
        generate.continuations(model, tokenizer, prompts[:batch], 2)
        began, written = time.perf_counter(), []
        for start in range(0, len(prompts), batch):
            written += generate.continuations(model, tokenizer, prompts[start : start + batch], args.tokens)
        return len(prompts) * args.tokens / (time.perf_counter() - began), written

    alone, expected = timed(1)
    print(f"one at a time: {alone:5.0f} tokens/s  (baseline)")
    together, written = timed(args.batch)
    same = sum(a == b for a, b in zip(written, expected, strict=True))
    print(f"batches of {args.batch}: {together:5.0f} tokens/s, {together / alone:.1f} times as many  (target 6)")
    print(f"same text:     {same} of {len(prompts)}")
    sys.exit(same < len(prompts) and model.dtype == torch.float32)  # in 16 bits, rounding can break a near tie


if __name__ == "__main__":
    main()
