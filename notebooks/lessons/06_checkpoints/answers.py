import datetime
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from course.authoring.answers import edited, python_setup, short_header


def time_limit(solution, site):
    def written(form):
        return lambda start, each, steps: form(int(1.3 * (start + each * steps)))

    return [
        written(lambda seconds: seconds // 60 + 1),
        written(lambda seconds: f"0:0:{seconds}"),
        written(lambda seconds: f"{seconds // 86400}-{time.strftime('%H:%M:%S', time.gmtime(seconds))}"),
        lambda start, each, steps: str(round(1.25 * (start + each * steps) / 60)),
    ], [
        (written(str), "One field is minutes"),
        (written(lambda seconds: f"{seconds // 3600}:{seconds // 60 % 60:02}"), "two are minutes:seconds"),
        (written(lambda seconds: str(seconds / 60)), "whole numbers"),
        (written(lambda seconds: str(datetime.timedelta(seconds=seconds))), "would refuse"),
        (written(lambda seconds: time.strftime("%H:%M:%S", time.gmtime(seconds))), "whole days"),
        (lambda start, each, steps: str(round(1.5 * each * steps / 60)), "start-up"),
        (lambda start, each, steps: str(round((start + each * steps) / 60)), "Add 25%"),
        (lambda start, each, steps: str(round(1.5 * (start + each * steps) / 60)), "much larger margin"),
        (lambda start, each, steps: str(int(1.25 * (start + each * steps) / 60)), "do not round down"),
        (lambda start, each, steps: str(int((start + 1.25 * each * steps) / 60) + 1), "to the whole time"),
        (written(lambda seconds: f"--time={seconds // 60}"), "only the value"),
    ]


def restore(solution, site):
    def without(lost, more=0):
        def answer(state, *parts):
            if lost != "random":
                torch.random.default_generator.set_state(state["random"])
            for name, part in zip(("model", "optimizer", "scheduler"), parts, strict=True):
                if name != lost:
                    part.load_state_dict(state.pop(name))
            return state["step"] + more

        return answer

    wrong = {"model": "built with", "optimizer": "running averages", "scheduler": "learning rate", "random": "dropout"}

    def only_averages(state, model, optimizer, scheduler):
        optimizer.load_state_dict(state["optimizer"] | {"param_groups": optimizer.state_dict()["param_groups"]})
        return without("optimizer")(state, model, optimizer, scheduler)

    return [without("")], [
        *((without(lost), words) for lost, words in wrong.items()),
        (without("", 1), "returned 4"),
        (without("", 0.0), "as an int"),
        (only_averages, "three more steps"),
    ]


def rows_for(solution, site):
    def shuffled(generator):
        def answer(step, count, batch):
            return torch.randperm(count, generator=generator(step, count // batch)).view(-1, batch)[
                step % (count // batch)
            ]

        return answer

    def own(seed):
        return torch.Generator().manual_seed(seed)

    def with_numpy(generator):
        return lambda step, count, batch: generator(step * batch // count).permutation(count)[step * batch % count :][
            :batch
        ]

    def global_numpy(seed):
        np.random.seed(seed)
        return np.random

    def only_the_batch(step, count, batch):
        return random.Random(step).sample(range(step * batch % count, step * batch % count + batch), batch)

    return [
        shuffled(lambda step, steps: own(step // steps)),
        with_numpy(np.random.default_rng),
        lambda *args: tuple(solution(*args)),
    ], [
        (with_numpy(global_numpy), "generator of its own"),
        (only_the_batch, "shuffle all the rows"),
        (shuffled(lambda step, steps: own(step // steps % 2)), "same order"),
        (shuffled(lambda step, steps: own(step // 6)), "With 64 rows"),
        (lambda *args: [float(row) for row in solution(*args)], "integers"),
        (shuffled(lambda step, steps: torch.manual_seed(step // steps)), "generator of its own"),
        (shuffled(lambda step, steps: own(step)), "the same shuffle"),
        (shuffled(lambda step, steps: own(0)), "same order"),
        (lambda step, count, batch: random.Random().sample(range(count), batch), "Two calls"),
        (lambda step, count, batch: [(step * batch + n) % count for n in range(batch)], "stored order"),
        (lambda step, count, batch: list(range(count))[step * batch :][:batch], "in every epoch"),
    ]


def save(solution, site):
    def in_folder(state, path):
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
            torch.save(state, part := Path(folder) / "new")
            part.rename(path)

    def then(finish, name=lambda path: f"{path}.new"):
        def answer(state, path):
            torch.save(state, part := name(path))
            finish(part, path)

        return answer

    def remove_first(part, path):
        Path(path).unlink(missing_ok=True)
        Path(part).rename(path)

    return [in_folder, then(shutil.move)], [
        (torch.save, "partly written"),
        (lambda state, path: (solution if Path(path).exists() else torch.save)(state, path), "partly written"),
        (lambda state, path: solution(state["model"], path), "the whole of state"),
        (then(shutil.move, lambda path: f"new_{path}"), "add something to its end"),
        (then(shutil.copy), "partly written"),
        (then(remove_first), "Do not remove it"),
        (then(shutil.move, lambda path: "elsewhere.pt"), "another file system"),
        (then(lambda part, path: None), "checkpoint.pt.new"),
    ]


def listen(solution, site):
    def with_handler(act, numbers=(signal.SIGTERM, signal.SIGUSR1)):
        def answer():
            heard = []
            for number in numbers:
                signal.signal(number, lambda *args: act(heard, args[0]))
            return heard

        return answer

    shared = []

    def with_one_list():
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda number, frame: shared.append(number))
        return shared

    # A later cell checks the answer again, so with_one_list must pass twice.
    return [with_handler(lambda heard, number: heard.extend([int(number)])), with_one_list, with_one_list], [
        (with_handler(lambda heard, number: heard.append(signal.SIGUSR1)), "first argument"),
        (with_handler(list.append, [signal.SIGUSR1]), "SIGTERM has no handler"),
        (with_handler(lambda heard, number: sys.exit(75)), "middle of a step"),
        (with_handler(lambda heard, number: [*heard, number]), "the same list"),
    ]


RELAY = 'bash "$COURSE_LIB/course/jobscripts/with_signals.sh"'


def survivor_script(solution, site):
    trapping = f"""{short_header(site, 10)}#SBATCH --signal=B:SIGUSR1@90 --requeue --open-mode append
{python_setup(site)}trap 'kill -USR1 $child' USR1
{RELAY if site.python.shell_wrapper else ""} {site.python.command()} -u train.py &
child=$!
wait $child; code=$?
((code > 128)) && {{ wait $child; code=$?; }}
((code == 75 && SLURM_RESTART_COUNT < 5)) && exec scontrol requeue $SLURM_JOBID
exit $code
"""
    return [trapping, edited(solution, "srun ", "mkdir new || exit\nsrun ")], [
        (edited(solution, "srun ", ""), "never got the warning"),
        (edited(solution, "srun ", "srun bash -c '\"$@\"; exit $?' - "), "never got the warning"),
        *([(edited(solution, RELAY, ""), "with_signals.sh")] if site.python.shell_wrapper else []),
        (edited(solution, "=USR1", "=B:USR1"), "did not forward it"),
        (edited(solution, "@120", "@2"), "in seconds"),
        (re.sub(r"--time=\S+", "--time=3", solution), "Ask for 10 minutes"),
        (re.sub(r"--mem=\w+", "--mem=200M", solution), "Ask for 2 GB"),
        (edited(solution, "train.py", "train.py > train.log"), "does not reach the job's log"),
        (edited(solution, "-eq 75", "-ge 75"), "with status 137"),
        (re.sub(r"--mem=\w+", "--mem=2", solution), "this is 2 MB"),
        (edited(solution, "#SBATCH --open-mode=append\n", ""), "empty the log"),
        (edited(solution, "srun ", "set -e\nsrun "), "set -e"),
        (edited(solution, ":-0", ""), "not set yet"),
        (edited(solution, "-eq 75", "-ne 0"), "crashed, with status 1"),
        (edited(solution, 'exit "$status"', ""), "would say COMPLETED"),
        (edited(solution, "-lt 5", "-le 5"), "might never end"),
    ]


def chain(solution, site):
    other = """a=$(sbatch prepare.sh | awk '{print $4}')
b=$(sbatch -d afterok:$a --kill-on-invalid-dep=yes --parsable ./train.sh)
sbatch --dependency afterany:${b} report.sh"""
    return [other, edited(solution, 'afterany:"$trained"', "afterany:$prepared:$trained")], [
        (edited(solution, '"$prepared"', "701"), "take them from sbatch's output"),
        (edited(solution, "--parsable prepare", "--parsable --hold prepare"), "Leave out --hold"),
        (edited(solution, "--parsable prepare", "prepare"), "prints a sentence"),
        (edited(solution, "afterany", "afterok"), "even if that failed"),
        (edited(solution, "--parsable prepare", "--parsable --bogus prepare"), "sbatch would refuse"),
        (edited(solution, '"$trained"', '"$prepared"'), "wait for afterany:701"),
        (
            edited(solution, '--dependency=afterany:"$trained" report.sh', "report.sh -d afterany:$trained"),
            "never sees",
        ),
    ]


def evidence(shown, root):
    assert "DUE TO TIME LIMIT" in shown["time-out"]
    differences = [float(number) for number in re.findall(r"up to (\S+)", shown["forget"])]
    assert [difference == 0 for difference in differences] == [True, False, False, False, False]
    assert "Error" in shown["torn"]
    log = shown["survivor-log"]
    first, second, third = map(int, re.findall(r"training from step (\d+)", log))
    assert 0 == first < second < third < 100  # so both signals led to a save: the first regular one is at step 100
    assert f"signal {signal.SIGUSR1}: saved after {second} steps" in log
    assert "DUE TO PREEMPTION" in log
    assert log.strip().endswith("with no stop by 0.0\n\nThe job started 3 time(s), and ended as COMPLETED.")
    assert re.findall(r"(\w+) ended with", shown["try-chain"]) == ["prepare", "train", "report"]
