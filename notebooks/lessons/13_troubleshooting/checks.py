"""Lesson 13: broken jobs, the closing project, and a support request.

A repair starts from the broken lines, so it counts as unanswered for as long as it fails just as they did.
"""

import os
import re
import tempfile
import tracemalloc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any

from course.authoring import (
    JOB_ID,
    Crashed,
    JobScript,
    Ran,
    Site,
    Untouched,
    Wrong,
    call,
    exercise,
    modules,
    must_work_in_a_job,
    short,
    text,
)

_AS_BEFORE = "The job still fails in the same way."
_LINES = "the job's lines"


@contextmanager
def _job(answer: Any, site: Site, python: str | None = None) -> Iterator[JobScript]:
    """The lines follow the lesson's header. The shell code `python` stands for Python."""
    with JobScript(answer, site) as job:
        if job.asked.minutes is None or job.asked.memory_mb is None:
            raise Wrong("The header has no --time and no --mem, so keep both of these directives in your lines.")
        if python:
            job.python(python)
        yield job


def _commands(answer: str) -> str:
    return re.sub(r"(?m)(?:^|\s)#.*", "", answer)


def _log(ran: Ran) -> str:
    return ran.stdout + ran.stderr


def _run_length(job: JobScript) -> tuple[Ran, bool]:
    """The run, and whether Python ran length.py in the folder from which the job was submitted."""
    (job.work / "review.txt").touch()
    (job.work / "length.py").write_text(f"open('review.txt')\nopen({str(job.work / 'started')!r}, 'w')\n")
    return job.submit(), (job.work / "started").exists()


@exercise("The letter after the number is its unit: K, M, G or T.")
def length_job(answer: Any, site: Site) -> None:
    if re.search(r"(?mi)^#SBATCH [^#\n]*--mem[= ]8000GB?\b", text(answer, _LINES)):
        raise Untouched(f"{_AS_BEFORE} No node has 8,000 gigabytes.")
    with _job(answer, site) as job:
        if not 7600 <= (memory := job.asked.memory_mb or 0) <= 8192:  # 8G is right too
            raise Wrong(f"The job asks for {memory:,} MB, and should ask for 8,000 MB. Check the number and its unit.")
        ran, started = _run_length(job)
        ran.must_succeed()
        if not started:
            raise Wrong("The request is right, but the job no longer runs length.py.")


@exercise(
    "In which folder does a job start, before any cd?",
    "You can stay in that folder. Or you can use the variable in which Slurm keeps its path: see lesson 01.",
)
def folder_job(answer: Any, site: Site) -> None:
    no_path = "Do not write the folder's path into the script, because the check submits it from a different folder."
    with _job(answer, site) as job:
        if Path(job.script.value("chdir") or ".") != Path():
            raise Wrong(f"--chdir makes the job start in another folder. {no_path}")
        ran, started = _run_length(job)
        if f"{job.root}/length.py" in ran.stderr and re.search(r"\$\{?(0|BASH_SOURCE)", _commands(answer)):
            raise Untouched(f"{_AS_BEFORE} Python looked in the folder that has Slurm's copy of the script.")
        if re.search(r"\bcd: ", ran.stderr):
            raise Wrong(f"Your cd failed. {no_path} {ran.complaint}")
        if re.search(r"""\bcd +["']?(/|~/|\$\{?HOME\}?/)""", _commands(answer)) and not started:
            raise Wrong(no_path)
        if "review.txt" in ran.stderr and not started:
            raise Wrong("Python found length.py, but it ran in another folder, so length.py did not find review.txt.")
        if not started:
            raise Wrong(
                f"Python did not run length.py in the folder from which the job was submitted. {ran.complaint}".strip()
            )
        ran.must_succeed()


@exercise(
    "There are two repairs: change the version, and add both settings from the table.",
    "A setting affects only the commands that come after it.",
    points=2,
)
def count_job(answer: Any, site: Site) -> None:
    with _job(answer, site, 'case "$*" in *count*) touch started; exit "${ENDING:-0}" ;; esac') as job:
        job.env["COURSE_MODULES"] = str(job.home)
        job.program("module", 'case "$*" in av*|spider*) ;; *wordcount*) echo "$*" >> asked; exit 1 ;; esac')
        job.program("ml", 'exec module "$@"')
        ran, asked, started = job.submit(), job.work / "asked", job.work / "started"
        if started.exists() and asked.exists():
            if "wordcount/2.1" in asked.read_text():
                raise Untouched(f"{_AS_BEFORE} The module does not load, and the script continues.")
            raise Wrong(
                "In a dry run in which the module did not load, the script continued with count.py. "
                "Which setting stops a script at the first failure? Put it before `module load`."
            )
        if asked.exists() and not ran.status:
            raise Wrong("In a dry run in which the module did not load, the job would have been COMPLETED.")
        job.program("module", ":")
        job.env["ENDING"] = "1"
        ran = job.submit()
        if not started.exists():
            raise Wrong(f"The script never runs count.py. {ran.complaint}".strip())
        if not ran.status:
            raise Wrong(
                "In a dry run in which count.py crashed, the job would have been COMPLETED. The exit status of a "
                "pipeline is that of its last command, and `tee` succeeded. Use the second setting in the table, "
                "with its -o, before the pipeline."
            )
        # Only the practice cluster finds the course's modules without it.
        if not site.is_practice and not re.search(r"\buse\b|MODULEPATH", _commands(answer)):
            raise Wrong("Keep the line with `module use`. Without it, Lmod does not find the course's modules.")
    with _job(answer, site, 'case "$*" in *count*) echo "counted with $(wordcount --version)" ;; esac') as job:
        modules.use_lmod(job)
        (ran := job.submit()).must_succeed()
        saved = job.work / "count.txt"
        if not (used := saved.exists() and re.search("counted with (.*)", saved.read_text())):
            raise Wrong("The job no longer saves the output of count.py in count.txt. Keep the `tee`.")
        if used[1] != "wordcount 2.0":
            raise Wrong(f"count.py ran with {used[1] or 'no wordcount'}. Load the newest version, and name it.")
        if used[0] not in _log(ran) or not re.search(r"\btee\b", _commands(answer)):
            raise Wrong("Keep the `tee`, so that the output of count.py goes to the log and also to count.txt.")


_ACTIVATE = """export VIRTUAL_ENV={env} BEFORE="$PATH" PATH="{env}/bin:$PATH"
deactivate() {{ PATH=$BEFORE; }}
[ "$0" != "$BASH_SOURCE" ] || echo "in a new shell"
"""
_TIDY = """case "$*" in *tidy.py*) ;; *) exit 0 ;; esac
for last; do :; done
[ -f "$last" ] || {{ echo "python: can't open file $last in $PWD" >&2; exit 2; }}
echo "{python} Python"; exit {status}"""


def _in_the_dry_run(answer: str) -> str:
    """A full path to the lesson's folder becomes the dry run's folder. In marking, that path does not exist."""

    def moved(found: re.Match[str]) -> str:
        real = Path(os.path.expandvars(found[0])).expanduser()
        return "${SLURM_SUBMIT_DIR}/envs" if real.is_dir() or not Path("envs/reviews").is_dir() else found[0]

    answer = answer.replace(f"{Path.cwd()}/envs/", "${SLURM_SUBMIT_DIR}/envs/")
    return re.sub(r"""(?<![^\s"'=:])[/~$][^\s"':]*/13_troubleshooting/envs(?=/)""", moved, answer)


@exercise(
    "The job's own shell must read the file. `bash FILE` starts a new shell.",
    "Lesson 02 has the command for that, under 'What activation does'.",
)
def tidy_job(answer: Any, site: Site) -> None:
    if re.search(r"\bpip3? +install\b", _commands(text(answer, _LINES))):
        raise Wrong(
            "Do not install anything. The package is already in envs/reviews, and the job must use that Python."
        )
    # Single quotes around a full path would hide the variable that replaces it.
    lines = re.sub(r"'(\$\{SLURM_SUBMIT_DIR\}/envs/[^']*)'", r'"\1"', _in_the_dry_run(answer))
    with _job(lines, site, _TIDY.format(python="inherited", status=1)) as job:
        env = job.work / "envs/reviews"
        for name in ("python", "python3"):
            job.program(name, _TIDY.format(python="own", status=0), env / "bin")
        (env / "bin/activate").write_text(_ACTIVATE.format(env=env))
        (job.work / "tidy.py").touch()
        ran = job.submit()
    if "inherited Python" in ran.stdout:
        if "in a new shell" in ran.stdout:
            raise Untouched(f"{_AS_BEFORE} The environment was activated in a new shell, which ended immediately.")
        raise Wrong(
            "tidy.py ran with the Python that the job inherited, and it needs the Python of envs/reviews. "
            f"Activate the environment before that line, in the job's own shell. {ran.complaint}".strip()
        )
    ran.must_succeed()
    if "own Python" not in ran.stdout:
        raise Wrong("tidy.py did not run, or its output did not reach the log. Run it with the Python of envs/reviews.")


# Like a kill, _exit leaves the buffer unwritten. `srun --unbuffered` gives Python a terminal, so it writes each line.
_TRAIN = r"""import os, re
open('started', 'w')
print('step 1', flush=bool(re.search(r' -u\b| --unb|PYTHONUNBUFFERED=[^0]', os.environ.get('SRUN_OPTIONS', ''))))
os._exit(0)
"""


@exercise(
    "Write all three fields of the time, which are hours:minutes:seconds. Add about a quarter as a margin.",
    "Python's own options go before the program's name. A variable must be exported, or be set on the same line.",
    points=2,
)
def train_job(answer: Any, site: Site) -> None:
    with _job(answer, site) as job:
        minutes = job.asked.minutes or 0
        job.env |= dict(re.findall(r"(PYTHONUNBUFFERED)=(\w+)", job.script.value("export") or ""))
        (job.work / "train.py").write_text(_TRAIN)
        ran = job.submit()
        if not (job.work / "started").exists():
            raise Wrong(f"Your lines never started train.py. {ran.complaint}".strip())
        ran.must_succeed()
    silent = "step 1" not in _log(ran)
    if job.script.value("time") == "00:20" and silent:
        raise Untouched(f"{_AS_BEFORE} It has one minute, and its output is lost when it is killed.")
    if not 20 < minutes <= 60:
        why = (
            "That leaves no margin, so the job is killed if it is a little slower."
            if minutes == 20
            else "Two fields are minutes:seconds, and three are hours:minutes:seconds."
        )
        raise Wrong(f"The limit is {minutes:g} minute(s), and should be more than 20 and at most 60. {why}")
    if silent:
        raise Wrong(
            "In a dry run, train.py printed a line and was killed, and the line never reached the log. "
            + _why_silent(_commands(answer))
        )


def _why_silent(commands: str) -> str:
    if re.search(r"train\.py.*>", commands):
        return "Do not send the output to another file."
    if re.search(r"train\.py +-u", commands):
        return "An option after train.py goes to that program, and not to Python."
    if "PYTHONUNBUFFERED" in commands:
        return "Set the variable to 1 before Python starts. Export it, or set it on the same line as the command."
    if "stdbuf" in commands:
        return "stdbuf has no effect on Python, which has its own buffer."
    return "The line was still in Python's buffer."


_FIRST, _SECOND = "One two three four five.", "Six seven eight nine ten."
_ODD = "Ça, c'est <b> l'été - 42!"
_PARAGRAPHS = (
    (
        f"{_FIRST}\n\n{_SECOND}",
        [_FIRST, _SECOND],
        "A paragraph ends at an empty line or at the end of the text, and five words are enough.",
    ),
    ("One two\nthree four\nfive.\n", [_FIRST], "The lines of one paragraph are joined, with one space between them."),
    (
        "  One  two\tthree\n   four five. ",
        [_FIRST],
        "`split()`, with no argument, splits at any amount of white space.",
    ),
    (f"{_FIRST}\n \t\n{_SECOND}\n", [_FIRST, _SECOND], "A line with only white space counts as empty."),
    (f"\n\nThe heading of four\n\n\n\n{_FIRST}\n\n17\n\n", [_FIRST], "Keep only paragraphs of five words or more."),
    (f"{_FIRST}\n\nThe end", [_FIRST], "The last paragraph also needs five words or more."),
    (f"It's  a  well-known  fact\n\n{_FIRST}", [_FIRST], "Count the words that `split()` gives, with no argument."),
    (f"{_ODD}\n\nI a m o k", [_ODD, "I a m o k"], "Keep every word as it is, and change only the white space."),
    (
        f"{_SECOND}\n\n \n\n{_FIRST}\n\n{_SECOND}",
        [_SECOND, _FIRST, _SECOND],
        "Keep the paragraphs in their order, also if one of them is repeated.",
    ),
)


@exercise(
    "Go through the lines and collect their words. A paragraph is complete at a line with no words, and at the end.",
    r"Or use re.split. In a pattern, \n is the end of a line, and \s* is any amount of white space.",
    points=2,
)
def paragraphs(answer: Any, site: Site) -> None:
    for raw, wanted, advice in _PARAGRAPHS:
        got = call(answer, raw)
        if not isinstance(got, list) or not all(isinstance(each, str) for each in got):
            raise Wrong(f"paragraphs({raw!r}) gave {short(got)}. Return a list, with one string for each paragraph.")
        if got != wanted:
            raise Wrong(f"paragraphs({raw!r}) gave {short(got)}, and should give {wanted}. {advice}")


@exercise(
    "The directives are those of any job with one GPU. After them, you need `set`, `export` and the two programs.",
    "Slurm puts the job's id in a variable. Lesson 01 has its name.",
    'Put double quotes around "$@", around the prompt and around every variable, because they may contain spaces.',
    points=3,
)
def project_script(answer: Any, site: Site) -> None:
    options = ["--data", "my notes.txt", "--size", "workshop", "--steps", "7"]
    with JobScript(answer, site, most_minutes=60, one_gpu=True) as job:
        piped = job.root / "piped"  # generate also takes its prompts from its input
        job.workloads(f'case "$*" in *.generate*) cat > {piped} ;; esac')
        ran = job.submit(*options)
        training, writing = job.workload("finetune"), job.workload("generate")
        if ran.all_calls.index(writing.call) < ran.all_calls.index(training.call):
            raise Wrong("generate starts before finetune, when there is no model yet. Train first.")
        _judge_arguments(training.options, writing.options, job.runs)
        _judge_prompts(writing.options.text, piped.read_text(), job.source)
        for started in (training.call, writing.call):
            if started.env.get("HF_HUB_OFFLINE", "").upper() not in ("1", "ON", "YES", "TRUE"):
                raise Wrong("One of the programs did not see HF_HUB_OFFLINE set to 1. Is it exported, before both?")
            job.must_use("python", started)
        for failing in ("finetune", "generate"):
            job.workloads(f'case "$*" in *.{failing}*) exit 1 ;; esac')
            ran = job.submit(*options)
            pipe = " A pipeline hides a failure, unless pipefail is set." if "| tee" in job.source else ""
            if failing == "finetune" and len(ran.calls("workload")) > 1:
                raise Wrong(f"In a dry run in which the training failed, the script still started generate.{pipe}")
            if not ran.status:
                raise Wrong(f"In a dry run in which {failing} failed, the job would have been COMPLETED.{pipe}")


def _judge_arguments(trained: Any, written: Any, runs: Path) -> None:
    if (trained.data, trained.size, trained.steps) != (Path("my notes.txt"), "workshop", 7):
        raise Wrong(
            "After `sbatch project.sh --data 'my notes.txt' --size workshop --steps 7`, the training had "
            f"--data {trained.data}, --size {trained.size or '(not set)'} and --steps {trained.steps or '(not set)'}. "
            "Give it all of the script's arguments, in double quotes, and do not set these options again after them."
        )
    if {trained.out, written.runs} != {runs}:
        raise Wrong("The --out of finetune and the --runs of generate should both be $COURSE_RUNS.")
    if written.run.removeprefix("finetune-") != JOB_ID and Path(written.run) != runs / f"finetune-{JOB_ID}":
        raise Wrong(
            f"In job {JOB_ID}, --run was {written.run!r}. It must be this job's id, so that generate never uses "
            "another job's model. Slurm keeps the id in the variable SLURM_JOB_ID."
        )


def _judge_prompts(prompts: list[str], piped: str, source: str) -> None:
    if not "".join(prompts or [piped]).strip():
        raise Wrong("generate got no prompt, so the model has no text to continue.")
    if any(each.endswith("/my runs") for each in prompts):
        raise Wrong("generate would use $COURSE_RUNS as a prompt. Put --runs before it.")
    if prompts == ["PROMPT"]:
        raise Wrong("Replace PROMPT with a few words of your own, in double quotes.")
    if len(prompts) > 1 and any(
        " " not in each and not re.search(rf"""["']{re.escape(each)}["']""", source) for each in prompts
    ):
        raise Wrong(
            f"generate got {len(prompts)} separate prompts, {short(prompts)}, and would continue each of them. "
            "Put double quotes around the prompt, so that it is one argument."
        )


def _sample() -> Iterator[str]:
    yield from (f" {'Très' * 30},  {number}\t{'long' * 30}\n" + "\n" * (number % 2) for number in range(4000))
    yield "The end. The end."


def _judge_words(words: Any) -> None:
    if words is None:
        raise Wrong("read_words(path) gave nothing. Use `yield` to give each word to the caller.")
    if isinstance(words, str):
        raise Wrong("read_words(path) returned one string. `return` ends a function, so use `yield` for each word.")
    if not isinstance(words, Iterable):
        raise Wrong(f"read_words(path) gave {short(words)}, and a `for` loop cannot go through that.")
    end = object()
    try:
        for got, wanted in zip_longest(words, (word for line in _sample() for word in line.split()), fillvalue=end):
            if got is end:
                raise Wrong(
                    "The words ended before the file did. `return` ends a function, and `yield` does not. "
                    "Is the `yield` inside both loops?"
                )
            if not isinstance(got, str):
                raise Wrong(
                    f"It gave a {type(got).__name__} instead of one word. Give each word separately, as a string."
                )
            if got != wanted:
                raise Wrong(
                    f"It gave {short(got)}, which is not the file's next word. `split()`, with no argument, splits a "
                    "line into its words. Give each of them, and do not change it."
                )
    except Wrong:
        raise
    except Exception as error:  # a generator runs only now
        closed = " `return` leaves the `with` block, which closes the file. Use `yield` inside the block."
        raise Crashed(
            f"A loop over read_words(path) raised {type(error).__name__}: {error}"
            + (closed if "closed file" in str(error) else "")
        ) from None


@exercise(
    "You need two loops. The outer loop goes through the file's lines, and the inner loop through one line's words.",
    "`yield` each word, and return nothing. Do not use read() or readlines(), because both read the whole file.",
    points=2,
)
def read_words(answer: Any, site: Site) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder) / "reviews.txt").open("w", encoding="utf-8") as file:
            file.writelines(_sample())
        size, tracing = path.stat().st_size, tracemalloc.is_tracing()
        tracemalloc.start()
        try:
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            _judge_words(words := call(answer, str(path), shown="read_words(path)", must_return=False))
            peak = tracemalloc.get_traced_memory()[1] - before
        finally:
            if not tracing:
                tracemalloc.stop()
    if peak > size / 2:
        held = f"For a file of {size // 1000:,} kB, it had {peak // 1000:,} kB in memory at one time."
        if isinstance(words, list):
            raise Untouched(f"{_AS_BEFORE} {held} A list keeps all the words in memory.")
        raise Wrong(f"{held} It gives one word at a time, but does it read the whole file first, or keep the words?")
    must_work_in_a_job(answer)


_FACTS = {
    r"(?<!\d)88412(?!\d|\.out)": "say which job failed. Its id is the first thing that the staff need",
    r"uncorrectable ecc error": "quote the first error. The line from srun is only an effect of that error",
    r"/scratch/ada/reviews/tune\.sh": "have the full path of the job script",
    r"/scratch/ada/reviews/tune-88412\.out": "have the full path of the log",
    r"\bgpu17\b": "name the node on which the job failed. That node is the likely cause",
    r"(?<!\d)88390(?!\d)": "name the job that worked. That job shows that the script is correct",
}
_FAILED = re.compile(r"fail|crash|error|stop|died|dies|abort|broke|problem|issue|killed|fault|trouble|ecc")
_WORKED = re.compile(r"\bwork(s|ed|ing)?\b|complet|succe|\bfine\b|\bok\b|finish|\bgood\b|\bwell\b|normally|correctly")
_NOT = re.compile(r"\b(no|not|never|without|cannot)\b|n['\u2019]t\b")
_NO_CLAIM = re.compile(
    r"\b(please|whether|if|expect\w*|should|could|would|will|until|fine for|exclud\w*|re-?run|cop(y|ies))\b"
)


def _outcomes(request: str, failed: str, worked: str) -> tuple[int, int]:
    """For two jobs or nodes, how many more clauses say that it worked than that it failed."""
    votes = {failed: 0, worked: 0}
    for sentence in re.split(r"[.;!?]\s|\n|\b(?:but|while|whereas|(?:al)?though|however|unlike|so)\b", request):
        both = failed in sentence and worked in sentence
        for clause in re.split(r"[,()]|\band\b", sentence) if both else [sentence]:
            if len(named := [name for name in votes if name in clause]) == 1 and not _NO_CLAIM.search(clause):
                vote = bool(_WORKED.search(clause)) - bool(_FAILED.search(clause))
                votes[named[0]] += (
                    -vote if _NOT.search(re.sub(r"(not?|n't) chang\w+|without (any )?chang", "", clause)) else vote
                )
    return votes[failed], votes[worked]


@exercise(
    "Go through the four points of the list, and write a sentence for each.",
    "The same script worked once and failed once. What was different? Give both job ids.",
    points=2,
)
def support_request(answer: Any, site: Site) -> None:
    words = " ".join(text(answer, "your request").lower().split())
    if words in ("", "# your lines here"):
        raise Untouched("The request is still empty.")
    if "madeupforlesson" in words:
        raise Wrong(
            "The request contains your token, and anyone who reads it could use your account. Remove the token."
        )
    if lacking := [fault for fact, fault in _FACTS.items() if not re.search(fact, words)]:
        raise Wrong("\n".join(f"The request does not {fault}." for fault in lacking))
    request = re.sub(r"\S*tune-88412\.out", "", answer.lower())
    failed, worked = _outcomes(request, "88412", "88390")
    if failed > worked and worked <= 0:
        raise Wrong("The request seems to have the two jobs swapped. Say clearly which job failed, and which worked.")
    failed, worked = _outcomes(request, "gpu17", "gpu03")
    if worked < 0 <= failed:
        raise Wrong("The request seems to have the two nodes swapped. The log names the node on which the job failed.")
