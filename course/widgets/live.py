"""A widget with a plain copy of what it shows. A saved notebook keeps the copy, since a widget needs its kernel."""

import html
import threading
import time
from typing import Any

from IPython.display import display

_WORKING = ".course-live:not(.jupyter-widgets-disconnected)"
_AFTER_COPY = ".jp-OutputArea-child:has(.course-copy) + .jp-OutputArea-child"
# The copy is hidden while the widget works. After a restart or a reopening, the widget is hidden instead.
_STYLE = f"""<style>
.jp-OutputArea-child:has(.course-copy):has(+ .jp-OutputArea-child {_WORKING}),
{_AFTER_COPY}:not(:has({_WORKING})) {{ display: none; }}
</style>"""


class Live:
    def __init__(self, widget: Any, words: str, markup: str = "") -> None:
        widget.add_class("course-live")
        self._copy = display(self._bundle(words, markup, final=False), raw=True, display_id=True)
        # No text of its own, which a viewer without widgets would show under the copy.
        display(widget._repr_mimebundle_() | {"text/plain": ""}, raw=True)

    def keep(self, words: str, markup: str = "", final: bool = False) -> None:
        """Replace the copy. `markup` is HTML that says the same as `words`."""
        if self._copy:
            self._copy.update(self._bundle(words, markup, final), raw=True)

    @staticmethod
    def _bundle(words: str, markup: str, final: bool) -> dict[str, str]:
        note = "" if final else f"This is how it was at {time.strftime('%H:%M')}. To update it, run the cell again."
        body = markup or f'<pre style="white-space: pre-wrap; margin: 0">{html.escape(words)}</pre>'
        box = "border: 1px solid #8886; padding: 8px"
        return {
            "text/plain": f"{words}\n{note}".strip(),
            "text/html": f'{_STYLE}<div class="course-copy mathjax_ignore" style="{box}">{body}<i>{note}</i></div>',
        }


def answer_during_a_cell(widget: Any) -> None:
    """ipykernel 7.4 takes a click to the shell that made the widget, even if JupyterLab sent it to a free subshell."""
    widget.comm._reply_subshell_for = lambda data, chosen: chosen


def works_during_a_cell() -> bool:
    """Whether a click reaches the kernel while a cell runs. JupyterLab sends it to a subshell, if it is set to."""
    return any(thread.name.startswith("subshell-") for thread in threading.enumerate())
