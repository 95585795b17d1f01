"""A centre's Python may be old. LUMI's image has transformers 4.57.6."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from course.doctor import steps
from course.sites import Python
from tests.support import REPOSITORY

OLD = REPOSITORY / ".tools/transformers-4.57.6"


@pytest.mark.parametrize("name", [name for name, step in steps.STEPS.items() if step.framework == "torch"])
def test_the_doctors_step_trains_and_saves(name, store, tmp_path):
    assert OLD.exists(), "The old transformers is missing: run `make tools`"
    os.environ |= store.variables() | {"PYTHONPATH": str(OLD), "COURSE_PLACEHOLDER_GPUS": "1"}
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    # The step removes its folder at the end.
    lines = ["set -e", *steps.commands(name, Python(), tmp_path), 'cp "$(find "$out" -name config.json | head -1)" .']
    done = subprocess.run(["bash", "-c", "\n".join(lines)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("config.json").read_text())["transformers_version"] == "4.57.6"


EVERY_WORKLOAD = """
import json, pytest, transformers
from course.workloads import generate, score
from tests.workloads import tiny

for case in ("finetune", "lora", "texts", "vision", "chat"):
    whole = tiny.train(*(words := tiny.command(case)))
    with pytest.MonkeyPatch.context() as patch:
        tiny.signal_at(patch, {4})
        assert tiny.main(*words) == 75
    resumed = tiny.train(*words, f"--resume={tiny.newest().folder}")
    assert resumed.record["ranks"] == whole.record["ranks"]
    program, given = (score, "photos/red/0.png" if case == "vision" else "a") if words[0] == "classify" else (generate, "a")
    assert program.main(["--runs=runs", given]) == 0
    print("done", case, transformers.__version__)
"""  # noqa: E501


@pytest.mark.slow
def test_every_workload_that_uses_transformers_trains_resumes_and_is_applied():
    os.environ |= {"PYTHONPATH": f"{OLD}:{REPOSITORY}", "SLURM_CPUS_PER_TASK": "1"}
    done = subprocess.run([sys.executable, "-c", EVERY_WORKLOAD], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count(" 4.57.6\n")) == (0, 5), done.stderr
