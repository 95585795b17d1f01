"""Read and write notebook files."""

import json
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from course.errors import CourseError
from course.files import write_atomic

MAX_BYTES = 200 << 20


def read(path: Path) -> NotebookNode:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CourseError(f"{path} is over {MAX_BYTES >> 20} MB. Clear its outputs and try again.")
        return parse(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise CourseError(f"Cannot read {path}: {error.strerror}.") from None
    except (
        AssertionError,
        ValueError,
        TypeError,
        AttributeError,
        KeyError,
        RecursionError,
        nbformat.ValidationError,
    ) as error:
        cause = error.__cause__ if isinstance(error.__cause__, json.JSONDecodeError) else error
        raise CourseError(
            f"{path} is not a valid notebook: {(str(cause) or 'its version is not known').splitlines()[0][:200]}"
        ) from None


def parse(text: str) -> NotebookNode:
    notebook: NotebookNode = nbformat.convert(nbformat.reader.reads(text), 4)
    # Adds cell ids to an older notebook, and renames the duplicate ids that copying cells can leave.
    notebook = nbformat.from_dict(nbformat.validator.normalize(nbformat.v4.upgrade(notebook))[1])
    nbformat.validate(notebook, relax_add_props=True)
    return notebook


def to_text(notebook: NotebookNode) -> str:
    # Half an emoji, or a file name that is not UTF-8, has no encoding but JSON's own escape.
    return f"{nbformat.v4.writes(notebook)}\n".encode(errors="backslashreplace").decode()


def write(notebook: NotebookNode, path: Path) -> None:
    write_atomic(path, to_text(notebook))


def without_outputs(notebook: NotebookNode) -> NotebookNode:
    """All that is needed to run it. What an earlier run showed may hold secrets."""
    cells: list[object] = [
        {**c, "outputs": [], "execution_count": None} if c.cell_type == "code" else c for c in notebook.cells
    ]
    metadata = {name: value for name, value in notebook.metadata.items() if name not in ("widgets", "course_run")}
    copy: NotebookNode = nbformat.from_dict({**notebook, "cells": cells, "metadata": metadata})
    return copy


def tags(cell: NotebookNode) -> list[str]:
    return list(cell.metadata.get("tags", []))
