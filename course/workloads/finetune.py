"""Fine-tune a causal language model on your texts, on a CPU or on CUDA or ROCm GPUs.

    python -m course.workloads.finetune --data reviews.jsonl --out runs
    torchrun --standalone --nproc-per-node=4 -m course.workloads.finetune --data reviews.jsonl --out runs

It writes OUT/finetune-JOBID/, with the model and run.json. Without --size or --steps, it passes over all of the data.
At SIGUSR1 or SIGTERM it saves a checkpoint and exits with 75. A requeued job continues from there.
"""

import argparse
import math
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers

from course.workloads import data, runs
from course.workloads.ranks import Learner, Ranks, launch
from course.workloads.runs import Problem, Run, between, require

SIZES: dict[str, dict[str, Any]] = {
    "small": {"batch": 4, "length": 64, "steps": 30, "rate": 1e-4, "held_out": 12},
    "workshop": {"batch": 16, "length": 256, "steps": 300, "rate": 5e-5, "held_out": 200},
    "full": {"batch": 32, "length": 256, "steps": 1000, "rate": 2e-5, "held_out": 500},
}
MODELS = {"small": "distilbert/distilgpt2", "workshop": "openai-community/gpt2", "full": "EleutherAI/gpt-neo-1.3B"}
PROMPTS = ("I watched this last night and", "The worst thing about")


def gigabytes(text: str) -> float:
    if not (found := re.fullmatch(r"(\d*\.?\d+) *([KMGT])(I?B)?", text.strip().upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount of memory, such as 20GB")
    return float(found[1]) * 1024.0 ** ("KMGT".index(found[2]) - 2)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    data.add_arguments(parser := runs.parser(__doc__))
    parser.add_argument("--size", choices=SIZES, help="gives the defaults of what follows, and so limits the data")
    parser.add_argument("--model", help="a name on the hub, or a folder")
    parser.add_argument("--batch", type=between(1, 65_536), help="rows in a step, over all ranks")
    parser.add_argument("--length", type=between(2), help="tokens in a row")
    parser.add_argument("--steps", type=between(1), help="without --size, enough for one pass, and at least 30")
    parser.add_argument("--rate", type=between(0.0), help="the peak learning rate")
    parser.add_argument("--held-out", type=between(1), help="texts kept for evaluation")
    parser.add_argument("--lora", type=between(0, 1024), metavar="RANK", help="train only adapters of this rank")
    parser.add_argument("--optimizer", choices=("adamw", "adafactor", "sgd"), help="adafactor needs less memory")
    parser.add_argument("--workers", type=between(0), help="threads that tokenize; by default, one for each core")
    parser.add_argument("--gpu-memory", type=gigabytes, help="such as 20GB: use no more of the GPU's memory")
    parser.add_argument("--no-samples", action="store_true", help="write no texts before and after, as for a timing")
    size = parser.parse_args(argv).size
    parser.set_defaults(model=MODELS[size or "small"], **SIZES[size] if size else SIZES["small"] | {"steps": None})
    return parser.parse_args(argv)


def load(args: argparse.Namespace, frozen_dtype: torch.dtype) -> tuple[Any, Any]:
    try:
        config = transformers.AutoConfig.from_pretrained(args.model, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
        not_causal = f"{args.model} is not a causal language model. Choose one that continues a text, as GPT-2 does."
        require(type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder, not_causal)
        if getattr(config, "activation_function", None) == "gelu_new":  # the same function, as one operation
            config.activation_function = "gelu_pytorch_tanh"
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, config=config, dtype=torch.float32)
    except (OSError, ValueError) as error:
        fix = "Compute nodes are often offline, so download it before you submit, with `course fetch` or `hf download`"
        raise Problem(f"Cannot load the model {args.model}: {str(error).splitlines()[0]}\n{fix}.") from None
    with torch.no_grad():  # a model such as BERT loads too, but it looks ahead at the token that it should predict
        first, second = model(torch.tensor([[0, 1], [0, 2]])).logits[:, 0]
    require(torch.allclose(first, second, rtol=1e-4, atol=1e-4), not_causal)
    longest = getattr(config, "max_position_embeddings", args.length)
    require(args.length <= longest, f"--length is {args.length}, but {args.model} takes at most {longest} tokens.")
    if args.lora:
        import peft

        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects that by itself for GPT-2
        model = peft.get_peft_model(model.to(frozen_dtype), peft.LoraConfig(r=args.lora, target_modules="all-linear"))
    return model.train(), tokenizer


def packed(texts: list[str], tokenizer: Any, length: int, most_rows: float) -> torch.Tensor:
    """Rows of exactly `length` tokens, so that no work goes into padding. An end-of-text token follows each text."""
    parts, count = [], 0
    for start in range(0, len(texts), 256):  # in parts, because a short run needs few of the texts
        rows = tokenizer(texts[start : start + 256], verbose=False)["input_ids"]
        parts.append(np.fromiter((id for ids in rows for id in (*ids, tokenizer.eos_token_id)), np.int32))
        if (count := count + len(parts[-1])) >= most_rows * length:
            break
    require(count >= length, f"The texts make under {length} tokens. Use more text or a lower --length.")
    shape = int(min(math.ceil(count / length), most_rows)), length
    return torch.from_numpy(np.resize(np.concatenate(parts), shape))  # the first tokens fill the last row


def summed_loss(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """Each token but the last must predict the next one."""
    logits = model(input_ids=ids[:, :-1].long(), use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten().long(), reduction="sum")


def make_optimizer(args: argparse.Namespace, model: Any) -> Any:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [{"params": [weight for weight in trained if (weight.ndim > 1) == matrix]} for matrix in (True, False)]
    if args.optimizer == "adafactor":
        return transformers.Adafactor(groups, args.rate, scale_parameter=False, relative_step=False)
    return torch.optim.SGD(groups) if args.optimizer == "sgd" else torch.optim.AdamW(groups, weight_decay=0, fused=True)


def write_samples(model: Any, tokenizer: Any, seed: int) -> list[str]:
    samples, options = [], {"max_new_tokens": 40, "do_sample": True, "top_k": 20}
    for prompt in PROMPTS:
        torch.manual_seed(seed)  # the same random state before and after, so that only the model differs
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
        ids = model.eval().generate(**inputs, **options, pad_token_id=tokenizer.eos_token_id)
        samples.append(tokenizer.decode(ids[0], skip_special_tokens=True))
    model.train()
    return samples


class FineTuner(Learner):
    def read(self, checkpoint: Path) -> Any:
        """Also reads a checkpoint of gpucourse 0.1.0, which the Hugging Face Trainer wrote."""
        if (checkpoint / "state.pt").exists():
            return super().read(checkpoint)
        files = map(safetensors.torch.load_file, checkpoint.glob("*.safetensors"))
        weights = {re.sub(r"(lora_[AB])\.", r"\1.default.", name): file[name] for file in files for name in file}
        return {
            "model": weights,
            "optimizer": torch.load(checkpoint / "optimizer.pt", "cpu", weights_only=True),
            "scaler": {},
        }


def train(args: argparse.Namespace, ranks: Ranks, run: Run) -> None:
    if setup := run.record.get("setup"):  # 0.1.0 chose these by itself
        args.lora, args.optimizer, args.rate = (
            setup["lora"],
            setup["optimizer"],
            args.rate * (10 if setup["lora"] else 1),
        )
    if ranks.gpu and args.gpu_memory:
        whole = torch.cuda.get_device_properties(ranks.device).total_memory / 2**30
        torch.cuda.set_per_process_memory_fraction(min(1.0, args.gpu_memory / whole), ranks.device)
    os.environ.setdefault("RAYON_NUM_THREADS", str(args.workers or runs.cores()))  # the tokenizer's
    print(f"model: {args.model}", flush=True)
    model, tokenizer = load(args, ranks.dtype)
    train_texts, held_out_texts = data.texts(args, run)
    rows = packed(train_texts, tokenizer, args.length, args.batch * (args.steps or math.inf))
    held_out = packed(held_out_texts, tokenizer, args.length, 4 * args.held_out)
    steps = args.steps or max(30, math.ceil(len(rows) / args.batch))
    unread = len(train_texts) - int((rows == tokenizer.eos_token_id).sum())
    data.say_left_out(
        max(0, unread), len(train_texts), f"do not fit into {steps:,} steps, which --size or --steps sets"
    )
    print(f"text: {rows.numel():,} tokens, for {steps:,} steps", flush=True)
    learner = FineTuner(args, ranks, run, model.to(ranks.device), make_optimizer(args, model))

    def evaluate(step: int, moment: str) -> float:
        total = (
            sum(learner.predict(summed_loss, [held_out[ranks.rank :: ranks.size]])) if ranks.rank < len(held_out) else 0
        )
        run.report(step, eval_loss=(loss := ranks.total(float(total))[0] / held_out[:, 1:].numel()))
        samples = [] if args.no_samples or ranks.rank > 0 else write_samples(model, tokenizer, args.seed)
        run.update(samples=run.record.get("samples", {}) | {moment: samples})
        return loss

    def save(folder: Path) -> None:  # adapters are merged into the weights, so that the model loads like any other
        (model.to("cpu", torch.float32).merge_and_unload() if args.lora else model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    if not run.checkpoint:
        run.update(metrics={"eval_loss_before": evaluate(0, "before")})
    for step in learner.steps(steps):
        ids = rows[learner.rows(step, len(rows))]
        learner.learn(summed_loss, [ids], targets=ids[:, 1:].numel())
    speed = learner.speed(args.batch * args.length)
    learner.finish(save, eval_loss_after=evaluate(steps, "after"), tokens_per_second=speed)
    print("held-out loss: {eval_loss_before:.3f} before, {eval_loss_after:.3f} after".format_map(run.record["metrics"]))


def finetune(args: argparse.Namespace) -> Run:
    transformers.logging.disable_progress_bar()
    return launch("finetune", args, train)


def main(argv: list[str] | None = None) -> int:
    return runs.exit_status(lambda: finetune(parse_arguments(argv)))


if __name__ == "__main__":
    sys.exit(main())
