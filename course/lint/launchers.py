"""Rules for how programs are started: srun, torchrun and containers, against what the job asked for."""

import re
from collections.abc import Iterator

from course.lint.bash import Command, option
from course.lint.findings import Finding, error_if, found
from course.lint.job import Job
from course.slurm import options

_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_MULTI_NODE_LAUNCHERS = re.compile(
    r"srun|mpi(?:run|exec)|ibrun|ssh|pdsh|horovodrun|deepspeed|\bray\b|parallel|dask|NODELIST"
)
_GPU_FLAGS = {"--nv", "--nvccli", "--rocm"}
# AMD's devices are in /dev, which a container sees anyway, and some sites bind the GPUs in a module or for all.
_GPUS_BOUND = re.compile(
    r"(?i)(?:APPTAINER|SINGULARITY)_(?:NV|ROCM)|rocm|ROCR_|MIOPEN|/dev/kfd|lumi|alvis|-bindings|mi[23]\d0|\b(?:small|standard|dev)-g\b"
)


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,9}", text) else None


def _srun_options(command: Command) -> list[str] | None:
    """The words between srun and its program, or None if there is no srun."""
    if (start := command.position("srun")) is None:
        return None
    words: list[str] = []
    for word in command.argv[start + 1 :]:
        a_value = (
            words and re.fullmatch(r"-[A-Za-z]|--[\w-]+", words[-1]) and not re.match(r"python|torchrun|bash", word)
        )
        if not (word.startswith(("-", "$")) or a_value):
            break
        words.append(word)
    return words


def steps(job: Job) -> Iterator[Finding]:
    for command in job.commands:
        if (step := _srun_options(command)) is not None:
            yield from _step(job, command, step)
    if not job.understood:
        return
    python = next((command for command in job.commands if command.is_python), None)
    has_launcher = any(_MULTI_NODE_LAUNCHERS.search(" ".join([*c.argv, *c.assigns.values()])) for c in job.commands)
    calls_script = any(command.name in ("bash", "sh") or command.name.endswith(".sh") for command in job.commands)
    if python and not (has_launcher or calls_script) and python.position(*_TORCHRUN) is None:
        if (job.nodes or 1) > 1:
            message = f"The job has {job.nodes} nodes, and without srun its commands run only on the first node."
            yield found("warning", "idle-nodes", python.line, message, "Start it with srun, or ask for one node.")
        elif job.asked.tasks > 1:
            message = f"The job has {job.asked.tasks} tasks, and without srun it runs one copy of the program."
            yield found("note", "idle-nodes", python.line, message, "For one program's cores, use --cpus-per-task.")


def _step(job: Job, command: Command, step: list[str]) -> Iterator[Finding]:
    for name in (word[2:].partition("=")[0] for word in step[:50] if word.startswith("--")):
        if meant := options.meant_for_srun(name):
            message = f"srun has no option --{name[:60]}."
            yield found("warning", "unknown-option", command.line, message, f"Did you mean --{meant}?")
    if not job.understood:
        return
    script, asked = job.script, job.asked
    gpus = option(step, "--gpus-per-node") or (option(step, "--gres") or "").partition("gpu:")[2]
    # A job with whole nodes has more cores and GPUs than it asked for.
    shared = not (script.find("exclusive") or script.find("overcommit") or {"-O", "--overcommit"} & set(step))
    for what, wanted, held in (
        ("nodes", option(step, "-N", "--nodes"), script.find("nodes") and job.nodes),
        ("tasks", option(step, "-n", "--ntasks"), shared and script.find("ntasks") and asked.cores * asked.nodes),
        ("GPUs a node", gpus.rpartition(":")[2], shared and job.nodes and asked.gpus),
    ):
        if held and (_number(wanted) or 0) > held:
            message = f"srun asks for {wanted} {what}, and the job has only {held}."
            yield found("warning", "step-too-large", command.line, message, "Set this number only in the directives.")
    if not step and asked.tasks > asked.gpus == 1 and re.fullmatch(r"python[\d.]*", "".join(command.argv[1:2])):
        message = f"srun starts {asked.tasks} copies of the program, which share one GPU."
        yield found("note", "task-count", command.line, message, "For one program's cores, use --cpus-per-task.")


def torchrun(job: Job) -> Iterator[Finding]:
    if not job.understood:
        return
    address = None
    for command in job.commands:
        address = command.assigns.get("MASTER_ADDR", address)
        at, argv = command.position(*_TORCHRUN, "accelerate"), command.argv
        if at is not None and (not argv[at].endswith("accelerate") or argv[at + 1 : at + 2] == ["launch"]):
            yield from _launch(job, command, argv[at].rpartition("/")[2], argv[at + 1 :])
        elif address in ("localhost", "127.0.0.1") and (job.nodes or 1) > 1 and command.name == "srun":
            yield _loopback(command.line)
            address = None


def _launch(job: Job, command: Command, name: str, argv: list[str]) -> Iterator[Finding]:
    line, step = command.line, _srun_options(command)
    processes = option(argv, "--nproc-per-node")
    nodes = _number(option(argv, "--nnodes", "--num-machines"))
    count, gpus = _number(processes), job.asked.gpus if job.nodes else 0
    script = next((at for at, word in enumerate(argv) if word.endswith(".py")), len(argv))
    if name == "torchrun" and processes and option(argv[:script], "--nproc-per-node") is None:
        message = "After the script's name, --nproc_per_node goes to the script, and torchrun starts one process."
        yield found("warning", "launcher-count", line, message, "Move torchrun's options before the script.")
    elif count and 0 < gpus < count:
        message = f"{name} starts {count} processes on each node, which has {gpus} GPU(s)."
        yield found("warning", "launcher-count", line, message, f"Write --nproc_per_node={gpus}, or ask for more GPUs.")
    if step is None:
        wrapped = command.name not in (name, "python", "python3", "singularity", "apptainer")
        by_hand = any(c.position("srun", "ssh", "pdsh", "mpirun") is not None for c in job.commands[:1000])
        if (job.nodes or 1) > 1 and not (wrapped or by_hand):
            message = f"Without srun, {name} starts only on the first of the {job.nodes} nodes."
            yield found(
                "warning", "idle-nodes", line, message, f"Write srun before {name}, with one task on each node."
            )
        return
    if any(word.startswith("$") for word in step) or option(step, "-N", "--nodes", "-w", "--nodelist") is not None:
        return  # a step of its own shape
    each, total = option(step, "--ntasks-per-node", "--tasks-per-node"), option(step, "-n", "--ntasks")
    tasks = _number(each) if each else (_number(total) or 0) // (job.nodes or 1) if total else job.asked.tasks
    known = job.nodes or each or job.script.find("ntasks-per-node")
    if known and tasks and tasks > 1 and count != 1 and (processes or name == "accelerate"):
        message = f"srun starts {tasks} copies of {name} on each node, and each starts its own set of processes."
        fix = f"Ask for --ntasks-per-node=1, and give that task all the cores: {name} makes one process for each GPU."
        yield found(error_if(count and 0 < gpus <= count), "launcher-per-task", line, message, fix)
    elif nodes and job.nodes and nodes != job.nodes and tasks == 1:
        message = f"{name} expects {nodes} node(s), and the job has {job.nodes}."
        yield found("warning", "launcher-count", line, message, "Give it $SLURM_JOB_NUM_NODES.")
    if (job.nodes or 1) == 1:
        return
    endpoint = option(argv, "--rdzv-endpoint", "--master-addr", "--main-process-ip") or ""
    if "--standalone" in argv or re.match(r"localhost|127\.0\.0\.1", endpoint):
        yield _loopback(line)
    rank = option(argv, "--node-rank", "--machine-rank") or ""
    if re.fullmatch(r"0|\$\{?SLURM_(?:PROCID|NODEID)\}?", rank) and option(argv, "--rdzv-backend") != "c10d":
        message = "The script's own shell fills in the rank before srun starts, so every node is told that it is 0."
        fix = "Use --rdzv_backend=c10d, which needs no rank, or put the command in single quotes after `bash -c`."
        yield found("warning", "rendezvous", line, message, fix)


def _loopback(line: int) -> Finding:
    fix = 'Point them all at one node: $(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'
    return found(
        "warning", "rendezvous", line, "Each node connects to its own address, so the nodes never find each other.", fix
    )


def containers(job: Job) -> Iterator[Finding]:
    bound: object
    if job.site:
        launcher = job.site.python.launcher or ""
        site_binds = re.search("singularity|apptainer", launcher) and "--nv" not in launcher
        bound = job.site.node.gpu_vendor == "amd" or site_binds or re.search(r"(?:APPTAINER|SINGULARITY)_NV", job.text)
    else:
        bound = _GPUS_BOUND.search(job.text)
    runs = [
        (command.line, command.argv[at + 1 :])
        for command in job.commands
        if (at := command.position("singularity", "apptainer")) is not None
        and {"exec", "run"} & set(command.argv[at + 1 : at + 4])
    ]
    # One container that has the GPUs shows that the others do without them on purpose.
    bound = bound or any(_GPU_FLAGS & set(argv) for _, argv in runs)
    for line, argv in runs:
        image = next((at for at, word in enumerate(argv) if word.endswith((".sif", ".simg"))), len(argv))
        if late := _GPU_FLAGS & set(argv[image:]) - set(argv[:image]):
            message = f"After the image, {min(late)} goes to the program, and the container sees no GPU."
            yield found("warning", "container-gpu", line, message, "Move it before the image.")
        elif job.has_gpus and not bound and not any(re.search(r"(?i)^\$.*(?:opt|arg|flag|nv)", w) for w in argv[:3]):
            message = "The job has a GPU, and without --nv the container cannot use it, unless the site binds it."
            yield found("warning", "container-gpu", line, message, "Add --nv before the image, or --rocm for AMD.")


def visible_devices(job: Job) -> Iterator[Finding]:
    for command in job.commands if job.has_gpus else ():
        value = command.assigns.get("CUDA_VISIBLE_DEVICES", "$")
        if re.fullmatch(r"|-1|[0-9]{1,3}(?:,[0-9]{1,3})*", value):
            highest = max(int(index or 0) for index in value.split(","))
            beyond = job.nodes and not job.script.find("exclusive") and 0 < job.asked.gpus <= highest
            message = (
                "Slurm has set CUDA_VISIBLE_DEVICES to the job's own GPUs. This line may select other GPUs, or no GPU."
            )
            yield found("warning" if beyond else "note", "visible-devices", command.line, message, "Leave it to Slurm.")
