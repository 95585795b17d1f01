"""The files that a job script or a command reads, so that a change to one of them can be noticed."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

MAX_FILES = 2000
MAX_HASHED = 200 << 20  # bytes. Of a larger file, the size and the time count
MAX_CODE = 1 << 20

_SHELL = (".sh", ".sbatch")
_DATA = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".py", ".h", ".cuh", *_SHELL)
_WORD = re.compile(r""""([^"\n]*)"|'([^'\n]*)'|([^\s"'=;|&<>()]+)""")
_OUTPUT = re.compile(
    r"""(?:>>?|\btee(?: -a)?|(?<!\S)(?:-o|--out[\w-]*|--error))[ =]*("[^"\n]*"|'[^'\n]*'|[^\s;|&)]+)"""
)
_IMPORT = re.compile(r"(?m)^\s*(?:from|import) +([\w., ]+)")


def fingerprints(
    folder: Path, script: str, args: Sequence[str] = (), also: Iterable[str | Path] = ()
) -> dict[str, str]:
    """A digest of each file that the script names, of those that these name or import in turn, and of `also`."""
    waiting = [*_named(script), *_named(" ".join(f'"{x}"' if x[:1] != "-" else x for x in args))]
    for path in (folder / name for name in also):
        waiting += map(str, sorted(path.rglob("[!.]*"))) if path.is_dir() else [str(path)]
    found: dict[str, str] = {}
    for name in waiting:
        with suppress(OSError, ValueError):  # most words are not names of files
            if len(found) < MAX_FILES and (path := folder / name).is_file() and path.suffix != ".out":
                key = os.path.relpath(path, folder) if path.is_relative_to(folder) else str(path)
                if key not in found and not key.startswith(("/proc/", "/sys/", "/dev/")):
                    found[key] = digest(path)
                    waiting += _named_in(path)
    return found


def changed(folder: Path, earlier: dict[str, str]) -> list[str]:
    return [name for name, was in earlier.items() if digest(folder / name) != was]


def digest(path: Path) -> str:
    try:
        if (facts := path.stat()).st_size > MAX_HASHED:
            return f"{facts.st_size} {facts.st_mtime_ns}"
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "absent"


def _named(shell: str) -> list[str]:
    """The words of shell code, without those that it writes to. `python -m NAME` names NAME.py."""
    code = re.sub(r"(?m)^\s*#.*", "", shell)
    written = {os.path.normpath(found.strip("\"'")) for found in _OUTPUT.findall(code)}
    words = [word for groups in _WORD.findall(code) if os.path.normpath(word := "".join(groups)) not in written]
    words += [f"{name.replace('.', '/')}.py" for name in re.findall(r"-m ([\w.]+)", code)]
    return [os.path.expandvars(re.sub(r"\$\{?(SLURM_SUBMIT_DIR|PWD)\}?", ".", word)) for word in words]


def _named_in(path: Path) -> list[str]:
    if path.suffix not in (*_SHELL, ".py", ".cu", ".cpp") or path.stat().st_size > MAX_CODE:
        return []
    code = path.read_text(errors="replace")
    if path.suffix in _SHELL:
        return _named(code)
    modules = [name for names in _IMPORT.findall(code) for name in re.split(r"[, ]+", names)]
    data = [text for text in re.findall(r"""["']([^"'\n]+\.\w+)["']""", code) if text.endswith(_DATA)]
    return [*(str(path.parent / f"{name.replace('.', '/')}.py") for name in modules), *data]
