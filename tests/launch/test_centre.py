"""One install for a class, from the instructor's first command to a participant's trained model.

As root, the participant is `nobody`. For any other developer, instructor and participant are one user with two homes.
The test is weaker then: the install is read-only by its modes, but nothing proves that another user can read it.
"""

import json
import os
import pwd
import re
import secrets
import shutil
import socket
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest

from course.lessons import rehearse
from course.lessons.render import render
from course.workloads.saved import SavedRun
from course.workspace import Workspace
from tests.launch import centre
from tests.launch.centre import PLAIN, Lab, Person
from tests.lessons.rendered import find_lesson
from tests.support import eventually

PREFIX = "/node/node1/portal"

# As a portal starts it: with Slurm's variables and packages of its own, and with nothing that a login gives.
PORTAL_JOB = """#!/bin/bash
#SBATCH --job-name=portal --output=portal.out --time=60 --mem=12G --cpus-per-task=2
unset -f module ml
unset BASH_ENV MODULEPATH LOADEDMODULES _LMFILES_ ${{!LMOD_@}} ${{!__LMOD_@}} ${{!_ModuleTable@}}
export PATH={portal}/bin:/usr/bin:/bin PYTHONPATH={portal}/modules JUPYTERLAB_DIR={lab} JUPYTER_TOKEN_FILE=$HOME/token
exec python -m jupyterlab --no-browser --ip=127.0.0.1 --port={port} --port-retries=0 --ServerApp.base_url={prefix}
"""


@pytest.fixture
def root():
    with centre.open_folder() as folder:
        yield folder


@pytest.fixture
def libraries(root):
    return centre.reachable(sysconfig.get_path("purelib"), root / "libraries")


@pytest.fixture
def programs(root, libraries):
    return centre.install(root / "project/gpucourse", libraries)


@pytest.fixture
def participant(root, programs, packages):
    """Logged in to a cluster that the course takes for a stranger's. It is private, so this user starts it."""
    account = pwd.getpwnam("nobody") if centre.IS_ROOT else None
    name = (account or pwd.getpwuid(os.getuid())).pw_name
    person = Person(PLAIN | {"HOME": str(root / "home"), "USER": name, "HF_ENDPOINT": "http://127.0.0.1:1"}, account)
    shutil.copytree(packages, root / "slurm/practice/packages", symlinks=True)
    for folder in ("home", "slurm", f"scratch/{name}"):
        person.owns(root / folder)
    cluster = f"COURSE_HOME={root}/slurm {programs}/course cluster"
    before = dict(person.env)
    try:
        login = person.run(f'{cluster} up --account class_7 >&2; eval "$({cluster} env)"; env -0').stdout
        person.env = dict(entry.split("=", 1) for entry in login.split("\0") if entry)
        # Under another path, the course does not know these programs for its own.
        (root / "bin").symlink_to(f"{person.env['COURSE_PRACTICE']}/bin")
        person.env["PATH"] = f"{root}/bin:{PLAIN['PATH']}"
        yield person
    finally:
        Person(before, account).run(f"{cluster} down")
        shutil.rmtree(person.env.get("COURSE_PRACTICE", root / "slurm"), ignore_errors=True)


def shared(root, programs, draft, store, hub):
    """The instructor's part of docs/new-site.md."""
    profile = re.sub(r"(?m)^name = .*$", 'name = "stranger"\nsize = "small"', draft, count=1)
    profile = re.sub(r"(?ms)^\[storage\]$.*?(?=^\[|\Z)", "", profile)
    (root / "project/site.toml").write_text(f'{profile}\n[storage]\nscratch = "{root}/scratch/{{user}}/gpucourse"\n')
    centre.offer_downloads(root / "project/cache", store, hub)
    (root / "instructor").mkdir()
    instructor = Person(PLAIN | {"HOME": str(root / "instructor"), "HF_ENDPOINT": os.environ["HF_ENDPOINT"]})
    project = root / "project"
    done = instructor.run(
        f"{programs}/course share {project} --site {project}/site.toml --account class_7 --solutions 01,05", check=False
    )
    # A developer's own Python may be in a private home, which `share` rightly reports.
    lacking = re.findall(r"(?m)^missing (\w+)", done.stdout)
    assert lacking == [] or (lacking == ["install"] and not centre.IS_ROOT), done.stdout
    assert done.returncode == len(lacking), done.stderr
    subprocess.run(["chmod", "-R", "a-w", project], check=True)
    return "\n".join(line for line in done.stdout.splitlines() if re.match(r" {4}\w", line))


def portal(root, libraries, participant):
    folder = centre.environment(root / "portal", libraries)
    (folder / "modules").mkdir()
    (folder / "modules/torch.py").write_text("raise ImportError('this is the portal\\'s torch')")
    lab = centre.reachable(Path(sys.prefix, "share/jupyter/lab"), root / "lab")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex(16)
    (root / "home/token").touch(0o600)
    (root / "home/token").write_text(token)
    (root / "home/portal.sh").write_text(PORTAL_JOB.format(portal=folder, lab=lab, port=port, prefix=PREFIX))
    participant.owns(root / "home")
    job, lab = participant.run("sbatch --parsable portal.sh").stdout.strip(), Lab(port, PREFIX, token)

    def answers():
        with suppress(OSError):
            return lab.ask("status")
        assert participant.run(f"squeue --noheader --jobs={job}").stdout, (root / "home/portal.out").read_text()

    eventually(answers, 300)
    return lab


def solved(lesson, site):
    notebook = render(lesson, site, solved=True)
    rehearse._make_shell_lines_strict(notebook)
    return {cell.id: cell.source for cell in notebook.cells if cell.cell_type == "code"}


@pytest.mark.slow
@pytest.mark.lesson
@pytest.mark.timeout(2400)
def test_a_second_user_takes_lessons_in_the_centres_jupyterlab(root, libraries, programs, participant, store, hub):
    draft = participant.run(f"{programs}/course site detect").stdout
    instructions = shared(root, programs, draft, store, hub)
    for folder in ("gpucourse/course", "cache/hub", "cache/imdb"):
        assert participant.run(f"touch {root}/project/{folder}/mine", check=False).returncode

    participant.run(instructions)
    workspace = Workspace.open(root / "home/gpucourse")
    assert (workspace.site.name, workspace.site.account) == ("stranger", "class_7")
    lab = portal(root, libraries, participant)

    shown = {}
    for lesson in map(find_lesson, ("01", "05")):
        outputs = lab.run(f"gpucourse/exercises/{lesson.name}.ipynb", solved(lesson, workspace.site))
        assert "widget-view" not in json.dumps(outputs)
        shown[lesson.number] = {id: "".join(part["text/plain"] for part in parts) for id, parts in outputs.items()}
        verdicts = {result["exercise"]: result["status"] for result in workspace.results()}
        assert [verdicts.get(id) for id in lesson.exercises] == ["passed"] * len(lesson.exercises)
    assert re.search(r"COMPLETED(?s:.*)Hello from node\d", shown["01"]["submit-hello"])

    (folder,) = root.glob("scratch/*/gpucourse/runs/finetune-*")
    metrics = SavedRun(folder).record["metrics"]
    assert metrics["eval_loss_after"] < metrics["eval_loss_before"]
    assert f"{metrics['eval_loss_after']:.3f}" in shown["05"]["results"]
    assert folder.stat().st_uid == (root / "home").stat().st_uid != 0
    home = list((root / "home").rglob("*"))
    assert sum(path.lstat().st_blocks * 512 for path in home) < 20e6
    assert len(home) < 1000

    cells = {"who": "import course, os; print(os.environ['SLURM_JOB_NAME'])", "modules": "!module avail 2>&1 | cat"}
    outputs = lab.run("gpucourse/exercises/00_start.ipynb", cells | {"progress": "course.progress()"})
    for id, words in {"who": "portal", "modules": "wordcount", "progress": "done"}.items():
        assert words in json.dumps(outputs[id])
