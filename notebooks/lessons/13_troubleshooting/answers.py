import itertools
import json
import re
from pathlib import Path

from course.authoring.answers import edited


def length_job(solution, site):
    return [edited(solution, "--mem=8000M", "--mem 8g"), edited(solution, "8000M", "8000")], [
        (edited(solution, "8000M", "8000K"), "its unit"),
        (edited(solution, "8000M", "7G"), "7,168 MB"),
        (edited(solution, "8000M", "0"), "all of the node's memory"),
        (edited(solution, "8000M", "8 GB"), "Line 2: "),
        (edited(solution, "#SBATCH --mem=8000M\n", ""), "keep both"),
        (edited(solution, "python length.py", ""), "no longer runs"),
    ]


def folder_job(solution, site):
    cd = 'cd "$SLURM_SUBMIT_DIR"\n'
    return [edited(solution, cd, ""), edited(solution, cd, "set -x\ncd ${SLURM_SUBMIT_DIR:-.}\npwd; ls\n")], [
        (edited(solution, cd, "cd ~\n"), "did not run length.py"),
        (edited(solution, cd, 'cd "$(dirname "$SLURM_SUBMIT_DIR")"\n'), "did not run length.py"),
        (edited(solution, cd, "cd /home/ada/course\n"), "Your cd failed"),
        (edited(solution, cd, "#SBATCH --chdir=/tmp\n"), "Do not write the folder's path"),
        (edited(solution, f"{cd}python ", 'cd "$(dirname "$0")"\npython "$SLURM_SUBMIT_DIR"/'), "review.txt"),
    ]


def count_job(solution, site):
    by_hand = edited(solution, "set -eo pipefail\nmodule purge\n", "").replace("/2.0", "/2.0 || exit")
    right = [f'{by_hand}exit "${{PIPESTATUS[0]}}"']
    wrong = [
        (edited(solution, "-eo pipefail", "-e"), "exit status of a pipeline"),
        (edited(solution, "-eo pipefail", "-eu"), "exit status of a pipeline"),
        (edited(solution, "-eo pipefail", "-e pipefail"), "with its -o"),
        (edited(solution, "-eo", "-o"), "continued with count.py"),
    ]
    if site.is_practice:  # Lmod is slow, and the same for every site
        right += [edited(solution, "-eo", "-euo")]
        wrong += [
            (edited(solution, "/2.0", ""), "wordcount 1.0"),
            (edited(solution, "/2.0", "/2.1"), "unknown"),
            (edited(solution, "| tee", ">"), "Keep the `tee`"),
        ]
    else:
        wrong += [(edited(solution, 'module use "$COURSE_MODULES"\n', ""), "`module use`")]
    return right, wrong


def tidy_job(solution, site):
    activate = "source envs/reviews/bin/activate\n"
    right = [
        edited(solution, activate, "envs/reviews/bin/"),
        edited(solution, "source ", ". ./") + "deactivate\n",
        edited(solution, "source ", "source /home/ada/course/work/13_troubleshooting/"),
        edited(solution, "source ", "source ~/course/work/13_troubleshooting/"),
        edited(solution, activate, f"source '{Path.cwd()}/envs/reviews/bin/activate'\n"),
        edited(solution, activate, 'export PATH="$PWD/envs/reviews/bin:$PATH"\n'),
    ]
    return right, [
        (edited(solution, activate, ""), "that the job inherited"),
        (edited(solution, "source ", ""), "Permission denied"),
        (edited(solution, "source ", "source ~/"), "does not exist"),
        (edited(solution, activate, "") + activate, "that the job inherited"),
        (edited(solution, activate, "cd envs/reviews\nsource bin/activate\n"), "can't open file"),
        (edited(solution, activate, f"{activate}pip install reviewtools\n"), "Do not install"),
    ]


def train_job(solution, site):
    right = [
        edited(solution, "python -u", "PYTHONUNBUFFERED=1 python3").replace("00:25:00", "30"),
        edited(solution, "python -u", "srun --unbuffered python").replace("00:25:00", "1:00:00"),
        edited(solution, "python -u", "#SBATCH --export=ALL,PYTHONUNBUFFERED=1\npython"),
    ]
    return right, [
        (edited(solution, "-u train.py", "train.py -u"), "not to Python"),
        (edited(solution, "python -u", "srun python"), "never reached the log"),
        (edited(solution, "python -u", "PYTHONUNBUFFERED=1\npython"), "Export it"),
        (edited(solution, "train.py", "train.py > steps.txt"), "another file"),
        (edited(solution, "00:25:00", "20:00"), "no margin"),
        (edited(solution, "00:25:00", "00:25"), "Two fields are minutes:seconds"),
        (edited(solution, "00:25:00", "25:00:00"), "1500 minute(s)"),
    ]


def paragraphs(solution, site):
    def by_lines(raw):
        groups = itertools.groupby(map(str.split, raw.splitlines()), key=bool)
        found = [list(itertools.chain(*lines)) for _, lines in groups]
        return [" ".join(words) for words in found if len(words) > 4]

    def cut(pattern=r"\n\s*\n", least=5, join=lambda block: " ".join(block.split()), words=str.split):
        return lambda raw: [join(block) for block in re.split(pattern, raw) if len(words(block)) >= least]

    return [by_lines, cut(r"\n[ \t]*\n")], [
        (cut(r"\n"), "are joined"),
        (cut(r"\n\n"), "only white space"),
        (cut(least=4), "five words or more"),
        (cut(least=6), "five words are enough"),
        (cut(join=lambda block: block.replace("\n", " ").strip()), "any amount of white space"),
        (cut(words=re.compile(r"\w+").findall), "Count the words"),
        (cut(join=str.split), "one string for each paragraph"),
        (lambda raw: iter(by_lines(raw)), "Return a list"),
        (lambda raw: list(dict.fromkeys(by_lines(raw))), "is repeated"),
    ]


def project_script(solution, site):
    prompt = ' "When a function is called,"'
    chained = edited(solution, "set -e\n", "").replace('"$@"\n', '"$@" &&\n')
    by_folder = edited(chained, '--runs "$COURSE_RUNS" --run "', '--tokens 9 --run="$COURSE_RUNS/finetune-')
    *top, train, generate = solution.splitlines(keepends=True)
    return [by_folder, edited(solution, prompt, f" <<<{prompt}")], [
        (edited(solution, '"$@"', "$@"), "quotes"),
        (edited(solution, '"$@"', '"$@" --size small'), "do not set these options again"),
        (edited(solution, '"$SLURM_JOB_ID"', "latest"), "another job's model"),
        (edited(solution, '"$SLURM_JOB_ID"', "%j"), "variable SLURM_JOB_ID"),
        (edited(solution, prompt, ""), "no prompt"),
        (edited(solution, prompt, prompt.replace('"', "")), "5 separate prompts"),
        (edited(solution, "--runs", "--tokens lots --runs"), "--tokens: invalid"),
        (edited(solution, "--runs ", ""), "Put --runs before it"),
        (edited(solution, "export HF_HUB", "HF_HUB"), "Is it exported"),
        (edited(solution, "set -e\n", ""), "still started generate"),
        ("".join([*top, generate, train]), "Train first"),
        (f"{chained}echo done\n", "would have been COMPLETED"),
    ]


def read_words(solution, site):
    def chained(path):
        with Path(path).open(encoding="utf-8") as file:
            yield from itertools.chain.from_iterable(map(str.split, file))

    def all_first(path):
        yield from Path(path).read_text(encoding="utf-8").split()

    def closed(path):
        with Path(path).open(encoding="utf-8") as file:
            return (word for line in file for word in line.split())

    return [chained], [
        (all_first, "read the whole file first"),
        (closed, "closes the file"),
        (lambda path: next(chained(path)), "returned one string"),
        (lambda path: itertools.islice(chained(path), 3), "The words ended"),
        (lambda path: ([word] for word in chained(path)), "a list instead of one word"),
        (lambda path: map(str.lower, chained(path)), "do not change it"),
        (lambda path: Path(path).read_text(encoding="utf-8").split(" "), "not the file's next word"),
    ]


def support_request(solution, site):
    def swapped(request, one, other):
        return re.sub(rf"(?<!-)({one}|{other})", lambda found: one if found[0] == other else other, request)

    terse = """Job 88412 hit an Uncorrectable ECC
    error on GPU17 (#88390 was fine). See /scratch/ada/reviews/tune.sh and /scratch/ada/reviews/tune-88412.out."""
    rest = """
    RuntimeError: CUDA error: uncorrectable ECC error encountered
    /scratch/ada/reviews/tune.sh, /scratch/ada/reviews/tune-88412.out"""
    form = f"Job: 88412\nNode: gpu17\nWorking job: 88390 (gpu03){rest}"
    right = [
        terse,
        form,
        f"Job 88412 did not complete on gpu17. Job 88390 had no errors on gpu03.{rest}",
        f"I expected job 88412 to complete, like job 88390 on gpu03. Is gpu17 working?{rest}",
        f"Job 88390 completed on gpu03 and job 88412 failed on gpu17.{rest}",
        f"Job 88412 ran fine for 40 steps on gpu17. Compare it with job 88390.{rest}",
    ]
    return right, [
        ("My job crashes, please help", "which job failed"),
        (f"{solution}+ export HF_TOKEN=hf_madeUpForLesson", "your token"),
        (edited(solution, "uncorrectable ECC error encountered", "something"), "the first error"),
        (edited(solution, "Log: /scratch/ada/reviews/", "Log: "), "full path of the log"),
        (edited(solution, ", as job 88390", ""), "the job that worked"),
        *((swapped(request, "88412", "88390"), "two jobs swapped") for request in (solution, *right[:3], right[4])),
        (swapped(solution, "gpu17", "gpu03"), "two nodes swapped"),
    ]


def evidence(shown, root):
    cases = {
        "refused": ("Memory specification can not be satisfied", "bad-request"),
        "folder": ("is FAILED", "file-not-found"),
        "count": ("is COMPLETED", "module-not-found"),
        "import": ("No module named 'reviewtools'", "python-import"),
        "words": ("exceeded memory limit", "host-oom"),
        "silent": ("is TIMEOUT", "time-limit"),
    }
    for cell, (symptom, cause) in cases.items():
        assert symptom in shown[cell]
        assert cause not in shown[cell]  # the reader comes first
        assert cause in shown[f"diagnose-{cell}"].strip().splitlines()[0]
    assert re.search(r"(?s)can't open file.*By hand:\s+46 characters", shown["folder"])
    assert re.search(r"(?s)were not unloaded.*are unknown.*FileNotFoundError", shown["count"].replace("(s) ", " "))
    assert "Traceback" not in shown["words"]
    assert "of 400" not in shown["silent"]

    assert "20 seconds" in " ".join(shown["diagnose-silent"].split())
    assert "copy of the script" in " ".join(shown["diagnose-folder"].split())
    assert "pip install" not in " ".join(shown["diagnose-import"].split())

    report = dict(re.findall(r"(?ms)^(\w+): ([A-Z]+\n.*?)(?=^\w+: [A-Z]+$|\Z)", shown["repaired"]))
    assert re.match(r"CANCELLED\nstep 1 of 400", report.pop("train"))
    assert {name: (said.split()[0], said.strip().splitlines()[-1]) for name, said in report.items()} == {
        "length": ("COMPLETED", "46 characters"),
        "folder": ("COMPLETED", "46 characters"),
        "count": ("COMPLETED", "8 words"),
        "tidy": ("COMPLETED", "The plot is thin. The cast is not."),
    }
    assert re.search(r"(?s)is COMPLETED.*\n5,\d{3},\d{3} words", shown["words-repaired"])

    (record,) = (json.loads(path.read_text()) for path in root.glob("runs/finetune-*/run.json"))
    assert record["data"]["file"].endswith("prepared-python-manual.txt")
    assert record["metrics"]["eval_loss_after"] < record["metrics"]["eval_loss_before"]
    assert re.search(r"\nWhen a function is called, \w+ \w+", shown["proof"])
