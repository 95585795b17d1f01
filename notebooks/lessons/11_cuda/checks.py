"""Lesson 11: a CUDA kernel, from the compiler to a job."""

import numbers
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from course.authoring import DryRun, JobScript, Ran, Site, Untouched, Wrong, call, choices, cuda, exercise, short, text

_CALL_MUST = """int main(int, char **argv) {
    must((cudaError_t)atoi(argv[1]), "copying 100%s of x");
    puts("\\n@ returned");
}"""
# Runs one thread at a time, and reports each element that it changed. The arrays have a margin on both sides.
# With a fourth argument, memory that cannot be touched follows each array, so that a read beyond the end crashes.
_WATCH_KERNEL = """static float *guarded(int n) {
    const int half = 1 << 16;
    char *start = (char *)mmap(nullptr, 2 * half, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + half, half, PROT_NONE);
    return (float *)(start + half) - n;
}
int main(int count, char **argv) {
    if ((uintptr_t)&KERNEL % 4096) return puts("@ plain"), 0;
    const int margin = 1024, all = 3 * margin;
    static float x[all], y[all], was[all];
    for (int i = 0; i < all; i++) x[i] = i - margin + 0.5f, y[i] = was[i] = 4096 + 3 * i;
    int n = atoi(argv[1]);
    float *from = count > 4 ? guarded(n) : x + margin, *to = count > 4 ? guarded(n) : y + margin;
    gridDim.x = atoi(argv[2]), blockDim.x = atoi(argv[3]);
    for (unsigned thread = 0; thread < gridDim.x * blockDim.x; thread++) {
        blockIdx.x = thread / blockDim.x, threadIdx.x = thread % blockDim.x;
        KERNEL(n, from, to);
        for (int i = 0; i < all; was[i] = y[i], i++)
            if (y[i] != was[i]) printf("\\n@ %u %d %d\\n", thread, i - margin, y[i] == was[i] + x[i]);
    }
}"""
_GIVEN = """void must(cudaError_t status, const char *step) {
    if (status) fprintf(stderr, "%s: %s\\n", step, cudaGetErrorString(status)), exit(1);
}
__global__ void add(int n, const float *x, float *y) {
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    if (on_cpu::holding(x + i, 4) && on_cpu::holding(y + i, 4)) y[i] += x[i];
    else on_cpu::lasting = cudaErrorIllegalAddress;
}"""
_CALL_HOST = """int main(int, char **argv) {
    static float x[300001], y[300001];
    int n = atoi(argv[1]), wrong = 0, kept = 0;
    on_cpu::call_to_fail = atoi(argv[2]);
    for (int i = 0; i < n; i++) x[i] = i + 1, y[i] = 7;
    add_on_gpu(n, x, y);
    for (int i = 0; i < n; i++) wrong += y[i] != i + 8;
    for (auto &allocation : on_cpu::allocations) kept += allocation.start != nullptr;
    printf("\\n@ returned %d %d\\n", wrong, kept);
}"""
_MOST_CALLS = 12
# With any of these options, nvcc stops before it has made a program.
_NO_PROGRAM = {"-c", "--compile", "-dc", "--device-c", "-E"} | {
    dashes + name for dashes in ("-", "--") for name in ("fatbin", "cubin", "ptx", "shared", "lib")
}
# Compute capabilities, by a word of a profile's gpu_model. Any other GPU is taken to be as old as a V100.
_CAPABILITIES = {
    "Titan X": 52,
    "P100": 60,
    "V100": 70,
    "T4": 75,
    "A100": 80,
    "3090": 86,
    "L40": 89,
    "H100": 90,
    "H200": 90,
}
# The CUDA release that first took each of these architectures.
_SINCE = {
    "all": (11, 5),
    "native": (11, 6),
    "sm_89": (11, 8),
    "compute_89": (11, 8),
    "sm_90": (11, 8),
    "compute_90": (11, 8),
}


@exercise(
    "Compare `status` with `cudaSuccess`. If they are equal, there is nothing to do.",
    "`fprintf(stderr, FORMAT, ...)` prints. Write a %s in FORMAT for each string. `exit` takes the exit status.",
)
def must_code(answer: Any, site: Site) -> None:
    fine, *failed = cuda.run_on_cpu(text(answer, "C++ code"), "", _CALL_MUST, ("0", "2", "700"))
    if all(ran.report and not ran.stderr + ran.stdout for ran in (fine, *failed)):
        raise Untouched("`must` does nothing yet, for any status.")
    if not fine.report or fine.stderr + fine.stdout:
        raise Wrong("Given cudaSuccess, `must` should print nothing and return.")
    for ran, words in zip(failed, ("out of memory", "illegal memory access"), strict=True):
        if ran.segfault:
            raise Wrong("Given an error, `must` crashed. Each %s needs a string, and `status` itself is a number.")
        if ran.report:
            raise Wrong("Given an error, `must` returned, so the program would continue with wrong numbers.")
        if not ran.status:
            raise Wrong("Given an error, the program ended with status 0, which Slurm reports as COMPLETED.")
        if words in ran.stdout and words not in ran.stderr:
            raise Wrong("The message went to stdout, where it would mix with results. Errors should go to stderr.")
        if words not in ran.stderr:
            raise Wrong(f"For the error {words!r}, it printed {short(ran.stderr)}. Use cudaGetErrorString.")
        if "copying 100%s of x" not in ran.stderr:
            raise Wrong(f"It printed {short(ran.stderr)}, which does not contain `step`. Print that with %s too.")


@exercise(
    "1,000 elements in blocks of 256 need 4 blocks, and so do 1,024. 1,025 need 5.",
    "`//` rounds down. What can you add to n first, so that any remainder gives one more block?",
)
def blocks_for(answer: Any, site: Site) -> None:
    for n, threads in ((1000, 256), (1024, 256), (768, 256), (1025, 256), (1, 32), (100, 7), (50_000_001, 1024)):
        blocks = call(answer, n, threads)
        seen = f"blocks_for({n}, {threads}) gave {short(blocks)}"
        if not isinstance(blocks, numbers.Integral):
            raise Wrong(f"{seen}. A launch needs a whole number, so return an int.")
        if (spare := int(blocks) * threads - n) < 0:
            raise Wrong(f"{seen}, which leaves the last {-spare} element(s) without a thread.")
        if spare >= threads:
            raise Wrong(f"{seen}, so at least one whole block has nothing to do.")


def _shares(answer: Any, name: str, launches: list[tuple[int, int, int]]) -> list[dict[int, list[int]]]:
    """Judge that each launch adds every element once, and return the elements that each of its threads took."""
    arguments = tuple(" ".join(map(str, launch)) for launch in launches)
    code, watch = text(answer, "CUDA code"), _WATCH_KERNEL.replace("KERNEL", name)
    *runs, guarded = cuda.run_on_cpu(code, "", watch, (*arguments, "100 4 32 guarded"))
    if not any(ran.report or ran.status for ran in runs):
        raise Untouched(f"{name} changes nothing in y yet.")
    shares = []
    for (n, blocks, threads), ran in zip(launches, runs, strict=True):
        seen = f"With n = {n} and <<<{blocks}, {threads}>>>"
        if ran.report == [["plain"]]:
            raise Wrong(f"{name} is a plain function, which a GPU cannot launch. A kernel begins with __global__.")
        if ran.status:
            raise Wrong(f"{seen}, the kernel crashed. Does an index go far outside the arrays, or divide by 0?")
        share: dict[int, list[int]] = defaultdict(list)
        for thread, index, right in (map(int, line) for line in ran.report):
            who = f"thread {thread % threads} of block {thread // threads}"
            if not 0 <= index < n:
                raise Wrong(f"{seen}, {who} wrote y[{index}], outside the array. Its last element is y[{n - 1}].")
            if not right:
                raise Wrong(f"{seen}, {who} changed y[{index}], but not by adding x[{index}] to it once.")
            share[thread].append(index)
        counts = Counter(index for taken in share.values() for index in taken)
        for index, count in counts.most_common(1):
            if count > 1:
                raise Wrong(f"{seen}, {count} threads added to y[{index}]. Only one thread should.")
        if missed := [index for index in range(n) if index not in counts]:
            raise Wrong(f"{seen}, no thread handled {len(missed)} of the elements. The first is y[{missed[0]}].")
        if (most := max(map(len, share.values()))) > -(-n // (blocks * threads)):
            raise Wrong(f"{seen}, one thread handled {most} elements. Divide the elements evenly among all threads.")
        shares.append(share)
    if guarded.status:
        raise Wrong(
            "The sums are right, but some threads read or write beyond the end of an array. Test the index first."
        )
    if host_only := re.search(r"(?m)^[^/\n]*\bstd::(min|max)\b", code):
        raise Wrong(f"nvcc does not allow std::{host_only[1]} in a kernel. Write {host_only[1]}, without std::.")
    return shares


@exercise(
    "You need no loop. Calculate this thread's own index, and add that one element.",
    "In the picture, how many threads are in the blocks before block 2? Which two variables give that number?",
    "The last block may have extra threads. Use an `if`, so that they do not use the arrays.",
    points=2,
)
def add_kernel(answer: Any, site: Site) -> None:
    _shares(answer, "add", [(96, 3, 32), (100, 4, 32), (30, 5, 7), (1, 1, 8)])


@exercise(
    "Begin at the same index as in `add`, and put a `for` loop in place of the `if`.",
    "Each step of the loop adds the number of threads in the whole grid. Which two variables give that number?",
    points=2,
)
def stride_kernel(answer: Any, site: Site) -> None:
    share, *_ = _shares(answer, "add_any", [(100, 3, 8), (100, 1, 1), (100, 1, 32), (100, 4, 32), (3, 2, 4)])
    if share[1][0] != share[0][0] + 1:
        raise Wrong(
            f"The sums are right, but threads 0 and 1 begin at y[{share[0][0]}] and y[{share[1][0]}]. "
            "Neighbouring threads should handle neighbouring elements, so that they can share one read from memory."
        )


@exercise(
    "Follow first.cu: allocate two arrays, copy both in, launch, copy y back and free both. Sizes are in bytes.",
    "cudaMemcpy takes the destination first. The kernel must get the device's pointers, and not x and y.",
    "A launch returns nothing. Call cudaGetLastError() directly after it, and pass the result to `must`.",
    points=3,
)
def host_code(answer: Any, site: Site) -> None:
    lengths = (1000, 300_001)
    arguments = (*(f"{n} 0" for n in lengths), *(f"1000 {number + 1}" for number in range(_MOST_CALLS)))
    runs = cuda.run_on_cpu(text(answer, "CUDA code"), _GIVEN, _CALL_HOST, arguments)
    if runs[0].report == [["returned", "1000", "0"]]:
        raise Untouched("add_on_gpu makes no CUDA calls yet.")
    for n, ran in zip(lengths, runs, strict=False):
        _judge_sums(n, ran)
    calls = [line[0] for line in runs[0].report[:-1]]
    for number, (name, ran) in enumerate(zip(calls, runs[len(lengths) :], strict=False), 1):
        went_on = any(line[0] not in ("cudaFree", "cudaDeviceSynchronize") for line in ran.report[number:])
        if went_on or ran.segfault or not ran.status:
            which = f"{name} number {calls[:number].count(name)}" if calls.count(name) > 1 else f"the {name}"
            why = f"Pass {'cudaGetLastError()' if name == 'launch' else 'its status'} to `must` directly after it."
            raise Wrong(f"The sums are right. But when the check made {which} fail, the program continued. {why}")


def _judge_sums(n: int, ran: cuda.Result) -> None:
    launches = [(int(line[1]), int(line[2])) for line in ran.report if line[0] == "launch"]
    for blocks, threads in launches:
        seen = f"With n = {n:,}, the launch was <<<{blocks}, {threads}>>>."
        if threads != 256:
            raise Wrong(f"{seen} The second number is the threads in a block: at most 1,024, and here 256.")
        if blocks > (enough := -(-n // threads)) + 1:
            raise Wrong(
                f"{seen} The first number is the blocks, and {enough} are enough. The others have nothing to do."
            )
    if ran.segfault:
        raise Wrong(f"With n = {n:,} it crashed. Only kernels and cudaMemcpy can use a pointer from cudaMalloc.")
    if ran.status or not ran.report or ran.report[-1][0] != "returned":
        advice = {
            "illegal memory": " Did the kernel get the device's arrays, and are they n * sizeof(float) bytes long?",
            "invalid argument": " Check the order of the pointers, the direction, and the size in bytes.",
            "invalid configuration": " A launch needs at least one block.",
        }
        why = "".join(words for error, words in advice.items() if error in ran.stderr)
        raise Wrong(f"With n = {n:,} it stopped, and printed {short(ran.stderr.strip())}.{why}")
    if not launches:
        raise Wrong("It never launched the kernel `add`. A launch has <<<blocks, threads>>> after the kernel's name.")
    _, wrong, kept = ran.report[-1]
    if int(wrong):
        raise Wrong(
            f"With n = {n:,}, {int(wrong):,} elements of y are wrong. Are there enough blocks for the last ones? "
            "Did you copy all bytes of x and y to the device, and all bytes of y back?"
        )
    if int(kept):
        raise Wrong(f"{kept} array(s) on the device were never freed, so repeated calls would fill the GPU's memory.")


@exercise(
    "The directives are those of any job with one GPU. The commands are: load, compile, run.",
    "A shell continues after a command that failed, unless `set -e` came first, or the commands are joined by &&.",
    "A program in the current folder is started with ./ before its name.",
    points=3,
)
def cuda_script(answer: Any, site: Site) -> None:
    with JobScript(answer, site, most_minutes=30, one_gpu=True) as job:
        _judge_build_and_run(job, site)


def _judge_build_and_run(job: JobScript, site: Site) -> None:
    ran = _dry_run(job)
    # The script may load another version than the profile's, and that one counts.
    if too_new := _too_new(site, ran.modules):
        ran = _dry_run(job, too_new)
    if "add: command not found" in ran.stderr:
        raise Wrong("bash did not find `add`. A program in the current folder is started with ./ before its name.")
    compiles = [each for each in ran.calls("compiled") if any(Path(word).name == "add.cu" for word in each.args)]
    if (refused := ran.calls("refused")) and not compiles:
        raise Wrong(
            f"The nvcc of this CUDA module is too old to know the architecture {refused[0].args[0]}. "
            "Name the oldest GPU that the job could get, with -arch=sm_NN."
        )
    if compiles and all(_NO_PROGRAM & set(each.args) for each in ran.calls("compiled")):
        option = min(_NO_PROGRAM & set(compiles[0].args))
        raise Wrong(f"With {option}, nvcc does not make a program that the job can start. Leave that option out.")
    ran.must_succeed()
    if not compiles:
        raise Wrong("In a dry run, nvcc was never given add.cu.")
    wanted = job.run("\n".join(site.cuda.setup)).modules if site.cuda else ["cuda"]
    before = ran.all_calls[: ran.all_calls.index(compiles[0])]
    loaded = {name.partition("/")[0] for each in before for name in each.modules}
    if absent := sorted({name.partition("/")[0] for name in wanted} - loaded):
        raise Wrong(f"nvcc was called before the module {absent[0]} was loaded. Load it in the job script.")
    if not any(re.match(r"-(arch|gencode|-gpu-architecture|-generate-code)\b", word) for word in compiles[0].args):
        raise Wrong("nvcc was given no architecture, so it would compile for its default, an old GPU.")
    if refusal := cuda.refusal(tuple(word.replace(str(job.root), "") for word in compiles[0].args)):
        raise Wrong(f"nvcc would refuse its options: {refusal}")
    for partition in (job.script.value("partition") or "").split(","):
        gpu = _capability(site.node_of(partition).gpu_model)
        known = any(word in site.node_of(partition).gpu_model for word in _CAPABILITIES)
        for version in [gpu] if known else [gpu, 90]:  # a GPU that is not named may be a new one
            _judge_architectures(" ".join(["nvcc", *compiles[0].args]), version, "native" not in too_new)
    if not (runs := ran.calls("fresh")):
        older = " It runs an older `add`. Name the new program with -o." if ran.calls("add") else ""
        raise Wrong(f"The script compiles the program, but does not then run it.{older}")
    if (name := Path(runs[0].args[0]).name) not in ("add", "a.out"):
        raise Wrong(f"The program is named {name}. Name it add.")
    if "GB/s" not in ran.stdout + ("" if job.script.find("error") else ran.stderr):
        raise Wrong("The program's output does not reach the job's log, where a later cell reads it.")
    if any(each.env.get("CUDA_VISIBLE_DEVICES") == "" for each in runs):
        raise Wrong("The empty CUDA_VISIBLE_DEVICES hides the job's GPU from the program. Leave it as Slurm set it.")
    ran = _dry_run(job, too_new, compiler_status=1)
    if ran.calls("add") or not ran.status:
        result = "ran the program that an earlier job had left" if ran.calls("add") else "ended with status 0"
        raise Wrong(f"In a dry run where nvcc failed, the script continued, and {result}.")
    if not _dry_run(job, too_new, program_status=1).status:
        raise Wrong("In a dry run where the program failed, the script ended with status 0, which means COMPLETED.")


def _too_new(site: Site, loaded: Sequence[str] = ()) -> list[str]:
    """The architectures that nvcc refuses: the site's, or that of another CUDA module among those loaded."""
    others = [name for name in loaded if not site.cuda or name not in site.cuda.modules]
    named = re.findall(r"(?i)\bcuda/(\d{1,2})\.(\d{1,2})", " ".join(others))
    release = tuple(map(int, named[-1])) if named else site.cuda and site.cuda.release
    return [name for name, since in _SINCE.items() if release and release < since]


def _capability(gpu_model: str) -> int:
    return next((version for word, version in _CAPABILITIES.items() if word in gpu_model), _CAPABILITIES["V100"])


def _judge_architectures(options: str, gpu: int, has_native: bool) -> None:
    codes = re.findall(r"(?:,code=|-code[= ](?!arch))(\S+)", options)
    held = re.findall(r"\b(sm|compute)_(\d{2,3})", " ".join(codes))
    if not re.search(r" (-|--gpu-)code\b", options):  # -arch by itself stores PTX too
        held += [("compute", version) for version in re.findall(r"-(?:arch|architecture)[= ]\w+_(\d{2,3})", options)]
    usable = [int(version) <= gpu and (kind == "compute" or int(version) // 10 == gpu // 10) for kind, version in held]
    if held and not any(usable):
        advice = "Which value of -arch detects the job's GPU?" if has_native else "Build for that GPU."
        raise Wrong(f"The job's GPU may be of version {gpu / 10}, and the program would have no code for it. {advice}")


def _dry_run(job: JobScript, too_new: Sequence[str] = (), compiler_status: int = 0, program_status: int = 0) -> Ran:
    """With fakes for nvcc, for the program that it makes, and for an older `add` that is already there."""
    job.clear()
    job.program("add", folder=job.work)
    (job.work / "add.cu").touch()
    job.program("fresh", f"echo GB/s; exit {program_status}")
    job.program("refused", "exit 1")
    job.program("compiled", f"exit {compiler_status}")
    header = 'case "$*" in *noheader*) ;; *) echo compute_cap ;; esac'
    job.program("nvidia-smi", f"{header}; echo {_capability(job.site.node.gpu_model) / 10}")
    nvcc = f"""for name in {" ".join(too_new)}; do
            case " $*" in *[=\\ ,[]$name*) exec refused $name ;; esac
        done
        [ "$1" = --version ] && exit
        compiled "$@" || exit
        out=a.out is_program=yes run=
        while [ $# -gt 0 ]; do
            case "$1" in -o|--output-file) out=$2 ;; -o=*|--output-file=*) out=${{1#*=}} ;; esac
            case "$1" in {"|".join(sorted(_NO_PROGRAM))}) is_program= ;; -run|--run) run=yes ;; esac
            shift
        done
        [ "$is_program" ] || {{ rm -f "$out"; : >"$out"; exit; }}
        printf '#!/bin/sh\\nexec fresh "$0"\\n' >"$out" && chmod +x "$out" || exit
        [ -z "$run" ] || exec fresh "$out" """
    job.program("nvcc", nvcc)
    return job.submit()


@exercise(
    "First look for machine code that has the GPU's major version and is not newer than the GPU. Then look for PTX.",
    "PTX works on its own version and on every later one, but never on an earlier one.",
)
def outcomes(answer: Any, site: Site) -> None:
    right = {
        "A": ("translated", "-arch=sm_70 stores two things. Can a GPU of version 8.0 use one of them?"),
        "B": ("fails", "The GPU is older than all the code in the file. Can a GPU run code for a later version?"),
        "C": ("ready", "8.0 and 8.6 have the same major version, and the GPU's version is the later one."),
        "D": ("fails", "This build stores no PTX. Does machine code for 8.0 run on another major version?"),
    }
    choices(answer, ("ready", "translated", "fails"), right)


@exercise(
    "Give -gencode once for each piece of code that the file must hold. Here there are three.",
    "`code=sm_NN` is machine code, and `code=compute_NN` is PTX. `arch=` always takes a compute_NN.",
    points=2,
)
def arch_flags(answer: Any, site: Site) -> None:
    try:
        flags = shlex.split(text(answer, "nvcc's options").replace("\\\n", " "))
    except ValueError as error:
        raise Wrong(f"A shell could not read these options: {error}.") from None
    if not flags:
        raise Untouched("There are no options yet.")
    if not flags[0].startswith("-"):
        raise Wrong(f"Give only the options, which begin with -. This begins with {short(flags[0])}.")
    for flag in flags:
        if flag in _NO_PROGRAM or re.fullmatch(r"(-o|--output-file)(=.*)?|.*\.cu", flag):
            raise Wrong(
                f"Give only the options that choose the GPUs, and leave out {flag}. The next cells add the rest."
            )
    if any(flag.endswith("native") for flag in flags):
        raise Wrong("`native` means the GPU of the machine that compiles, and a login node has none.")
    nvcc = cuda.nvcc()
    with DryRun() as dry_run:
        dry_run.env |= {"NVCC_CCBIN": str(nvcc.with_name("g++"))}
        plan = dry_run.run(
            shlex.join([str(nvcc), "--dryrun", *flags, "-c", "add.cu"])
        )  # it lists its steps, and runs none
    if plan.status:
        raise Wrong(f"nvcc refuses these options: {plan.stderr.strip().rpartition(chr(10))[2][:300]}")
    held = set(re.findall(r"kind=(elf|ptx),sm=(\d+)\b", plan.stderr))
    listed = ", ".join(f"{'PTX' if kind == 'ptx' else 'machine code'} for {sm}" for kind, sm in sorted(held))
    for gpu, version in (("V100", "70"), ("A100", "80")):
        if ("elf", version) not in held:
            raise Wrong(f"The file would hold {listed or 'no GPU code'}. It has no machine code for the {gpu}.")
    if ("elf", "90") not in held and not any(kind == "ptx" and int(sm) <= 90 for kind, sm in held):
        raise Wrong(f"The file would hold {listed}. An H100, of version 9.0, could use none of that.")
    for name in (name for name in _too_new(site) if re.search(rf"\b{name}\b", " ".join(flags))):
        raise Wrong(f"The nvcc at {site.title} is too old to know {name}. PTX for an older GPU also works on an H100.")
