"""What cells show, for the notebook and for the log. A progress bar counts once, however often it is redrawn."""

import html
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from nbformat import NotebookNode
from nbformat.v4 import new_output

START_LIMIT, END_LIMIT = 4_000_000, 1_000_000  # characters that are kept of one cell's output
PIECE = 10_000  # characters after which printed text goes into a new output, so that adding to it stays quick
FIRST_SHOWN_SECONDS = 5  # after which the log gets a line that is not finished
WIDGET = "application/vnd.jupyter.widget-view+json"

_MOVES = re.compile(r"(\r+|\x08+|\x1b\[1?A)")
_COLOURS = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]")


def redrawn(shown: str, new: str) -> str:
    """What a terminal that shows `shown` does after `new`. A carriage return at the end waits for what follows."""
    text, returned = shown.removesuffix("\r"), shown.endswith("\r")
    for piece in filter(None, _MOVES.split(new)):
        start = text.rfind("\n") + 1
        if piece[0] == "\r":
            returned = True
        elif piece[0] == "\x08":
            text = text[: max(start, len(text) - len(piece))]
        elif _MOVES.fullmatch(piece):  # up one line, from a bar that stands under another
            text, returned = text[: max(0, start - 1)], False
        else:
            text, returned = (text[:start] if returned and piece[0] != "\n" else text) + piece, False
    return f"{text}\r" if returned else text


def add_text(outputs: list[NotebookNode] | deque[NotebookNode], content: Mapping[str, Any]) -> int:
    """Add what a cell printed, and return by how many characters its outputs grew."""
    last = outputs[-1] if outputs else None
    goes_on = last and last.output_type == "stream" and last.name == content["name"]
    if not (last and goes_on and len(last.text) < (PIECE if last.text.endswith("\n") else 10 * PIECE)):
        outputs.append(last := NotebookNode(output_type="stream", name=content["name"], text=""))
    before = len(last.text)
    last.text = redrawn(last.text, content["text"])
    return len(last.text) - before


class Tail:
    """The latest outputs of a cell that has passed its limit. Its result is there, and not at its start."""

    def __init__(self, outputs: list[NotebookNode]) -> None:
        note = f"\n[This cell's output is over {START_LIMIT:,} characters, so a part may be left out here.]\n"
        outputs.append(new_output("stream", name="stderr", text=note))
        self._start, self._size = len(outputs), 0
        self._latest: deque[NotebookNode] = deque()

    def add(self, output: NotebookNode) -> None:
        if output.output_type == "stream":
            self._size += add_text(self._latest, {"name": output.name, "text": output.text[-END_LIMIT:]})
        elif _size(output) <= START_LIMIT + END_LIMIT:
            self._latest.append(output)
            self._size += _size(output)
        while len(self._latest) > 1 and self._size - _size(self._latest[0]) >= END_LIMIT:
            self._size -= _size(self._latest.popleft())

    def put_into(self, outputs: list[NotebookNode]) -> None:
        outputs[self._start :] = self._latest


def _size(output: NotebookNode) -> int:
    return len(output.text) if output.output_type == "stream" else len(str(output))


def bar_text(model_id: str, widgets: Mapping[str, Mapping[str, Any]]) -> str:
    """The words beside a widget's progress bar, as they are now. Other widgets have none."""
    children = widgets.get(model_id, {}).get("children", ())
    parts = [widgets.get(child.removeprefix("IPY_MODEL_"), {}) for child in children]
    if not any("Progress" in part.get("_model_name", "") for part in parts):
        return ""
    words = (part["value"] for part in parts if isinstance(part.get("value"), str))
    return " ".join(html.unescape(re.sub(r"<[^<>]*>", "", " ".join(words))).split())


def as_text(content: Mapping[str, Any]) -> str:
    """What a result, a display or an error would show in a terminal."""
    if content.get("ename") == "SystemExit":
        return f"SystemExit: {content['evalue']}\n"
    shown = "\n".join(content.get("traceback", ())) or content.get("data", {}).get("text/plain", "")
    return _COLOURS.sub("", f"{shown}\n") if shown else ""


class Log:
    """Gives `write` whole lines. Of a line that is still being redrawn, it gets a few states, ever more seldom."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._open: dict[str, str] = {}  # the unfinished line of each stream or widget
        self._shown: dict[str, str] = {}
        self._began = self._due = 0.0
        self.end_cell()

    def add(self, source: str, text: str) -> None:
        whole = redrawn(self._open.get(source, ""), text)
        end = whole.rfind("\n") + 1 if len(whole) < 10 * PIECE else max(whole.rfind("\n") + 1, len(whole) - PIECE)
        self._open[source] = whole[end:]
        if end:
            self._write(whole[:end])

    def redraw(self, widget: str, text: str) -> None:
        self._open[widget] = text

    def show_if_due(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + max(FIRST_SHOWN_SECONDS, (now - self._began) / 4)
            self._show()

    def end_cell(self) -> None:
        self._show()
        self._open.clear()
        self._shown.clear()
        self._began = time.monotonic()
        self._due = self._began + FIRST_SHOWN_SECONDS

    def _show(self) -> None:
        for source, line in self._open.items():
            if line.strip() and self._shown.get(source) != line:
                self._shown[source] = line
                self._write(line.removesuffix("\r") + "\n")
