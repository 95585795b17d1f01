import re
import statistics

from course.authoring.answers import edited, gpu_header
from course.batch.collect import collect


def first_cells(solution, site):
    values, derived = solution["parameters"], solution["next"]
    other = "held_out = int(count * 0.2)\ntitle = 'rate %s, seed %s' % (rate, seed)"
    right = [
        {"parameters": "count, seed = 2_000, 1\nrate: float = 1e0", "next": other},
        solution | {"parameters": edited(values, "rate = 1.0", "rate: float = 1")},
    ]
    return right, [
        (solution | {"parameters": values + derived}, "Both cells assign held_out"),
        (solution | {"next": edited(derived, "//", "/")}, "held_out was 100.0"),
        (solution | {"next": edited(derived, "count // 5", "100")}, "not 300"),
        ({"parameters": values + derived, "next": ""}, "before the new values"),
        (solution | {"parameters": edited(values, "1.0", "1")}, "default of rate is an integer"),
        (solution | {"parameters": edited(values, "2000", "2000.0")}, "must be an integer"),
        (solution | {"next": values + derived}, "undoes -p"),
        (solution | {"parameters": edited(values, "seed = 1", "")}, "does not assign seed"),
        (solution | {"next": "held_out = count // 5"}, "Neither cell assigns title"),
        (solution | {"next": "held_out = cuont // 5"}, "NameError"),
    ]


def sbatch_command(solution, site):
    return [r"sbatch -t 20 -p gpu ./slurm/notebook.sbatch my\ study.ipynb -p seed 7 --log-output -p rate 5e-2"], [
        (edited(solution, "--time=00:20:00 ", "") + " --time=20", "before the script's name"),
        (edited(solution, "--time=00:20:00 ", ""), "wrapper's own"),
        (edited(solution, "00:20:00", "00:20"), "minutes:seconds"),
        (edited(solution, "'", ""), "split the name"),
        (edited(solution, "rate 0.05", "rate=0.05"), "Expected -p NAME VALUE"),
        (edited(solution, "slurm/notebook.sbatch ", ""), "not given the wrapper"),
        (edited(solution, "slurm/", "slurm-"), "wrapper's path"),
        (f"!{solution}", "as you would in a terminal"),
        ("sbatch -t 20 'my study.ipynb' slurm/notebook.sbatch -p rate 0.05 -p seed 7", "put it after"),
        (edited(solution, "seed 7", "seed 1"), "seed 1"),
        ("sbatch -t 20 -p rate 0.05 -p seed 7 slurm/notebook.sbatch 'my study.ipynb'", "for a partition"),
    ]


def sweep_script(solution, site):
    other = f"""{gpu_header(site, 10)}#SBATCH -a 1-3,4,5-6%2
read -r r s < <(printf '%s\\n' {{1e-2,1e-1,1}}' '{{1,2}} | sed -n "${{SLURM_ARRAY_TASK_ID}}p")
srun course run -p seed $s -p rate $r ./experiment.ipynb "$PWD/executed/$SLURM_ARRAY_JOB_ID-$r-$s.ipynb"
"""
    loop = edited(solution, "task=$SLURM_ARRAY_TASK_ID", "for task in 0 1 2 3 4 5; do") + "done\n"
    default_log = re.sub(r"#SBATCH --output.*\n", "", solution)
    absolute = edited(solution, " experiment.ipynb", " /home/ada/course/work/12_batch_notebooks/experiment.ipynb")
    return [other, default_log, absolute], [
        (edited(solution, " experiment.ipynb", " notebooks/experiment.ipynb"), "job's own folder"),
        (edited(solution, "executed/", ""), "folder executed"),
        (edited(solution, "}_$task", "}$task"), "Put _ between"),
        (edited(solution, "00:10:00", "2"), "too short"),
        (edited(solution, "#SBATCH --array=0-5%2\n", ""), "no --array"),
        (edited(solution, "0-5%2", "0-6%2"), "7 tasks"),
        (edited(solution, "0-5%2", "1-6%2"), "count from 0"),
        (edited(solution, "0-5%2", "0-5"), "More than two"),
        (edited(solution, "%A_%a", "%A"), "writes to this one file"),
        (edited(solution, "task / 2", "task / 3"), "No task runs rate 1 with seed 1"),
        (edited(solution, "_$task.ipynb", ".ipynb"), "both write"),
        (edited(solution, "${SLURM_ARRAY_JOB_ID}", "$SLURM_ARRAY_JOB_ID"), "array's id"),
        (edited(solution, "(0.01 0.1 1)", "(0.01, 0.1, 1)"), "two numbers"),
        (edited(solution, site.gpu_request(1), site.gpu_request(6)), "6 GPUs"),
        (edited(solution, "-p rate", "--deadline soon -p rate"), "--deadline"),
        (loop, "no loop"),
    ]


def mean_losses(solution, site):
    def by_rate(combine, keep=lambda row: row["status"] == "completed", loss=lambda row: row["metrics"]["loss"]):
        def answer(rows):
            rates = {row["parameters"]["rate"] for row in rows if keep(row)}
            return {r: combine([loss(x) for x in rows if keep(x) and x["parameters"]["rate"] == r]) for r in rates}

        return answer

    return [by_rate(statistics.fmean, keep=lambda row: row["metrics"])], [
        (by_rate(lambda losses: losses[-1]), "sum of a rate's losses"),
        (by_rate(statistics.median), "The mean is"),
        (by_rate(statistics.fmean, keep=lambda row: row["status"] not in ("failed", "unfinished")), "Only a row"),
        (by_rate(lambda losses: sum(losses) / 2), "its own number"),
        (by_rate(list), "one number"),
        (by_rate(statistics.fmean, keep=lambda row: row["status"] != "failed"), "Only a row"),
        (by_rate(statistics.fmean, keep=bool, loss=lambda row: row["metrics"].get("loss", 0)), "do not count it"),
    ]


def next_request(solution, site):
    return [{"time": 135, "cpus-per-task": "5", "mem": 25600}], [
        (solution | {"time": "2:00"}, "minutes:seconds"),
        (solution | {"time": "1:30:00"}, "a little slower"),
        (solution | {"time": "2h"}, "would refuse"),
        (solution | {"cpus-per-task": 16}, "over twice"),
        (solution | {"mem": "28"}, "no unit"),
        (solution | {"mem": 0}, "all of the node's memory"),
        (solution | {"mem": "20G"}, "killed"),
    ]


def gpu_hours(solution, site):
    return [60, "60"], [(30, "idle GPU"), (80, "limit"), (3, "one task"), (float("inf"), "Multiply")]


def tunnel_command(solution, site):
    right = [
        "ssh login.example.org -l ada -fNL localhost:9000:node042:24817",
        "ssh -J ada@login.example.org -L9000:node042:24817 ada@node042",
        "ssh -o User=ada -o 'LocalForward 9000 node042:24817' login.example.org",
        f"{solution} &",
    ]
    return right, [
        (edited(solution, "9000:node042:24817", "24817:node042:9000"), "Which port"),
        (edited(solution, "node042", "localhost"), "that you log in to"),
        (edited(solution, "login.example.org", "node042"), "only the login node"),
        (edited(solution, "-L", "-R"), "other way"),
        (edited(solution, "9000", "0.0.0.0:9000"), "everybody"),
        (edited(solution, "ada@", ""), "you are ada"),
        (edited(solution, "-N", "-f"), "Add -N"),
        (edited(solution, "-N", "-N -p 24817"), "ssh server"),
        ("ssh -J ada@login.example.org -L 9000:node042:24817 node042", "For node042"),
    ]


def evidence(shown, root):
    assert "500 reviews, 400 held out" in shown["injected"]
    assert "injected-parameters" in shown["injected"]
    assert "500 reviews, 100 held out" in shown["second-run"]
    assert "rate 0.1, seed 1, on cpu: held-out loss" in shown["submit"]
    assert "JobArrayTaskLimit" in shown["sweep"]
    assert "6 of 6 runs completed. The best rate is 0.1." in shown["plot"]
    rows = collect(root.glob("work/*/executed/*_?.ipynb"))
    low, best, high = ([row["metrics"]["loss"] for row in rows[at : at + 2]] for at in (0, 2, 4))
    assert min(high) > 0.69
    assert min(low) - max(best) > 2 * max(abs(a - b) for a, b in (low, best))
    assert re.search(r"without the token: Forbidden\nwith the token: +OK", shown["knock"])
    assert re.search(r"2, \d+% busy\s+memory .* MB at the peak", shown["efficiency"])
