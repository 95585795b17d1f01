"""Lesson 12: parameters, wrappers, job arrays, the size of a request, and tunnels."""

import getopt
import itertools
import math
import os
import re
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from course.authoring import (
    Crashed,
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
    short,
    text,
)
from course.authoring.directives import Script, units

_DEFAULTS = {"count": 2000, "rate": 1, "seed": 1}
_PAIRS = list(itertools.product((0.01, 0.1, 1.0), (1.0, 2.0)))
_ARRAY = "4815100"


@exercise(
    "Which lines use another variable? They must run after the cell that papermill adds.",
    "`1` and `1.0` are equal, but the first is an int and the second is a float.",
)
def first_cells(answer: Any, site: Site) -> None:
    if not isinstance(answer, Mapping) or set(answer) != {"parameters", "next"}:
        raise Wrong(f'Expected a dict with the keys "parameters" and "next", but got {short(answer)}.')
    sources = {name: textwrap.dedent(text(source, f"the {name} cell")) for name, source in answer.items()}
    if not re.search(r"(?m)^\s*[^#\s]", "\n".join(sources.values())):
        raise Untouched("Both cells are still empty.")
    defaults = _run_cell(sources, "parameters", {})
    for name, value in _DEFAULTS.items():
        if name not in defaults:
            raise Wrong(f"The tagged cell does not assign {name}, so `-p {name}` would be refused.")
        if defaults[name] != value:
            raise Wrong(f"The default of {name} is {short(defaults[name])}, but it was {value}. Keep its value.")
        if name != "rate" and not isinstance(defaults[name], int):
            raise Wrong(f"The default of {name} is a float, so a value from -p becomes one too. It must be an integer.")
    for count, rate, seed in ((500, 0.01, 7), (1500, 0.25, 3)):
        given = {"count": count, "rate": rate, "seed": seed}
        after = _run_cell(sources, "next", defaults | given)
        for name, right in {**given, "held_out": count // 5, "title": f"rate {rate}, seed {seed}"}.items():
            if name not in after:
                raise Wrong(f"Neither cell assigns {name}, which the rest of the notebook needs.")
            why = "The next cell must compute it from the parameters, as the original line does."
            if name in given:
                why = "The next cell assigns it again, which undoes -p."
            elif after[name] == defaults.get(name):
                why = "With papermill, the tagged cell computes it before the new values are assigned."
            if after[name] != right or isinstance(after[name], float) != isinstance(right, float):
                raise Wrong(
                    f"With -p count {count} -p rate {rate} -p seed {seed}, {name} was {short(after[name])}, "
                    f"not {right!r}. {why}"
                )
    for name in sorted({"held_out", "title"} & defaults.keys()):
        raise Wrong(f"Both cells assign {name}. It is computed from the parameters, so remove it from the tagged cell.")
    # `course run` also takes the type from an annotation.
    if not isinstance(defaults["rate"], float) and not re.search(r"(?m)^rate *: *float\b", sources["parameters"]):
        raise Wrong("The default of rate is an integer, but a rate may be 0.01. Write the default as a float.")


def _run_cell(sources: Mapping[str, str], name: str, variables: dict[str, Any]) -> dict[str, Any]:
    try:
        exec(sources[name], variables)
    except Exception as error:
        raise Crashed(f"The {name!r} cell raised {type(error).__name__}: {error}") from None
    return {name: value for name, value in variables.items() if name != "__builtins__"}


def _one_call(answer: object, program: str) -> list[str]:
    with DryRun() as dry_run:
        # The command may end with &. The trap waits for it, and keeps the exit status.
        (ran := dry_run.run(f"trap wait EXIT; {commands(answer)}")).must_succeed()
    if len(calls := ran.calls(program)) != 1:
        raise Wrong(f"Your command ran {program} {len(calls)} times, and should run it once.")
    return calls[0].args


def _rate_and_seed(given: Mapping[str, str]) -> tuple[float, float]:
    if set(given) != {"rate", "seed"}:
        raise Wrong(f"The notebook would get the parameters {list(given)}. Give only rate and seed, each with a -p.")
    try:
        return float(given["rate"]), float(given["seed"])
    except ValueError:
        raise Wrong(f"The notebook would get {short(dict(given))}, but it needs two numbers.") from None


@exercise(
    "There are four parts: sbatch with its options, the wrapper, the notebook, and the parameters.",
    "The shell splits a command at spaces, except inside quotes. Inside Python's \"...\", you can use '...'.",
)
def sbatch_command(answer: Any, site: Site) -> None:
    words = _one_call(answer, "sbatch")
    border = next((at for at, word in enumerate(words) if word.endswith("notebook.sbatch")), None)
    if border is None:
        raise Wrong("sbatch is not given the wrapper. It can run only a job script, and a notebook is not one.")
    before, after = words[:border], words[border + 1 :]
    if not f"/{words[border]}".endswith("/slurm/notebook.sbatch"):
        raise Wrong(f"sbatch would get the script {words[border]}. The wrapper's path is slurm/notebook.sbatch.")
    if any(word.endswith(".ipynb") for word in before):
        raise Wrong("The notebook comes before the wrapper. It is an argument of the wrapper, so put it after that.")
    if any(re.match(r"(rate|seed)\b", word) for word in before):
        raise Wrong("A parameter comes before the script's name, where sbatch uses -p for a partition.")
    options = arguments.of_sbatch(before)
    if after[:2] == ["my", "study.ipynb"]:
        raise Wrong("The wrapper would look for a notebook called `my`. The shell split the name at its space.")
    if [os.path.normpath(word) for word in after[:1]] != ["my study.ipynb"]:
        raise Wrong(f"The wrapper would get {short(after)}. It takes the notebook first, and then only options.")
    try:
        given = arguments.of_course(["run", after[0], "executed.ipynb", *after[1:]]).get("parameters", {})
    except Wrong as wrong:
        raise Wrong(f"{wrong}\nsbatch reads only the options that come before the script's name.") from None
    if (minutes := options.number("time")) != 20:
        if minutes is None:
            raise Wrong("sbatch gets no time limit, so it would use the wrapper's own. Put one before its name.")
        raise Wrong(
            f"The time limit would be {minutes:g} minute(s), not 20. "
            "Two fields are minutes:seconds, and three are hours:minutes:seconds."
        )
    if (found_pair := _rate_and_seed(given)) != (0.05, 7):
        raise Wrong("The notebook would get rate {:g} and seed {:g}, not 0.05 and 7.".format(*found_pair))


@exercise(
    "Start from the directives of the wrapper above. Add --array, and put both %A and %a in the log's name.",
    "Use two lists, as in the example with colours. Slurm gives the task's number, so you need no loop.",
    "Divide the task's number by the second list's length. The result is one index, and the remainder is the other.",
    points=3,
)
def sweep_script(answer: Any, site: Site) -> None:
    pairs, outputs = {}, set()
    with JobScript(_with_a_log(text(answer, "a job script")), site, most_minutes=30, one_gpu=True) as job:
        if (job.asked.minutes or 0) < 5:
            raise Wrong(f"The time limit is {job.asked.minutes:g} minute(s), which may be too short. Ask for 5 to 30.")
        tasks = _tasks(job.script)
        facts = {"JOB_ID": _ARRAY, "TASK_COUNT": len(tasks), "TASK_MIN": min(tasks), "TASK_MAX": max(tasks)}
        for task in tasks:
            job.env |= {f"SLURM_ARRAY_{name}": str(value) for name, value in (facts | {"TASK_ID": task}).items()}
            try:
                pairs[task], output = _task_run(job.submit(), job.work)
            except Wrong as wrong:
                raise Wrong(f"In a dry run of task {task}: {wrong}") from None
            _judge_copy(output, task)
            if output in outputs:
                raise Wrong(f"Two tasks would both write {output}. Put the task's number into the name.")
            outputs.add(output)
    if absent := [pair for pair in _PAIRS if pair not in pairs.values()]:
        ran = ", ".join(f"{task}: ({rate:g}, {seed:g})" for task, (rate, seed) in pairs.items())
        raise Wrong(f"No task runs rate {absent[0][0]:g} with seed {absent[0][1]:g}. The tasks ran {ran}.")


def _with_a_log(script: str) -> str:
    """Slurm's default gives each task its own log. The option goes on an existing line, so line numbers stay true."""
    if re.search(r"(?m)^#SBATCH\b.*\s(-o|--out)", script):
        return script
    return re.sub(r"(?m)^#SBATCH ", "#SBATCH --output=slurm-%A_%a.out ", script, count=1)


def _judge_copy(output: str, task: int) -> None:
    said = f"Task {task} of array {_ARRAY} would write {output}."
    if not re.fullmatch(r"executed/[^/]+\.ipynb", output):
        raise Wrong(f"{said} It should be an .ipynb file directly in the folder executed.")
    if _ARRAY not in re.findall(r"\d+", output):
        why = "That id is in ${SLURM_ARRAY_JOB_ID}. Keep the braces if _ follows it."
        if "%" in output:
            why = "%A and %a work only in directives."
        elif _ARRAY in output:
            why = "Put _ between the id and any other number."
        raise Wrong(f"{said} The name should have the array's id as a separate number. {why}")


def _tasks(script: Script) -> list[int]:
    if not script.find("array"):
        raise Wrong("There is no --array directive, so the script would run once, with no task number.")
    ranges, _, at_once = (script.value("array") or "").partition("%")
    tasks: list[int] = []
    for part in ranges.split(","):
        if not (match := re.fullmatch(r"(\d{1,4})(?:-(\d{1,4})(?::([1-9]\d?))?)?", part)):
            raise Wrong(f"--array cannot be {short(ranges)}. Write the first and last number, with a - between.")
        tasks += range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
    if len(tasks) != len(_PAIRS):
        raise Wrong(f"The array has {len(tasks)} tasks for {len(_PAIRS)} pairs. A range includes both of its ends.")
    if at_once not in ("1", "2"):
        raise Wrong("More than two tasks could run at a time, each with a GPU. Put % and a limit after the range.")
    return tasks


def _task_run(ran: Ran, work: Path) -> tuple[tuple[float, float], str]:
    ran.must_succeed()
    runs = [each for each in ran.calls("course") if each.args[:1] == ["run"]]
    if len(runs) != 1:
        loop = " Slurm runs the whole script once for each task, so it needs no loop." if runs else ""
        raise Wrong(f"The script called `course run` {len(runs)} times, and should call it once.{loop}")
    run = arguments.of_course(runs[0].args)
    given = run.get("parameters", {})
    files = [_in_lessons_folder(runs[0].folder / str(run.get(name)), work) for name in ("notebook", "output")]
    if files[0] != "experiment.ipynb":
        raise Wrong(
            f"`course run` got the files {short(files)}. It takes experiment.ipynb, which is in the job's own folder, "
            "and then the executed copy."
        )
    if "" in given.values():
        raise Wrong(
            f"A value was empty: {given}. Is an index past the end of its list? Lists count from 0."
            " Also check the variable's name."
        )
    return _rate_and_seed(given), files[1]


def _in_lessons_folder(path: Path, work: Path) -> str:
    """An answer may also have the true absolute path of the lesson's folder."""
    return os.path.relpath(path, work).rpartition("/work/12_batch_notebooks/")[2]


@exercise(
    "First collect a list of losses for each rate, in a dict. Then take the mean of each list.",
    "Look at a row's status before you look for its loss.",
    points=2,
)
def mean_losses(answer: Any, site: Site) -> None:
    def rows(*runs: tuple[float, float | None]) -> list[dict[str, Any]]:
        return [
            {
                "status": "completed" if loss else ("failed", "unfinished", "stopped")[seed % 3],
                "parameters": {"rate": rate, "seed": seed},
                "metrics": {"loss": loss} if loss else {},
            }
            for seed, (rate, loss) in enumerate(runs)
        ]

    cases = (
        (
            "runs with the losses 0.5, 0.25 and 1.5 at rate 0.1, and 2.0 at rate 0.3",
            rows((0.1, 0.5), (0.3, 2.0), (0.1, 0.25), (0.1, 1.5)),
            {0.1: 0.75, 0.3: 2.0},
            "The mean is the sum of a rate's losses, divided by its own number of runs.",
        ),
        (
            "one completed run (rate 0.1, loss 0.5) and three others (stopped and failed at 0.1, unfinished at 3.0)",
            rows((0.1, 0.5), (3.0, None), (0.1, None), (0.1, None)),
            {0.1: 0.5},
            "A run that did not complete has no loss, so do not count it. Leave out a rate with no completed run.",
        ),
    )
    advice = {
        KeyError: 'Only a row whose status is "completed" has a loss. It is under "metrics", and the rate is under '
        '"parameters". If the key is a rate, your own dict does not have that rate yet.',
        ZeroDivisionError: "A rate may have no completed run.",
    }
    for what, given, expected, why in cases:
        got = call(answer, given, shown=f"For {what}, mean_losses", advice=advice)
        if not isinstance(got, Mapping) or not all(hasattr(loss, "__float__") for loss in got.values()):
            raise Wrong(f"mean_losses returned {short(got)}. Expected a dict with one number for each rate.")
        if set(got) != set(expected) or not all(math.isclose(got[r], expected[r], rel_tol=1e-5) for r in expected):
            raise Wrong(f"For {what}, you returned {short(got)}, not {expected}. {why}")


@exercise(
    "Start from what the job used, and not from what it asked for. Then add a little more.",
    "19% of 16 cores is the work of about 3 cores. 1,024 MB are 1 GB.",
    points=2,
)
def next_request(answer: Any, site: Site) -> None:
    # How to read each, its unit, what the trial used, the range that is sensible, and what too little would do.
    wanted = {
        "time": (units.minutes, "minutes", 90, 99, 180, "If a run is a little slower, the limit stops it."),
        "cpus-per-task": (units.count, "cores", 3, 4, 6, "With no extra core, the GPUs may wait for their data."),
        "mem": (units.megabytes, "MB", 20480, 22500, 40960, "If a run needs a little more, it is killed."),
    }
    if not isinstance(answer, Mapping) or set(answer) != set(wanted):
        raise Wrong(f"Expected a dict with the keys {', '.join(wanted)}, but got {short(answer)}.")
    notation = {"time": " Two fields are minutes:seconds.", "mem": " A number with no unit means MB."}
    for name, (read, unit, used, least, most, danger) in wanted.items():
        if answer[name] is ...:
            raise Untouched(f"{name!r} is still `...`.")
        try:
            amount = read(str(answer[name]))
        except ValueError as error:
            raise Wrong(f"sbatch would refuse --{name}={answer[name]}: {error}.") from None
        if name == "mem" and amount == 0:
            raise Wrong("--mem=0 asks for all of the node's memory. Ask for a little more than the trial's peak.")
        found = f"--{name}={answer[name]} is {amount:,} {unit}, and the trial used about {used:,}."
        if amount < least:
            raise Wrong(found + (notation[name] if amount < used / 10 else f" Ask for at least 10% more. {danger}"))
        if amount > most:
            raise Wrong(
                f"{found} That is over twice as much, so the job would wait for resources that it does not use."
            )


@exercise(
    "Find the cost of one task first, and then count the tasks.",
    "Three of the facts do not change the cost. You pay for each GPU that a task holds, for as long as it runs.",
)
def gpu_hours(answer: Any, site: Site) -> None:
    hours = math.nan
    with suppress(TypeError, ValueError):
        hours = float(answer)
    mistakes = {
        3: "That is one task. How many does the sweep have?",
        12: "That is four tasks. The limit on tasks at the same time changes how long you wait, but not the cost.",
        15: "That is the cost of 5 tasks. Every pair of a rate and a seed is a task, and every task is billed.",
        30: "That is half of the cost. Each task holds two GPUs, and an idle GPU is billed like a busy one.",
        40: "That is 20 tasks with 2 GPUs for one hour. How long did the trial run?",
        52: "The trial's 1:30:00 is an hour and a half, not 1.3 hours.",
        80: "That is what it would cost if every task ran to its limit. You pay for the time that it ran.",
    }
    if math.isnan(hours):
        raise Wrong(f"Expected a number, but got {short(answer)}.")
    if not math.isclose(hours, 60):
        why = mistakes.get(round(min(abs(hours), 1000)), "Multiply the number of tasks by each task's GPUs and hours.")
        raise Wrong(f"You have {hours:g} GPU-hours. {why}")


@exercise(
    "The job's log above has such a command. Which of its parts are different here?",
    "In -L A:HOST:B, A is the port that your browser uses. The login node connects to port B of HOST.",
)
def tunnel_command(answer: Any, site: Site) -> None:
    given, forwards, places = _ssh_options(_one_call(answer, "ssh"))
    if not forwards:
        other = " -R works the other way, from the cluster to your laptop." if "-R" in given else ""
        raise Wrong(f"There is no -L, so nothing would listen on your laptop.{other}")
    for forward in forwards:
        if len(fields := forward.replace("[::1]", "localhost").split(":")) not in (3, 4):
            raise Wrong(f"-L is {forward!r}. It needs three parts: a port on the laptop, a host, and that host's port.")
        *address, near, host, far = fields
        if "-g" in given or address not in ([], ["localhost"], ["127.0.0.1"]):
            raise Wrong("This opens the tunnel to everybody on your laptop's network. Let it listen only on localhost.")
        if (near, far) != ("9000", "24817"):
            raise Wrong(
                f"This tunnel goes from port {near} of your laptop to port {far} on the cluster. "
                "Which port does your browser use, and which one does JupyterLab listen on?"
            )
        if host != "node042":
            why = f" In -L, {host} means the machine that you log in to." if host in ("localhost", "127.0.0.1") else ""
            raise Wrong(f"The tunnel ends at {host}, which is not the address that JupyterLab listens on.{why}")
    if len(places) != 1 and places[1:2] != ["sleep"]:
        raise Wrong(f"Apart from options, ssh got {places}. It needs one machine to log in to, as USER@HOST.")
    if "-f" in given and "-N" not in given and len(places) == 1:
        raise Wrong("ssh refuses -f when it has no command to run. Add -N, or leave out -f.")
    if given.get("-p", "22") != "22":
        raise Wrong(f"-p sets the port of the login node's ssh server, which is not {given['-p']}. Leave it out.")
    target = places[0].removeprefix("ssh://")
    if "-l" in given and "@" not in target:
        target = f"{given['-l']}@{target}"
    first = given.get("-J", target)
    if first.rpartition("@")[2] != "login.example.org":
        raise Wrong(f"This logs in to {first}, but your laptop can reach only the login node, login.example.org.")
    if (last := target.rpartition("@")[2]) not in ("login.example.org", "node042"):
        raise Wrong(f"After the login node, this logs in to {last}, which is not your job's node.")
    for machine in (first, target):
        if not machine.startswith("ada@"):
            raise Wrong(f"For {machine}, ssh would use another user name. On the cluster you are ada.")


def _ssh_options(words: list[str]) -> tuple[dict[str, str], list[str], list[str]]:
    """Its options by their letter, the value of each -L, and the other words."""
    try:
        options, places = getopt.gnu_getopt(words, "46AaCfgKkMNnqTtvXxYyb:c:D:E:e:F:i:J:L:l:m:o:p:R:S:")
    except getopt.GetoptError as error:
        raise Wrong(f"ssh would refuse this: {error}.") from None
    letters = {"user": "-l", "port": "-p", "proxyjump": "-J", "localforward": "-L"}
    for setting in [value for letter, value in options if letter == "-o"]:
        name, *values = re.split(r"[= ]+", setting.strip())
        if name.lower() in letters:
            options.append((letters[name.lower()], ":".join(values)))
        elif name.lower() == "gatewayports" and values == ["yes"]:
            options.append(("-g", ""))
    return dict(options), [value for letter, value in options if letter == "-L"], places
