"""`course new`: a workload, with a job script and an environment, that runs without this package."""

import os
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from course import export
from course.assets.catalog import LANGUAGE_MODELS
from course.errors import CourseError
from course.files import write_new
from course.jobscripts import scripts, writer
from course.jobscripts.resources import Resources
from course.sites import Python, Site


@dataclass(frozen=True)
class Workload:
    requirements: tuple[str, ...]
    data: str = ""  # what the job's first argument is
    models: tuple[str, ...] = ()
    trial: str = "--steps 10"


_TABLE = "a CSV, TSV, Excel, Parquet, JSON or JSON Lines file"
_TEXTS = f"plain text with a document on each line, or {_TABLE} with a column `text`"
_READERS = ("pyarrow", "openpyxl")  # of Parquet and Excel
_TORCH = ("torch", "numpy")

WORKLOADS = {
    "loop": Workload(_TORCH),
    "classify": Workload(
        (*_TORCH, "transformers", "pillow", *_READERS),
        f"{_TABLE} with the columns `text` and `label`,\nor a folder with a folder of images for each label",
        ("sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-18"),
    ),
    "finetune": Workload(
        (*_TORCH, "transformers", "safetensors", "peft", *_READERS), _TEXTS, (LANGUAGE_MODELS["small"],), "--size small"
    ),
    "chat": Workload(
        (*_TORCH, "transformers", "jinja2", "peft", *_READERS),
        "a JSON Lines file with a conversation under `messages` on each line, as the top of train.py shows",
        ("HuggingFaceTB/SmolLM2-135M-Instruct",),
    ),
    "elmo": Workload((*_TORCH, *_READERS), _TEXTS, trial="--size small"),
    "sentiment": Workload(
        ("tensorflow", "keras", "matplotlib", *_READERS),
        f"{_TABLE} with the columns `text` and `label`, and two labels",
        trial="--size small",
    ),
}


def create(folder: Path, workload: str, site: Site, qos: str | None = None) -> None:
    """The project outlives the course, so it does not get the QOS of the profile, which is the course's."""
    if workload not in WORKLOADS:
        raise CourseError(f"There is no workload {workload!r} to start from. Choose one of {', '.join(WORKLOADS)}.")
    if os.path.lexists(folder) and (not folder.is_dir() or any(path.name != ".git" for path in folder.iterdir())):
        raise CourseError(f"{folder} is already in use. Give a new or empty folder.")
    python = site.tensorflow if workload == "sentiment" and site.tensorflow else site.python
    name = folder.resolve().name
    files = export.project_files(workload) | {
        "job.sh": _job(scripts.job_name(name), workload, site.model_copy(update={"qos": None}), python, qos),
        "requirements.txt": "".join(f"{_pinned(name, site)}\n" for name in WORKLOADS[workload].requirements),
        "environment.yml": "channels: [conda-forge, nodefaults]\n"
        "dependencies:\n  - python=3.11\n  - pip\n  - pip:\n      - -r requirements.txt\n",
        "README.md": _readme(name, workload, site, python) + _billing(site, qos),
        ".gitignore": "*.out\n.env\n__pycache__/\nenv/\nruns/\n",
    }
    for file, text in files.items():
        write_new(folder / file, text)


def _pinned(name: str, site: Site) -> str:
    """At the version that the course ran with, without a suffix such as +cpu, which depends on the machine."""
    extra = "[and-cuda]" if name == "tensorflow" and site.node.gpu_vendor == "nvidia" else ""
    try:
        return f"{name}{extra}=={metadata.version(name).partition('+')[0]}"
    except metadata.PackageNotFoundError:
        return name + extra


def _job(name: str, workload: str, site: Site, python: Python, qos: str | None) -> str:
    runs = scratch / "runs" if (scratch := site.folder("scratch")) else "runs"
    command, takes_data = python.command() if python.is_own else "env/bin/python", WORKLOADS[workload].data
    data = ' --data "$data"' if takes_data else ""
    request = writer.Request(
        name,
        f'{command} -u train.py{data} --out {scripts.quote(str(runs))} "$@"',
        Resources(qos=qos),
        python=python,
        setup=["export HF_HUB_OFFLINE=1 # compute nodes are often offline"],
        prepare='data=${1:?"Usage: sbatch job.sh DATA [OPTION]..."}\nshift' if takes_data else "",
    )
    if workload != "sentiment":  # the others save a checkpoint when they are warned
        request = replace(request, requeued_by="script", requeues=writer.REQUEUES)
    return writer.write(request, site)


def _billing(site: Site, qos: str | None) -> str:
    notes = ""
    if site.account:
        notes += f"job.sh bills the account `{site.account}`. If that is the course's account, change it to your own.\n"
    if site.qos and not qos:
        notes += (
            f"The course's jobs ask for the QOS `{site.qos}`, which may end with the course, so job.sh does not.\n"
            "If your centre requires a QOS, add a line `#SBATCH --qos=NAME`.\n"
        )
    return notes and f"\n## Billing\n\n{notes}"


def _readme(name: str, workload: str, site: Site, python: Python) -> str:
    tools = "" if python.is_own else "env/bin/"
    if not tools:
        environment = (
            f"On {site.title}, job.sh uses the centre's Python, so there is nothing to install if that has the "
            "packages of requirements.txt.\nElsewhere, use that file with pip or environment.yml with conda.\n"
        )
    else:
        environment = (
            "Make the environment once, on a login node, with Python 3.11 or newer. It takes several GB and many "
            "files,\nso keep this folder out of a small home.\n\n```bash\n"
            "python3 -m venv env && env/bin/pip install -r requirements.txt\n"
            "conda env create --prefix ./env --file environment.yml   # or this\n```\n\n"
            "pip's default builds are for recent NVIDIA GPUs. For a V100, an older GPU or AMD's, first install the "
            "build\nthat the framework's own guide names.\n"
        )
    about = WORKLOADS[workload]
    run = (
        "Change `make_model`, `make_data` and `loss_of` in train.py. Until you do, it trains on made-up points.\n"
        "Submit from this folder. Options after job.sh go to train.py, whose `--help` lists them.\n\n"
        f"```bash\nsbatch job.sh {about.trial}   # a short trial\nsbatch job.sh\n```\n\n"
    )
    if about.data:
        run = (
            f"DATA is {about.data}.\nSubmit from this folder. Options after DATA go to train.py, whose "
            f"`--help` lists them.\n\n```bash\nsbatch job.sh DATA {about.trial:<14} # a short trial\n"
            f"sbatch job.sh DATA {'':<14} # all of the data\n```\n\n"
        )
    if about.models:
        files = "--include '*.json' --include '*.txt' --include model.safetensors"
        commands = "".join(f"{tools}hf download {model} {files}\n" for model in about.models)
        run = f"Jobs run offline, so download the model first, on a login node:\n\n```bash\n{commands}```\n\n{run}"
    return (
        f"# {name}\n\ntrain.py is the `{workload}` workload of gpucourse, and support/ is what it imports. Both are "
        f"yours to change,\nunder the MIT licence. job.sh runs it on one GPU of {site.title}.\n\n"
        f"## Set up\n\n{environment}\n## Run\n\n{run}"
        "The log is named after the job, and says which folder has the model and the record of the run.\n"
    )
