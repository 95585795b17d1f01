"""What every lesson expects of a job script's directives."""

import math
import re
from pathlib import Path

from course.credentials.tokens import mask
from course.curriculum.exercises import Untouched, Wrong, short
from course.lint import Finding, lint
from course.sites import Site
from course.slurm import units
from course.slurm.request import Request, request
from course.slurm.script import Script, parse

__all__ = ["Request", "Script", "judge_one_gpu", "units", "whole", "without_header"]

# Lint's errors make an answer wrong, and so do its warnings under these rules. A dry run shows the effect of others.
_WRONG_WARNINGS = {
    *("unknown-option", "bad-value", "conflicting-options", "directive-syntax", "memory-unit", "array-log"),
    *("site-partition", "step-too-large", "no-wait", "never-ends", "interactive", "sudo", "secret"),
}
# A directive that sbatch ignores, or takes literally, is wrong even where lint only makes a note of it.
_ALWAYS_WRONG = {"not-a-directive", "directive-after-command", "variable-in-directive"}
# A mark must not change when a reservation ends. `course submit` adds the GPU or the memory that a site insists on.
_NEVER_WRONG = {"site-reservation", "no-gpu", "site-memory"}


def _is_wrong(finding: Finding, script: Script) -> bool:
    if finding.rule == "memory-unit" and re.fullmatch(r"(?i)\d\dMB?", script.value("mem") or ""):
        return False  # enough for a few shell commands
    if finding.severity == "error" or finding.rule in _ALWAYS_WRONG:
        return True
    return finding.severity == "warning" and finding.rule in _WRONG_WARNINGS


def _explained(finding: Finding, source: str, lines_added: int) -> str:
    """Lint's message, with each line number counted from the start of the answer."""
    place = f"Line {finding.line - lines_added}: " if finding.line else ""
    said = f"{finding.message} {finding.fix}"
    if finding.rule == "directive-after-command" and (first := re.search(r"on line (\d+)", said)):
        command = mask(source.split("\n")[int(first[1]) - 1].strip())[:60]
        said = said.replace(first[0], f"`{command}` {first[0]}")
    return place + re.sub(r"(?<=\bline )\d+", lambda number: str(int(number[0]) - lines_added), said)


def _lint(source: str, script: Script, site: Site | None, lines_added: int = 0) -> None:
    source, ignored = source.replace("course-lint:", "course-lint"), set(_NEVER_WRONG)  # an answer turns no rule off
    while True:
        # The folder is one with no project in it, so that a verdict does not depend on where the check runs.
        findings = lint(f"{source}\n\n# course-lint: ignore {' '.join(ignored)}\n", site, folder=Path("/dev"))
        for finding in findings:
            if _is_wrong(finding, script):
                raise Wrong(_explained(finding, source, lines_added))
        # Lint gives each line one finding, so a harmless one may hide another.
        if not (harmless := {finding.rule for finding in findings if finding.line} - ignored):
            return
        ignored |= harmless


def without_header(lines: str) -> Script:
    """Judge the lines that follow a header which the lesson gives."""
    script = parse(source := f"#!/bin/bash\n{lines}")
    _lint(source, script, None, lines_added=1)
    _judge_all_memory(script)
    return script


def whole(source: str, site: Site, most_minutes: int) -> Script:
    """Lint the script, and judge the parts that all job scripts have: account, partition, time limit and log."""
    if source.lstrip().startswith("#!") and not source.startswith("#!"):
        raise Wrong(
            "There is an empty line or a space before #!, so sbatch would refuse the script. "
            'Start the string with """\\ and put #! at the very start of the next line.'
        )
    script = parse(source)
    if not (script.directives or script.ignored) and all(problem.line == 1 for problem in script.problems):
        raise Untouched("The script has no #SBATCH lines yet.")
    _lint(source, script, site)
    if not re.match(r"#! *(/usr)?/bin/(env +(-S +)?)?(ba)?sh\b", source):
        raise Wrong(f"The first line is {short(source.splitlines()[0])}. After #! it needs the full path of bash.")
    if script.find("exclusive"):
        raise Wrong(
            "--exclusive takes the whole node, and you pay for all of it. This job needs only a part of a node."
        )
    if not 0 < (site.node.gpus or 0) <= request(script).gpus:  # all of a node's GPUs may have all of its memory
        _judge_all_memory(script)
    if site.account and script.value("account") != site.account:
        found = repr(script.value("account")) if script.find("account") else "not set"
        raise Wrong(f"The account is {found}. Your jobs are billed to {site.account!r}.")
    if site.qos and script.value("qos") != site.qos:
        raise Wrong(f"The QOS is {script.value('qos') or 'not set'}. Jobs of this course need --qos={site.qos}.")
    _judge_time(script, most_minutes)
    _judge_partition(script, site)
    _judge_log(script)
    return script


def _judge_all_memory(script: Script) -> None:
    if script.number("mem") == 0:
        raise Wrong(
            "--mem=0 has a special meaning: it asks for all of the node's memory, so no other job can use the node. "
            "Ask for the amount that this job needs, with a unit such as G."
        )


def _judge_time(script: Script, most_minutes: int) -> None:
    minutes = script.number("time")
    if minutes is None:
        raise Wrong(
            "There is no time limit, so the job would get the partition's default and might wait longer. Add --time."
        )
    if minutes > most_minutes:
        means = "no limit" if minutes == math.inf else f"{minutes:g} minutes"
        raise Wrong(
            f"The time limit {script.value('time')} means {means}, which is more than the exercise asks for. "
            "Two fields are minutes:seconds, and three are hours:minutes:seconds."
        )
    if re.fullmatch(r"0+:[0-5]?\d", script.value("time") or ""):  # probably meant as hours:minutes
        raise Wrong(f"The time limit {script.value('time')} is under a minute. Two fields are minutes:seconds.")


def _judge_partition(script: Script, site: Site) -> None:
    if not site.partition:  # the profile knows none, so any may be right
        return
    if not script.find("partition"):
        raise Wrong(
            f"No partition is named. Add --partition. For jobs with GPUs, these lessons use {site.partition!r}."
        )
    for name in (script.value("partition") or "").split(","):
        if name not in site.partitions:  # lint has found it among the profile's other partitions
            if request(script).gpus:
                raise Wrong(f"Partition {name!r} is not for jobs with GPUs. Use one of {', '.join(site.partitions)}.")
        elif site.partitions[name].whole_nodes:
            raise Wrong(
                f"In partition {name!r}, a job gets and pays for whole nodes. This job needs only a part of a node."
            )


def _judge_log(script: Script) -> None:
    log = script.value("output")
    if log is None:
        raise Wrong(
            "The log is not named. Add --output, with %j in the name. "
            "Slurm's default name, slurm-JOBID.out, does not say which script wrote the log."
        )
    if not any(pattern in log for pattern in ("%j", "%J", "%A")):
        raise Wrong(f"The log {log!r} has no job id in its name, so each job would overwrite the previous log. Add %j.")
    if "/" in log.removeprefix("./"):
        raise Wrong(
            f"The log {log!r} is in another folder. Some versions of Slurm do not create a missing folder, "
            "and the job then fails with no log. Give only a file name."
        )


def judge_one_gpu(script: Script, asked: Request, site: Site) -> None:
    """The script must ask for one GPU, with its share of the node's cores and memory."""
    node = site.node
    if asked.nodes != 1 or asked.tasks != 1:
        raise Wrong(
            f"The script asks for {asked.tasks} task(s) on each of {asked.nodes} node(s). This job needs one task "
            "on one node. More tasks are more copies of the program. To get more cores, use --cpus-per-task."
        )
    if asked.gpus != 1:
        why = " A GPU partition does not give you a GPU unless you ask." if asked.gpus == 0 else ""
        raise Wrong(f"The script asks for {asked.gpus} GPUs, and should ask for one.{why}")
    written = " ".join(each.value or "" for each in script.directives if each.name.startswith(("gres", "gpus")))
    if node.gpu_type and node.gpu_type not in written:
        raise Wrong(f"The script does not name the GPU's type. On this cluster, write {site.gpu_request(1)}.")
    if node.cores_per_gpu and asked.cores != node.cores_per_gpu:
        cost = (
            "is more than one GPU's share, and leaves too few cores for the node's other GPUs"
            if asked.cores > node.cores_per_gpu
            else "is less than one GPU's share, and may leave your GPU waiting for data"
        )
        raise Wrong(
            f"The script asks for {asked.cores} core(s), which {cost}. "
            f"A node here has {node.gpus * node.cores_per_gpu} cores for {node.gpus} GPUs."
        )
    if not node.memory_per_gpu_gb:
        return
    share = node.memory_per_gpu_gb * 1024
    if asked.memory_mb is None or not 0.9 * share <= asked.memory_mb <= share:
        found = f"{asked.memory_mb} MB of memory in total" if asked.memory_mb else "no particular amount of memory"
        raise Wrong(
            f"The script asks for {found}, which is not one GPU's share. A node here has "
            f"{node.gpus * node.memory_per_gpu_gb} GB for {node.gpus} GPUs."
            + (" A number with no unit means MB." if 0 < (asked.memory_mb or 0) < 1000 else "")
        )
