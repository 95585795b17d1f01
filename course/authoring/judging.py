"""Call and inspect a participant's answer, and say in plain words what went wrong."""

import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from course.curriculum.exercises import Crashed, Untouched, Wrong, short


def call(
    function: Any,
    *args: object,
    shown: str | None = None,
    advice: Mapping[Any, str] | None = None,
    must_return: bool = True,
) -> Any:
    """Call a participant's function. `advice` is for the errors that are foreseen."""
    if not callable(function):
        raise Wrong(
            f"Expected a function, but got {short(function)}. Give only the function's name, with no () after it."
        )
    shown = shown or f"{getattr(function, '__name__', 'f')}({', '.join(map(short, args))})"
    try:
        result = function(*args)
    except (Exception, SystemExit) as error:
        own = traceback.extract_tb(error.__traceback__)[1:]
        where = f"\nIn your function, at: {own[0].line}" if own and own[0].line else ""
        help = "".join(f"\n{words}" for kind, words in (advice or {}).items() if isinstance(error, kind))
        said = re.sub(r"\x1b\[[\d;]*m", "", str(error))[:500]  # Keras colours its messages
        raise Crashed(f"{shown} raised {type(error).__name__}: {said}{where}{help}") from None
    if must_return and (result is None or result is ...):
        raise Untouched(
            f"{shown} returned nothing. End the function with `return` and a value. "
            "If you return the result of a method that works in place, such as list.sort, return the object instead."
        )
    return result


def text(answer: object, what: str) -> str:
    if not isinstance(answer, str):
        raise Wrong(f"Expected {what} as a string, but got {short(answer)}.")
    return answer


def commands(answer: object) -> str:
    """Shell commands, as they would be typed in a terminal."""
    code = text(answer, "shell commands")
    if not re.search(r"(?m)^\s*[^#\s]", code):
        raise Untouched("There are no commands in the string yet.")
    if re.search(r"(?m)^\s*(!\w|course\.module)", code):
        raise Wrong("`!` and `course.module` work only in notebooks. Write the commands as you would in a terminal.")
    return code


def choices(answer: object, options: Sequence[str], right: Mapping[str, tuple[str, str]]) -> None:
    """Judge a dict that gives each situation one of `options`. `right` has its option, and a hint."""
    if not isinstance(answer, Mapping):
        raise Wrong(f"Expected a dict, but got {short(answer)}.")
    for situation, (option, nudge) in right.items():
        if situation not in answer:
            raise Wrong(f"The key {situation!r} is missing. Keep the keys as they were, and change only the values.")
        if answer[situation] is ...:
            raise Untouched(f"{situation!r} is still `...`. Give it one of {', '.join(map(repr, options))}.")
        given = str(answer[situation]).strip().lower()
        if given not in options:
            raise Wrong(f"{situation!r} is {short(answer[situation])}. Use one of {', '.join(map(repr, options))}.")
        if given != option:
            raise Wrong(f"For {situation!r} you chose {given!r}. {nudge}")
