import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from course import lint, project, sites
from course.authoring import arguments, models
from course.errors import CourseError
from course.slurm.job import Job
from course.slurm.script import parse
from course.slurm.submission import sbatch
from tests.launch import centre
from tests.support import course


@pytest.mark.slow
def test_a_new_project_trains_as_a_job_where_the_course_is_not_installed(slurm, tmp_path):
    folder, other = tmp_path / "my project", tmp_path / "my texts"
    assert (course("new", folder).returncode, course("new", other, "--workload=Finetune").returncode) == (0, 0)
    python = centre.environment(folder / "env", sysconfig.get_path("purelib")) / "bin/python"
    (other / "env").symlink_to(folder / "env")
    if not Path(sysconfig.get_path("purelib"), "course").exists():  # else it is borrowed too, and the job still says
        assert subprocess.run([python, "-E", "-c", "import course"], capture_output=True).returncode
    for part in (models.language_model(), models.tokenizer()):
        part.save_pretrained(other / "tiny")
    (other / "my texts.txt").write_text("".join("a very good film " * n + "\n" for n in range(5, 45)))
    slurm.env.pop("PYTHONPATH", None)
    options = ("my texts.txt", "--model=tiny", "--length=16", "--steps=3", "--gpu-memory=1GB")
    for place, words, model in ((folder, (), "loop-{}/model/weights.pt"), (other, options, "finetune-{}/model")):
        (place / "course.py").write_text("raise SystemExit('the project imported the course')")
        job = Job(slurm, sbatch(slurm, "job.sh", *words, cwd=place))
        assert job.wait(600).state == "COMPLETED", job.tail()
        assert (place / "runs" / model.format(job.id)).exists()


@pytest.mark.parametrize("workload", project.WORKLOADS)
def test_a_project_is_four_files_at_most_and_has_or_requires_all_that_it_imports(workload):
    project.create(Path(), workload, sites.load("practice"))
    required = set(re.findall(r"(?m)^\w+", Path("requirements.txt").read_text().replace("pillow", "PIL")))
    sources = list(Path().rglob("*.py"))
    assert len(sources) <= 4
    for source in sources:
        assert len(source.read_text().splitlines()) <= 300
        for name in re.findall(r"(?m)^ *(?:from|import) ([\w.]+)(?: import |$| as )", source.read_text()):
            own = Path(name.replace(".", "/"))
            assert name.partition(".")[0] in {*sys.stdlib_module_names, *required} or (
                own.is_dir() or own.with_suffix(".py").exists()
            ), f"{source} imports {name}"
    assert all(f'"{model}"' in Path("train.py").read_text() for model in project.WORKLOADS[workload].models)
    trial = [*project.WORKLOADS[workload].trial.split(), "--data=a"]
    assert arguments.parser_of(f"course.workloads.{workload}")(trial).data == Path("a")


def test_a_project_has_the_qos_that_is_given_and_not_the_courses():
    site = sites.load("practice").model_copy(update={"qos": "class", "qos_minutes": {"class": 5}})
    project.create(Path("a"), "loop", site)
    project.create(Path("b"), "loop", site, "normal")
    first, second = (parse(Path(name, "job.sh").read_text()) for name in "ab")
    assert (first.value("qos"), first.number("time"), second.value("qos")) == (None, 60, "normal")
    assert "QOS `class`" in Path("a/README.md").read_text()


def test_its_job_script_suits_each_site(site):
    project.create(Path("p"), "finetune", site)
    os.chdir("p")
    script = Path("job.sh").read_text()
    assert [found.message for found in lint.lint(script, site) if found.severity == "error"] == []
    assert all(line in script for line in site.python.setup)


def test_a_folder_that_is_in_use_is_left_alone():
    Path("train.py").write_text("mine")
    with pytest.raises(CourseError, match="already in use"):
        project.create(Path(), "finetune", sites.load("practice"))
    assert list(Path().iterdir()) == [Path("train.py")]
