"""A sweep: a grid of values, and a task of a job array for each combination."""

import ast
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from nbformat import NotebookNode

from course.errors import CourseError
from course.jobscripts.scripts import join
from course.runner import parameters

MAX_TASKS = 1000  # within Slurm's default MaxArraySize


def grid(notebook: NotebookNode | None, sweeps: Sequence[str]) -> list[dict[str, str]]:
    """Every combination of the values in `NAME=V1,V2` texts. The last name changes fastest."""
    known = parameters.defaults(notebook) if notebook else {}
    axes: dict[str, list[str]] = {}
    for sweep in sweeps:
        name, _, text = sweep.partition("=")
        name = name.strip().removeprefix("--")
        if not text or name in axes or not re.fullmatch(r"\w[\w.-]*", name):
            raise CourseError(f"Write each parameter once, as --sweep NAME=V1,V2, not {sweep[:100]!r}.")
        axes[name] = _values(name, text, known.get(name))
    if (count := math.prod(map(len, axes.values()))) > MAX_TASKS:
        raise CourseError(
            f"The sweep has {count:,} combinations, and the most is {MAX_TASKS:,}. Split it into smaller sweeps."
        )
    for name, values in axes.items():
        for value in values:
            if notebook:
                parameters.check(notebook, {name: value})
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _values(name: str, text: str, default: parameters.Default | None) -> list[str]:
    if default and default.kind is not str and text.lstrip().startswith(("[", "(", "{")):
        # A comma between brackets belongs to the value.
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            if isinstance(several := ast.parse(listed := f"[{text}]", mode="eval").body, ast.List):
                return [ast.get_source_segment(listed, value) or "" for value in several.elts]
    values = [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", text)]
    if not values[-1]:  # each task costs, and `--sweep rate=1, 2` is split by the shell
        raise CourseError(f"The values of {name} end in a comma. Leave no space after commas, or quote them all.")
    return values


def arguments(args: Sequence[str], task: Mapping[str, str]) -> list[str]:
    """A script's arguments in one task: `args` with each {NAME} filled in, and then --NAME VALUE.

    The option is left out only where an argument is just {NAME} or KEY={NAME}. In a path such as runs/{NAME}, the
    program does not get the value.
    """
    placeholder = re.compile("|".join(re.escape(f"{{{name}}}") for name in task))
    words = [placeholder.sub(lambda found: task[found[0][1:-1]], word) for word in args]
    for name, value in task.items():
        option = f"--{name}"
        if any(word.rpartition("=")[2] == f"{{{name}}}" for word in args):
            continue
        if any(word.partition("=")[0] == option for word in args):
            raise CourseError(f"{option} is both an argument and swept. Leave out one of them.")
        # argparse would take a separate -1e-3 for an option.
        words += [f"{option}={value}"] if value.startswith("-") else [option, value]
    return words


def array(tasks: int, parallel: int | None) -> str:
    return f"0-{tasks - 1}%{parallel}" if parallel else f"0-{tasks - 1}"


def choose(words: Sequence[Sequence[str]]) -> list[str]:
    """Lines of bash that put this task's words into the array `swept`."""
    cases = (f"    {number}) swept=({join(own)}) ;;" for number, own in enumerate(words))
    return ['case "$SLURM_ARRAY_TASK_ID" in', *cases, "esac"]
