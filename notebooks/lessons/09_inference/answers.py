import json
import math
import re

from course.authoring.answers import edited, short_header


def find_runs(solution, site):
    def maker(key=lambda path: path.stat().st_mtime_ns, statuses=("completed",), same=str.__eq__):
        def find(runs, workload, job):
            records = {path.parent: json.loads(path.read_bytes()) for path in sorted(runs.rglob("run.json"), key=key)}
            return tuple(
                str(folder)
                for folder, record in records.items()
                if record["workload"] == workload and record["status"] in statuses
                if job == "latest" or same(record["job_id"], job)
            )

        return find

    return [maker()], [
        (maker(key=str), "files' times"),
        (maker(statuses=("completed", "started")), "has not completed"),
        (maker(statuses=("completed", "failed")), "has not completed"),
        (maker(same=str.startswith), "whole id"),
        (maker(same=str.endswith), "whole id"),
        (lambda *args: [folder.name for folder in solution(*args)], "whole path"),
        (lambda *args: solution(*args)[-1:], "all of the completed runs"),
        (lambda *args: solution(*args) or None, "one or none"),
        (lambda runs, *_: [(folder / "run.json").read_text() for folder in runs.iterdir()], "no run.json"),
    ]


def read_logit(solution, site):
    def sigmoid(x):
        return 1 / (1 + math.exp(-x))

    def label(x):
        return ("negative", "positive")[x > 0]

    return [lambda x: [label(x), (1 + abs(math.tanh(x / 2))) / 2], lambda x: (label(x), round(sigmoid(abs(x)), 2))], [
        (lambda x: (label(x).title(), sigmoid(abs(x))), "Write exactly"),
        (lambda x: (label(x), 100 * sigmoid(abs(x))), "not a percentage"),
        (lambda x: (label(x), f"{sigmoid(abs(x)):.0%}"), "then a number"),
        (lambda x: (label(x), sigmoid(x)), "the other label"),
        (lambda x: (label(x - 0.5), sigmoid(abs(x))), "above 0 is positive"),
        (lambda x: (label(x), max(sigmoid(x), 1 - sigmoid(x))), "too large for a float"),
    ]


def next_token(solution, site):
    import torch

    quiet = torch.no_grad()
    return [
        quiet(lambda model, ids: model.train(False)(input_ids=ids).logits.softmax(2)[:, -1]),
        lambda *args: solution(*args).tolist(),
        lambda *args: solution(*args).double().numpy(),
    ], [
        (quiet(lambda model, ids: model(ids).logits[0, -1].softmax(0)), "dropout"),
        (lambda model, ids: model.eval()(ids).logits[0, -1].softmax(0).detach(), "gradients on"),
        (quiet(lambda model, ids: model.eval()(ids).logits[0, -1]), "Those are logits"),
        (quiet(lambda model, ids: model.eval()(ids).logits[0, 0].softmax(0)), "earlier position"),
    ]


def generate_batch(solution, site):
    def maker(side="left", masked=True, start=None, pad="<end>", **options):
        def write(model, tokenizer, prompts, tokens):
            tokenizer.pad_token, tokenizer.padding_side = pad, side
            ids, mask = map(tokenizer(prompts, padding=True, return_tensors="pt").get, ("input_ids", "attention_mask"))
            rows = model.generate(
                ids, attention_mask=mask if masked else None, max_new_tokens=tokens, pad_token_id=0, **options
            )
            return [tokenizer.decode(row[-tokens if start is None else start :]) for row in rows]

        return write

    def singly(model, tokenizer, prompts, tokens):
        return [solution(model, tokenizer, [prompt], tokens)[0] for prompt in prompts]

    return [maker()], [
        (maker(side="right"), "the other side"),
        (maker(masked=False), "attention mask"),
        (maker(start=0), "only what was added"),
        (maker(pad=None), "needs a padding token"),
        (singly, "together"),
        (maker(num_beams=2), "remove num_beams"),
        (lambda model, tokenizer, prompts, tokens: solution(model, tokenizer, prompts, 12), "max_new_tokens"),
    ]


def to_int8(solution, site):
    import torch

    def maker(largest=lambda w: w.abs().max(1).values[:, None], whole=torch.round):
        def convert(weights):
            scales = largest(weights) / 127
            return whole(weights / scales).nan_to_num().char(), scales

        return convert

    def unguarded(weights):
        scales = weights.abs().amax(1, keepdim=True) / 127
        return (weights / scales).round().to(torch.int8), scales

    def repaired(weights):
        integers, scales = unguarded(weights)
        return torch.where(scales > 0, integers, 0), scales

    return [maker(), repaired, maker(largest=lambda w: w.abs().amax(1, keepdim=True) + 127e-6)], [
        (unguarded, "row of zeros"),
        (maker(whole=torch.trunc), "Round"),
        (maker(largest=lambda w: w.abs().max()), "one for each row"),
        (maker(largest=lambda w: w.amax(1, keepdim=True)), "largest absolute value"),
    ]


def score_script(solution, site):
    software = site.tensorflow
    setup, launcher = ("\n".join(software.setup), software.launcher or "") if software else ("", "")
    other = f"""#SBATCH -a 0,1,2%2 --mem-per-cpu=4000
{setup}
srun {launcher} python3 -m course.workloads.score --shards=3 --shard=$SLURM_ARRAY_TASK_ID --run=$1 \\
    --runs "$COURSE_RUNS" --data=./inbox.csv --out="$SLURM_SUBMIT_DIR/scores-${{1}}.csv"
"""
    by_folder = edited(solution, '--run "$1"', '--run "$COURSE_RUNS/sentiment-$1" --text-column Text')
    return [short_header(site, 10) + other, edited(solution, "%A_%a", "%a"), by_folder], [
        (edited(solution, "--shards 3", "--shards 3 --text-column Id"), "column Text"),
        (edited(solution, "\ntask=", "\nrm -rf scores-$1.csv.parts\ntask="), "deletes scores-77.csv.parts"),
        (edited(solution, '"scores-$1', '"$COURSE_RUNS/scores-$1'), "current folder"),
        (edited(solution, "0-2", "1-3"), "numbered from 0"),
        (edited(solution, "%A_%a", "%A"), "writes to this one file"),
        (edited(solution, "task=1", "task=3"), "apply to each task"),
        (edited(solution, '--run "$1"', "--run latest"), "can change"),
        (edited(solution, "scores-$1", "scores-$SLURM_ARRAY_JOB_ID"), "would not find"),
        (edited(solution, "--shards 3", "--shards $SLURM_ARRAY_TASK_COUNT"), "always be 3"),
        (edited(solution, '"$task"', "0"), "its own number"),
        (edited(solution, '"$task"', "%a"), "only in directives"),
        (edited(solution, "--shards 3", "--shards 3 --batch many"), "--batch: invalid"),
    ]


def evidence(shown, root):
    assert sorted(folder.name.partition("-")[0] for folder in root.glob("runs/*")) == ["finetune", "sentiment"]
    assert re.search(r"positive .*\s+negative .*\s+.*unknown words\s+.*no words", shown["score"])
    assert "'label': 'positive'" in shown["widget"]
    assert len(set(re.findall(r"tensor\((.*), grad_fn", shown["load"]))) == 3
    alone, padded = re.findall(r"in a batch of \d: (.*)", shown["right-padding"])
    assert alone != padded
    assert shown["throughput"].count("the same first text") == 4
    before, after = map(float, re.findall(r"loss ([\d.]+)", shown["int8"]))
    assert before != after < before + 0.2
    assert "does not exist yet" in shown["kill"]
    assert 0 < int(re.search(r"shard 1 of 3: 3,000 rows, of which (\S+)", shown["resume"])[1].replace(",", "")) < 3000
    assert "9,000 rows. Each once, and in order: True" in shown["resume"]
    assert "'=1+1" in shown["resume"]
