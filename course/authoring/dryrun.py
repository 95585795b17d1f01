"""Run a participant's shell code in a scratch folder, to judge it by what it does.

No scheduler is involved. The code gets the variables that a job would, and fakes that record how they are called.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from course.authoring import fakes
from course.curriculum.exercises import Wrong

SECONDS = 20

# What `module purge` says about sticky modules is harmless, and would take the place of the real error.
_STICKY_NOTICE = re.compile(r"The following modules were not unloaded:\n.*\n\s*(?:\d+\) \S+\s*)+")
_LOADS = {"load", "add", "try-load", "try-add", "swap", "switch", "sw"}


@dataclass(frozen=True)
class Call:
    """One start of a fake program."""

    program: Path
    folder: Path
    args: list[str]
    env: dict[str, str]

    @property
    def modules(self) -> list[str]:
        """Those that it loads, if it is `module` or `ml`."""
        loads = self.program.name == "ml" or (self.program.name == "module" and _LOADS & set(self.args))
        return [word for word in self.args if word not in _LOADS and not word.startswith("-")] if loads else []


@dataclass(frozen=True)
class Ran:
    status: int
    stdout: str
    stderr: str
    all_calls: tuple[Call, ...] = ()

    def calls(self, *programs: str) -> list[Call]:
        return [call for call in self.all_calls if call.program.name in programs]

    @property
    def modules(self) -> list[str]:
        return [name for call in self.all_calls for name in call.modules]

    @property
    def complaint(self) -> str:
        lines = [line.strip() for line in _STICKY_NOTICE.sub("", self.stderr).splitlines() if line.strip()]
        return "It printed:\n" + "\n".join(f"    {line[:200]}" for line in lines[:6]) if lines else ""

    def must_succeed(self) -> None:
        if self.status or "command not found" in self.stderr:
            ending = f"exited with status {self.status}" if self.status else "used a command that does not exist"
            raise Wrong(f"When the check ran your script, it {ending}. {self.complaint}".strip())


class DryRun:
    """A scratch home and working folder, for a `with` block. It is no defence against malicious code."""

    def __init__(self) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="gpucourse-check-", ignore_cleanup_errors=True)
        self.root = Path(self._temporary.name).resolve()
        self.home, self.work, self._bin, self._calls = (self.root / name for name in ("home", "work", "bin", "calls"))
        for folder in (self.home, self.work, self._bin):
            folder.mkdir()
        self.env = {
            "PATH": f"{self._bin}:/usr/bin:/bin",
            "HOME": str(self.home),
            "USER": "participant",
            "TMPDIR": str(self.root),
            **dict.fromkeys(("HOSTNAME", "SLURMD_NODENAME"), fakes.NODE),
            "SLURM_SUBMIT_DIR": str(self.work),
        }
        self.set_job()
        for name, code in fakes.PROGRAMS.items():
            self.program(name, code)
        self.python(fakes.REAL_PYTHON)
        self.workloads(":")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._temporary.cleanup()

    def set_job(self, id: str = fakes.JOB_ID, nodes: int = 1) -> None:
        """Give the next runs this job's variables. Its nodes are node042, node043 and so on."""
        self.nodes = [f"node{42 + number:03}" for number in range(nodes)]
        listed = f"node[042-{41 + nodes:03}]" if nodes > 1 else fakes.NODE
        self.env |= dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), id)
        self.env |= dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), listed)
        self.env |= dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES", "SLURM_NTASKS"), str(nodes))
        self.env["DRY_RUN_NODES"] = " ".join(self.nodes)

    def clear(self) -> None:
        """Empty the working folder, so that the next run finds nothing of the last."""
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir(exist_ok=True)

    def program(self, name: str, code: str = ":", folder: Path | None = None) -> Path:
        """Add or replace a fake, which records its call and then runs `code` in sh. By default it is on PATH."""
        path = (folder or self._bin) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{fakes.RECORD.format(calls=shlex.quote(str(self._calls)))}\n{code}\n")
        path.chmod(0o755)
        return path

    def python(self, code: str) -> None:
        """Run `code` in place of Python, for all but the course's workloads."""
        for name in ("python", "python3"):
            self.program(name, fakes.PYTHON.format(workload=shlex.quote(str(self.root / "workload")), otherwise=code))

    def workloads(self, code: str) -> None:
        """Run `code` in place of each `python -m course.workloads.NAME`."""
        self.program("workload", code, self.root)

    def run(self, code: str, *args: str) -> Ran:
        script, out, err = (self.root / name for name in ("script.sh", "stdout", "stderr"))
        script.write_text(code, encoding="utf-8")
        shutil.rmtree(self._calls, ignore_errors=True)
        self._calls.mkdir(exist_ok=True)
        (self._calls / "order").touch()
        # The limit on file size ends a loop that prints without end.
        command = ["bash", "-c", 'ulimit -f 2048; SCRIPT_PID=$$ exec bash "$@"', "bash", str(script), *args]
        with out.open("wb") as stdout, err.open("wb") as stderr:
            process = subprocess.Popen(
                command,
                cwd=self.work,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            status = process.wait(SECONDS)
        except subprocess.TimeoutExpired:
            raise Wrong(f"Your script was still running after {SECONDS} s. Is there a loop that never ends?") from None
        finally:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        said = err.read_text(errors="replace").replace(f"{script}: ", "").replace(str(self.home), "~")
        return Ran(status, out.read_text(errors="replace"), said, tuple(self._recorded()))

    def _recorded(self) -> Iterator[Call]:
        # A program in the background may have been killed before its record was complete.
        records = {path.name: path.read_text(errors="replace").split("\0\1\0")[:-1] for path in self._calls.iterdir()}
        for process in (self._calls / "order").read_text().split():
            if records.get(process):
                program, folder, count, *rest = records[process].pop(0).split("\0")
                env = dict(entry.partition("=")[::2] for entry in rest[int(count) :])
                yield Call(Path(os.path.normpath(Path(folder, program))), Path(folder), rest[: int(count)], env)
