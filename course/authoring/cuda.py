"""Run a participant's CUDA code with no GPU: a C++ compiler builds it for the CPU, and cuda_on_cpu.h is the GPU."""

import re
import shlex
import shutil
import signal
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from course.authoring.dryrun import DryRun
from course.curriculum.exercises import Crashed, Wrong
from course.errors import Unavailable
from course.software import optional

MAX_CHARACTERS = 20_000
CPU_SECONDS = 2  # for one run

# What the compiler's words mean, for somebody who knows only Python.
_ADVICE = {
    r"^'(cuda|__)\w+' was": "Check its spelling. The check knows only the CUDA calls of this lesson.",
    r"^'blocks_for' was": "That is a Python function. Write the same calculation here in C++.",
    r"^'(?!cuda|__|blocks_for)\w+' was not": "Check its spelling. A new variable needs its type, as in `int i = 0;`.",
    r"missing terminating": r"If a Python string contains a \n for C++, write r before its opening quotes.",
    r"from 'int' to 'const char": "A string goes in double quotes. Single quotes are for one character.",
    r"invalid preprocessing directive|stray '#'": "A comment begins with //.",
    r"operand types are .*'dim3'": "The grid's variables need their .x, as in threadIdx.x.",
    r"invalid use of void": "A launch returns no status. Put it on a line of its own, and ask for the status after it.",
    r"cudaMalloc\(float\*,": "Each pointer needs its own * where it is declared, and an & here.",
    r"^expected '\(' before": "The condition of an `if` or a loop goes in round brackets, with no colon after it.",
    r"^expected (',' or )?';' before": "Each statement ends with a semicolon. Look at the previous line too.",
    r"^redefinition of": "The check has its own definition of that function, so leave it out.",
}
# Python's division. The compiler sees a comment, and reports an error on some later line.
_FLOOR_DIVISION = re.compile(r"(?m)^[^/\n]*[\w)] *// *[\w.]+ *[;,+)>]")


@dataclass(frozen=True)
class Result:
    status: int
    report: list[list[str]]  # the words of each line that begins with @
    stdout: str
    stderr: str

    @property
    def segfault(self) -> bool:
        return self.status - 128 in (signal.SIGSEGV, signal.SIGBUS)


def nvcc() -> Path:
    return optional.require("nvcc")


def compiler() -> str:
    if installed := optional.find("nvcc"):
        return str(installed.with_name("g++"))
    if found := shutil.which("c++"):
        return found
    raise Unavailable("This check needs a C++ compiler. `course install nvcc` brings one.")


@lru_cache(maxsize=128)  # a demo checks again each answer that it needs
def run_on_cpu(code: str, before: str, after: str, runs: tuple[str, ...]) -> list[Result]:
    """Compile `code` between the judge's own two parts, and run it once for each string of arguments."""
    if len(code) > MAX_CHARACTERS:
        raise Wrong(f"The code has {len(code):,} characters, and the check accepts at most {MAX_CHARACTERS:,}.")
    launches = re.sub(r"(?s)<<<(.*?)>>>", r" * on_cpu::Launch(\1)", code.removeprefix("\ufeff"))
    with DryRun() as dry_run:
        shutil.copy(Path(__file__).with_name("cuda_on_cpu.h"), dry_run.work)
        for header in ("cuda.h", "cuda_runtime.h"):
            (dry_run.work / header).touch()
        source = f'#include "cuda_on_cpu.h"\n{before}\n#line 1 "answer"\n{launches}\n\n#line 1 "check"\n{after}'
        (dry_run.work / "program.cpp").write_text(source, encoding="utf-8")
        built = dry_run.run(f"LC_ALL=C {shlex.quote(compiler())} -std=c++17 -w -I. program.cpp -o program")
        if built.status:
            raise Crashed(_compile_error(built.stderr, code))
        return [_run(dry_run, arguments) for arguments in runs]


@lru_cache(maxsize=32)
def refusal(arguments: tuple[str, ...]) -> str:
    """What the real nvcc says about a misspelt option. Nothing if there is no such option, or no nvcc."""
    if not (installed := optional.find("nvcc")):
        return ""
    with DryRun() as dry_run:
        dry_run.env["NVCC_CCBIN"] = compiler()
        said = dry_run.run(shlex.join([str(installed), "--dryrun", *arguments])).stderr
    # A site's nvcc may know other versions of GPU than this one does.
    found = re.search(r"(?m)^nvcc fatal *: ((?:Unknown option|Unsupported gpu architecture|Value) '.*)", said)
    return found[1] if found and not re.search(r"'(sm|compute)_\d{2,3}[af]?'", found[1]) else ""


def _compile_error(said: str, code: str) -> str:
    if division := _FLOOR_DIVISION.search(code):
        line = code.count("\n", 0, division.start()) + 1
        return f"It does not compile. Line {line}: in C++, // begins a comment. Divide whole numbers with a single /."
    if own := re.search(r"(?m)^answer:(\d+):\d+: (?:fatal )?error: (.*)", said):
        advice = "".join(f" {words}" for error, words in _ADVICE.items() if re.search(error, own[2]))
        return f"It does not compile. Line {own[1]}: {own[2][:300]}.{advice}"
    first = re.search(r"(?:error: |undefined reference).*", said)
    return (
        "The check cannot call your function. Do not change its name and parameters, and close every brace. "
        f"The compiler said: {(first[0] if first else said)[:300]}"
    )


def _run(dry_run: DryRun, arguments: str) -> Result:
    ran = dry_run.run(f"ulimit -c 0; ulimit -St {CPU_SECONDS}; ./program {arguments}; exit $?")
    if ran.status - 128 in (signal.SIGXCPU, signal.SIGXFSZ):
        raise Wrong("It did not finish. Is there a loop that never ends?")
    lines = ran.stdout.splitlines()
    report = [line.split()[1:] for line in lines if line.startswith("@ ")]
    return Result(ran.status, report, "\n".join(x for x in lines if x and not x.startswith("@ ")), ran.stderr)
