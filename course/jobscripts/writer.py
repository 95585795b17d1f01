"""The one writer of job scripts: from a request and a site to a script that is short enough to read.

Its scripts work where jobs inherit no variables, where Slurm signals only the processes that it started itself, and
where `python` is a shell script.
"""

import os
import re
import shutil
import sysconfig
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from course.errors import CourseError
from course.jobscripts.resources import DEFAULT_MINUTES, Resources, allocation
from course.jobscripts.scripts import Options, directives, job_name, join, quote
from course.sites import Python, Site
from course.slurm import units

REQUEUES = 10
WARNING_SECONDS = 120
WITH_SIGNALS = Path(__file__).with_name("with_signals.sh")

_MEETING = """\
# The ranks meet on the first node, where this script runs.
if [ "$SLURM_JOB_NUM_NODES" = 1 ]; then # they need no network
    export MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
else
    MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
fi
export MASTER_ADDR MASTER_PORT"""

_RANKS = """\
# Status 75 means "saved, and wants to go on". srun reports only the worst status, so rank 0 leaves a note on this node.
# Another rank's 75 must not end the job while rank 0 is still saving.
SAVED=$(mktemp)
export SAVED WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE
trap 'rm -f "$SAVED"' EXIT
# shellcheck disable=SC2016
as_rank='export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID
'$with_signals'
status=$?
case $status:$RANK in 75:0) echo yes >"$SAVED" ;; 75:*) status=0 ;; esac
exit $status'"""


@dataclass(frozen=True)
class Request:
    name: str
    program: str = ""  # a line of shell. It may be left out if `prepare` does all the work
    resources: Resources = field(default_factory=Resources)
    minutes: int = DEFAULT_MINUTES  # unless `resources` has a time
    share: bool = True  # False asks for cores and memory only as far as `resources` or the site's rules do
    options: Options = field(default_factory=dict)  # more of sbatch's
    without: Collection[str] = ()  # names of options to leave out
    array: str | None = None
    log: str | None = None
    python: Python | None = None  # the site's software that `program` runs in
    setup: Sequence[str] = ()  # more lines about software, after the site's
    prepare: str = ""  # what comes between those and the program
    once_per: Literal["job", "node", "gpu"] = "job"
    # Who requeues a job that has saved its work after a warning. None asks for no warning.
    requeued_by: Literal["script", "program", None] = None
    requeues: int | None = None  # the most; 0 forbids any, and None leaves it to Slurm
    about: str = ""  # a comment for the top
    through: Sequence[str] = ()  # a command that starts the whole program line


def options(request: Request, site: Site | None) -> tuple[Options, Options]:
    """sbatch's, in two groups: what the job is, and what it asks of the centre."""
    resources = allocation(site, request.resources, request.minutes, request.share)
    what: Options = {"job-name": resources.pop("job-name", request.name)}
    what["output"] = request.log or ("%x-%A_%a.out" if request.array else "%x-%j.out")
    what |= {name: resources.pop(name) for name in ("time", "nodes") if name in resources}
    if request.array:
        what["array"] = request.array
    if request.once_per != "job":
        what["ntasks-per-node"] = "1"
    for name, value in request.options.items():
        (what if name in (*what, "ntasks-per-node") else resources)[name] = value
    for name in request.without:
        what.pop(name, None)
        resources.pop(name, None)
    return what, resources


def write(request: Request, site: Site | None) -> str:
    what, resources = options(request, site)
    paragraphs = [
        ["#!/bin/bash", *request.about.splitlines()],
        directives(what),
        ["# Your centre: who pays, the queue, and the share of a node.", *directives(resources)] if resources else [],
        _survival(request, what.get("time")),
        ["set -eo pipefail"],
        _software(request, site),
        request.prepare.splitlines(),
        *_start(request, "cpus-per-task" in resources),
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def inherits(site: Site | None) -> bool:
    """Whether a job gets the variables of the shell that submits it, unless it says otherwise."""
    return (not site or site.export == "all") and os.environ.get("SBATCH_EXPORT", "ALL").upper().startswith("ALL")


def _survival(request: Request, time: str | None) -> list[str]:
    options: Options = {}
    if request.requeues is not None:
        options["requeue" if request.requeues else "no-requeue"] = None
    if not request.requeued_by:
        return directives(options)
    # Slurm may send the warning a minute early, so a short job gets a short one. B: sends it to the script itself.
    seconds = int(min(WARNING_SECONDS, 12 * units.minutes(str(time))))
    signal = f"B:USR1@{seconds}" if request.requeued_by == "program" else f"USR1@{seconds}"
    return [
        "# Warn the program before the time limit, and keep the log of every attempt.",
        *directives({"signal": signal} | options | {"open-mode": "append"}),
    ]


def _software(request: Request, site: Site | None) -> list[str]:
    lines = ["trap '' USR1 # a warning that comes this early would end the job", ""]
    lines = lines if request.requeued_by == "program" else []
    lines += ["# Your software: `module load` lines go here.", *(request.python.setup if request.python else ())]
    lines += request.setup
    if site and site.notice:
        lines.append(f"# {' '.join(site.notice.split())}")
    if site and not site.storage.shared:
        lines.append("# The nodes share no file system. Choose ones that have your files, with --nodelist.")
    if site and request.once_per != "job":
        lines += [f"export {name}={quote(value)}" for name, value in site.network.items()]
    return lines


def _start(request: Request, has_cores: bool) -> list[list[str]]:
    """The paragraphs that start the program in such a way that Slurm's signals reach it."""
    if not request.program:
        return []
    paragraphs, line = [], request.program
    if request.once_per == "gpu" or (request.python and request.python.shell_wrapper):
        comment, code = re.findall(r"(?s)((?:#[^\n]*\n)+)(.*)\n", WITH_SIGNALS.read_text("utf-8"))[0]
        paragraphs.append([*comment.splitlines(), "# shellcheck disable=SC2016", f"with_signals='{code}'"])
        line = f'bash -c "${"as_rank" if request.once_per == "gpu" else "with_signals"}" task {line}'
    if request.once_per == "node":
        paragraphs.append([*_MEETING.splitlines(), "MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))"])
    if request.once_per == "gpu":  # `prepare` has chosen the port
        paragraphs += [_MEETING.splitlines(), _RANKS.splitlines()]
    lines = []
    if request.once_per != "job" or request.requeued_by == "script":
        lines.append("unset SLURM_EXPORT_ENV # or, at some centres, srun would not pass on the variables above")
        if Path(request.program.partition(" ")[0]).name not in ("srun", "mpirun", "mpiexec"):
            # Without the first, the other tasks would wait for a dead one. Some versions of srun need the second.
            options = ["--kill-on-bad-exit=1"] if request.once_per != "job" else []
            options += ['--cpus-per-task="${SLURM_CPUS_PER_TASK:-1}"'] if has_cores or request.once_per == "gpu" else []
            line = " ".join(["srun", *options, line])
        lines.append("trap exit TERM # at a pre-emption or a scancel, wait for the program to end, and then stop")
    if request.through:
        line = f"{join(request.through)} {line}"
    if request.requeued_by == "script":
        saved = '[ -s "$SAVED" ]' if request.once_per == "gpu" else '[ "$status" = 75 ]'
        lines += [
            "status=0",
            f"{line} || status=$?",
            f'if {saved} && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {request.requeues} ]; then # it has saved its work',
            "    # In an array, the job's id alone may mean all its tasks.",
            '    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"',
            "fi",
            'exit "$status"',
        ]
    elif lines:
        lines.append(line)
    else:
        lines = ["# With exec, Slurm's signals reach the program and not only this shell.", f"exec {line}"]
    return [*paragraphs, lines]


def own_programs(first: bool = False) -> str:
    """A line that finds the course's commands where its environment is not active. `first` prefers its Python too."""
    folder = quote(sysconfig.get_path("scripts"))
    return f'export PATH={folder}:"$PATH"' if first else f'export PATH="$PATH":{folder}'


def site_kernel(site: Site | None) -> list[str]:
    """Lines after which `course run` uses the site's Python for the notebook's cells."""
    if not site or not site.python.is_own:
        return []
    command = re.sub(r'(["\\])', r"\\\1", site.python.command())
    return [*site.python.setup, f'export COURSE_KERNEL="{command}"']


def for_command(command: Sequence[str], site: Site | None, asked: Resources, own_python: bool = False) -> Request:
    """To run `command` once on each node."""
    if not command:
        raise CourseError("Give the command after --, as in: course script -- python train.py")
    program, words = Path(command[0]).name, [quote(word) for word in command]
    python = site.python if site and not own_python else None
    if site and not asked.reservation and (reserved := site.reservation(asked.partition)):
        asked = replace(asked, reservation=reserved.name)
    several = (asked.nodes or 1) > 1
    if (
        several
        and program == "torchrun"
        and not any(w.startswith(("--nnodes", "--rdzv", "--standalone")) for w in command)
    ):
        # Left alone, each node would train by itself.
        meet = ['--nnodes="$SLURM_JOB_NUM_NODES" --rdzv-backend=c10d --rdzv-endpoint="$MASTER_ADDR:$MASTER_PORT"']
        if not any(word.startswith("--nproc") for word in command):
            meet.append('--nproc-per-node="${SLURM_GPUS_ON_NODE:-1}"')
        words[1:1] = meet
    setup = []
    if re.fullmatch(r"python[\d.]*|torchrun|accelerate|deepspeed", command[0]):
        if python and python.is_own:
            words[0] = python.command(words[0])
        elif not inherits(site) and (found := shutil.which(command[0])):
            setup = [f'export PATH={quote(str(Path(found).parent))}:"$PATH" # jobs here inherit no PATH']
    elif python:  # signals need no help to reach another program
        python = python.model_copy(update={"shell_wrapper": False})
    name = job_name(next((word for word in command if word.endswith((".py", ".sh"))), program))
    return Request(name, " ".join(words), asked, python=python, setup=setup, once_per="node" if several else "job")
