"""`course collect`: one table of the parameters and metrics of executed notebooks and run folders."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from course.errors import CourseError
from course.files import require_format
from course.runner import results
from course.workloads import saved

Row = dict[str, Any]

RECORD = "run.json"
RECORD_BYTES = 20 << 20

_SOURCES = ("notebook", "run", "log")  # a row has one of these keys
_LOWER_IS_BETTER = {"loss", "error", "perplexity", "ppl", "seconds", "mse", "rmse", "mae"}
_HIGHER_IS_BETTER = {"accuracy", "acc", "f1", "auc", "precision", "recall"}


def collect(paths: Iterable[Path]) -> list[Row]:
    """A folder stands for the run in it or, if it is none, for its notebooks and its runs, two levels down."""
    files = []
    for path in paths:
        if (path / RECORD).is_file():
            files.append(path / RECORD)
        elif path.is_dir():
            files += [file for pattern in ("*.ipynb", f"*/{RECORD}", f"*/*/{RECORD}") for file in path.glob(pattern)]
        else:
            files.append(path)
    if not files:
        raise CourseError(f"There are no results there. Give executed notebooks, or folders that have a {RECORD}.")
    # So that task 10 follows task 9.
    ordered = sorted(set(files), key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(12), str(file)))
    return [_run(file) if file.name == RECORD else results.read(file) for file in ordered]


def _run(path: Path) -> Row:
    """A workload's record, or one that a user's own script wrote. A damaged one must not hide the others."""
    row: Row = {"run": str(path.parent), "status": "unreadable", "seconds": None, "parameters": {}, "metrics": {}}
    try:
        if path.stat().st_size > RECORD_BYTES:
            raise ValueError(f"it is over {RECORD_BYTES >> 20} MB")
        record = json.loads(path.read_bytes())
        if not isinstance(record, dict):
            raise ValueError('it should be an object, as in {"settings": {...}, "metrics": {...}}')
        require_format(record.get("format", saved.FORMAT), saved.FORMAT, path)
        data = record.get("data")
        about = {"workload": record.get("workload"), "data": data.get("file") if isinstance(data, dict) else None}
        parameters = {name: value for name, value in about.items() if value} | _flat(record.get("settings"))
        metrics = _flat(record.get("metrics"))
    except (OSError, ValueError, RecursionError, CourseError) as error:
        return row | {"failure": f"{RECORD} cannot be read: {error}"}
    status, failure = str(record.get("status", "completed")), record.get("failure")
    return row | {"status": status, "failure": failure, "parameters": parameters, "metrics": metrics}


def _flat(table: object, prefix: str = "") -> Row:
    """Nested dicts give names such as val.loss, as in a notebook's metrics."""
    found: Row = {}
    for name, value in table.items() if isinstance(table, dict) else ():
        if isinstance(value, dict):
            found |= _flat(value, f"{prefix}{name}.")
        else:  # JSON has no NaN
            found[prefix + name] = str(value) if isinstance(value, float) and not math.isfinite(value) else value
    return found


def best_first(rows: Sequence[Row], metric: str) -> list[Row]:
    """Only a completed run with a finite value can be the best. The others come last."""
    direction, _, name = metric.partition(":") if metric.startswith(("min:", "max:")) else ("", "", metric)
    ranked = [row for row in rows if row["status"] == "completed" and _is_finite(row["metrics"].get(name))]
    if not ranked:
        known = dict.fromkeys(key for row in rows for key, value in row["metrics"].items() if _is_finite(value))
        raise CourseError(f"No completed run has a number for {name!r}. The metrics are: {', '.join(known) or 'none'}.")
    if not direction:
        words = set(re.split(r"[\W_]+", name.lower()))
        lower, higher = bool(words & _LOWER_IS_BETTER), bool(words & _HIGHER_IS_BETTER)
        if lower == higher:
            raise CourseError(f"Say whether a lower or a higher {name} is better: --best min:{name}, or max:{name}.")
        direction = "min" if lower else "max"
    ranked.sort(key=lambda row: row["metrics"][name], reverse=direction == "max")
    sources = set(map(source, ranked))
    return ranked + [row for row in rows if source(row) not in sources]


def _is_finite(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def source(row: Row) -> str:
    return next(str(row[key]) for key in _SOURCES if key in row)


def table(rows: Sequence[Row]) -> str:
    parameters = list(dict.fromkeys(name for row in rows for name in row["parameters"]))
    metrics = list(dict.fromkeys(name for row in rows for name in row["metrics"]))
    if any("run" in row for row in rows):  # a run records all its settings, and most are the same in every run
        parameters = [name for name in parameters if len({repr(row["parameters"].get(name)) for row in rows}) > 1]
    names = [Path(source(row)).name for row in rows]
    if len(set(names)) < len(names):
        names = list(map(source, rows))
    lines: list[Sequence[object]] = [[next(key for key in _SOURCES if key in rows[0]), "status", *parameters, *metrics]]
    failures = []
    for name, row in zip(names, rows, strict=True):
        values = [row["parameters"].get(key, "") for key in parameters] + [
            row["metrics"].get(key, "") for key in metrics
        ]
        lines.append([name, row["status"], *values])
        if row["failure"]:
            failures.append(_shown(f"{name}: {row['failure']}", 300))
    return "\n".join([aligned(lines), *failures])


def aligned(rows: Sequence[Sequence[object]]) -> str:
    cells = [[_shown(value, 80) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _shown(value: object, most: int) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    text = text if text.isprintable() else repr(text)
    return text if len(text) <= most else f"{text[: most - 3]}..."
