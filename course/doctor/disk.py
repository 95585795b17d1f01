"""Whether a folder has room: on its file system, and within the user's quota."""

import getpass
import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from course.findings import Finding


@dataclass(frozen=True)
class Need:
    gigabytes: float
    files: int
    purpose: str


FOR_RUNS = Need(2, 1000, "trained models")
FOR_WORKSPACE = Need(0.02, 1000, "the workspace")

# A row of both `quota` and `lfs quota`: used, soft limit, hard limit and grace, in KiB and then in files.
_ROW = re.compile(r"\s(\d+)\*?\s+(\d+)\s+(\d+)\s+\S+\s+(\d+)\*?\s+(\d+)\s+(\d+)\s+\S+")


def free(name: str, folder: Path, need: Need) -> Finding:
    existing = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    disk = os.statvfs(existing)
    gigabytes, files = disk.f_bavail * disk.f_frsize / (1 << 30), disk.f_favail if disk.f_files else None
    limited = False
    if row := _quota(existing):
        if (kibibytes := _left(*row[:3])) is not None:
            gigabytes, limited = min(gigabytes, kibibytes / (1 << 20)), True
        if (allowed := _left(*row[3:])) is not None:
            files, limited = allowed if files is None else min(files, allowed), True
    detail = f"{gigabytes:.1f} GB" + (f" and {files:,} files" if files is not None else "")
    detail += f" free in {existing}" + (", within your quota" if limited else "")
    if gigabytes < need.gigabytes or (files is not None and files < need.files):
        fix = f"Make room for {need.purpose}: {need.gigabytes:g} GB and {need.files:,} files. "
        return Finding(
            name, "missing", detail, fix + "Old runs, conda environments and ~/.cache often use the most space."
        )
    return Finding(name, "ok", detail)


def _left(used: int, soft: int, hard: int) -> int | None:
    return max(0, limit - used) if (limit := soft or hard) else None


def _quota(folder: Path) -> list[int]:
    """The user's own quota. That of a project's folder shows as the size of the file system."""
    lustre = ["lfs", "quota", "-q", "-u", getpass.getuser(), str(folder)]
    for command in (lustre, ["quota", "--no-wrap", "--raw-grace", f"--filesystem={folder}"]):
        with suppress(OSError, subprocess.TimeoutExpired):  # over the limit, their status is not 0
            if row := _ROW.search(subprocess.run(command, capture_output=True, text=True, timeout=20).stdout):
                return list(map(int, row.groups()))
    return []
