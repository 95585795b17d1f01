"""The judge of job scripts, as a centre's author uses it."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest

from course import sites
from course.authoring import JOB_ID, NODE, DryRun, JobScript, Ran, Wrong
from tests.support import REPOSITORY

PRACTICE, LUMI = sites.load("practice"), sites.load("lumi", "project_465")
TRAIN = 'python -m course.workloads.finetune --data "$COURSE_REVIEWS" --out "$COURSE_RUNS"'


def script(commands, site=PRACTICE, more=""):
    return f"#!/bin/bash\n#SBATCH {' '.join(site.billing())} -t 5 -o %j.out\n#SBATCH -J test {more}\n{commands}\n"


def submitted(commands, *args, site=PRACTICE, more=""):
    with JobScript(script(commands, site, more), site, most_minutes=10) as job:
        job.submit(*args)
    return job


def test_a_workload_gets_its_own_types_defaults_and_variables():
    before = dict(os.environ)
    job = submitted(f'export MINE=1\nsrun {TRAIN} --steps "$1"\npython -um course.workloads.generate hello', "7")
    training, writing = job.workload("finetune"), job.workload("generate")
    assert (training.options.steps, training.options.seed, training.options.data) == (7, 0, job.data)
    assert (training.call.env["MINE"], writing.options.runs) == ("1", job.runs)
    assert dict(os.environ) == before
    assert not job.root.exists()


@pytest.mark.parametrize(
    ("commands", "words"),
    [
        (f"{TRAIN} --steps banana", "invalid number value: 'banana'"),
        (f"{TRAIN} --help", "only print its help"),
        (TRAIN.replace("finetune", "fine_tune"), "no module course.workloads.fine_tune"),
        (TRAIN.replace(" -m", ""), "started with -m"),
        (TRAIN.replace('"', ""), "split in two"),
        (f"{TRAIN} &", "Line 4: Nothing waits"),
        ("course submit a.ipynb --parallel 0", "--parallel"),
        ("course run a.ipynb b.ipynb -p rate=1", "Expected -p NAME VALUE"),
        ("course cluster sideways", "no command `course cluster sideways`"),
    ],
)
def test_what_the_real_program_would_refuse_is_wrong(commands, words):
    with pytest.raises(Wrong) as wrong:
        submitted(commands)
    assert words in str(wrong.value)


@pytest.mark.parametrize(
    "line",
    [
        "source ~/envs/mine/bin/activate",
        '. "$HOME/conda/etc/profile.d/conda.sh"',
        'SETUP=venv/bin/activate; source "$SETUP"',
        "srun bash -c 'source venv/bin/activate; true'",
        "conda activate mine",
    ],
)
def test_an_environment_that_does_not_exist_is_wrong_although_bash_goes_on(line):
    with pytest.raises(Wrong, match=r"no environment is activated|is not set up"):
        submitted(f"{line}\n{TRAIN}")


def test_files_that_a_real_node_has_can_be_read():
    job = submitted("set -e\nsource ~/.bashrc\n[ ! -f own.sh ] || . own.sh\ncat /etc/hostname\nuname -a")
    assert (job.ran.status, job.ran.stdout.count(NODE)) == (0, 2)


def test_zero_memory_is_explained_as_all_of_it():
    with pytest.raises(Wrong, match="all of the node's memory"):
        submitted("true", more="--mem=0")
    with pytest.raises(Wrong, match="all of the node's memory"):
        JobScript("#SBATCH --mem=0\ntrue", PRACTICE)
    assert submitted("true", more=f"--mem=0 --gpus={PRACTICE.node.gpus}").ran.status == 0


def test_lines_are_counted_from_the_start_of_the_answer():
    with pytest.raises(Wrong, match=r"^Line 2: .* after the first command, `set -e` on line 1\."):
        JobScript("set -e\n#SBATCH --mem=1G\ntrue", PRACTICE)


def test_a_limit_under_a_minute_is_wrong_only_if_it_looks_like_hours_and_minutes():
    for limit in ("00:00:30", "0-00:01", "0:60"):
        assert submitted("true", more=f"-t {limit}").ran.status == 0
    with pytest.raises(Wrong, match="under a minute"):
        submitted("true", more="-t 00:05")


def test_the_notice_about_sticky_modules_does_not_hide_the_error():
    notice = 'The following modules were not unloaded:\n  (Use "module --force purge"):\n\n  1) a/1   2) b/1\n'
    assert Ran(1, "", f"{notice}line 9: oops\n").complaint == "It printed:\n    line 9: oops"


def test_other_python_in_a_job_with_a_workload_does_not_need_the_gpu():
    job = submitted(f"set -e\npython -c 'raise SystemExit(3)'\n{TRAIN}")
    assert job.workload("finetune").options.out == job.runs
    assert submitted("python -c 'raise SystemExit(3)'").ran.status == 3


def test_a_job_with_no_gpu_may_use_any_partition_of_the_profile():
    for name in ("small", "small-g", "dev-g"):
        assert submitted("true", site=LUMI, more=f"-p {name}").ran.status == 0
    with pytest.raises(Wrong, match="not for jobs with GPUs"):
        submitted("true", site=LUMI, more="-p small --gpus=1")
    with pytest.raises(Wrong, match="no partition 'tiny'"):
        submitted("true", site=LUMI, more="-p tiny")


def test_a_mark_does_not_change_when_a_reservation_ends():
    start, end = (datetime.datetime(2020, 1, day).isoformat() for day in (1, 2))
    text = sites.locate("practice").read_text().replace('name = "practice"', 'name = "centre"')
    Path("centre.toml").write_text(f'{text}\n[[reservations]]\nname = "day1"\nstart = {start}\nend = {end}\n')
    assert submitted("true", site=sites.load("centre.toml"), more="--reservation=day1").ran.status == 0


def test_calls_are_recorded_whole_and_in_order_and_for_one_run_only():
    with DryRun() as dry_run:
        dry_run.set_job(nodes=2)
        ran = dry_run.run("scp '' $'a\\nb'; scontrol show hostnames | ssh x; srun hostname; ml -q a/1; module load b")
        assert [call.args for call in ran.calls("scp", "ssh")] == [["", "a\nb"], ["x"]]
        assert [call.env["SLURM_JOB_ID"] for call in ran.calls("hostname")] == [JOB_ID] * 2
        assert (ran.stdout, ran.modules) == ("node042\nnode043\n", ["a/1", "b"])
        assert dry_run.run("true").all_calls == ()


def test_neither_the_judge_nor_a_workloads_parser_loads_a_framework():
    names = [path.stem for path in REPOSITORY.glob("course/workloads/*.py") if "__main__" in path.read_text()]
    assert {"finetune", "sentiment", "score", "mirrored", "classify", "footprint", "horovod_mlm"} <= set(names)
    code = f"""import contextlib, sys
from course.authoring import arguments
for name in {names}:
    with contextlib.suppress(SystemExit):
        arguments.parser_of("course.workloads." + name)(["--help"])
print(*sys.modules)"""
    shown = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert shown.count("usage: ") == len(names)
    loaded = set(shown.splitlines()[-1].split())
    assert not {"torch", "transformers", "tensorflow", "keras", "numpy", "nbformat"} & loaded
