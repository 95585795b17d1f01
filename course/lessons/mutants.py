"""Small changes to a solution. One that still passes shows something that the judge does not look at."""

import random
import re
from collections.abc import Iterator

MOST = 30  # for one exercise

_SWAPS = {
    " + ": " - ", " - ": " + ", " * ": " + ", " / ": " * ", " // ": " / ", " < ": " > ", " > ": " < ", " <= ": " < ",
    " >= ": " > ", " == ": " != ", " != ": " == ", " and ": " or ", " or ": " and ", " not ": " ", " += ": " = ",
    "True": "False", "False": "True", "min(": "max(", "max(": "min(", "exec ": "", "srun ": "", "export ": "",
}  # fmt: skip
_NUMBER = re.compile(r"(?<![\w.])\d+(?![\w])")
_OPTION = re.compile(r"""(?<!#SBATCH) --?[A-Za-z][\w-]*(=("[^"]*"|[^\s"']+))?|, \w+=[\w."']+(?=[,)])""")
_QUOTED = re.compile(r'"(\$[^"]+)"')


def of(starter: str, solution: str) -> list[tuple[str, str]]:
    """Each mutant's cell, and what was changed. Only lines that the participant has to write are changed."""
    lines, given, found = solution.split("\n"), set(starter.split("\n")), {}
    for at, line in enumerate(lines):
        if line.strip() and line not in given and not re.match(r"\s*#(?!SBATCH|!)", line):
            for changed in _changes(line):
                cell = "\n".join([*lines[:at], changed, *lines[at + 1 :]])
                found[cell] = f"`{line.strip()}` " + (f"as `{changed.strip()}`" if changed else "left out")
    chosen = random.Random(0).sample(list(found), min(MOST, len(found)))
    return [(cell, words) for cell, words in found.items() if cell in chosen]


def _changes(line: str) -> Iterator[str]:
    yield ""
    yield from (line.replace(old, new, 1) for old, new in _SWAPS.items() if old in line)
    for pattern, change in (
        (_NUMBER, lambda x: str(10 * int(x[0]) + 1)),
        (_OPTION, lambda x: ""),
        (_QUOTED, lambda x: x[1]),
    ):
        yield from (line[: found.start()] + change(found) + line[found.end() :] for found in pattern.finditer(line))
