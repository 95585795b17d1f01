"""The executed copy of a notebook, saved while it runs."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbformat import NotebookNode
from papermill.engines import NotebookExecutionManager

from course.errors import CourseError
from course.runner import results

SAVE_SECONDS = 2
LAST_SAVE_SECONDS = 120  # for which the result waits for a full disk to have room again


class Record(NotebookExecutionManager):
    """papermill's bookkeeping, saved atomically and not after every cell."""

    def __init__(self, notebook: NotebookNode, path: Path, progress: bool, say: Callable[[str], object]) -> None:
        super().__init__(notebook, progress_bar=progress)
        self._path, self._say = path, say
        self._mode = path.stat().st_mode & 0o666 | 0o200 if path.exists() else 0o666
        self._due = 0.0
        self._changed = self._failing = False

    def notebook_start(self, **kwargs: Any) -> None:
        self._due = float("inf")
        super().notebook_start(**kwargs)
        self._due = 0.0
        if error := self._write(running=True):  # now, and not after hours of work
            raise CourseError(f"Cannot write {self._path}: {error.strerror}.")

    def save(self, **kwargs: Any) -> None:
        self._changed = True

    @property
    def due(self) -> bool:
        return self._changed and time.monotonic() >= self._due

    def autosave(self) -> None:
        began = time.monotonic()
        error = self._write(running=True)
        if error and not self._failing:
            self._say(f"Cannot save {self._path} now: {error.strerror}. The run continues, and will try again.\n")
        self._changed = self._failing = bool(error)
        # A large notebook is saved less often, so that saving stays under a tenth of the run.
        self._due = began + max(SAVE_SECONDS, 10 * (time.monotonic() - began))

    def notebook_complete(self, **kwargs: Any) -> None:
        # papermill's own marks the cells that never ran as completed.
        self.cleanup_pbar()
        end = self.now()
        self.nb.metadata.papermill.update(end_time=end.isoformat(), duration=(end - self.start_time).total_seconds())
        deadline = time.monotonic() + LAST_SAVE_SECONDS
        while error := self._write(running=False):
            if time.monotonic() > deadline:
                raise CourseError(f"The notebook has ended, but {self._path} cannot be saved: {error.strerror}.")
            time.sleep(SAVE_SECONDS)

    def _write(self, running: bool) -> OSError | None:
        try:
            # JupyterLab never saves a file that was read-only when it was opened, so it cannot undo a later result.
            results.write(self.nb, self._path, mode=self._mode & 0o444 if running else self._mode)
        except OSError as error:
            return error
        return None
