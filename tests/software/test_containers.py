import os
import shlex
import signal
import site as python_site
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nbformat.v4 import new_code_cell

from course import sites
from course.authoring import DryRun
from course.authoring.containers import FakeRuntimes
from course.errors import CourseError
from course.jobscripts import wrappers
from course.lessons.render import render
from course.runner import notebooks
from course.slurm.job import Job
from course.slurm.submission import sbatch
from course.software import containers, image, optional
from course.software.containers import Bind, Container
from course.workloads.saved import SavedRun
from tests.lessons.rendered import evaluate, find_lesson
from tests.support import REPOSITORY, eventually, notebook, printed
from tests.workloads.conftest import arguments  # noqa: F401

WRAPPER = "slurm/container.sbatch"
APPTAINER = optional.MODULEFILES / "apptainer/.bin/apptainer"
WAIT_FOR_WARNING = """import signal, time
warned = []
signal.signal(signal.SIGUSR1, lambda number, frame: warned.append(number))
print("waiting", "now", flush=True)
while not warned:
    time.sleep(0.1)
print(open("/etc/os-release").read(), warned)"""


def apptainer(*args):
    optional.require("apptainer")
    env = os.environ | {"COURSE_PROGRAMS": str(optional.folder())}
    subprocess.run([APPTAINER, *args], env=env, check=True)


@pytest.fixture(scope="module")
def sif(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    image.lay_out(folder / "base")
    apptainer("build", "--mksquashfs-args", "-comp lz4", folder / "it's mine.sif", folder / "base")
    return folder / "it's mine.sif"


@pytest.mark.parametrize("option", ["--cleanenv", "--containall", "--env=LD_PRELOAD="])
def test_a_server_in_a_jobs_container_listens_on_loopback(sif, cluster, option):
    code = "import socket; print(socket.create_server(('', 0)).getsockname()[0])"
    line = shlex.join(["apptainer", "exec", option, str(sif), "python", "-c", code])
    Path("job.sh").write_text(f"#!/bin/bash\nmodule load apptainer\n{line}\n")
    sbatch(cluster.slurm(), "--wait", "--output=log", "job.sh")
    assert Path("log").read_text() == "127.0.0.1\n"


def site_with(**table):
    return sites.Site.model_validate(sites.load("practice").model_dump() | {"containers": table or None})


def test_a_workloads_notebook_trains_inside_the_image_in_a_job_and_hears_the_warning(
    sif,
    cluster,
    workspace,
    arguments,  # noqa: F811
):
    os.environ["APPTAINER_BIND"] = f"{python_site.getsitepackages()[0]}:{image.PACKAGES}:ro"
    book = notebooks.read(REPOSITORY / "notebooks/batch/finetune.ipynb")
    book.cells.append(new_code_cell(WAIT_FOR_WARNING))
    notebooks.write(book, Path("in.ipynb"))
    given = {"data": "data.jsonl", "out": "runs", "model": "model", "length": "16", "rate": "0.005", "steps": "30"}
    parameters = [word for pair in given.items() for word in ("-p", *pair)]
    slurm = cluster.slurm()
    job = Job(slurm, sbatch(slurm, str(workspace.root / WRAPPER), str(sif), "in.ipynb", *parameters))
    eventually(lambda: "waiting now" in job.tail() or job.status().ended, 600)
    assert "waiting now" in job.tail(), job.tail(60)
    slurm.run("scancel", "--batch", "--signal=USR1", job.id)
    assert job.wait(300).state == "COMPLETED", job.tail(60)
    last = printed(notebooks.read(Path(f"executed/in-{job.id}.ipynb")).cells[-1])
    assert image.NAME in last
    assert f"[{signal.SIGUSR1.value}]" in last
    record = SavedRun.of_job(Path("runs"), job.id).record
    assert record["metrics"]["eval_loss_after"] < record["metrics"]["eval_loss_before"]


def test_the_wrapper_names_what_is_missing(sif, cluster):
    slurm = cluster.slurm()
    notebooks.write(notebook("1"), Path("in.ipynb"))
    cases = {"give an image": ["in.ipynb"], "absent.sif": ["absent.sif", "in.ipynb"], "no ipykernel": [sif, "in.ipynb"]}
    for words, args in cases.items():
        job = Job(slurm, sbatch(slurm, str(REPOSITORY / WRAPPER), *map(str, args)))
        assert job.wait(300).state == "FAILED"
        assert words in job.tail()


def test_real_apptainer_takes_the_described_line(sif):
    Path("my $data").mkdir()
    Path("my $data/file").write_text("bound\n")
    box = Container(str(sif), (Bind("my $data", "/in put", read_only=True),), ("WORD",), "--nv")
    line = box.line("singularity", "bash", "-c", 'cat "/in put/file"; echo "$WORD" >out; ! touch "/in put/new"')
    env = os.environ | {"PATH": f"{APPTAINER.parent}:{os.defpath}", "COURSE_PROGRAMS": str(optional.folder())}
    done = subprocess.run(["bash", "-c", line], env=env | {"WORD": "passed"}, capture_output=True, text=True)
    assert (done.returncode, done.stdout, Path("out").read_text()) == (0, "bound\n", "passed\n")


@settings(max_examples=25)
@given(st.text("a $'`*;\\é(", min_size=1), st.text("a $'\"`*;\n-"))
def test_both_programs_get_the_same_container_and_text_stays_text(path, word):
    box = Container(f"i{path}", (Bind(path, f"/{path}", read_only=True),), ("HF_TOKEN",), "--nv")
    with DryRun() as dry_run:
        runtimes = FakeRuntimes(dry_run, "apptainer", "docker")
        runtimes.run("\n".join(box.line(program, "python", word) for program in ("apptainer", "docker")))
    one, other = runtimes.named("python")
    binds = [(str(dry_run.work), str(dry_run.work), False), (f"{dry_run.work}/{path}", f"/{path}", True)]
    for start in (one, other):
        assert (start.image, start.binds(), start.args) == (f"i{path}", binds, [word])
    assert (one.values("--nv"), other.values("--gpus"), other.values("-e")) == ([""], ["all"], ["HF_TOKEN"])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Bind("a,b"), "Cannot bind"),
        (lambda: Bind("a", "b"), "must begin with /"),
        (lambda: Container("--privileged"), "not the name of an image"),
        (lambda: Container("a", variables=("HF_TOKEN=hf_secret",)), "name alone"),
        (lambda: Container("a").line("podman"), "no container program"),
        (lambda: containers.set_up("false\nexport LATE=1"), "lines failed"),
        (lambda: image.lay_out(Path()), "exists already"),
    ],
)
def test_bad_input_is_named(make, words):
    with pytest.raises(CourseError, match=words) as raised:
        make()
    assert "hf_secret" not in str(raised.value)


def kernel_of(site, *args):
    """How the site's wrapper would start the notebook's Python."""
    with DryRun() as dry_run:
        FakeRuntimes(dry_run, *containers.PROGRAMS)
        dry_run.program("mkdir", ":")
        dry_run.env["SLURM_JOB_GPUS"] = "2,3"
        (ran := dry_run.run(wrappers.files(site)[WRAPPER], *args)).must_succeed()
        words = ran.calls("course")[-1].args
        runtimes = FakeRuntimes(dry_run, *containers.PROGRAMS)
        runtimes.run(shlex.join(shlex.split(words[words.index("--kernel") + 1])))
        return runtimes.containers()[0]


def test_at_lumi_the_wrapper_takes_the_centres_image_and_no_gpu_flag():
    lumi = sites.load("lumi", "project_465")
    start = kernel_of(lumi, "in.ipynb")
    assert (start.program.name, start.args) == ("singularity", ["python"])
    assert start.image.startswith("/appl/local/laifs/containers/")
    assert {name for name, _ in start.options} == {"--bind"}
    assert str(lumi.folder("scratch")) in [source for source, _, _ in start.binds()]
    assert kernel_of(lumi, "mine.sif", "in.ipynb").image == "mine.sif"


@pytest.mark.parametrize(
    "flag", ["--gpus all", '--gpus "device=$CUDA_VISIBLE_DEVICES"', sites.load("unibo").containers.gpu_flag]
)
def test_with_docker_the_wrapper_takes_only_the_jobs_gpus(flag):
    start = kernel_of(site_with(program="docker", gpu_flag=flag), "torch:2", "in.ipynb")
    assert (start.verb, start.image, start.values("--gpus")) == ("run", "torch:2", ['"device=2,3"'])
    assert ("/tmp", "/tmp", False) in start.binds()
    assert {"COURSE_LIB", "HF_TOKEN"} <= set(start.values("-e"))


@pytest.mark.parametrize(
    ("table", "says", "builds"),
    [
        ({}, "knows of neither", True),
        ({"program": "docker", "gpu_flag": "--gpus all"}, "has Docker instead", True),
        ({"program": "singularity", "can_build": False, "gpu_flag": "--rocm"}, "IMAGE=base\n", False),
        ({"program": "apptainer", "can_build": True, "image": "/sw/torch.sif"}, "IMAGE=/sw/torch.sif\n", True),
    ],
)
def test_the_lesson_follows_the_profile(table, says, builds):
    site, lesson, scope = site_with(**table), find_lesson("03"), {}
    cells = render(lesson, site, solved=True).cells
    assert says in "\n".join(cell.source for cell in cells)
    assert any(" build " in cell.source for cell in cells if cell.cell_type == "code") == builds
    exec("\n".join(cell.source for cell in cells if cell.id.startswith("answer-")), scope)
    for id, exercise in lesson.exercises.items():
        assert evaluate(id, scope[exercise.answer], site).message == ""


def test_checking_a_definition_leaves_the_machine_alone(tmp_path):
    (kept := tmp_path / "kept").write_text("mine")
    post = f'mkdir -p {tmp_path}\necho x >"{kept}"\nrm {kept}\nchmod 0 {sys.executable}.absent'
    verdict = evaluate("03.definition", f"Bootstrap: localimage\nFrom: base.sif\n%post\n{post}", site_with())
    assert "chmod: cannot access" in verdict.message
    assert kept.read_text() == "mine"
