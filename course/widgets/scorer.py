"""A box that scores what is typed into it."""

import html
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import ipywidgets

from course.clusters import nearest_workspace
from course.credentials.tokens import mask
from course.errors import CourseError
from course.widgets import interactive
from course.widgets.live import Live
from course.workloads import saved
from course.workloads.saved import SavedRun

EXAMPLE = "A wonderful film, and I loved it."

_open: list["Scorer"] = []


def scorer(run: str | int | Path = "latest") -> None:
    """Show a box that scores text as it is typed. `run` is a sentiment run's job id or folder, or "latest".

    In a notebook that runs unattended, it prints the score of an example.
    """
    found = saved.find(nearest_workspace().runs, ["sentiment"], str(run))
    while _open:  # each holds a process with TensorFlow in it
        _open.pop().close()
    print(f"$ python -m course.workloads.score --run {found.folder.name.removeprefix('sentiment-')} --json", flush=True)
    box = Scorer(found)
    if interactive():
        _open.append(box)
        box.live = Live(box.box, box.words)
    else:
        print(EXAMPLE, box.ask(EXAMPLE))
        box.close()


class Scorer:
    """The model is in a process of its own, since TensorFlow and PyTorch do not share one well."""

    def __init__(self, run: SavedRun) -> None:
        self.labels, self.words = run.record["labels"], ""
        self.live: Live | None = None
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115  (until `close`)
        # It ends when its input does, and so with the kernel. In its own session, the stop button cannot reach it.
        self.process = subprocess.Popen(
            [sys.executable, "-m", "course.workloads.score", f"--run={run.folder.absolute()}", "--json"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            start_new_session=True,
        )
        self.text = ipywidgets.Textarea(EXAMPLE, rows=3, layout={"width": "98%"})
        self.verdict = ipywidgets.HTML()
        self.box = ipywidgets.VBox([self.text, self.verdict], layout={"max_width": "700px"})
        self.box.add_class("course-scorer")
        try:
            self._show(self.ask(EXAMPLE))
        except BaseException:
            self.close()
            raise
        self.text.observe(self._changed, "value")

    def ask(self, text: str) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        line = text.replace("\n", " ").replace("\r", " ")
        try:
            self.process.stdin.write(f"{line}\n".encode(errors="replace"))
            answer: dict[str, Any] = json.loads(self.process.stdout.readline())
        except (OSError, ValueError):
            self._log.seek(0)
            raise CourseError(
                f"The scoring program has stopped. Its last output was:\n{self._log.read()[-500:]}"
            ) from None
        return answer

    def close(self) -> None:
        self.text.disabled = True
        self.verdict.value = "Closed. Run the cell again to reopen it."
        self.process.kill()
        self.process.communicate()
        self._log.close()

    def _changed(self, change: Any) -> None:
        try:
            self._show(self.ask(change["new"]))
        except CourseError as error:
            self.verdict.value = f'<pre class="mathjax_ignore">{html.escape(str(error))}</pre>'

    def _show(self, score: dict[str, Any]) -> None:
        self.words = f"{mask(self.text.value)}\n{score['label']}: logit {score['logit']:+.2f}  {score['note']}"
        if self.live:
            self.live.keep(self.words)
        low, high, label, note = map(html.escape, (*self.labels, score["label"], score["note"]))
        self.verdict.value = (
            f'<div class="mathjax_ignore">{low} <meter value="{score["probability"]}" low="0.5" high="0.5" '
            f'optimum="1" style="width: 50%"></meter> {high}<br><b>{label}</b>: logit {score["logit"]:+.2f}, '
            f"{score['probability']:.0%} {high} &nbsp; <i>{note}</i></div>"
        )
