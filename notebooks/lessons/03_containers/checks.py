"""Lesson 03: containers. Answers run against stand-ins, so they are judged with or without Apptainer."""

import itertools
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from course.authoring import DryRun, JobScript, Site, Untouched, Wrong, choices, definitions, exercise, short, text
from course.authoring.containers import WHEEL, FakeRuntimes, Start, must_suit_pip, runtime_of

_IMAGE = "/images/the-lessons.sif"
_REVIEWS = "/data/reviews.txt"
_COUNT = "# count.py"
_TOKEN = "hf_madeUpForThisCheck"
_FOLDER = "03_containers"
_VENV_OPTIONS = "--system-site-packages --symlinks --copies --clear --upgrade-deps --without-pip --prompt"


def _in_dry_run(answer: Any, dry_run: DryRun) -> str:
    """An answer may name the lesson's folder by its full path. In the check, the dry run's folder takes its place."""
    here, work = Path.cwd(), str(dry_run.work)

    def moved(found: re.Match[str]) -> str:
        named = Path(os.path.expandvars(re.sub("^~/", "$HOME/", found[0]))).resolve()
        # Marking runs in another folder, and cannot know where the participant's workspace was.
        return work if here.name != _FOLDER or named == here else found[0]

    code = text(answer, "your answer")
    if len(here.parts) > 2:
        code = re.sub(rf"{re.escape(str(here))}(?![\w.-])", lambda _: work, code)
    return re.sub(rf"""(?:(?<=[\s=]["'])/[^"'\n:]*|[~$/][^\s"'=:,]*)/work/{_FOLDER}\b""", moved, code)


def _lesson_folder(dry_run: DryRun, site: Site) -> FakeRuntimes:
    (dry_run.work / "data").mkdir()
    for name in ("data/reviews.txt", "count.py", WHEEL):
        (dry_run.work / name).write_text(f"# {name}")
    dry_run.env["IMAGE"] = _IMAGE
    return FakeRuntimes(dry_run, *{runtime_of(site).program, "singularity"})  # Apptainer answers to both names


def _own_image(site: Site) -> str:
    return "base" if runtime_of(site).can_build is False else "base.sif"


def _shown(path: str, dry_run: DryRun) -> str:
    return path.replace(str(dry_run.work), "$PWD").replace(str(dry_run.home), "$HOME")


def _must_exec(runtimes: FakeRuntimes, site: Site, image: str = _IMAGE) -> None:
    """Every container must be of the lesson's image, be able to start, and run a command."""
    runtime, dry_run = runtime_of(site), runtimes.dry_run
    if not runtimes.containers():
        raise Wrong(f"Your commands started no container with {runtime.program}. {runtimes.ran.complaint}".strip())
    if runtimes.ran.calls("sudo"):
        raise Wrong(f"You cannot use sudo on a cluster, and {runtime.program} does not need it.")
    # Some centres' images have a runscript that runs its arguments.
    verbs = ("exec", "run") if runtime.image and " run " in (site.python.launcher or "") else ("exec",)
    same = {image} if runtime.image else {image, _own_image(site)}
    for container in runtimes.containers():
        # A shell that reads its commands from a file or a pipe is as good as exec.
        fed = any(start.line == container.line for start in runtimes.named("python", "python3", "pip", "pip3", "wc"))
        if container.verb == "shell" and not fed:
            raise Wrong(
                "`shell` waits for you to type commands. It does not run a command that follows the image, and the "
                "next lines of a script run on the host. Which subcommand runs a command of your choice?"
            )
        if container.verb not in (*verbs, "shell"):
            does = "starts the image's own program" if container.verb == "run" else "does not run a command"
            raise Wrong(f"`{container.verb}` {does}. Which subcommand runs a command of your choice?")
        if container.path(container.image) not in map(container.path, same):
            raise Wrong(
                f"{container.program.name} read {_shown(container.image, dry_run)!r} as the image, because that is the "
                'first word that is not an option. The image should be "$IMAGE", in double quotes.'
            )
        if container.values("--writable", "--overlay"):
            raise Wrong("The image is read-only and there is no overlay file, so leave out --writable and --overlay.")


def _sources_must_exist(runtimes: FakeRuntimes) -> None:
    """Only in the lesson's folder: the check cannot know which other folders the cluster has."""
    for container in runtimes.containers():
        for source, target, _ in container.binds():
            if (path := container.path(source)).is_relative_to(runtimes.dry_run.work) and not path.exists():
                shown = _shown(source, runtimes.dry_run)
                raise Wrong(f"The container would not start, because the host has no {shown!r} to bind.")
            if not target.startswith("/") and target != source:
                raise Wrong(
                    f"The container would not start. A bind's path in the container, {target!r}, needs a / first."
                )


def _must_see_the_folder(runtimes: FakeRuntimes, needed: str) -> None:
    work = runtimes.dry_run.work
    for container in runtimes.containers():
        homes = [home.partition(":")[0] for home in container.values("--home")]
        binds = [bind for bind in container.binds() if work.is_relative_to(container.path(bind[0]))]
        named = any(target in word for _, target, _ in binds for word in container.args)
        reaches = (binds and (named or container.values("--pwd", "--cwd"))) or work in map(container.path, homes)
        if (options := [x for x in ("--contain", "--containall", "--compat") if container.values(x)]) and not reaches:
            raise Wrong(
                f"With {options[0]}, the container starts in an empty folder, so it has {needed}. "
                "Leave that option out, so that the current folder is bound."
            )


def _the_start(runtimes: FakeRuntimes, *names: str) -> Start:
    starts = runtimes.named(*names)
    if not starts:
        raise Wrong(f"Your commands never started {names[0]}. {runtimes.ran.complaint}".strip())
    # A script may also start it for another purpose, such as printing its version.
    start = next((start for start in starts if any(word.endswith(".py") for word in start.args)), starts[-1])
    if start.verb is None:
        raise Wrong(f"{names[0]} ran on the host. Only the command that follows the image runs in the container.")
    runtimes.ran.must_succeed()
    return start


def _script_and_arguments(python: Start) -> list[str]:
    return list(itertools.dropwhile(lambda word: re.fullmatch("-[uBsEIO]+", word), python.args))


def _must_bind_data(start: Start, runtimes: FakeRuntimes) -> None:
    data, binds = runtimes.dry_run.work / "data", start.binds()
    there = [bind for bind in binds if PurePosixPath(bind[1]) == PurePosixPath("/data")]
    if not there:
        why = ""
        if any(source.rstrip("/") == "/data" and target != source for source, target, _ in binds):
            why = " The host's path comes first, and the container's path comes second."
        elif targets := [target for source, target, _ in binds if start.path(source).is_relative_to(data)]:
            why = f" Your bind's path in the container is {_shown(targets[0], runtimes.dry_run)!r}."
        raise Wrong(f"Nothing is bound at /data, where the container should see your folder data.{why}")
    source, _, read_only = there[0]
    if start.path(source) != data:
        raise Wrong(
            f"/data would show the host's {_shown(source, runtimes.dry_run)}. "
            "The reviews are in the folder data, which is in the current folder."
        )
    if not read_only:
        raise Wrong("The folder is bound, but the container could change or delete your reviews. Make it read-only.")


@exercise(
    "Look at the picture, and at what the two cells above printed inside and outside.",
    "An image holds only files, such as programs and libraries. The kernel and the hardware belong to the host.",
)
def comes_from(answer: Any, site: Site) -> None:
    right = {
        "the version of Python": ("image", "Python is a program in /usr. Which /usr does the container see?"),
        "the Linux kernel": ("host", "Compare what `uname -r` printed inside and outside."),
        "the GPU's driver": ("host", "A driver is part of the kernel, and has to match the node's hardware."),
        "PyTorch's CUDA or ROCm libraries": ("image", "They are ordinary files, installed along with PyTorch."),
        "your user id, and what it may read": ("host", "Compare what `id -u` printed inside and outside."),
        "the value of SLURM_JOB_ID": ("host", "The image was built before the job. Did GREETING reach the container?"),
    }
    choices(answer, ("image", "host"), right)


@exercise(
    "The order is: the program, its subcommand, options, the image, and then the command.",
    "A bind has up to three fields, separated by colons: the path on the host, the path in the container, and a mode.",
)
def bind_command(answer: Any, site: Site) -> None:
    with DryRun() as dry_run:
        (runtimes := _lesson_folder(dry_run, site)).run(_in_dry_run(answer, dry_run))
        _must_exec(runtimes, site)
        _must_bind_data(count := _the_start(runtimes, "wc"), runtimes)
        _sources_must_exist(runtimes)
        if sorted(count.args) not in (["-w", _REVIEWS], ["--words", _REVIEWS]):
            raise Wrong(
                f"wc got {short(count.args)}. It should get -w and {_REVIEWS}, the file's path in the container."
            )


def _value(option: str, words: list[str]) -> str:
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return next((value for name, value in itertools.pairwise(words) if name == option), "")


def _must_install_into(extra: Path, install: Start) -> None:
    if install.verb is None:
        raise Wrong("pip ran on the host, but the environment works only in the container. Run pip there too.")
    must_suit_pip(install.args[install.args.index("install") :], extra.parent)
    python, prefix = (_value(option, install.args) for option in ("--python", "--prefix"))
    chosen = install.path(python or prefix) if python or prefix else install.program
    if not chosen.is_relative_to(extra):
        raise Wrong(
            "That is the image's own pip. It cannot write to the image, so it would install into ~/.local. Use the pip "
            "in extra/bin. Activating the environment on the host, or in another container, has no effect on this one."
        )
    for option in ("--user", "--target", "-t", "--root", "--dry-run"):
        if option in (word.partition("=")[0] for word in install.args):
            raise Wrong(
                f"With {option}, pip would not install the package into the environment. Leave that option out."
            )
    wheel, links = extra.parent / WHEEL, _value("-f", install.args) or _value("--find-links", install.args)
    by_name = links and install.path(links) in (wheel, wheel.parent)
    by_name = by_name and any(re.fullmatch(r"reviewkit(==1\.0)?", word) for word in install.args)
    if not by_name and wheel not in map(install.path, install.args):
        raise Wrong(f"pip would not find the package. Give it the file {WHEEL}, which is in the current folder.")


@exercise(
    "You need two commands, and each starts a container. One makes the environment, and one installs into it.",
    "Without an option, venv makes an environment that does not see the packages of the image.",
    "You do not need to activate the environment. Run its own pip, by its path.",
    points=2,
)
def add_package(answer: Any, site: Site) -> None:
    with DryRun() as dry_run:
        (runtimes := _lesson_folder(dry_run, site)).run(_in_dry_run(answer, dry_run))
        extra, pythons = dry_run.work / "extra", runtimes.named("python", "python3")
        made = next((start for start in reversed(pythons) if start.args[:2] == ["-m", "venv"]), None)
        if made and made.verb is None and not any(each.verb == "shell" for each in runtimes.containers()):
            raise Wrong(
                "The host's Python made the environment, so it would not work with the image. Make it in the container."
            )
        _must_exec(runtimes, site)
        _sources_must_exist(runtimes)
        _must_see_the_folder(runtimes, "no wheel, and the environment is lost when the container ends")
        if not made or not made.verb or extra not in map(made.path, made.args) or not extra.is_dir():
            raise Wrong(
                f"Your commands made no environment named extra in the current folder. {runtimes.ran.complaint}".strip()
            )
        options = [word.partition("=")[0] for word in made.args[2:] if word.startswith("-")]
        for option in options:  # venv accepts the beginning of an option's name
            if not any(known.startswith(option) for known in _VENV_OPTIONS.split()):
                raise Wrong(f"venv has no option {option}. Check its spelling.")
        if not any(option.startswith("--sys") for option in options):
            raise Wrong(
                "The environment hides the image's own packages, so you could not import the image's PyTorch. "
                "The text names an option of venv that prevents this."
            )
        pips = runtimes.named("pip", "pip3") + [start for start in pythons if start.args[:2] == ["-m", "pip"]]
        installs = [start for start in pips if "install" in start.args and "reviewkit" in " ".join(start.args)]
        if not installs:
            raise Wrong(
                f"The environment is right, but pip never installed reviewkit. {runtimes.ran.complaint}".strip()
            )
        for install in installs:
            _must_install_into(extra, install)
        runtimes.ran.must_succeed()


@exercise(
    "Start from your bind command. Change the program at its end, and add this centre's GPU option if it has one.",
    "The image's own `python` has no reviewkit. Which Python did you install it for?",
    points=2,
)
def container_script(answer: Any, site: Site) -> None:
    runtime = runtime_of(site)
    with JobScript(answer, site, most_minutes=10, one_gpu=True) as job:
        runtimes = _lesson_folder(job, site)
        job.source = _in_dry_run(answer, job)
        del job.env["IMAGE"]  # a job may be submitted from any shell
        named = "\n".join([*runtime.setup, f"echo; echo {runtime.image or _own_image(site)}"])
        image = job.run(named).stdout.splitlines()[-1]
        for name in ("python", "python3"):
            (job.work / "extra/bin").mkdir(parents=True, exist_ok=True)
            (job.work / "extra/bin" / name).symlink_to(job.root / "bin/python")
        (job.work / "extra/bin/activate").write_text(f'export PATH="{job.work}/extra/bin:$PATH"\n')
        runtimes.run(answer)
        if not runtimes.ran.stderr and not runtimes.starts:
            raise Untouched("The script does not start anything yet.")
        _must_exec(runtimes, site, image)
        python = _the_start(runtimes, "python", "python3")
        for line in runtime.setup:
            if line.startswith("module load") and not set(runtimes.ran.modules) >= set(line.split()[2:]):
                raise Wrong(f"The script has lost `{line}`, so it works only if you run that line before sbatch.")
        if python.program.parent != job.work / "extra/bin":
            raise Wrong(
                "That is the image's own Python, which has no reviewkit. Use the Python in your environment, extra. "
                "Activating the environment on the host has no effect in the container."
            )
        words = _script_and_arguments(python)
        if len(words) != 2 or python.path(words[0]) != job.work / "count.py" or words[1] != _REVIEWS:
            raise Wrong(f"Python got {short(python.args)}, and should get count.py and then {_REVIEWS}.")
        _must_bind_data(python, runtimes)
        _sources_must_exist(runtimes)
        _must_see_the_folder(runtimes, "neither count.py nor extra")
        flags = {name for name, _ in python.options} & {"--nv", "--nvccli", "--rocm"}
        wanted = set((runtime.gpu_flag or "").split())
        if flags - wanted:
            raise Wrong(f"{min(flags - wanted)} is not how containers get their GPU at this centre. See the text.")
        if wanted and not wanted & {name for name, _ in python.options}:
            raise Wrong(
                "The job has a GPU, but the container would have no driver for it, and would compute on the CPU."
            )


@exercise(
    "Follow the example: two header lines, and then %files, %post, %environment and %runscript.",
    "%post runs inside the image, so it can install only a file that %files has put there. /opt is a good place.",
    'In %runscript, name the program by its path in the image, and give it the arguments with "$@".',
    points=3,
)
def definition(answer: Any, site: Site) -> None:
    hidden = "The host's folders hide the image's /tmp during a build, and its /tmp and home folders during a run."
    with DryRun() as dry_run:
        header, sections = definitions.parse(_in_dry_run(text(answer, "a definition file"), dry_run))
        base = os.path.normpath(dry_run.work / header.get("from", ""))
        if header.get("bootstrap") != "localimage" or base != str(dry_run.work / "base.sif"):
            raise Wrong(
                f"Bootstrap is {short(header.get('bootstrap', ''))} and From is {short(header.get('from', ''))}. "
                "Start from the file base.sif in the current folder, with no registry. See the table's first row."
            )
        (dry_run.work / "count.py").write_text(_COUNT)
        (dry_run.work / WHEEL).write_text("a wheel")
        (dry_run.work / "data").mkdir()
        (dry_run.work / "data/reviews.txt").touch()
        image = definitions.Image(dry_run)
        image.copy(sections.get("files", ""))
        if (built := image.post(sections.get("post", ""))).status:
            why = hidden if "/tmp" in answer else ""
            raise Wrong(f"%post would fail. It sees only what is in the image. {why} {built.complaint}")
        if not built.calls("installed"):
            raise Wrong("The build never installs reviewkit. Which section runs once, while the image can be written?")
        for pip in built.calls("pip", "pip3"):
            must_suit_pip(pip.args, dry_run.root)
        if "runscript" not in sections:
            raise Wrong("There is no %runscript section, so `run` has no command to start.")
        ran = image.run(sections, "my reviews.txt")
        if ran.status:
            why = hidden if re.search("/(tmp|home|root)", answer) else ""
            raise Wrong(f"`run` would fail. The check runs it in a folder that has no count.py. {why} {ran.complaint}")
        runs = ran.calls("ran")
        if len(runs) != 1 or runs[0].args[0] != _COUNT:
            raise Wrong("`run` should start count.py with Python, once, and does not. Which section says what it does?")
    top, args = runs[0].env.get("TOP"), runs[0].args[1:]
    if args != ["my reviews.txt"]:
        raise Wrong(
            f"After `run IMAGE 'my reviews.txt'`, count.py got {args}. "
            'Give it the arguments of `run`, each in one piece: "$@" does that, with its double quotes.'
        )
    if runs[0].folder.name != "elsewhere":
        raise Wrong("%runscript changes to another folder, so count.py would not find FILE in the user's folder.")
    if top != "5":
        raise Wrong(
            f"count.py found TOP to be {repr(top) if top else 'unset'}, and it should be 5. "
            "Export it, with no spaces around the = sign, in the section that is read at every start."
        )


def _must_have_all_gpus(container: Start) -> None:
    asked = container.values("--gpus")
    by_runtime = "nvidia" in container.values("--runtime") and "NVIDIA_VISIBLE_DEVICES=all" in container.values("--env")
    if by_runtime or "nvidia.com/gpu=all" in container.values("--device"):
        return
    if not asked:
        raise Wrong("The container would have no GPU. See the table's row for NVIDIA GPUs.")
    if not any(re.search(r'(^|,)"?((count=)?(all|-1)|device=all)"?(,|$)', value) for value in asked):
        raise Wrong(
            f"--gpus {asked[0]} selects a certain number of GPUs, or certain GPUs. The task asks for all of them."
        )


@exercise(
    "Use the table, one row after another. All options go between `run` and the image.",
    "Docker needs a path for the host's folder, and not only a name. Begin the path with $PWD.",
    "With a name and no value, -e takes the value from your environment.",
    points=2,
)
def docker_command(answer: Any, site: Site) -> None:
    with DryRun() as dry_run:
        dry_run.env["HF_TOKEN"] = _TOKEN
        (dry_run.work / "data").mkdir()
        (runtimes := FakeRuntimes(dry_run, "docker")).run(_in_dry_run(answer, dry_run))
        if not (started := runtimes.containers()):
            raise Wrong(f"Your command never started docker. {runtimes.ran.complaint}".strip())
        container = started[0]
        if container.verb != "run":
            raise Wrong(f"`docker {container.verb}` starts no new container. Its subcommands differ from Apptainer's.")
        if any(_TOKEN in word for call in runtimes.ran.all_calls for word in call.args):
            raise Wrong(
                "The token's value is on the command line, where every user of the machine can read it with ps."
            )
        if container.image != "trainer:1.0":
            raise Wrong(
                f"Docker read {_shown(container.image, dry_run)!r} as the image, because that is the first word that "
                "is not an option. The image should be trainer:1.0."
            )
        pythons = [start for start in runtimes.named("python", "python3") if start.verb]
        if [_script_and_arguments(python) for python in pythons] != [["/opt/train.py"]]:
            raise Wrong(
                "The container should run `python /opt/train.py`, and does not. "
                f"After the image, Docker got {short(container.args)}. {runtimes.ran.complaint}".strip()
            )
        _must_have_all_gpus(container)
        if names := [source for source, _, _ in container.binds() if source and not source.startswith(("/", "."))]:
            raise Wrong(
                f"Docker does not read {names[0]!r} as a folder of the host. With -v, it would make a new, empty "
                "volume of that name. Give it an absolute path."
            )
        _must_bind_data(container, runtimes)
        if pythons[0].env.get("HF_TOKEN") != _TOKEN:
            why = "Docker passes in only the variables that you name. Give the name alone, with no $ and no value."
            if runtimes.ran.calls("sudo") and "HF_TOKEN" not in container.env:
                why = "sudo removes your variables, unless you give it the option -E."
            raise Wrong(f"The container would not get your HF_TOKEN. {why}")
        if not container.values("--rm"):
            raise Wrong("Each run would leave a stopped container on the disk. Add the option that removes it.")
        runtimes.ran.must_succeed()
