"""Lesson 09: using trained models."""

import json
import math
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from course.authoring import JOB_ID, JobScript, Site, Wrong, call, exercise, models, networks, short
from course.authoring.directives import Request, Script


@exercise(
    "Loop over `runs.glob(...)`, with a pattern that matches the run.json in each of this workload's folders.",
    "Read each with json.loads(path.read_text()), and keep those that are completed. The job id in it is a string.",
    "`sorted` takes a `key` function, which can return the file's time. The folder of a file is `path.parent`.",
    points=2,
)
def find_runs(answer: Any, site: Site) -> None:
    # From the oldest to the newest. Neither names nor numbers give this order.
    completed = ["sentiment-199", "sentiment-99", "sentiment-998", "sentiment-100"]
    made = (*completed, "finetune-101", "sentiment-102", "sentiment-104")
    statuses = {"102": "started", "104": "failed"}
    cases: tuple[tuple[str, str, list[str]], ...] = (
        ("sentiment", "latest", completed),
        ("finetune", "latest", ["finetune-101"]),
        ("sentiment", "99", ["sentiment-99"]),
        *(("sentiment", job, []) for job in ("101", "102", "103", "7")),
        ("chat", "latest", []),
    )
    with tempfile.TemporaryDirectory() as folder:
        runs = Path(folder)
        for moment, name in reversed(list(enumerate(made, 1))):
            workload, job = name.split("-")
            record = {"workload": workload, "job_id": job, "status": statuses.get(job, "completed")}
            (runs / name).mkdir()
            (runs / name / "run.json").write_text(json.dumps(record))
            os.utime(runs / name / "run.json", (moment, moment))
            os.utime(runs / name, (9 - moment, 9 - moment))  # as a copy or a clean-up may leave it
        (runs / "sentiment-103").mkdir()
        advice = {FileNotFoundError: "A folder may have no run.json, and a job may have no folder. Skip those."}
        for workload, job, expected in cases:
            shown = f"find_runs(runs, {workload!r}, {job!r})"
            got = call(answer, runs, workload, job, shown=shown, advice=advice, must_return=bool(expected))
            if not isinstance(got, list | tuple) or not all(isinstance(path, str | Path) for path in got):
                raise Wrong(
                    f"{shown} gave {short(got)}, and should give a list of folders, even if it has one or none."
                )
            if (names := [Path(path).name for path in got]) != expected:
                why = _why_other_runs(names, expected, workload, job)
                raise Wrong(f"{shown} gave {names}, and should give {expected}. {why}")
            if any(Path(path).resolve().parent != runs.resolve() for path in got):
                raise Wrong(f"{shown} gave {short(got)}. Return each folder's whole path, and not only its name.")


def _why_other_runs(names: list[str], expected: list[str], workload: str, job: str) -> str:
    if "run.json" in names:
        return "Return each run's folder, and not its run.json."
    if not all(name.startswith(workload) for name in names):
        return "Return only the runs of the argument `workload`."
    if {"sentiment-102", "sentiment-103", "sentiment-104"} & set(names):
        return 'A run that has not completed has no model. Keep only those whose status is "completed".'
    if job != "latest":
        return "Compare the whole id with `job`. Both are strings."
    if sorted(names) == sorted(expected):
        return "Sort by the run.json files' times, with the newest last."
    return 'For "latest", return all of the completed runs, each once.'


@exercise(
    "The label depends only on the logit's sign. The probability of that label depends only on its absolute value.",
    "The probability of `negative` for -2 is the same as that of `positive` for +2. So take the sigmoid of abs(logit).",
)
def read_logit(answer: Any, site: Site) -> None:
    advice = {
        OverflowError: "e to the power 1000 is too large for a float. Make sure that the exponent is never positive."
    }
    for logit in (2.0, 0.2, -1.5, -0.2, 1000.0, -1000.0):
        got = call(answer, logit, advice=advice)
        label, sure = "positive" if logit > 0 else "negative", 1 / (1 + math.exp(-abs(logit)))
        if (
            not isinstance(got, tuple | list)
            or len(got) != 2
            or not isinstance(got[0], str)
            or not hasattr(got[1], "__float__")
        ):
            raise Wrong(f"read_logit({logit}) gave {short(got)}, and should give a pair: the label, and then a number.")
        if got[0] not in ("positive", "negative"):
            raise Wrong(f"read_logit({logit}) gave the label {got[0]!r}. Write exactly 'positive' or 'negative'.")
        if got[0] != label:
            raise Wrong(f"read_logit({logit}) says {got[0]!r}, and should say {label!r}. A logit above 0 is positive.")
        found = float(got[1])
        if not math.isclose(found, sure, abs_tol=0.0051):  # which allows rounding to two decimals
            why = "Compare your formula with the sigmoid's."
            if math.isclose(found, 1 - sure, abs_tol=0.0051):
                why = "That is the probability of the other label."
            elif math.isclose(found, 100 * sure, abs_tol=0.51):
                why = "Return a number from 0.5 to 1, and not a percentage."
            elif math.isnan(found):
                why = advice[OverflowError]
            raise Wrong(f"read_logit({logit}) gave the probability {found:.3f}, not {sure:.3f}. {why}")


def _model() -> Any:
    """With large weights, so that what it writes depends on every token that it has seen."""
    torch = networks.torch_module()
    with networks.seeded():
        model = models.language_model()
        for weights in model.parameters():
            if weights.ndim == 2:
                torch.nn.init.normal_(weights, std=0.5)
    return model


@exercise(
    "You need both settings from the table. One is a method of the model, and the other goes after `with`.",
    "The logits have the shape (rows, positions, vocabulary). You want row 0, at its last position.",
    points=2,
)
def next_token(answer: Any, site: Site) -> None:
    torch, model, seen = networks.torch_module(), _model(), []
    ids = torch.tensor([[2, 6, 3]])
    with torch.no_grad():
        logits = model.eval()(ids).logits[0]
    model.transformer.register_forward_hook(lambda part, *_: seen.append((part.training, torch.is_grad_enabled())))
    with torch.enable_grad():  # this also restores the mode, if the answer leaves it off
        got = call(answer, model.train(), ids, shown="next_token")
        left_off = not torch.is_grad_enabled()
    if not isinstance(got, torch.Tensor):
        with suppress(TypeError, ValueError, RuntimeError):
            got = torch.as_tensor(got)  # a list, or an array from numpy
    if not isinstance(got, torch.Tensor) or not seen:
        raise Wrong(
            f"next_token returned {short(got)}, and should return a tensor of probabilities from the argument `model`."
        )
    if seen[0][0]:
        raise Wrong("The model ran in training mode, so dropout would give a different answer each time.")
    if seen[0][1]:
        raise Wrong("The model ran with gradients on, so it kept every intermediate result in memory.")
    if left_off:
        raise Wrong("Gradients stayed off after next_token had returned. Switch them off only for a `with` block.")
    if got.squeeze().shape != logits[-1].shape:
        raise Wrong(
            f"The result has the shape {tuple(got.shape)}. Expected one number for each of {len(logits[0])} tokens."
        )
    got = got.flatten().float()
    if not torch.allclose(got, logits[-1].softmax(-1), atol=1e-4):
        why = "Apply softmax once, to the logits of the last position. The probabilities must add up to 1."
        if torch.allclose(got, logits[-1], atol=1e-4):
            why = "Those are logits. softmax turns them into probabilities."
        elif any(torch.allclose(got, row.softmax(-1), atol=1e-4) for row in logits[:-1]):
            why = "They come from an earlier position. Use the last position."
        raise Wrong(f"The result is not the probabilities of the next token. {why}")


@exercise(
    "Start from the previous code cell. Keep its line that sets the padding token, and change the side of the padding.",
    "`**inputs` gives the model both the ids and the attention mask.",
    "Every row of the result begins with its padded prompt. "
    "Before you decode, remove as many columns as inputs['input_ids'] has.",
    points=3,
)
def generate_batch(answer: Any, site: Site) -> None:
    model, tokenizer, prompts = _model().eval(), models.tokenizer(), ["film", "a very very good film", "very bad"]
    model.generation_config.suppress_tokens = [0, 1]  # the end and the unknown word, which decoding hides

    def alone(prompt: str) -> list[str]:
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=8, do_sample=False, pad_token_id=0)[0, -8:]
        return list(tokenizer.decode(ids).split())

    expected, calls = [alone(prompt) for prompt in prompts], []
    model.register_forward_pre_hook(lambda _, args, named: calls.append(named), with_kwargs=True)
    advice = {
        ValueError: "To pad, the tokenizer needs a padding token, and must be called with padding=True.",
        IndexError: "If you added a new padding token, the model does not know its id. Use the end-of-text token.",
    }
    got = call(answer, model, tokenizer, list(prompts), 8, shown="generate_batch, given three prompts,", advice=advice)
    if not isinstance(got, list | tuple) or len(got) != 3 or not all(isinstance(text, str) for text in got):
        raise Wrong(f"generate_batch returned {short(got)}, and should return a list of three strings.")
    if not calls or len(first := calls[0].get("input_ids", ())) < 3:
        raise Wrong("The prompts did not go to the model together. Call `model.generate` once, with all of them.")
    if len(first) > 3:
        raise Wrong("The model got several rows for each prompt. Greedy generation needs one, so remove num_beams.")
    if (first[:, -1] == tokenizer.pad_token_id).any():
        raise Wrong(
            "The shortest prompt ends in padding, so the model would continue from that. Pad on the other side."
        )
    if (mask := calls[0].get("attention_mask")) is None or mask.all():
        raise Wrong("The model was not told which tokens are padding. It needs the attention mask too.")
    if len(calls) != 8:
        raise Wrong(
            f"With tokens=8, the model ran {len(calls)} times, and should run once for each new token. Call `generate` "
            "once, and give `tokens` as max_new_tokens. (max_length also counts the prompt.)"
        )
    for prompt, text, words in zip(prompts, got, expected, strict=True):
        if text.split() != words:
            more = len(text.split()) > 8
            why = "Return only what was added." if more else "Use do_sample=False, and keep all of the new tokens."
            raise Wrong(f"After {prompt!r} you have {short(text)}. Alone, it gets {' '.join(words)!r}. {why}")


@exercise(
    "--array=0-2 makes three tasks. Each finds its number in $SLURM_ARRAY_TASK_ID. In a log's name, the number is %a.",
    "Only --shard differs between the tasks. The other options must be the same for every task, and in a later job.",
    points=3,
)
def score_script(answer: Any, site: Site) -> None:
    # A name with only %a gives each task its own log, which is all that the exercise asks for.
    log_line = r"(?m)^(#SBATCH.*\s(?:--output[= ]|-o) *)(?!\S*%[AjJ])(\S*)(%\d*a)"
    script = re.sub(log_line, r"\1\2%A_\3", answer) if isinstance(answer, str) else answer
    with JobScript(script, site, most_minutes=60) as job:
        _judge_array(job.script, job.asked, site)
        (job.work / "inbox.csv").write_text("Id;Text\n1;A good film.\n")
        (earlier := job.work / "scores-77.csv.parts/1.part").parent.mkdir()
        earlier.touch()
        # The last is task 0 as it is when it is submitted again, alone.
        for task, count in ((1, 3), (2, 3), (0, 1)):
            job.env |= {
                "SLURM_ARRAY_JOB_ID": JOB_ID,
                "SLURM_ARRAY_TASK_ID": str(task),
                "SLURM_ARRAY_TASK_COUNT": str(count),
            }
            job.submit("77")
            scoring = job.workload("score")
            seen = f"In a dry run of `sbatch {'--array=0 ' if count == 1 else ''}score.sh 77`, task {task} had"
            _judge_task(scoring.options, task, seen, job.runs)
            _judge_files(scoring.options, scoring.call.folder, job.work, seen)
            job.must_use("tensorflow", scoring.call)
        (merged := job.work / "scores-77.csv").touch()
        job.submit("77")
        if not earlier.exists() or not merged.exists():
            lost = merged if earlier.exists() else earlier.parent
            raise Wrong(
                f"The script deletes {lost.name}. A task would lose the work of other tasks, and of earlier jobs."
            )


def _judge_array(script: Script, asked: Request, site: Site) -> None:
    partition = site.partitions.get(script.value("partition") or "")
    most_gpus = 1 if partition and partition.gpu_required else 0
    if asked.gpus > most_gpus or asked.cores != 1 or asked.nodes != 1:
        raise Wrong(
            "Each task should ask for one core and no GPU. The directives apply to each task, not to the whole array."
        )
    if (minutes := asked.minutes or 0) < 5:
        raise Wrong(f"A time limit of {minutes:g} minutes may be too short for a task. Ask for 15 minutes.")
    if not 2000 <= (asked.memory_mb or 0) <= 8192:
        raise Wrong(f"Each task asks for {asked.memory_mb or 'no particular'} MB of memory, and should ask for 4 GB.")
    if not script.find("array"):
        raise Wrong("There is no --array directive, so the script would run once, with no task number.")
    if not re.fullmatch(r"(0-2(:1)?|0,1,2)(%\d+)?", array := script.value("array") or ""):
        raise Wrong(f"--array is {array}. Three shards are numbered from 0, and a range includes both of its ends.")


def _judge_files(args: Any, folder: Path, work: Path, seen: str) -> None:
    def is_here(path: Path) -> bool:
        # An absolute path may name the lesson's real folder.
        parent = (folder / path).resolve().parent
        return parent in (work, Path.cwd().resolve()) or parent.parts[-2:] == ("work", "09_inference")

    if not args.data:
        raise Wrong(f"{seen} no --data and no --out, so it would not score the file.")
    if args.data.name != "inbox.csv" or not is_here(args.data):
        raise Wrong(f"{seen} --data {args.data}, and should read inbox.csv in the current folder.")
    if args.out.name != "scores-77.csv":
        why = " A later job has another id, and would not find this job's work." if JOB_ID in args.out.name else ""
        raise Wrong(f"{seen} --out {args.out}. All tasks should have scores-77.csv, named after the model.{why}")
    if not is_here(args.out):
        raise Wrong(f"{seen} --out {args.out}. The results should go to the current folder.")
    if (args.text_column or "text").casefold() != "text":
        raise Wrong(
            f"{seen} --text-column {args.text_column}. The reviews are in the column Text, which is the default."
        )
    if not re.fullmatch(r"(?i)utf[-_]?8([-_]sig)?", args.encoding or "utf-8"):
        raise Wrong(f"{seen} --encoding {args.encoding}. The file is in UTF-8, which is the default.")


def _judge_task(args: Any, task: int, seen: str, runs: Path) -> None:
    if args.run.rstrip("/") not in ("77", "sentiment-77", str(runs / "sentiment-77")):
        why = "because `latest` can change" if args.run == "latest" else "which is the id of the training job"
        raise Wrong(f"{seen} --run {args.run}. Give --run the script's first argument, {why}.")
    if args.runs != runs and "/" not in args.run:
        raise Wrong(f"{seen} --runs {args.runs}. The models are in $COURSE_RUNS, which is the default.")
    if args.shard != task:
        raise Wrong(f"{seen} --shard {args.shard}. Each task should do the shard of its own number.")
    if args.shards != 3:
        raise Wrong(f"{seen} --shards {args.shards}. It must always be 3, even if only one task is submitted.")


def _nan_is_not_zero() -> Any:
    """Many processors convert nan to the integer 0, which hides a division of 0 by 0. In this mode, it becomes 1."""
    import torch

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result, source = function(*args, **kwargs or {}), args[0] if args else None
            if isinstance(source, torch.Tensor) and isinstance(result, torch.Tensor) and source.is_floating_point():
                integer = not result.is_floating_point() and result.dtype != torch.bool
                if integer and source.shape == result.shape and "_like" not in function.__name__:
                    return result.masked_fill(source.isnan(), 1)
            return result

    return Mode()


@exercise(
    "A row's scale is its largest absolute value, divided by 127. `amax` takes `dim` and `keepdim`.",
    "Converting to an integer type removes the fraction, so round first.",
    "A row of zeros has the scale 0, and 0 / 0 is nan. With `clamp`, you can keep the scale above a very small value.",
    points=2,
)
def to_int8(answer: Any, site: Site) -> None:
    torch = networks.torch_module()
    weights = torch.tensor([[12.7, -3.38, 0.99, 5.0], [0.01, -0.254, 0.1258, 0.0], [0.0] * 4])
    with _nan_is_not_zero():
        got = call(answer, given := weights.clone(), shown="to_int8, given 3 rows of 4,")
    if not isinstance(got, tuple | list) or len(got) != 2 or not all(isinstance(x, torch.Tensor) for x in got):
        raise Wrong(f"to_int8 returned {short(got)}, and should return two tensors: the integers and the scales.")
    integers, scales = got
    if not torch.equal(given, weights):
        raise Wrong("to_int8 changed the weights that it was given. Make new tensors.")
    if integers.dtype != torch.int8 or integers.shape != weights.shape:
        raise Wrong(f"The integers are {integers.dtype} of shape {tuple(integers.shape)}. Expected torch.int8, (3, 4).")
    if scales.shape != (3, 1):
        raise Wrong(f"The scales have the shape {tuple(scales.shape)}. A column with one for each row is (3, 1).")
    if not scales.isfinite().all():
        raise Wrong(f"The scales are {scales.flatten().tolist()}. They must be finite, even for a row of zeros.")
    if integers[2].any():
        raise Wrong(
            "For a row of zeros, the integers are not always zeros. 0 / 0 gives nan, and converting nan to an integer "
            "gives different values on different processors. Avoid dividing by a scale of 0."
        )
    for row, expected in enumerate(([127, -34, 10, 50], [5, -127, 63, 0])):
        if (found := integers[row].tolist()) != expected:
            near = all(abs(a - b) <= 1 for a, b in zip(found, expected, strict=True))
            rounding = (
                near
                and max(map(abs, found)) >= 126
                and torch.allclose(scales[row].float() * 127, weights[row].abs().max(), rtol=1e-3)
            )
            why = (
                "Round to the nearest integer."
                if rounding
                else "The largest absolute value in each row should become ±127."
            )
            raise Wrong(f"The row {[round(x, 5) for x in weights[row].tolist()]} became {found}, not {expected}. {why}")
    if not torch.allclose((integers * scales).float(), weights, rtol=0.02):
        raise Wrong("integers * scales is not close to the weights. Did you return 1 / scale in place of the scale?")
