"""Give the arguments that a fake program got to the parser of the real one."""

import argparse
import ast
import io
import itertools
import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from course import shell
from course.authoring.dryrun import Call
from course.curriculum.exercises import Wrong
from course.errors import CourseError
from course.slurm import options
from course.slurm.script import Script, parse

WORKLOAD = re.compile(r"course\.workloads\.(\w+)")
_WITHOUT_FRAMEWORK = re.compile(r"course\.(assets\.catalog|workloads\.(data|runs|inference))\b")


def workload_name(call: Call) -> str | None:
    """The workload that a call of python or torchrun starts."""
    return next((found[1] for word in call.args if (found := WORKLOAD.fullmatch(word))), None)


@cache
def parser_of(module: str) -> Callable[[list[str]], argparse.Namespace] | None:
    """A workload's `parse_arguments`. The file is run only down to that function, and without its framework."""
    if not (spec := find_spec(module)) or not spec.origin:
        return None
    names: dict[str, Any] = {"__name__": module}
    tree = ast.parse(Path(spec.origin).read_text("utf-8"))
    names["__doc__"] = ast.get_docstring(tree)
    for statement in tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            package = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
            statement.names = [alias for alias in statement.names if _is_light(package + alias.name)]
            if not statement.names:
                continue
        with suppress(NameError):  # a constant that needs the framework
            exec(compile(ast.Module([statement], []), spec.origin, "exec"), names)
        if "parse_arguments" in names:
            break
    return names.get("parse_arguments")


def _is_light(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names or bool(_WITHOUT_FRAMEWORK.match(name))


def of_workload(call: Call) -> argparse.Namespace:
    """A workload's options, as it would read them."""
    name = workload_name(call)
    at = call.args.index(module := f"course.workloads.{name}")
    flag, words = call.args[at - 1] if at else "", call.args[at + 1 :]
    if call.program.name != "torchrun" and not re.fullmatch(r"-\w*m", flag):
        raise Wrong(f"Python would look for a file named {module}. A module is started with -m.")
    if not (parse_arguments := parser_of(module)):
        raise Wrong(f"There is no module {module}. Check its spelling.")
    if any(word.startswith("$") for word in words):
        raise Wrong("The workload got a variable's name, not its value. Use double quotes, not single quotes.")
    halves = {value.partition(" ")[0] for value in call.env.values() if value.startswith("/") and " " in value}
    if halves & {word.partition("=")[2] or word for word in words}:
        raise Wrong("In a dry run, a path with a space in it was split in two. Put variables in double quotes.")
    said, own = io.StringIO(), dict(os.environ)
    try:
        shell.adopt(call.env)  # some options take their default from a variable
        with redirect_stderr(said), redirect_stdout(io.StringIO()):
            parsed = parse_arguments(words)
    except SystemExit:
        error = said.getvalue().partition(": error: ")[2].strip() or "it would only print its help"
        if "%a" in words or "%j" in words:
            error += ". Slurm replaces %a and %j only in directives"
        elif error.startswith("unrecognized arguments") and ": -" not in error:
            error += ". Put double quotes around a value that contains a space"
        raise Wrong(f"The workload {name} would refuse its arguments: {error.rstrip('.')}.") from None
    finally:
        shell.adopt(own)
    return parsed


def of_course(words: list[str]) -> dict[str, Any]:
    """What `course WORDS` would get, by the names in its function. The values of -p are under "parameters"."""
    import typer

    from course.cli import app

    command: Any = typer.main.get_command(app)
    name, rest = "course", list(words)
    while rest and hasattr(command, "commands") and not rest[0].startswith("-"):
        name = f"{name} {rest[0]}"
        if not (command := command.commands.get(rest.pop(0))):
            raise Wrong(f"There is no command `{name}`.")
    try:
        with redirect_stdout(io.StringIO()):
            context = command.make_context(name, rest)
    except typer.Exit:  # --help
        return {}
    except CourseError as error:
        raise Wrong(f"`{name}` would refuse its arguments. {error}") from None
    except Exception as error:  # the class of a usage error depends on the version of typer
        if not hasattr(error, "format_message"):
            raise
        raise Wrong(f"`{name}` would refuse its arguments. {error.format_message()}") from None
    return {**context.params, "parameters": context.meta.get("parameters", {})}


def of_sbatch(words: list[str]) -> Script:
    """The options that come before the script's name on sbatch's command line."""
    script = parse(f"#!/bin/bash\n#SBATCH {shlex.join(words)}\n")
    for problem in script.problems:
        raise Wrong(f"sbatch would refuse what comes before the script's name: {problem.message}.")
    return script


def judge_srun(words: list[str], site_options: str) -> None:
    """Only the names of the options are known. `site_options` has those that the site's own launcher gives."""
    known = options.LONG | options.OF_SRUN | options.FROM_PLUGINS
    for word in itertools.takewhile(lambda word: word.startswith("-"), words):
        name = word.partition("=")[0]
        if name.startswith("--") and name not in site_options and not any(x.startswith(name[2:]) for x in known):
            raise Wrong(f"srun has no option {name}.")
