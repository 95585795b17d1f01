"""Lesson 06: time limits, checkpoints, signals, requeues and dependencies."""

import copy
import io
import operator
import os
import random
import re
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from course.authoring import (
    JOB_ID,
    DryRun,
    JobScript,
    Ran,
    Site,
    Untouched,
    Wrong,
    arguments,
    call,
    commands,
    exercise,
    must_work_in_a_job,
    networks,
    short,
)
from course.authoring.directives import Script, units


@exercise(
    "Add up the seconds, and multiply by 1.25. Then convert that to minutes, and round up.",
    "A whole number of minutes, as a string, is a valid limit. The number may be larger than 60.",
)
def time_limit(answer: Any, site: Site) -> None:
    for start_up, each, steps in ((60, 0.5, 600), (1800, 1, 60), (600, 2, 9000), (300, 1.5, 100_000), (20, 0.1, 2500)):
        given, needed = call(answer, start_up, each, steps), (start_up + each * steps) / 60
        case = f"For a start-up of {start_up} s and {steps:,} steps of {each} s, you gave {short(given)}"
        try:
            minutes = units.minutes(str(given))
        except ValueError:
            raise Wrong(
                f"{case}, which Slurm would refuse. Return only the value. Its fields must be whole numbers, "
                "and days are written as in `2-04:11:15`."
            ) from None
        if 1.25 * needed - 0.5 <= minutes <= 1.35 * needed + 1:
            continue
        if needed > 24 * 60 > minutes:
            why = "Are the whole days missing?"
        elif minutes < each * steps / 120 or minutes > 10 * needed:
            why = "One field is minutes, two are minutes:seconds, and three are hours:minutes:seconds."
        elif minutes > 1.35 * needed:
            why = "Add 25%. With a much larger margin, the job would wait longer in the queue."
        elif minutes < needed:
            why = "Did you include the start-up time?"
        else:
            why = f"Add 25% to the whole time, which gives {1.25 * needed:g}, and do not round down."
        raise Wrong(f"{case}, which is {minutes:g} minute(s). The job takes {needed:g} minutes. {why}")


@exercise(
    "The snapshot has five keys. Restore four of the values, and return the fifth.",
    "The model, the optimizer and the scheduler each load their own entry. A function of torch sets the random state.",
    points=2,
)
def restore(answer: Any, site: Site) -> None:
    torch = networks.torch_module()

    def build() -> tuple[Any, Any, Any]:
        optimizer = torch.optim.AdamW((model := torch.nn.Linear(2, 2)).parameters(), lr=0.1)
        return model, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 10)

    def train(model: Any, optimizer: Any, scheduler: Any) -> Any:
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 2)).sum().backward()
            optimizer.step()
            scheduler.step()
        return model.weight

    with networks.seeded():
        model, optimizer, scheduler = old = build()
        train(*old)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
        state |= {"random": torch.get_rng_state(), "step": 3}
        new = build()
        advice = {KeyError: f"The snapshot's keys are {', '.join(state)}. Each object needs its own entry."}
        shown = "restore(state, model, optimizer, scheduler)"
        step = call(answer, copy.deepcopy(state), *new, shown=shown, advice=advice)
        if not all(map(torch.equal, new[0].parameters(), model.parameters())):
            raise Wrong("The model still has weights that it was built with. Load the saved ones into this same model.")
        if set(new[1].state) != set(new[0].parameters()):
            raise Wrong("The optimizer does not have its running averages, so the next updates would be wrong.")
        if new[2].last_epoch != 3:
            raise Wrong(f"The scheduler is at step {new[2].last_epoch}, not 3, so the learning rate would be wrong.")
        if not torch.equal(torch.get_rng_state(), state["random"]):
            raise Wrong("The random state is not the snapshot's, so dropout would make different choices.")
        resumed = train(*new)
        torch.set_rng_state(state["random"])
        if not torch.equal(resumed, train(*old)):
            raise Wrong("After three more steps, the weights differ from the old run's. Load each entry completely.")
    if not hasattr(step, "__index__") or step != 3:
        raise Wrong(f"You returned {short(step)}. Return only the number of steps taken, which was 3, as an int.")
    must_work_in_a_job(answer)


@exercise(
    "Before this step, step * batch rows have been used. How many whole epochs is that, and how many rows remain?",
    "Shuffle the numbers 0 to count - 1 with the epoch as the seed, and take a slice.",
    points=2,
)
def rows_for(answer: Any, site: Site) -> None:
    before = random.getstate()
    try:
        with networks.seeded():
            random.seed()  # so that a seed which an earlier call has left shows as a change
            for count, batch in ((24, 4), (64, 8)):
                _judge_epochs(answer, count, batch)
    finally:
        random.setstate(before)
    must_work_in_a_job(answer)


def _global_random_states() -> tuple[object, ...]:
    import numpy as np

    _, numbers, position, *_ = np.random.get_state()
    return random.getstate(), networks.torch_module().get_rng_state().tolist(), list(numbers), position


def _rows(answer: Any, step: int, count: int, batch: int) -> list[int]:
    before, shown = _global_random_states(), f"rows_for({step}, {count}, {batch})"
    advice = {TypeError: "Note that shuffle changes a list in place, and returns nothing. It cannot shuffle a range."}
    given = call(answer, step, count, batch, advice=advice)
    try:
        rows = [operator.index(row) for row in given]
    except TypeError:
        raise Wrong(f"{shown} gave {short(given)}. Return a list of row numbers, which are integers.") from None
    if _global_random_states() != before:
        raise Wrong("Your function uses or seeds a global random generator. Give it a generator of its own.")
    if len(rows) != batch:
        raise Wrong(f"{shown} gave {short(rows)}. Every step, in every epoch, must have {batch} rows.")
    return rows


def _judge_epochs(answer: Any, count: int, batch: int) -> None:
    each = count // batch
    steps = [_rows(answer, step, count, batch) for step in range(3 * each)]
    if [_rows(answer, step, count, batch) for step in (7, 2)] != [steps[7], steps[2]]:
        raise Wrong("Two calls with the same step gave different rows. A new process must get the same rows again.")
    epochs = [steps[start : start + each] for start in (0, each, 2 * each)]
    for number, epoch in enumerate(epochs):
        order = [row for step in epoch for row in step]
        if unused := set(range(count)) - set(order):
            raise Wrong(
                f"With {count} rows in batches of {batch}, steps {each * number} to {each * (number + 1) - 1} are one "
                f"epoch, but they never used row {min(unused)}. "
                f"All steps of an epoch must take their slices from the same shuffle of the rows 0 to {count - 1}."
            )
        if all(max(step) - min(step) < batch for step in epoch):
            raise Wrong(
                f"In epoch {number}, each batch has rows that are neighbours in their stored order. "
                "Data is often sorted by label, so shuffle all the rows before you take the slice."
            )
    if any(epochs.count(epoch) > 1 for epoch in epochs):
        raise Wrong("Two epochs have the same order. Use a different seed for each epoch.")


@exercise(
    "Make a second name by adding something to the end of path, and save to that name.",
    "os.replace overwrites its target, so do not remove the old checkpoint first.",
    points=2,
)
def save(answer: Any, site: Site) -> None:
    torch = networks.torch_module()
    torch.save({}, io.BytesIO())  # its first call imports modules, which would be slow while it is watched
    advice = {
        AttributeError: "path is a string, and not a Path.",
        RuntimeError: "path begins with its folder. To make a second name, add something to its end.",
    }
    with tempfile.TemporaryDirectory() as folder:
        path, moments, neighbours = Path(folder) / "checkpoint.pt", set[bytes | None](), set[int]()

        def look(*event: object) -> None:
            """Note what a kill at this moment would leave."""
            moments.add(path.read_bytes() if path.exists() else None)
            with suppress(OSError):
                neighbours.update(entry.inode() for entry in _entries(folder) if entry.path != str(path))

        def attempt(step: int) -> None:
            state, profiler = {"model": torch.ones(3), "step": step}, sys.getprofile()
            neighbours.clear()
            sys.setprofile(look)
            try:
                call(answer, state, str(path), shown="save(state, path)", advice=advice, must_return=False)
            finally:
                sys.setprofile(profiler)
            if not path.exists():
                written = os.listdir(folder)  # noqa: PTH208
                raise (Wrong if written else Untouched)(
                    f"Afterwards there is no file at path. Its folder has {written}."
                )

        attempt(1)
        old = path.read_bytes()
        moments.discard(None)  # before the first save, there is no checkpoint to lose
        attempt(2)
        new, inode, left = path.read_bytes(), path.stat().st_ino, len(_entries(folder))
    try:
        loaded = torch.load(io.BytesIO(new))
    except Exception:
        raise Wrong("torch.load cannot read the file at path. Write it with torch.save.") from None
    if not isinstance(loaded, dict) or loaded.keys() != {"model", "step"}:
        raise Wrong(f"The file at path holds {short(loaded)}. Save the whole of state, unchanged.")
    if loaded["step"] != 2:
        raise Wrong("After a second save, the file at path still holds the old state.")
    if None in moments:
        raise Wrong(
            "For a moment there was no file at path, so a kill would lose the run. Do not remove it or move it."
        )
    if moments - {old, new}:
        raise Wrong("For a moment the file at path was only partly written. Write under another name, and then rename.")
    if inode not in neighbours:
        raise Wrong("The new file was written in another folder. On a cluster, that may be another file system.")
    if left > 2:
        raise Wrong("Each save leaves one more file in the folder, which would soon fill your disk quota.")
    must_work_in_a_job(answer)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    entries = list(os.scandir(folder))
    return entries + [inner for entry in entries if entry.is_dir() for inner in _entries(entry.path)]


@exercise(
    "Create the list first. Then define the handler inside listen, so that it can use the list.",
    "The handler takes two arguments. Pass it to signal.signal without calling it, once for each signal.",
)
def listen(answer: Any, site: Site) -> None:
    numbers = (signal.SIGUSR1, signal.SIGTERM)
    before, heard = [signal.signal(number, signal.SIG_DFL) for number in numbers], None
    try:
        heard = call(answer, advice={TypeError: "signal.signal takes one signal and the handler, without calling it."})
        if heard != []:
            raise Wrong(f"Before any signal, listen() gave {short(heard)}. It should give an empty list.")
        _judge_handlers(heard, [*numbers, signal.SIGUSR1])
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if isinstance(heard, list):
            heard.clear()  # it may be a global variable, which the next check and the job would get too
    must_work_in_a_job(answer)


def _judge_handlers(heard: list[int], arriving: list[signal.Signals]) -> None:
    advice = {
        SystemExit: "A handler can run in the middle of a step, so it must not exit. The training loop does that.",
        TypeError: "Python calls a handler with two arguments: the signal's number and a frame.",
        UnboundLocalError: "Change the list with append. An assignment creates a new variable inside the handler.",
    }
    for count, number in enumerate(arriving, 1):
        if not callable(handler := signal.getsignal(number)):
            raise Wrong(f"{number.name} has no handler, so it would be ignored or would end the program immediately.")
        shown = f"Your handler for {number.name}"
        call(handler, number.value, sys._getframe(), shown=shown, advice=advice, must_return=False)
        if heard != (wanted := [each.value for each in arriving[:count]]):
            why = (
                "Append the handler's first argument each time."
                if heard
                else "Append to the same list that you return."
            )
            raise Wrong(f"After {number.name}, the list is {short(heard)}, and should be {wanted}. {why}")


# Replaces train.py. It sends the warning to where Slurm would send it, and waits a moment to receive it.
_TRAIN = """import os, signal, sys, time
print(file=open("started", "a"), flush=True)
print("training from step 0", flush=True)
if (ending := os.environ["ENDING"]).isdigit():
    sys.exit(int(ending))
signal.signal(signal.SIGUSR1, lambda *_: (open("warned", "w"), os._exit(75)))
if ending == "batch" or "SLURM_STEP_ID" in os.environ:
    os.kill(int(os.environ["SCRIPT_PID" if ending == "batch" else "SLURM_TASK_PID"]), signal.SIGUSR1)
    time.sleep(1.5)
"""


@exercise(
    "Begin as for any job, and add the three directives from the table.",
    "Start the program with srun, and store its exit status on the line directly after that.",
    "Use the `if` that is shown above the exercise, with your own numbers, variable and command.",
    points=3,
)
def survivor_script(answer: Any, site: Site) -> None:
    with JobScript(answer, site, most_minutes=30) as job:
        _judge_resources(job)
        _judge_requeues(job, _judge_directives(job.script))


def _judge_resources(job: JobScript) -> None:
    asked = job.asked
    if asked.minutes != 10:
        raise Wrong(f"The time limit {job.script.value('time')} means {asked.minutes:g} minutes. Ask for 10 minutes.")
    if (asked.memory_mb or job.script.find("mem")) and not 2000 <= (asked.memory_mb or 0) <= 2048:
        found = f"{asked.memory_mb} MB of memory" if asked.memory_mb else "all of the node's memory"
        raise Wrong(f"The script asks for {found}. Ask for 2 GB.")
    if asked.nodes * asked.tasks != 1 or job.script.find("array"):
        raise Wrong("The script asks for several nodes or tasks, so several copies of train.py would run. Ask for one.")
    if asked.gpus and not job.site.minimum(job.script.value("partition"), has_memory=True):
        raise Wrong("The script asks for a GPU. train.py does not use one, and you would be billed for it.")


def _judge_directives(script: Script) -> str:
    """Return where the warning goes."""
    if not (warning := re.fullmatch(r"(R?B?R?:)?(?:SIG)?(?:USR1|10)(?:@(\d+))?", script.value("signal") or "", re.I)):
        raise Wrong("The script does not ask Slurm for SIGUSR1, so there would be no warning before the time limit.")
    if not 60 <= (notice := int(warning[2] or 60)) <= 300:
        raise Wrong(
            f"The warning would come {notice} seconds before the limit, and should come two minutes before it. "
            "The number after @ is in seconds."
        )
    if not script.find("requeue") or script.find("no-requeue"):
        raise Wrong("No directive says that the job may be requeued. At some centres, the default is that it may not.")
    if script.value("open-mode") != "append":
        raise Wrong("Each start would empty the log, so you would lose the output of earlier starts. Set --open-mode.")
    return "batch" if "B" in (warning[1] or "").upper() else "step"


def _judge_requeues(job: JobScript, target: str) -> None:
    ran, asked = _dry_run(job, target)
    if not asked:
        raise Wrong(
            "The program exited with 75, but the script did not run `scontrol requeue`. Does `set -e` end it first? "
            "Does another command replace $? before you store it? "
            f"Does the test fail because the count is not set yet? {ran.complaint}".strip()
        )
    if not re.fullmatch(rf"(?i)requeue (job(id)?=)?{JOB_ID}", " ".join(asked)):
        raise Wrong(f"In job {JOB_ID}, the script ran `scontrol {' '.join(asked)}`. It should requeue this job once.")
    for ending, words in (("0", "had finished"), ("1", "crashed"), ("137", "was killed")):
        ran, asked = _dry_run(job, ending)
        if asked:
            raise Wrong(f"The program {words}, with status {ending}, but the script requeued the job.")
        if bool(ran.status) != bool(int(ending)):
            state = "FAILED" if ran.status else "COMPLETED"
            raise Wrong(f"The program {words}, but the script exited with {ran.status}, so Slurm would say {state}.")
    if _dry_run(job, "75", restarts=5)[1]:
        raise Wrong("After 5 requeues the script asked for another, so a run that makes no progress might never end.")
    if not _dry_run(job, "75", restarts=4)[1]:
        raise Wrong("After 4 requeues the script did not requeue the job. It should do so a fifth time.")


def _dry_run(job: JobScript, ending: str, restarts: int = 0) -> tuple[Ran, list[str]]:
    """How the script ended, and its words to scontrol."""
    started, warned = job.work / "started", job.work / "warned"
    job.clear()
    (job.work / "train.py").write_text(_TRAIN)
    job.env |= {"ENDING": ending} | ({"SLURM_RESTART_COUNT": str(restarts)} if restarts else {})
    ran = job.submit()
    if not started.exists():
        raise Wrong(f"Your script never started train.py. {ran.complaint}".strip())
    if (starts := len(started.read_text())) > 1:
        raise Wrong(f"Your script started train.py {starts} times. Start it once: a requeue runs the script again.")
    own_log = any(word.startswith(("-o", "--output")) for srun in ran.calls("srun") for word in srun.args)
    if own_log or "training from step" not in ran.stdout + ("" if job.script.find("error") else ran.stderr):
        raise Wrong("The output of train.py does not reach the job's log, where the next cell reads it.")
    for python in ran.calls("python", "python3"):
        if any(word.endswith("train.py") for word in python.args):
            job.must_use("python", python)
    if not ending.isdigit() and not warned.exists():
        if ending == "batch":
            why = "With B:, it goes to the script, which did not forward it."
        elif job.site.python.shell_wrapper:
            why = f"On {job.site.title}, start it with srun and with_signals.sh, as the exercise says."
        else:
            why = "It goes only to job steps: to the program that srun starts, and not to that program's children."
        raise Wrong(f"train.py never got the warning. {why}")
    return ran, [word for each in ran.calls("scontrol") if each.args[:1] != ["show"] for word in each.args]


@exercise(
    "Write three sbatch lines. The first two store their job's id in a variable.",
    "The second job must wait until the first has succeeded. The third must wait only until the second has ended.",
    points=2,
)
def chain(answer: Any, site: Site) -> None:
    with DryRun() as dry_run:
        for first_id in (701, 704):  # the second run gets new ids, as it would from Slurm
            (ran := dry_run.run(commands(answer))).must_succeed()
            _judge_chain([sbatch.args for sbatch in ran.calls("sbatch")], first_id)


def _judge_chain(calls: list[list[str]], first_id: int) -> None:
    prepared, trained = first_id, first_id + 1
    # For each script: the dependencies that are right, and what is wanted in words.
    wanted = {
        "prepare.sh": ([""], "It is the first job, so it needs no dependency."),
        "train.sh": ([f"afterok:{prepared}"], f"It must start only if the preparation, job {prepared}, succeeds."),
        "report.sh": (
            [
                f"afterany:{trained}",
                f"afterany:{prepared}:{trained}",
                f"afterany:{prepared},afterany:{trained}",
                f"afterok:{prepared},afterany:{trained}",
                f"afterok:{trained}?afternotok:{trained}",
                f"afternotok:{trained}?afterok:{trained}",
            ],
            f"It must start when the training, job {trained}, has ended, even if that failed.",
        ),
    }
    places = [
        [at for at, word in enumerate(args) if Path(word).name == name]
        for name, args in zip(wanted, calls, strict=False)
    ]
    if len(calls) != 3 or not all(places):
        lines = short([" ".join(args) for args in calls])
        raise Wrong(f"Submit {', '.join(wanted)}, in that order, with one sbatch each. The sbatch calls were {lines}.")
    for (name, (right, why)), args, (*_, at) in zip(wanted.items(), calls, places, strict=True):
        words = " ".join(args)
        if "Submitted" in words:
            raise Wrong(f"You ran `sbatch {words}`. Without --parsable, sbatch prints a sentence, and not only the id.")
        if any(word.startswith("-") for word in args[at + 1 :]):
            raise Wrong(f"In `sbatch {words}`, the words after {name} go to the script, and Slurm never sees them.")
        match = re.search(r"(?:--dep[a-z]*[= ]|(?<!\S)-d ?)(\S+)", " ".join(args[:at]))
        if (found := match[1] if match else "") not in right:
            ids = " The ids differ in each run, so take them from sbatch's output." if found and first_id != 701 else ""
            raise Wrong(f"{name} would wait for {found or 'nothing'}. {why}{ids}")
        options = arguments.of_sbatch(args[:at])
        for option in ("wait", "hold", "test-only", "wrap"):
            if options.find(option):
                raise Wrong(f"Leave out --{option}. Your lines should only submit the jobs, with their dependencies.")
