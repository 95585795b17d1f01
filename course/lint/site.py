"""Rules that need a site's profile."""

import datetime
import difflib
import math
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from course.lint.findings import Finding, error_if, found
from course.lint.job import GPU_OPTIONS, MEMORY_OPTIONS, Job, has_memory

if TYPE_CHECKING:
    from course.sites import Site


def rules(job: Job) -> Iterator[Finding]:
    if not (site := job.site):
        return
    yield from _account(job, site)
    yield from _reservation(job, site)
    yield from _policies(job, site)
    if not site.partition:
        return
    names = (job.script.value("partition") or site.partition).split(",")
    for name in names:
        if name not in site.partitions and name not in site.other_partitions:
            yield _unknown_partition(job, site, name)
    if job.understood and not job.script.find("partition") and not site.is_practice:
        if "SBATCH_PARTITION" not in os.environ:
            fix = f"Add #SBATCH --partition={site.partition}."
            yield found("warning", "site-partition", None, "The script names no partition.", fix)
    elif not job.script.heterogeneous and all(name in site.partitions for name in names):
        # Of several partitions, one that fits may be enough.
        yield from min((list(_fit(job, site, name)) for name in names), key=len)


def _account(job: Job, site: "Site") -> Iterator[Finding]:
    account = job.script.value("account")
    if not account and site.account_required and job.understood and "SBATCH_ACCOUNT" not in os.environ:
        fix = f"Add #SBATCH --account={site.account or 'PROJECT'}."
        if site.is_practice:
            yield found("note", "site-account", None, "The script names no account, which a centre would ask for.", fix)
        else:
            yield found("error", "site-account", None, f"Jobs on {site.title} need an account.", fix)
    elif account and site.account and account.lower() != site.account.lower():
        message = f"The job is billed to {account[:60]!r}, and your account here is {site.account!r}."
        yield found("warning", "site-account", job.script.line("account"), message, f"Write --account={site.account}.")


def _reservation(job: Job, site: "Site") -> Iterator[Finding]:
    name, line = job.script.value("reservation"), job.script.line("reservation")
    current = site.reservation(job.script.value("partition"))
    if over := site.ended(name):
        message = f"Reservation {name} ended at {over.end:%Y-%m-%d %H:%M}, so sbatch would refuse the job."
        fix = f"Remove --reservation={name}" + (f", or write --reservation={current.name}." if current else ".")
        yield found("error", "site-reservation", line, message, fix)
    elif current and current.name == name:
        left = (current.end - datetime.datetime.now(datetime.UTC)).total_seconds() // 60
        if (job.asked.minutes or 0) > left:
            message = f"Reservation {name} ends in {left:.0f} minutes, and Slurm may stop the job then."
            yield found("warning", "site-reservation", line, message, f"Ask for less, or remove --reservation={name}.")


def _policies(job: Job, site: "Site") -> Iterator[Finding]:
    script, qos = job.script, job.script.value("qos")
    if (limit := site.qos_minutes.get(qos or "")) and (job.asked.minutes or 0) > limit:
        message = f"QOS {qos} allows at most {limit // 60}:{limit % 60:02}:00."
        yield found("error", "site-time", script.line("time"), message, f"Ask for less, or remove --qos={qos}.")
    if not job.understood:
        return
    if site.qos and not qos and "SBATCH_QOS" not in os.environ:
        yield found("warning", "site-qos", None, "The script names no QOS.", f"Add #SBATCH --qos={site.qos}.")
    if site.memory_required and not has_memory(script):
        message = f"Jobs on {site.title} must say how much memory they need."
        yield found("error", "site-memory", None, message, "Add #SBATCH --mem=2G, or as much as the job needs.")
    if not site.storage.shared and job.asked.nodes > 1:
        message = f"The nodes of {site.title} share no file system, so each sees only its own files."
        fix = "Bring the code and data to each node first, and name the nodes with --nodelist."
        yield found("warning", "site-files", script.line("nodes"), message, fix)


def _unknown_partition(job: Job, site: "Site", name: str) -> Finding:
    # A profile has every partition with GPUs, and need not list the others.
    certain = site.is_practice or site.other_partitions or job.has_gpus
    close = difflib.get_close_matches(name[:60].lower(), [*site.partitions, *site.other_partitions], n=1)
    fix = f"Those with GPUs are {', '.join(site.partitions)}."
    if close:
        fix = f"Did you mean {close[0]}? {fix}"
    message = f"The profile of {site.title} has no partition {name[:60]!r}."
    return found(error_if(certain), "site-partition", job.script.line("partition"), message, fix)


def _fit(job: Job, site: "Site", name: str) -> Iterator[Finding]:
    script, asked, partition = job.script, job.asked, site.partitions[name]
    node, limit = site.nodes[partition.node], partition.max_minutes
    if asked.minutes is None and job.understood:
        message = "There is no time limit, so the job gets the partition's default."
        yield found("note", "site-time", None, message, "Add #SBATCH --time=HH:MM:SS.")
    elif limit and (minutes := script.number("time-min") or asked.minutes or 0) > limit:
        message = f"Partition {name} allows at most {limit // 60}:{limit % 60:02}:00."
        longer = [other for other, p in site.partitions.items() if (p.max_minutes or 0) >= minutes]
        fix = "Ask for less, and save checkpoints" + (f", or use partition {longer[0]}." if longer else ".")
        yield found(error_if(minutes < math.inf), "site-time", script.line("time"), message, fix)
    if partition.max_nodes and asked.nodes > partition.max_nodes:
        message = f"Partition {name} allows at most {partition.max_nodes} node(s)."
        yield found("error", "site-nodes", script.line("nodes"), message, "Ask for fewer, or use another partition.")
    yield from _gpus(job, site, name)
    if not job.nodes or partition.whole_nodes or script.find("exclusive") or asked.gpus > node.gpus:
        return
    shares = (
        ("cores", asked.cores, node.cores_per_gpu, ("cpus-per-task", "cpus-per-gpu", "ntasks", "ntasks-per-node")),
        ("GB", (asked.memory_mb or 0) / 1024, node.memory_per_gpu_gb, MEMORY_OPTIONS),
    )
    for unit, amount, share, options in shares:
        gpus = asked.gpus or node.gpus
        if share and amount > share * gpus:
            # A real node may have a little more than its GPUs' shares add up to.
            beyond_node = amount > share * node.gpus * (1 if site.is_practice else 2)
            message = f"The job asks for {amount:g} {unit} on each node. The share of {gpus} GPU(s) is {share * gpus}."
            fix = f"Ask for at most {share * gpus}. " + (
                "A job that asks for more than a node has cannot start."
                if beyond_node
                else "With more, other jobs cannot use the node's other GPUs, and you may be billed for them."
            )
            yield found(error_if(beyond_node), "site-share", script.line(*options), message, fix)


def _gpus(job: Job, site: "Site", name: str) -> Iterator[Finding]:
    script, partition = job.script, site.partitions[name]
    node, line = site.nodes[partition.node], script.line(*GPU_OPTIONS)
    each = job.asked.gpus if job.nodes or script.number("gres") or script.number("gpus-per-node") else 0
    total = script.number("gpus") or each * job.asked.nodes
    if each > node.gpus and not node.uneven:
        message = f"The job asks for {each} GPUs on each node, and a node of {name} has {node.gpus}."
        yield found("error", "site-gpus", line, message, f"Write {site.gpu_request(node.gpus, name)}, and add nodes.")
    elif partition.max_gpus and total > partition.max_gpus:
        message = f"The job asks for {total:g} GPUs, and partition {name} allows {partition.max_gpus} for one job."
        yield found("error", "site-gpus", line, message, "Ask for fewer, or use another partition.")
    elif job.understood and not job.has_gpus and partition.gpu_required:
        message = f"Partition {name} refuses a job that asks for no GPU."
        yield found("error", "no-gpu", script.line("partition"), message, f"Add #SBATCH {site.gpu_request(1, name)}.")
    elif partition.whole_nodes and 0 < each < node.gpus:
        message = f"Partition {name} bills whole nodes, and the job uses {each} of each node's {node.gpus} GPUs."
        yield found("warning", "site-gpus", line, message, "Use them all, or a partition that shares nodes.")
    elif job.understood and not job.has_gpus and not site.is_practice and not partition.whole_nodes:
        message = f"The job asks for no GPU, so it gets none, even on partition {name}."
        yield found("warning", "no-gpu", script.line("partition"), message, f"Add #SBATCH {site.gpu_request(1, name)}.")
    model = re.sub(r"\W", "", node.gpu_model.lower())
    for option in GPU_OPTIONS:
        typed = re.search(r"gpu:([a-z][\w.-]*)" if option == "gres" else r"^([a-z][\w.-]*)", script.value(option) or "")
        # Sites spell a type in their own ways, but keep its number: a100, nvidia_a100, a100-80gb.
        numbers = re.findall(r"[a-z]?\d{2,}", typed[1]) if typed else []
        other = numbers and re.search(r"\d", model) and not any(number in model for number in numbers)
        if typed and typed[1] != node.gpu_type and (site.is_practice or other):
            message = f"The GPUs of partition {name} are {node.gpu_model}, not {typed[1][:60]}."
            yield found(
                "error", "site-gpus", script.line(option), message, f"Write {site.gpu_request(each or 1, name)}."
            )
    if script.number("gres") and site.gpu_option != "gres":
        message = f"The guide of {site.title} asks for GPUs in another way."
        yield found("note", "site-gpus", script.line("gres"), message, f"Write {site.gpu_request(each, name)}.")
    wrong = {"amd": {"--nv", "nvidia-smi"}, "nvidia": {"--rocm", "rocm-smi"}}.get(node.gpu_vendor or "", set())
    for command in job.commands:
        if command.position(*wrong) is not None:
            message = f"{min(wrong & {w.rpartition('/')[2] for w in command.argv})} is for the GPUs of another vendor."
            yield found("warning", "site-gpus", command.line, message, f"The GPUs here are {node.gpu_model}.")
