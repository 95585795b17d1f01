"""Lesson 10: samplers, the all-reduce, scaling, masking, and a job on several nodes."""

import argparse
import copy
import itertools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from course.authoring import (
    JOB_ID,
    Call,
    JobScript,
    Site,
    Untouched,
    Wrong,
    arguments,
    call,
    exercise,
    must_work_in_a_job,
    networks,
    short,
)
from course.authoring.directives import Request, Script


@exercise(
    "Create the sampler, call its set_epoch, and give the sampler to a DataLoader.",
    "num_replicas is the world size. A loader's batch_size counts the rows of one rank, and must be an integer.",
    points=2,
)
def make_loader(answer: Any, site: Site) -> None:
    torch = networks.torch_module()
    # As in the lesson's job, it is a tensor. No row equals its own index, so a loader of indices shows.
    dataset = torch.arange(100.0, 148.0).unsqueeze(1)
    advice = {
        (ValueError, RuntimeError): "Check three things: batch_size is an integer (// gives one, and / does not), "
        "the sampler gets both num_replicas and rank, and the loader does not get shuffle=True."
    }

    def steps(epoch: int, rank: int, world_size: int, global_batch: int = 12) -> list[list[int]]:
        shown = f"make_loader(dataset, {global_batch}, {epoch}, {rank}, {world_size})"
        loader = call(answer, dataset.clone(), global_batch, epoch, rank, world_size, shown=shown, advice=advice)
        if not isinstance(loader, torch.utils.data.DataLoader):
            raise Wrong(f"{shown} returned {short(loader)}, which is not a DataLoader. Return the loader.")
        batches = call(list, loader, shown=f"Reading the loader of {shown}")
        if not all(torch.is_tensor(batch) and batch.shape[1:] == (1,) and batch.min() >= 100 for batch in batches):
            raise Wrong(
                f"The loader's first batch is {short(batches[0])}, which is not a batch of the dataset's rows. "
                "Give DataLoader the dataset as its first argument, and the sampler as sampler=."
            )
        return [[int(row) - 100 for row in batch] for batch in batches]

    with networks.seeded():
        ranks, pair = [steps(0, rank, 3) for rank in range(3)], [steps(1, rank, 2, 16) for rank in range(2)]
        alone, later, larger = steps(0, 0, 1), steps(1, 0, 3), steps(1, 0, 1, 16)
        third = steps(2, 0, 3)
    for loaders, global_batch in ((ranks, 12), (pair, 16)):
        if (sizes := {len(batch) for batches in loaders for batch in batches}) != {global_batch // len(loaders)}:
            raise Wrong(
                f"With a global batch of {global_batch} and {len(loaders)} ranks, a rank's batches have "
                f"{short(sorted(sizes))} rows. All ranks together should have {global_batch}."
            )
        rows = [row for batches in loaders for batch in batches for row in batch]
        if sorted(rows) != list(range(48)):
            why = "Do all ranks shuffle with the same seed, and does each sampler get its own rank?"
            if len(rows) != 48:
                why = "Does the loader get a sampler that has the world size? set_epoch returns None, not the sampler."
            raise Wrong(
                f"In one epoch of 48 rows, {len(loaders)} ranks read {len(rows)} rows, of which {len(set(rows))} were "
                f"different. Each row should go to exactly one rank. {why}"
            )
    if all(batch == sorted(batch) for batch in alone):
        raise Wrong("The rows come in their stored order. Data is often sorted by label, so let the sampler shuffle.")
    if later in (ranks[0], third):
        raise Wrong("Two epochs have the same batches. Use set_epoch to tell the sampler which epoch it is.")
    for loaders, single in ((ranks, alone), (pair, larger)):
        if [set().union(*parts) for parts in zip(*loaders, strict=True)] != [set(batch) for batch in single]:
            raise Wrong(
                f"In a step, {len(loaders)} ranks together read other rows than one rank would. All ranks must use the "
                "same shuffled order, and take its rows in turn, as DistributedSampler does."
            )
    must_work_in_a_job(answer)


@exercise(
    "Loop over model.parameters(). The tensor that you must average is each weight's .grad.",
    "all_reduce overwrites its argument with the sum. Divide that sum by the number of ranks to get the average.",
    points=2,
)
def average_gradients(answer: Any, site: Site) -> None:
    for world_size in (3, 2):
        _judge_average(answer, world_size)
    must_work_in_a_job(answer)


def _judge_average(answer: Any, world_size: int) -> None:
    torch = networks.torch_module()
    whole, inputs, targets = networks.problem(width=4, depth=2, rows=12)
    whole.blocks[0][0].bias.requires_grad_(False)
    before = copy.deepcopy(whole)
    nothing = "A frozen weight's .grad is None. all_reduce also returns None: it takes one tensor, and overwrites it."
    advice = {
        (AttributeError, TypeError): nothing,
        ValueError: "Call the all_reduce that your function gets as an argument, and not torch.distributed's.",
        RuntimeError: "Change only each weight's .grad. To find a frozen weight, test its requires_grad.",
    }

    def trained(model: Any) -> list[Any]:
        return [weight for weight in model.parameters() if weight.requires_grad]

    def on_rank(rank: int, exchange: Callable[[Any], object]) -> Any:
        def all_reduce(tensor: Any) -> None:
            if not torch.is_tensor(tensor):
                raise TypeError(f"all_reduce takes one tensor, but got {short(tensor)}")
            exchange(tensor.detach())

        networks.loss(model := copy.deepcopy(before), inputs[rank::world_size], targets[rank::world_size]).backward()
        shown = f"average_gradients(model, all_reduce, {world_size})"
        call(answer, model, all_reduce, world_size, shown=shown, advice=advice, must_return=False)
        return model

    def sent_by(rank: int) -> list[Any]:
        sent: list[Any] = []
        on_rank(rank, lambda tensor: sent.append(tensor.clone()))
        return sent

    # Each rank runs once to show what it sends. Then one runs again, and gets the sums.
    if not any(sent := [sent_by(rank) for rank in range(world_size)]):
        raise Untouched("Your function does not call all_reduce yet, so each rank keeps its own gradients.")
    sums = (sum(tensors) for tensors in zip(*sent, strict=True))
    model = on_rank(1, lambda tensor: tensor.copy_(next(sums)))
    if not all(old.equal(new) for old, new in zip(before.parameters(), model.parameters(), strict=True)):
        raise Wrong("The weights have changed. They are already equal on all ranks. Average each weight's .grad.")
    networks.loss(whole, inputs, targets).backward()
    pairs = [(found.grad, wanted.grad) for found, wanted in zip(trained(model), trained(whole), strict=True)]
    if any(found is None for found, _ in pairs):
        raise Wrong("After your function, a weight has no gradient. all_reduce returns nothing, so do not assign it.")
    if all(networks.close(found, world_size * wanted) for found, wanted in pairs):
        raise Wrong(
            f"With {world_size} ranks, the gradients are {world_size} times too large. all_reduce gives a sum. "
            "Divide it by world_size, and store the result in the weight's own .grad."
        )
    if wrong := sum(not networks.close(*pair) for pair in pairs):
        raise Wrong(
            f"With {world_size} ranks, {wrong} of {len(pairs)} gradients are not those of the global batch. Is each "
            "given to all_reduce once, divided by world_size once, and stored in the weight's own .grad?"
        )


@exercise(
    "min(speeds) is the smallest number of GPUs. How many tokens a second did each GPU compute in that run?",
    "A run's ideal speed is that rate times its number of GPUs. Divide its measured speed by its ideal speed.",
)
def efficiency(answer: Any, site: Site) -> None:
    cases = (
        ({1: 1000, 2: 1900, 4: 3000}, {1: 1, 2: 0.95, 4: 0.75}),
        ({16: 4800, 4: 2000, 8: 4400}, {16: 0.6, 4: 1, 8: 1.1}),
        ({1: 1000, 2: 900}, {1: 1, 2: 0.45}),
        ({2: 750}, {2: 1}),
    )
    advice = {KeyError: "The run with the fewest GPUs may have more than one GPU."}
    for speeds, wanted in cases:
        given = call(answer, lent := dict(speeds), advice=advice)
        if lent != speeds:
            raise Wrong("Your function changed speeds itself, so the measurements would be lost. Make a new dict.")
        if not isinstance(given, Mapping) or given.keys() != speeds.keys():
            raise Wrong(f"For {speeds}, you returned {short(given)}. Return a dict with the same keys.")
        for gpus, fraction in wanted.items():
            if not hasattr(given[gpus], "__float__"):
                raise Wrong(f"For {speeds}, you returned {short(given)}. Each value should be a number, such as 0.75.")
            if not math.isclose(given[gpus], fraction, abs_tol=0.006):
                why = "Divide this run's speed per GPU by the speed per GPU of the run with the fewest GPUs."
                if math.isclose(given[gpus], 100 * fraction):
                    why = "Give a fraction, and not a percentage."
                elif math.isclose(given[gpus], speeds[gpus] / speeds[min(speeds)]):
                    why = "That is the speed-up. The efficiency also depends on how many more GPUs the run used."
                raise Wrong(
                    f"For {speeds}, your value for {gpus} GPU(s) is {short(given[gpus])}, not {fraction}. {why}"
                )


@exercise(
    "Begin with a tensor of True and False that says which positions are chosen. The labels need only this tensor.",
    "Draw a second random number for each token. One range of its values means [MASK], and another a random piece.",
    "torch.randint gives a random piece for every position. Use torch.where to take only those that you need.",
    points=2,
)
def mask(answer: Any, site: Site) -> None:
    torch = networks.torch_module()
    advice = {
        (RuntimeError, TypeError, IndexError): "ids has two dimensions. Combine conditions with &, not with `and`, "
        "and put each condition in brackets."
    }

    def masked() -> tuple[Any, Any]:
        given = call(answer, lent := ids.clone(), 500, shown="mask(ids, 500)", advice=advice)
        if not isinstance(given, tuple | list) or [getattr(part, "shape", ()) for part in given] != [ids.shape] * 2:
            raise Wrong(f"Expected two tensors of the shape of ids, the inputs and the labels, but got {short(given)}.")
        if not torch.equal(lent, ids):
            raise Wrong("Your function changed ids itself, so each epoch would lose more of the text. Use ids.clone().")
        return given[0], given[1]

    with networks.seeded():
        ids = torch.randint(5, 500, (400, 100))
        ids[:, :6] = torch.arange(6)
        (inputs, labels), (_, again) = masked(), masked()
    chosen = labels != -100
    if chosen.all() and (inputs == -100).any():
        raise Wrong("The first tensor has -100 in it, and the second has none. Return the inputs first.")
    if inputs.dtype != ids.dtype or labels.dtype != ids.dtype:
        raise Wrong(f"The inputs are {inputs.dtype} and the labels {labels.dtype}. Both must be {ids.dtype}, like ids.")
    if inputs.min() < 0 or inputs.max() >= 500:
        found = int(inputs.min() if inputs.min() < 0 else inputs.max())
        raise Wrong(f"With a vocabulary_size of 500, an input is {found}. The pieces have the numbers 0 to 499.")
    if not 0.14 < (share := float(chosen[:, 5:].float().mean())) < 0.16:
        raise Wrong(
            f"{share:.0%} of the tokens have a label other than -100, and 15% should have one. Every chosen token gets "
            "a label, even if it does not become [MASK]. All other positions get -100."
        )
    if not torch.equal(labels[chosen], ids[chosen]):
        raise Wrong("A label differs from the token in ids. The model must predict the original token.")
    if chosen[:, :5].any():
        raise Wrong("Special tokens were chosen too. Never choose a position where ids has one of the numbers 0 to 4.")
    if not chosen[:, 5].any():
        raise Wrong("The number 5 was never chosen. It is an ordinary piece: only 0 to 4 are special.")
    if not torch.equal(inputs[~chosen], ids[~chosen]):
        raise Wrong("Tokens that were not chosen have changed. Change a token only if its position was chosen.")
    hidden, kept = (float((inputs[chosen] == value).float().mean()) for value in (4, ids[chosen]))
    if abs(hidden - 0.8) > 0.025 or abs(kept - 0.1) > 0.02:
        raise Wrong(
            f"Of the chosen tokens, {hidden:.0%} became [MASK], {1 - hidden - kept:.0%} another piece and {kept:.0%} "
            "stayed unchanged. It should be 80%, 10% and 10%. One random number must choose a token, and another must "
            "decide among the three cases. Does your second change keep the result of the first?"
        )
    pieces = inputs[chosen & (inputs != 4) & (inputs != ids)].unique()
    if len(pieces) < 250 or pieces.min() > 30 or pieces.max() < 470:
        raise Wrong("The random pieces have too few values. Draw one for each position, from the whole vocabulary.")
    if torch.equal(labels, again):
        raise Wrong("Two calls chose the same positions. Each call must choose again, so do not set a seed here.")


@exercise(
    "Each node has one task, which is torchrun. That task needs the cores that belong to all of its GPUs.",
    "Store the first node's name in a variable, with name=$(command | command). Store the port in another variable.",
    "The last command has three parts: srun with its options, torchrun with its options, and -m with the workload.",
    points=3,
)
def pretrain_script(answer: Any, site: Site) -> None:
    with JobScript(answer, site, most_minutes=60) as job:
        if (job.asked.minutes or 0) < 10:
            raise Wrong(f"The time limit is {job.asked.minutes:g} minute(s), which may be too short. Ask for 10 to 60.")
        _judge_shape(job.script, job.asked, site)
        first, other = (_meeting_place(job, id) for id in (JOB_ID, "4899999"))
    if first == other:
        raise Wrong(f"Two different jobs would both use {first}. Compute the port from the job's id.")


def _judge_shape(script: Script, asked: Request, site: Site) -> None:
    node = site.node
    nodes = 2 if site.storage.shared else 1
    gpus = 1 if site.size == "workshop" and not site.is_practice else min(3, node.gpus)
    if (asked.nodes, asked.gpus) != (nodes, gpus):
        raise Wrong(
            f"The script asks for {asked.nodes} node(s) with {asked.gpus} GPU(s) each, "
            f"and should ask for {nodes} with {gpus}."
        )
    if asked.tasks != 1:
        raise Wrong(
            f"The script asks for {asked.tasks} tasks on each node, so srun would start torchrun {asked.tasks} times "
            "there. Each torchrun starts a rank for every GPU, so ask for one task on each node."
        )
    if node.gpu_type and not any(node.gpu_type in (directive.value or "") for directive in script.directives):
        raise Wrong(f"The script must name the GPU's type at this centre, as in {site.gpu_request(gpus)}.")
    if node.cores_per_gpu and asked.cores != gpus * node.cores_per_gpu:
        raise Wrong(
            f"The {gpus} rank(s) of a node would share {asked.cores} core(s). Ask for {node.cores_per_gpu} cores for "
            "each GPU, all in the node's one task."
        )
    if node.memory_per_gpu_gb and not 0.9 <= (asked.memory_mb or 0) / (1024 * gpus * node.memory_per_gpu_gb) <= 1:
        raise Wrong(f"--mem is for one node, and should be {node.memory_per_gpu_gb} GB for each of its {gpus} GPU(s).")


# A shape that no site's exercise asks for, so that a count written into the commands shows.
_NODES, _GPUS, _CORES = 3, 5, 55
_WORKLOAD, _ELMO = "course.workloads.pretrain", "course.workloads.elmo"


def _meeting_place(job: JobScript, id: str) -> str:
    """Run the script as a job on three nodes, and judge how it starts torchrun on each."""
    job.clear()
    job.set_job(id, nodes=_NODES)
    job.env |= {"SLURM_GPUS_ON_NODE": str(_GPUS), "SLURM_CPUS_PER_TASK": str(_CORES)}
    # Slurm sets these two only if the script has the directive.
    if not job.script.find("cpus-per-task"):
        del job.env["SLURM_CPUS_PER_TASK"]
    if per_node := job.script.value("gpus-per-node"):
        job.env["SLURM_GPUS_PER_NODE"] = re.sub(r"\d+$", str(_GPUS), per_node)
    (ran := job.submit("full")).must_succeed()
    if not (made := ran.calls("torchrun")):
        raise Wrong("Your script never started torchrun.")
    job.must_use("python", made[-1])
    if len(made) != _NODES or not ran.calls("srun"):
        raise Wrong(f"In a job on 3 nodes, torchrun started {len(made)} time(s). Use srun to start it on each node.")
    places, env = {_judge_torchrun(job, each, number) for number, each in enumerate(made)}, made[-1].env
    if len(places) > 1:
        raise Wrong(f"The nodes would connect to different addresses: {', '.join(sorted(places))}. All need the same.")
    _judge_srun(job, ran.calls("srun")[-1])
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        if env.get(name) == "lo" and job.site.storage.shared:  # without shared files, the job has one node
            raise Wrong(f"With {name}=lo, a rank can reach only its own node. That setting is for jobs on one node.")
    for name, value in job.site.network.items():
        if env.get(name) != value:
            raise Wrong(f"The ranks did not see {name} as {value}, so they may use a slow network. Is it exported?")
    return places.pop()


def _judge_srun(job: JobScript, srun: Call) -> None:
    """The fake srun ignores its options, so they are read here."""
    program = re.compile(r"(.*/)?(torchrun|python3?|bash|sh)")
    own = " ".join(itertools.takewhile(lambda word: not program.fullmatch(word), srun.args))

    def value(long: str, letter: str = "") -> str | None:
        found = re.search(rf"(?<!\S)(?:--{long}[= ]" + (f"|-{letter} ?" if letter else "") + r")(\S*)", own)
        return found[1] if found else None

    if not re.search(r"(?<!\S)(-K|--kill[a-z-]*=?)1?(?!\S)", own) and srun.env.get("SLURM_KILL_BAD_EXIT") != "1":
        raise Wrong(
            "If a rank failed, the other nodes might wait for it until the time limit. Give srun --kill-on-bad-exit."
        )
    for name, letter, right in (("nodes", "N", _NODES), ("ntasks", "n", _NODES), ("ntasks-per-node", "", 1)):
        if (found := value(name, letter)) not in (None, str(right)):
            raise Wrong(f"In a job on 3 nodes, srun got --{name}={found}. Leave that out: srun takes it from the job.")
    cores = value("cpus-per-task", "c")
    if cores == "":
        raise Wrong(
            "srun's --cpus-per-task is empty. Slurm sets SLURM_CPUS_PER_TASK only if the script has the directive "
            "--cpus-per-task. Also check the variable's spelling."
        )
    cores = cores or srun.env.get("SRUN_CPUS_PER_TASK")
    if job.site.node.cores_per_gpu and job.script.find("cpus-per-task") and cores != str(_CORES):
        raise Wrong(
            f"In a job with {_CORES} cores for each task, srun's --cpus-per-task was {cores or 'not given'}. "
            "Give it $SLURM_CPUS_PER_TASK, or the ranks may get the wrong number of cores."
        )


class _Torchrun(argparse.ArgumentParser):
    """Written out here, because the real parser imports torch."""

    def __init__(self) -> None:
        super().__init__(add_help=False)
        names = "nnodes nproc-per-node rdzv-backend rdzv-endpoint rdzv-id rdzv-conf node-rank master-addr master-port"
        names += " max-restarts monitor-interval start-method role log-dir local-addr local-ranks-filter redirects tee"
        for name in names.split():
            self.add_argument(*{f"--{name}", f"--{name.replace('-', '_')}"}, dest=name.replace("-", "_"))
        self.add_argument("--standalone", action="store_true")
        self.add_argument("-m", "--module", action="store_true")
        self.add_argument("program", nargs=argparse.REMAINDER)

    def error(self, message: str) -> Any:
        raise Wrong(f"torchrun would refuse its arguments: {message}.")


def _judge_torchrun(job: JobScript, torchrun: Call, node_number: int) -> str:
    """Judge one node's torchrun, and return where it would meet the others."""
    args = _Torchrun().parse_args(torchrun.args)
    if not args.module or args.program[:1] != [_WORKLOAD]:
        start, why = " ".join(args.program[:2]), f"After its options, write -m {_WORKLOAD}."
        if start.startswith("python"):
            why = "You write torchrun in place of python, so leave that word out."
        elif start.startswith(tuple(job.nodes)):
            why = "It was given every node's name. Keep only the first."
        raise Wrong(f"torchrun would start {short(start)}. {why}")
    if args.standalone:
        raise Wrong("With --standalone, each node would train a separate model.")
    if args.nnodes not in ("3", "3:3"):
        raise Wrong(f"In a job on 3 nodes, --nnodes was {args.nnodes or 'not given'}. Take it from Slurm's variable.")
    if args.nproc_per_node not in (str(_GPUS), "gpu"):
        found = args.nproc_per_node or "not given"
        raise Wrong(f"In a job with {_GPUS} GPUs on each node, --nproc-per-node was {found}. See the table.")
    if args.nproc_per_node == "gpu" and job.site.on_practice:
        raise Wrong(
            "With --nproc-per-node=gpu, torchrun counts real GPUs. The practice cluster's GPUs are placeholders, so "
            "the job would fail. Use Slurm's variable from the table."
        )
    if args.rdzv_backend != "c10d" and args.node_rank != str(node_number):
        raise Wrong(
            "Without --rdzv-backend=c10d, the nodes do not get their own numbers, and each one acts as the first node."
        )
    by_hand = f"{args.master_addr}:{args.master_port}" if args.master_addr and args.rdzv_backend != "c10d" else ""
    place: str = args.rdzv_endpoint or by_hand
    host, _, port = place.rpartition(":")
    if place.startswith(":") or place.endswith(":"):
        raise Wrong(f"The ranks would meet at {short(place)}, so a variable is empty. Check its spelling.")
    if host not in job.nodes or not port.isdecimal():
        raise Wrong(
            f"In a job on node[042-044], the ranks would meet at {short(place)}. Give one NODE:PORT of the job."
        )
    if not 1024 <= int(port) <= 65535:
        raise Wrong(f"The port would be {port}, but it must be from 1024 to 65535. A job id can be in the millions.")
    if stray := [word for word in args.program if re.match("--(rdzv|nnodes|nproc)", word)]:
        raise Wrong(f"{stray[0]} comes after the workload's name, so torchrun never sees it.")
    job.must_train_on_the_reviews(arguments.of_workload(torchrun), "full")
    try:  # a later cell runs the same script with ELMo
        arguments.of_workload(replace(torchrun, args=[x.replace(_WORKLOAD, _ELMO) for x in torchrun.args]))
    except Wrong:
        raise Wrong("Give the workload only --data, --out and --size. Your script will also run ELMo.") from None
    return place
