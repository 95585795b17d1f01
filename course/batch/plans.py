"""What `course submit` will hand to sbatch, worked out before anything is written or queued."""

import hashlib
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from course import lint
from course.batch import site_rules, sweeps
from course.credentials import tokens
from course.errors import CourseError
from course.jobscripts import scripts, writer
from course.jobscripts.resources import Resources, allocation
from course.jobscripts.scripts import Options, join
from course.runner import kernels, notebooks, parameters
from course.sites import Site
from course.slurm.script import Script, parse

EXECUTED = Path("executed")

_TASK_LOG = "%x-%A_%a.out"
_COURSE = (sys.executable, "-P", "-m", "course")


@dataclass(frozen=True)
class Plan:
    text: str  # the script, with the command line's options among its directives
    path: Path
    options: Options  # given on the command line too, where they beat the user's SBATCH_* variables
    args: Sequence[str] = ()
    files: Mapping[Path, str] = field(default_factory=dict)  # to write first
    added_after: int | None = None  # in a user's own script, the line after which `text` has `options`
    name: str = ""  # of the job
    stem: str | None = None  # of the executed notebooks
    tasks: Sequence[Mapping[str, str]] = ()  # each task's own parameters, in a sweep
    remark: str | None = None
    site: Site | None = None
    secrets: Sequence[lint.Finding] = ()  # in the parameters, the arguments or the cells
    submitted: Path | None = None  # in a sweep of a user's own script, the copy that sets each task's arguments


def for_notebook(
    path: Path,
    site: Site | None,
    asked: Resources,
    given: Mapping[str, str],
    sweep: Sequence[str] = (),
    kernel: str | None = None,
    parallel: int | None = None,
    requeues: int = writer.REQUEUES,
) -> Plan:
    notebook = notebooks.read(path)
    parameters.check(notebook, given)
    remark = None
    if not kernel:
        kernel, remark = kernels.named_by(notebook)
    tasks = sweeps.grid(notebook, sweep) if sweep else []
    if both := [name for name in given if tasks and name in tasks[0]]:
        raise CourseError(f"{both[0]} is both set with -p and swept. Leave out one of them.")
    if (asked.nodes or 1) > 1:
        raise CourseError(
            "A notebook runs on one node, so the others would be idle. For several nodes, submit a script."
        )
    name, stem = asked.job_name or scripts.job_name(path), scripts.job_name(path)
    prepare = [f"notebook={join([path.absolute()])}"]
    words = ["--log-output", "--requeue", str(requeues)]
    if kernel:
        words += ["--kernel", _checked(kernel)]
    command, job = join([*words, *_pairs(given)]), "$SLURM_JOB_ID"
    array = None
    if tasks:
        array = sweeps.array(len(tasks), parallel)
        prepare += sweeps.choose([_pairs(task) for task in tasks])
        command, job = f'{command} "${{swept[@]}}"', "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    prepare += ["notebook=${1:-$notebook} # `course submit` passes a copy, so later edits do not affect the job"]
    request = writer.Request(
        name,
        f'{join(_COURSE)} run {command} \\\n    -- "$notebook" "{EXECUTED}/{stem}-{job}.ipynb"',
        asked,
        array=array,
        setup=[] if kernel else writer.site_kernel(site),
        prepare="\n".join(prepare),
        requeued_by="program",
        requeues=requeues,
    )
    text, content = writer.write(request, site), notebooks.to_text(notebooks.without_outputs(notebook))
    script, copy = _copy_by_content(stem, text, ".sh"), _copy_by_content(stem, content, ".ipynb")
    files = {script: text, copy: content}
    known = tokens.known_values()
    secrets = _secrets("a parameter", [*(f"{key}={value}" for key, value in given.items()), *sweep], known)
    for number, cell in enumerate(notebook.cells, 1):
        secrets += _secrets(f"{path}, cell {number}", [cell.source], known, python=True)
    plan = Plan(text, script, asked.options(site), [str(copy)], files, None, name, stem, tasks, remark)
    return _with_site_rules(site, replace(plan, secrets=secrets))


def for_script(
    path: Path,
    site: Site | None,
    asked: Resources,
    args: Sequence[str],
    kernel: str | None,
    sweep: Sequence[str] = (),
    parallel: int | None = None,
) -> Plan:
    text, tasks = lint.read(path), sweeps.grid(None, sweep) if sweep else []
    swept = [sweeps.arguments(args, task) for task in tasks]
    script, secrets = parse(text), _secrets("an argument", [" ".join(args), *sweep], tokens.known_values())
    bare = not (script.directives or script.ignored)
    if bare and path.suffix.lower() == ".py":
        python = kernels.spec(kernel).argv if kernel else ["python", "-m"]
        if "-m" not in python:
            raise CourseError(f"Cannot tell which Python the kernel {kernel!r} starts. Give its path instead.")
        command = [*python[: python.index("-m")], "-u", str(path.absolute()), *([] if tasks else args)]
        request = writer.for_command(command, site, asked, own_python=bool(kernel))
        if tasks:
            program, array = f'{request.program} "${{swept[@]}}"', sweeps.array(len(tasks), parallel)
            request = replace(request, program=program, array=array, prepare="\n".join(sweeps.choose(swept)))
        text = writer.write(replace(request, through=[*_COURSE, "mask", "--"]), site)
        kept = _copy_by_content(scripts.job_name(path), text, ".sh")
        plan = Plan(text, kept, asked.options(site), files={kept: text}, secrets=secrets)
        return _with_site_rules(site, replace(plan, name=asked.job_name or request.name, tasks=tasks))
    if kernel:
        raise CourseError(f"{path} is a job script, which chooses its own Python. Leave out --kernel.")
    if site and not script.find("account"):
        asked = replace(asked, account=asked.account or site.account)
    options = allocation(site, asked) if bare else asked.options(site, script)
    if tasks:
        _require_sweepable(path, text, script)
        name = scripts.job_name(f"{options.get('job-name') or script.value('job-name') or path.stem}.sh")
        options |= {"job-name": name, "array": sweeps.array(len(tasks), parallel), "output": _TASK_LOG}
        if script.find("error"):
            options["error"] = _TASK_LOG
    plan = _with_site_rules(site, Plan(scripts.amended(text, options)[0], path, options, args))
    text, added_after = scripts.amended(text, plan.options)
    plan = replace(plan, text=text, added_after=added_after, secrets=secrets)
    if not tasks:
        return plan
    lines, last = lint.read(path).split("\n"), max((directive.line for directive in script.directives), default=1)
    lines[last:last] = [*sweeps.choose(swept), 'set -- "${swept[@]}"']
    copy = _copy_by_content(name, content := "\n".join(lines), ".sh")
    return replace(plan, args=(), files={copy: content}, submitted=copy, name=name, tasks=tasks)


def _require_sweepable(path: Path, text: str, script: Script) -> None:
    if script.find("array"):
        raise CourseError(f"{path} is a job array already. Remove its --array, and the sweep will set it.")
    if not re.match(r"#!.*\bbash\b", text):
        raise CourseError(f"Only a bash script, or a .py file with no #SBATCH lines, can be swept. {path} is neither.")
    if not re.search(r"(?m)^(?!\s*#).*\$\{?[@*1-9]", text):
        raise CourseError(f'{path} never uses its arguments, so every task would do the same. Add "$@" to its command.')


def _with_site_rules(site: Site | None, plan: Plan) -> Plan:
    """With what the site adds at this moment."""
    if not site:
        return plan
    added = site_rules.additions(site, parse(plan.text))
    options = plan.options | scripts.from_flags(added.options)
    remark = "\n".join(filter(None, [site.notice, plan.remark, *added.reasons])) or None
    return replace(plan, options=options, remark=remark, site=site)


def _secrets(where: str, texts: Sequence[str], known: Sequence[str], python: bool = False) -> list[lint.Finding]:
    """They would stay in a job script, in Slurm's records or in a copy of the notebook."""
    fix = 'Put it in the file .env, as NAME=value. The job inherits it, and Python reads it with os.environ["NAME"].'
    kinds = dict.fromkeys(secret.kind for text in texts for secret in tokens.find(text, python, known))
    return [lint.Finding(where, None, "secret", "error", f"This holds {kind}.", fix) for kind in kinds]


def _pairs(values: Mapping[str, str]) -> list[str]:
    return [word for pair in values.items() for word in ("-p", *pair)]


def _copy_by_content(stem: str, content: str, suffix: str) -> Path:
    """Named by its content, so that no submission changes a file that a waiting job will read."""
    return Path(".jobs") / f"{stem}-{hashlib.sha256(content.encode()).hexdigest()[:10]}{suffix}"


def _checked(kernel: str) -> str:
    """Find out now, and not after the queue, that a kernel cannot start."""
    argv = kernels.spec(kernel).argv
    if (python := kernels.python_at(kernel)) is None or argv[0] != str(python):
        return kernel
    probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('ipykernel'))"
    if subprocess.run([python, "-c", probe], capture_output=True, stdin=subprocess.DEVNULL).returncode:
        raise CourseError(f"{python} has no ipykernel. Install it: {join([python])} -m pip install ipykernel")
    return str(python)
