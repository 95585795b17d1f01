import itertools
import math

from course.authoring import models
from course.authoring.answers import choice_cases, edited, gpu_header, python_setup
from course.workloads.saved import SavedRun


def perplexity(solution, site):
    import torch

    return [lambda ps: 2 ** -torch.tensor(ps).log2().mean(), lambda ps: round(solution(ps), 2)], [
        (lambda ps: 1 / solution(ps), "minus sign"),
        (lambda ps: solution(ps[1:]), "for every token"),
        (lambda ps: torch.tensor(ps).prod() ** (-1 / len(ps)), "too small for a float"),
        (lambda ps: [1 / p for p in ps], "one number"),
        (lambda ps: -sum(map(math.log, ps)) / len(ps), "That is the loss"),
        (lambda ps: math.exp(-sum(map(math.log, ps))), "not averaged"),
        (lambda ps: len(ps) / sum(ps), "not the probabilities"),
        (lambda ps: math.exp(-sum(map(math.log10, ps)) / len(ps)), "same base"),
        (lambda ps: math.prod(ps) ** (-1 / len(ps)), "too small for a float"),
    ]


def tokenize_reviews(solution, site):
    def batched(data, tok):
        data = data.map(lambda rows: tok([text + tok.eos_token for text in rows["text"]]), batched=True)
        return data.remove_columns(["text", "label"])

    def mapping(drop, end, **options):
        def encode(row, tok):
            return {"input_ids": tok(row["text"], **options)["input_ids"] + end}

        return lambda data, tok: data.map(encode, fn_kwargs={"tok": tok}, remove_columns=drop)

    def nested(data, tok):
        return data.map(
            lambda row: {"input_ids": [tok(row["text"])["input_ids"], [0]]}, remove_columns=["text", "label"]
        )

    def short_mask(data, tok):
        return solution(data, tok).map(lambda row: {"attention_mask": [1] * (len(row["input_ids"]) - 1)})

    return [batched, lambda data, tok: solution(data, tok).with_format("torch")], [
        (nested, "one flat list"),
        (short_mask, "not as long"),
        (mapping(["text"], [0]), "`label` is still there"),
        (mapping(["label"], [0]), "`text` is still there"),
        (mapping(["text", "label"], []), "no end-of-text"),
        (mapping(["text", "label"], [50256]), "small tokenizer"),
        (mapping(["text", "label"], [0], truncation=True, max_length=1024), "neither cut"),
    ]


def pack(solution, site):
    def cut(tokens, n):
        return [tokens[at : at + n] for at in range(0, len(tokens), n)]

    def joined(sequences):
        return list(itertools.chain(*sequences))

    return [lambda sequences, n: zip(*[itertools.chain(*sequences)] * n, strict=False)], [
        (lambda sequences, n: joined(sequences), "list of lists"),
        (lambda sequences, n: cut(joined(sequences), n), "dropped"),
        (lambda sequences, n: cut(joined(sequences), n)[:-1], "every full block"),
        (lambda sequences, n: [block for s in sequences for block in cut(s, n)], "Join before"),
    ]


def make_trainer(solution, site):
    from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

    def maker(evaluate_on_train=False, **changes):
        def make(model, train, held_out, folder):
            settings = {"max_steps": 40, "per_device_train_batch_size": 4, "learning_rate": 1e-2}
            args = TrainingArguments(folder, use_cpu=True, **settings | {"save_strategy": "no"} | changes)
            return Trainer(model, args, train_dataset=train, eval_dataset=train if evaluate_on_train else held_out)

        return make

    def with_padding(*args):
        trainer = solution(*args)
        trainer.data_collator = DataCollatorForLanguageModeling(models.tokenizer(), mlm=False)
        return trainer

    return [maker(logging_steps=5)], [
        (with_padding, "leave out data_collator"),
        (maker(gradient_accumulation_steps=4), "several batches"),
        (maker(max_steps=-1, num_train_epochs=40), "An epoch is"),
        (maker(evaluate_on_train=True), "never trained on"),
        (maker(save_strategy="steps"), "checkpoints"),
    ]


def finetune_script(solution, site):
    command = "env HF_HUB_OFFLINE=true python3 -um course.workloads.finetune"
    arguments = '--size=$1 --out="$COURSE_RUNS/" --seed 3 --lora 8 --no-samples --data "${COURSE_REVIEWS}"'
    wrong = [
        (edited(solution, "export HF", "HF"), "exported"),
        (edited(solution, '"$COURSE_REVIEWS"', "$COURSE_REVIEWS"), "double quotes"),
        (edited(solution, '"$COURSE_RUNS"', "'$COURSE_RUNS'"), "single quotes"),
        (edited(solution, '"$1"', "small"), "first argument"),
        (edited(solution, '"$1"', "full"), "first argument"),
        (edited(solution, "--size", "--model gpt2 --size"), "Remove --model"),
        (edited(solution, "--size", "--text-column label --size"), "Remove --text-column"),
        (edited(solution, "set -e", "source ~/venv/bin/activate"), "does not exist"),
        (edited(solution, "--size", "--steps banana --size"), "'banana'"),
        (edited(solution, "--size", "--batch 0 --size"), "must be at least 1"),
        (edited(solution, site.gpu_request(1), site.gpu_request(2)), "2 GPUs"),
    ]
    if site.python.launcher:
        wrong.append((edited(solution, site.python.launcher, ""), "outside the site's container"))
    run = f"srun {site.python.launcher or ''} bash -c '{command} {arguments}' - \"$1\""
    if site.python.modules:
        wrong.append((gpu_header(site, 20) + run, "never runs `module load"))
    return [gpu_header(site, 20) + python_setup(site) + run, edited(solution, "\nexec ", "\n")], wrong


def diagnosis(solution, site):
    return choice_cases(solution, [("A", "healthy", "bursts"), ("B", "starved", "stays at zero")])


def evidence(shown, root):
    (folder,) = root.glob("runs/*")
    record = SavedRun(folder).record
    assert folder.name == f"finetune-{record['job_id']}"
    assert record["host"] in ("node1", "node2")
    assert record["settings"]["model"] == "distilbert/distilgpt2"
    assert "IMDb" in record["data"]["source"]
    assert record["metrics"]["eval_loss_after"] < record["metrics"]["eval_loss_before"] - 0.03
    assert "rows of  256 tokens: 28% padding" in shown["padding"]
    assert shown["generate"].startswith("I expected nothing, but")
