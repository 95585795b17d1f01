"""The source of a notebook's functions and classes, with all that they use, so that a job can import them."""

import ast
import builtins
import dis
import inspect
import linecache
import sys
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from course.curriculum.exercises import Wrong, short
from course.errors import CourseError

MAX_CONSTANT = 100_000  # characters


class _NoSource(CourseError):
    pass


def source(**answers: object) -> str:
    """Python that defines each of these names, with the imports, constants and helpers from other cells."""
    module = _Module()
    for name, answer in answers.items():
        module.define(name, answer)
    return "\n\n\n".join(filter(None, ["\n".join(module.imports), *module.definitions])) + "\n"


def must_work_in_a_job(answer: object) -> None:
    """For the judge of a function that a later cell gives to `course.source`."""
    try:
        source(answer=answer)
    except _NoSource:  # it was not typed into a cell
        return
    except CourseError as error:
        raise Wrong(str(error)) from None


class _Module:
    def __init__(self) -> None:
        self.imports: dict[str, None] = {}
        self.definitions: dict[str, None] = {}
        self._named: set[str] = set()

    def define(self, name: str, value: Any, used_by: str = "") -> None:
        if name in self._named:
            return
        self._named.add(name)
        if isinstance(value, ModuleType) and not _is_local(value):
            self.imports[f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"] = None
        elif found := _importable(value):
            self.imports[f"from {found[0]} import {found[1]}" + (f" as {name}" if found[1] != name else "")] = None
        elif function := _function_of(value):
            self._copy(name, function)
        elif isinstance(value, PurePath):
            self.imports["import pathlib"] = None
            self.definitions[f"{name} = pathlib.Path({str(value)!r})"] = None
        elif _is_literal(value):
            self.definitions[f"{name} = {value!r}"] = None
        elif not used_by:
            raise _NoSource(f"{name} is {short(value)}, which cannot be written to a file. Define it with `def`.")
        else:
            raise CourseError(
                f"{used_by} uses the notebook's variable `{name}`, and a job cannot see that. "
                "Create the value inside your function, or use the function's arguments."
            )

    def _copy(self, name: str, function: FunctionType) -> None:
        """The whole statement that made `function`, after the things that it uses."""
        lines, first = linecache.getlines(function.__code__.co_filename), function.__code__.co_firstlineno
        statements = ast.parse("".join(lines)).body
        statement = next((each for each in statements if first <= (each.end_lineno or 0)), None)
        made = [statement.name] if isinstance(statement, ast.FunctionDef | ast.ClassDef) else _stored(statement)
        if not statement or not made or "<locals>" in function.__qualname__:
            raise _NoSource(f"The source of {name} cannot be found. Define it with `def`, directly in a cell.")
        self._named.update(made)
        variables, code = function.__globals__, compile(ast.Module([statement], []), "", "exec")
        for used in _global_names(code):
            if used in variables and not used.startswith("__") and not _stands_for_builtin(used, variables[used]):
                self.define(used, variables[used], used_by=f"`{made[0]}`")
        for node in ast.walk(statement):  # `import concurrent` does not import concurrent.futures
            path = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
            if path in sys.modules and isinstance(variables.get(path.partition(".")[0]), ModuleType):
                self.imports[f"import {path}"] = None
        start = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        self.definitions["".join(lines[start - 1 : statement.end_lineno]).rstrip()] = None
        if name not in made:
            self.definitions[f"{name} = {made[0]}"] = None


def _stored(statement: ast.stmt | None) -> list[str]:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _global_names(code: CodeType) -> list[str]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return own + [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _global_names(inner)]


def _stands_for_builtin(name: str, value: Any) -> bool:
    """IPython puts its own `open` and `exit` among a notebook's variables."""
    home = getattr(value, "__globals__", {}).get("__name__") or type(value).__module__
    return hasattr(builtins, name) and home.startswith("IPython")


def _is_local(module: ModuleType) -> bool:
    return module.__name__ == "__main__" or module.__spec__ is None


def _importable(value: Any) -> tuple[str, str] | None:
    """The module and name of something that a `from ... import` gave."""
    if not callable(value) or not (name := getattr(value, "__name__", None)):
        return None
    owner = getattr(value, "__module__", None) or getattr(type(getattr(value, "__self__", None)), "__module__", "")
    for candidate in (owner.partition(".")[0], owner):  # the package's own name, if it has one for this
        if (module := sys.modules.get(candidate)) and not _is_local(module) and vars(module).get(name) is value:
            return candidate, name
    return None


def _function_of(value: Any) -> FunctionType | None:
    """A class is found by one of its methods."""
    candidates = vars(value).values() if inspect.isclass(value) else [value]
    return next((found for each in candidates if inspect.isfunction(found := inspect.unwrap(each))), None)


def _is_literal(value: object) -> bool:
    with suppress(Exception):
        return len(text := repr(value)) <= MAX_CONSTANT and type(ast.literal_eval(text)) is type(value)
    return False
