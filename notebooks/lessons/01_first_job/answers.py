import math
import re

from course.authoring.answers import choice_cases, edited, gpu_header, short_header


def where(solution, site):
    wrong = [("download a model", "compute", "internet"), ("train for two minutes, as a test", "login", "short test")]
    return choice_cases(solution, [*wrong, ("edit a job script", "head", "Use one of")])


def copy_command(solution, site):
    jump = "-J ada@gate.example.org"
    right = [
        "scp -rp -o 'ProxyJump ada@gate.example.org' ./reviews/ ada@login.example.org:/scratch/ada",
        edited(solution, jump, "-o ProxyCommand='ssh -W %h:%p ada@gate.example.org'"),
        edited(solution, f"-r {jump} reviews", '-rJ ada@gate.example.org:22 "$PWD/reviews"'),
        edited(solution, "reviews ada@", "-o User=ada reviews "),
        edited(solution, "ada@login.example.org:", "scp://ada@login.example.org/"),
    ]
    return right, [
        (edited(solution, "ada@gate", "gate"), "in front of the gateway"),
        (edited(solution, "ada@login", "login"), "in front of the host"),
        (edited(solution, "reviews", "reviews/*"), "the folder itself"),
        (edited(solution, "-J ", ""), "value of an option"),
        (edited(solution, "-r -J", "-J -r"), "directly after -J"),
        ("scp -r -J ada@login.example.org reviews ada@gate.example.org:/scratch/ada", "should be on login"),
        (f"!{solution}", "only in notebooks"),
        (edited(solution, " -r", ""), "not a regular file"),
        (edited(solution, "-J ada@gate.example.org", ""), "gateway"),
        (edited(solution, ":/", "/"), "no colon"),
        (edited(solution, ":/", ":"), "no / in front"),
        (edited(solution, " -r", "") + " -r", "go before the source"),
        ("scp -r -J ada@gate.example.org ada@login.example.org:/scratch/ada reviews", "source first"),
    ]


def partition(solution, site):
    return [" GPU-old "], [("gpu-test", "15 minutes"), ("cpu*", "no GPUs"), ("gpu-new", "would wait")]


def hello_script(solution, site):
    right = [
        short_header(site, 2) + "#SBATCH -J hello\nsrun -n 1 uname -n\nprintenv SLURM_JOBID\n",
        edited(solution, "$(hostname)", "$(cat /etc/hostname)"),
        edited(solution, "$(hostname)", "$SLURMD_NODENAME"),
    ]
    return right, [
        (edited(solution, "$(hostname)", "node042"), "only the check's examples"),
        (edited(solution, "--job-name", "--hold --job-name"), "never start"),
        (edited(solution, "--job-name", "--nodelist=NODE --job-name"), "not a real name"),
        (edited(solution, "#SBATCH --job-name", "set -e\n#SBATCH --job-name"), "`set -e` on line 2"),
        (edited(solution, "00:02:00", "02:00:00"), "120 minutes"),
        (edited(solution, "00:02:00", "00:02"), "under a minute"),
        (edited(solution, "%j", "$SLURM_JOB_ID"), "No shell reads directives"),
        (edited(solution, "-%j", ""), "overwrite"),
        (edited(solution, "=hello-", "=logs/hello-"), "another folder"),
        (edited(solution, "#SBATCH --time", "cd .\n#SBATCH --time"), "after the first command"),
        (edited(solution, "#SBATCH --time", "# SBATCH --time"), "exactly #SBATCH"),
        (edited(solution, "--time=", "--time = "), "spaces around ="),
        (edited(solution, f"--account={site.account}", ""), "account"),
        (edited(solution, "--partition=", "--partition=no-"), "no partition 'no-"),
        (edited(solution, "$SLURM_JOB_ID", "%j"), "only in directives"),
        (edited(solution, "$(hostname)", "hostname"), "the node's name"),
        (edited(solution, "echo", "print"), "status"),
        ("\n" + solution, "before #!"),
        (edited(solution, "#!/bin", "#!bin"), "no interpreter"),
        (edited(solution, "#!/bin/bash", "#!/bin/csh"), "full path of bash"),
        (edited(solution, "--job-name", "--exclusive --job-name"), "whole node"),
    ]


def core_share(solution, site):
    return [lambda cores, reserved, gpus, n: sum(math.floor((cores - reserved) / gpus) for _ in range(n))], [
        (lambda cores, reserved, gpus, n: cores // gpus * n, "reserved"),
        (lambda cores, reserved, gpus, n: (cores - reserved) / gpus * n, "float"),
        (lambda cores, reserved, gpus, n: (cores - reserved) * n // gpus, "before you multiply"),
        (lambda cores, reserved, gpus, n: (cores - reserved) // gpus, "own share"),
        (lambda cores, reserved, gpus, n: round((cores - reserved) / gpus) * n, "share down"),
        (lambda cores, reserved, gpus, n: str((cores - reserved) // gpus * n), "as an int"),
    ]


def to_unix(solution, site):
    return [lambda data: b"\n".join(data.split(b"\r\n")), lambda data: re.sub(rb"\r(?=\n)", b"", data)], [
        (lambda data: data.decode().replace("\r\n", "\n").encode(), "do not decode"),
        (lambda data: b"\n".join(line.rstrip() for line in data.split(b"\n")), "Keep spaces"),
        (lambda data: data.replace(b"\r", b""), "middle of a line"),
        (lambda data: b"\n".join(data.splitlines()), "the last one too"),
        (lambda data: data.replace("\r\n", "\n"), "patterns must be too"),
        (lambda data: data.decode().replace("\r\n", "\n"), "should return bytes"),
    ]


def gpu_script(solution, site):
    cores, memory = f"--cpus-per-task={site.node.cores_per_gpu}", f"--mem={site.node.memory_per_gpu_gb}"
    return [gpu_header(site, 10) + "env | grep VISIBLE\npwd\n"], [
        (edited(solution, site.gpu_request(1), ""), "unless you ask"),
        (edited(solution, cores, "--cpus-per-task=8"), "more than one GPU's share"),
        (edited(solution, f"{memory}G", "--mem=0"), "all of the node's memory"),
        (edited(solution, 'echo "My', f'export {site.node.visible_variable}=0\necho "My'), "only print it"),
        (edited(solution, "$SLURM_SUBMIT_DIR", "$HOME"), "the folder from which"),
        (edited(solution, cores, f"--ntasks={site.node.cores_per_gpu}"), "more copies"),
        (edited(solution, f"{memory}G", memory), "no unit is in megabytes"),
        (edited(solution, "--hint=nomultithread", ""), "whole cores"),
        (edited(solution, "#!/bin/bash\n", ""), "#!"),
    ]


def evidence(shown, root):
    assert "2:00" in shown["time-format"]
    assert "(Resources)" in shown["waiter"]
    assert "Inside job" in shown["step-in"]
    assert "CANCELLED" in shown["cancel"]
    assert "DOS line breaks" in shown["windows-script"]
