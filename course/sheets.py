"""Cells that a spreadsheet shows as text and does not run."""

import re

MAX_CELL = 30_000  # characters. Past 32,767, Excel spills the rest of a cell into new rows

_NUMBER = re.compile(r" *[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)? *", re.ASCII)
# Not only at the start: a spreadsheet that separates by semicolons or tabs does not see our quotation marks.
# The smiley ;-) stays as it is, because no formula can begin with a minus and a closing bracket.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?!(?<=;)-\))(?=[ "]*[=+\-@＝＋－＠])|^(?=[\t\r])""")  # noqa: RUF001


def cell(value: object) -> object:
    """`value`, with an apostrophe wherever a formula could begin. A number, such as the label -1, is no formula."""
    if not isinstance(value, str):
        return value
    text = value[: MAX_CELL + 1]
    if not _NUMBER.fullmatch(text):
        text = _FORMULA.sub("'", text)
    return text if len(text) <= MAX_CELL else text[:MAX_CELL] + "…"
