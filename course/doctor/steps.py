"""For `course doctor --job`: a step or two of each workload that the lessons train with, in the site's own Python."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from course.findings import Finding
from course.jobscripts import scripts
from course.sites import Python


class Step(NamedTuple):
    framework: str
    options: str


STEPS = {
    "finetune": Step("torch", "--steps 1 --batch 2 --length 16 --held-out 2 --no-samples"),
    "pretrain": Step("torch", "--steps 2 --characters 0.1 --held-out 20"),
    "sentiment": Step("tensorflow", "--texts 100 --epochs 1 --length 20"),
}


def needed(needs: Collection[str]) -> dict[str, Step]:
    """The steps for lessons with these needs. Each step reads the course's data."""
    return {name: step for name, step in STEPS.items() if step.framework in needs and "assets" in needs}


def commands(name: str, python: Python, scratch: Path) -> list[str]:
    return [
        f"out=$(mktemp -d {scripts.quote(str(scratch))}/doctor-XXXXXX)",
        "trap 'rm -rf \"$out\"' EXIT",
        *(['export PYTHONPATH="$COURSE_LIB"'] if python.is_own else []),
        "export HF_HUB_OFFLINE=1",
        f'{python.command()} -m course.workloads.{name} --data "$COURSE_REVIEWS" --out "$out" --size small '
        + STEPS[name].options,
    ]


def finding(name: str, error: str | None, python: Python) -> Finding:
    if error is None:
        return Finding(name, "ok", "it trained for a few steps, and saved its model")
    if not python.is_own:
        return Finding(name, "missing", error, "Run `make env` again. If that does not help, report this as a bug.")
    if not (absent := re.findall(r"No module named '(\w+)'", error)):
        fix = "The centre's packages may be too old. Choose a newer module or image in the profile."
        return Finding(name, "missing", error, fix)
    path = (
        f"{python.container_program.upper()}ENV_PREPEND_PATH=DIR/bin"
        if python.container_program
        else "PATH=DIR/bin:$PATH"
    )
    fix = (
        f"Add {absent[-1]} on top of the centre's Python, in a folder DIR that the class can read. After the profile's "
        f"`setup` lines, run `{python.command()} -m venv --system-site-packages DIR` and "
        f"`{python.command('DIR/bin/python')} -m pip install {absent[-1]}`. Then add `export {path}` to `setup`."
    )
    return Finding(name, "missing", error, fix)
