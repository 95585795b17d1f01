"""The file that a centre can send: hardware, versions and results, with nothing that names a person or a machine."""

import datetime
import json
import os
import platform
import pwd
import re
import socket
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from course.credentials import tokens
from course.files import write_atomic
from course.gpucheck.model import Result

FORMAT = 1
LONGEST_LINE = 500
PACKAGES = ("gpucourse", "torch", "transformers", "tokenizers", "peft", "numpy")

_PATH = re.compile(r"""(?<![\w.>])(?:~|\.{1,2})?/[^\s"']+""")
_QUOTED_PATH = re.compile(r"""(?<=["'])/[^"'\n]+(?=["'])""")
_SOURCE_FILE = re.compile(r"[\w.-]+\.(?:py|so|cc|cpp|cu|h|hpp)\b[.:\d]*$")
_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b")


def passed(results: dict[str, Result]) -> bool:
    return all(result.status in ("passed", "skipped") for result in results.values())


def write(path: Path, gpu: bool, results: dict[str, Result]) -> None:
    checks = {}
    for name, result in results.items():
        log = anonymous("\n".join(result.log)).splitlines()
        text = {"detail": anonymous(result.detail)[:LONGEST_LINE], "log": [line[:LONGEST_LINE] for line in log]}
        checks[name] = asdict(result) | text
    content = {
        "format": FORMAT,
        "date": datetime.date.today().isoformat(),
        "device": "gpu" if gpu else "cpu",
        "passed": passed(results),
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in PACKAGES},
        "checks": checks,
    }
    write_atomic(path, json.dumps(content, indent=2) + "\n")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def anonymous(text: str) -> str:
    """A program's output, without tokens, folders, addresses, or the names of the user, account and host."""
    text = tokens.mask(text)
    # Known folders go first, because the pattern for a path stops at a space.
    folders = {os.environ.get("HOME", ""), tempfile.gettempdir(), sys.prefix, str(Path(__file__).parents[2])}
    for folder in sorted(folders - {"", "/"}, key=len, reverse=True):
        text = text.replace(folder, "/folder")
    for pattern in (_QUOTED_PATH, _PATH):
        text = pattern.sub(_file_name, text)
    for name in sorted(_private_names(), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![a-z\d]){re.escape(name)}(?![a-z\d])", "<name>", text)
    return _ADDRESS.sub("<address>", text)


def _file_name(path: re.Match[str]) -> str:
    """A traceback is of use only with the names of its source files."""
    source = _SOURCE_FILE.search(path[0])
    return f"<path>/{source[0]}" if source else "<path>"


def _private_names() -> set[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0]}
    names |= {os.environ.get(name, "") for name in ("USER", "LOGNAME", "SLURM_JOB_ACCOUNT", "SLURMD_NODENAME")}
    with suppress(KeyError):  # a container may not know its user
        names.add(pwd.getpwuid(os.getuid()).pw_name)
    return names - {""}
