"""Stand-ins for Apptainer, Docker and an image's Python, which record how a participant's commands start them."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from course.authoring import container_cli
from course.authoring.container_cli import Line
from course.authoring.dryrun import Call, DryRun, Ran
from course.authoring.jobscript import JobScript
from course.authoring.judging import commands
from course.curriculum.exercises import Wrong
from course.sites import Containers, Site
from course.software import containers, optional
from course.software.image import WHEEL

__all__ = ["WHEEL", "FakeRuntimes", "Start", "must_suit_pip", "runtime_of"]

_OF_THE_IMAGE = ("python", "python3", "pip", "pip3", "wc")
_START_NOTHING = ("", "version", "help", "info", "inspect", "pull", "images", "ps")
_USUAL_FOR_PIP = {"--no-index", "--no-deps", "--no-cache-dir", "--find-links", "-f", "--quiet", "-q", "--upgrade", "-U"}
# An environment's programs are links to this one, which records the name that it was called by.
_PYTHON = """[ "$1 $2" = "-m venv" ] || exit 0
shift 2
pip=pip folder=
while [ $# -gt 0 ]; do
    case $1 in --without-pip) pip= ;; --prompt) shift ;; -*) ;; *) folder=$1 ;; esac
    [ $# = 0 ] || shift
done
case $folder in
    '') echo "venv: give the name of the environment's folder" >&2; exit 2 ;;
    {root}/*) ;;
    /*) echo "venv: cannot write to $folder" >&2; exit 1 ;;
esac
mkdir -p "$folder/bin" && cd "$folder/bin" || exit
for name in python python3 $pip ${{pip:+pip3}}; do ln -sf {root}/bin/python $name; done
echo "export PATH='$PWD':\\"\\$PATH\\"; deactivate() {{ PATH=\\${{PATH#*:}}; }}" >activate
"""
# Like the real one, it drops the caller's variables unless an option keeps them.
_SUDO = """clean=-i kept=
while :; do
    case $1 in
        -E|--preserve-env) clean= ;;
        --preserve-env=*) kept="$kept,${1#*=}" ;;
        -*) ;;
        *) break ;;
    esac
    shift
done
for name in $(echo "$kept" | tr , ' '); do set -- "$name=$(printenv "$name")" "$@"; done
exec env $clean PATH="$PATH" "$@"
"""


@dataclass(frozen=True)
class Start:
    """One start of a program. `line` is that of the container that it is in, or is. On the host it has no verb."""

    program: Path
    folder: Path
    args: list[str]
    env: dict[str, str]
    line: Line

    @property
    def verb(self) -> str | None:
        return self.line.verb or None

    @property
    def image(self) -> str:
        return self.line.image

    @property
    def options(self) -> list[tuple[str, str]]:
        return self.line.options

    def values(self, *names: str) -> list[str]:
        return self.line.values(*names)

    def binds(self) -> list[tuple[str, str, bool]]:
        return self.line.binds()

    def path(self, word: str) -> Path:
        return Path(os.path.normpath(self.folder / word))


def runtime_of(site: Site) -> Containers:
    """What the lessons teach at this site."""
    return site.containers if site.containers and site.containers.program != "docker" else containers.usual(site)


class FakeRuntimes:
    """Gives a dry run the container `programs`, sudo, and an image's python, pip and wc."""

    def __init__(self, dry_run: DryRun, *programs: str) -> None:
        self.dry_run, self._programs = dry_run, programs
        for name in programs:
            words = [sys.executable, "-I", "-S", container_cli.__file__, dry_run.env["PATH"], name]
            dry_run.program(name, f'exec {shlex.join(words)} "$@"')
        for name in _OF_THE_IMAGE:
            dry_run.program(name, _PYTHON.format(root=shlex.quote(str(dry_run.root))))
        dry_run.program("sudo", _SUDO)
        self.ran = Ran(0, "", "")
        self.starts: list[Start] = []

    def run(self, answer: object) -> None:
        """Run the participant's commands or job script, and refuse a command line that the real program would."""
        code = commands(answer)
        self.ran = self.dry_run.submit() if isinstance(self.dry_run, JobScript) else self.dry_run.run(code)
        self.starts = [self._start(call) for call in self.ran.calls(*self._programs, *_OF_THE_IMAGE)]
        for started in self.containers():
            if started.args and started.args[0].startswith("-") and not started.values("--entrypoint"):
                raise Wrong(
                    f"{started.program.name} read {started.image!r} as the image. {started.args[0]} comes after that, "
                    "so it is read as the command to run in the container. Put all options before the image."
                )
            if said := _ask_the_real_program(started.line, self.dry_run.root):
                raise Wrong(f"{started.program.name} would refuse this command: {said}")

    def containers(self) -> list[Start]:
        return [start for start in self.named(*self._programs) if start.line.verb not in _START_NOTHING]

    def named(self, *names: str) -> list[Start]:
        return [start for start in self.starts if start.program.name in names]

    def _start(self, call: Call) -> Start:
        if (name := call.program.name) not in self._programs:
            line = Line(**json.loads(call.env.get("IN_CONTAINER", '{"kind": "apptainer"}')))
            line.options = [(option, value) for option, value in line.options]  # JSON has no tuples
            return Start(call.program, call.folder, call.args, call.env, line)
        try:
            line = container_cli.parse(name, call.args, call.env)
        except container_cli.Refused as error:
            raise Wrong(f"{name} would refuse this command: {error}") from None
        return Start(call.program, call.folder, line.command, call.env, line)


def _ask_the_real_program(line: Line, home: Path) -> str | None:
    """Its complaint about the options, if it is installed. With --help and no image, it starts nothing."""
    program = shutil.which("docker") if line.kind == "docker" else optional.find("apptainer")
    if not program or not line.options:
        return None
    options = [f"{name}={value}" if value else name for name, value in line.options]
    return _complaint([str(program), line.verb, "--help", *options], home, r"unknown flag.*|invalid argument.*")


def must_suit_pip(args: list[str], home: Path) -> None:
    """Have this machine's pip read any unusual options of a `pip install`. With --help, it installs nothing."""
    options = [word for word in args if word.startswith("-") and word != "--"]
    if {word.partition("=")[0] for word in options} <= _USUAL_FOR_PIP or "--python" in options:
        return
    # Each is followed by a word, in case that it takes a value.
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        *(word for option in options for word in (option, "1")),
        "--help",
    ]
    if said := _complaint(command, home, r"no such option.*|\S+ option does not take a value"):
        raise Wrong(f"pip would refuse this command: {said}")


def _complaint(command: list[str], home: Path, pattern: str) -> str | None:
    """Only what matches `pattern` counts, so that a broken installation does not make an answer wrong."""
    # Docker's client asks its server what it supports, even for --help. No server is at this address.
    env = {"PATH": os.defpath, "HOME": str(home), "DOCKER_HOST": f"unix://{home}/absent"}
    try:
        done = subprocess.run(command, cwd=home, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(pattern, done.stderr.decode(errors="replace"))
    return found[0] if found and done.returncode else None
