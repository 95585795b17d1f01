import json
import os
from pathlib import Path

import pytest

from course.diagnose.jobs import after_failure, of_job
from course.slurm.client import Slurm
from course.slurm.job import Job
from course.slurm.submission import sbatch
from tests.diagnose.samples import OOM, TOKEN
from tests.support import course, eventually, put_on_path


def start(slurm, lines, *options):
    Path("job.sh").write_text(f"#!/bin/bash\n{lines}\n")
    return Job(slurm, sbatch(slurm, "--mem=100M", *options, "job.sh"))


@pytest.fixture
def ended(cluster, slurm):
    def run(lines, *options):
        (job := start(slurm, lines, *options)).wait(120)
        return of_job(slurm, job.id, cluster.site())

    return run


def test_a_failed_job_is_explained_with_its_script_and_no_token(slurm):
    (job := start(slurm, f"echo starting\ntorchrn --token {TOKEN}")).wait(120)
    done = course("diagnose", job.id, "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["cause"], found["line"], found["log"]) == (1, "command-not-found", 2, str(job.log))
    assert (found["job"]["state"], found["job"]["exit code"]) == ("FAILED", "127:0")
    assert found["job"]["script"] == "line 3: torchrn --token REDACTED"


def test_a_real_unknown_module_is_the_cause_though_the_job_completed(ended):
    found = ended("module load reviews/9\npython3 -c 'import reviews'\necho done")
    assert (found.cause, found.job["state"]) == ("module-not-found", "COMPLETED")
    assert "set -e" in found.explanation
    assert "reviews/9" in found.evidence


def test_a_failure_that_a_pipeline_hides_is_shown_after_the_job(slurm):
    hiding, healthy = start(slurm, "set -e\npython3 -c 'import reviews' | tee kept"), start(slurm, "echo fine | cat")
    said = " ".join(after_failure(slurm, hiding.id, hiding.wait(120), None).split())
    assert said.startswith("The exit status was 0")
    assert "[python-import]" in said
    assert "set -o pipefail" in said
    assert after_failure(slurm, healthy.id, healthy.wait(120), None) == ""


@pytest.mark.parametrize(
    ("lines", "blamed"),
    [
        ('cd "$(dirname "$0")"\npython3 length.py', True),
        ('cd "$(dirname "${BASH_SOURCE[0]}")"\ncat review.txt', True),
        ('cd "$(dirname "$0")"\ncat /absent/review.txt', False),
        ('# cd "$(dirname "$0")"\ncat review.txt', False),
    ],
)
def test_a_script_that_looks_beside_itself_is_told_of_slurms_copy(ended, lines, blamed):
    found = ended(lines)
    assert (found.cause, "copy of the script" in found.explanation) == ("file-not-found", blamed)


@pytest.mark.parametrize(("command", "blamed"), [("bash", True), ("source", False)])
def test_an_environment_that_was_activated_in_another_shell(ended, command, blamed):
    Path("env/bin").mkdir(parents=True)
    Path("env/bin/activate").touch()
    found = ended(f"{command} env/bin/activate\npython3 -c 'import reviews'")
    assert found.cause == "python-import"
    assert ("`source env/bin/activate`" in found.fix, "pip install" in found.fix) == (blamed, not blamed)


@pytest.mark.parametrize(
    ("written", "limit", "told"), [("00:20", "00:01:00", True), ("00:20", "02:00:00", False), ("1", "00:01:00", False)]
)
def test_a_time_limit_of_two_fields_is_spelt_out(tmp_path, written, limit, told):
    """A script answers for Slurm, because a real job would take over a minute."""
    put_on_path(tmp_path / "bin", "scontrol", "echo Invalid job id specified >&2; exit 1")
    answers = f"""case "$*" in
        *--batch-script*) printf '#!/bin/bash\\n#SBATCH --time={written}\\nsleep 9999\\n';;
        *=JobID,UID*) echo '71|0|TIMEOUT|{limit}|{limit}|cpu=2,mem=1024M,node=1|00:04.418||';;
        *=State,*) echo 'TIMEOUT|{limit}|{limit}|node1|0:0';;
        *) exit 1;;
    esac"""
    put_on_path(tmp_path / "bin", "sacct", answers)
    found = of_job(Slurm("centre", os.environ), "71")
    assert (found.cause, "20 seconds" in found.explanation) == ("time-limit", told)
    assert ("--time=00:20:00" in found.fix) == told


def test_a_job_that_asked_for_no_gpu_is_told_how_to_at_this_site(ended):
    found = ended("python3 -c 'raise RuntimeError(\"No CUDA GPUs are available\")'")
    assert (found.cause, "asked for none" in found.explanation) == ("no-gpu", True)
    assert "At the practice cluster: `#SBATCH --gres=gpu:1`" in found.fix


@pytest.mark.parametrize(("options", "words"), [((), "asked for none"), (("--gres=gpu:1",), "are placeholders")])
def test_a_missing_driver_is_not_called_an_old_one(ended, options, words):
    found = ended("echo 'add.cu:9: CUDA driver version is insufficient for CUDA runtime version'; exit 1", *options)
    assert (found.cause, found.line, found.alternatives) == ("no-gpu", 1, [])
    assert words in found.explanation


def test_a_job_over_its_memory(ended):
    found = ended("python3 -c 'import time; held = b\"x\" * 200_000_000; time.sleep(300)'")
    assert (found.cause, "This job had 100 MB" in found.fix) == ("host-oom", True)


def test_jobs_that_time_out(cluster, slurm):
    slow, hung = start(slurm, "sleep 300"), start(slurm, f"echo '{OOM}'; sleep 300")
    for job in (slow, hung):
        job.wait(120, until_running=True)
    eventually(hung.tail)
    assert of_job(slurm, slow.id).cause == "none"
    for job in (slow, hung):
        slurm.run("scontrol", "update", f"JobId={job.id}", "EndTime=now+2")
    assert (slow.wait(120).state, hung.wait(120).state) == ("TIMEOUT", "TIMEOUT")
    found = of_job(slurm, slow.id, cluster.site())
    assert (found.cause, "DUE TO TIME LIMIT" in found.evidence) == ("time-limit", True)
    assert "gpu allows up to --time=24:00:00" in found.fix
    found = of_job(slurm, hung.id)
    assert (found.cause, "ended as TIMEOUT" in found.explanation) == ("gpu-oom", True)
    slow.log.write_text("")
    assert of_job(slurm, slow.id).evidence == "JobState=TIMEOUT"


def test_a_waiting_job_says_why(slurm):
    hog = start(slurm, "sleep 300", "--nodes=2", "--exclusive")
    hog.wait(120, until_running=True)
    for option, reason, words in [
        ("--nodes=2", "Resources", "come free"),
        ("--hold", "JobHeldUser", "scontrol release"),
        (f"--dependency=afterok:{hog.id}", "Dependency", "waits for another job"),
    ]:
        job = start(slurm, "true", option)
        eventually(lambda job=job, reason=reason: job.status().reason == reason)
        found = of_job(slurm, job.id)
        assert (found.cause, found.evidence) == ("pending", f"JobState=PENDING Reason={reason}")
        assert words in found.explanation
        assert ("starts sooner" in found.fix) == (reason == "Resources")
    hog.cancel()
    hog.wait(120)
    assert of_job(slurm, hog.id).cause == "cancelled"


def test_healthy_and_silent_jobs_and_a_log_with_no_folder(ended):
    assert ended("echo fine").cause == "none"
    silent = ended("echo reading; exit 3")
    assert (silent.cause, silent.job["exit code"], silent.likeliest[-1].evidence) == ("unknown", "3:0", "reading")
    lost = ended("true", "--output=logs/job.out")
    assert (lost.cause, "logs/job.out" in lost.explanation) == ("file-not-found", True)


def test_an_array_with_a_separate_error_file_is_explained_by_its_failed_task(ended):
    found = ended('echo hello; [ "$SLURM_ARRAY_TASK_ID" != 1 ] || cat absent', "--array=0-2", "--error=%A_%a.err")
    assert (found.cause, found.job["array"]) == ("file-not-found", "1 of 3 tasks failed")
    assert found.log.endswith("_1.err")


def test_a_path_that_exists_only_outside_the_container(ended, tmp_path):
    put_on_path(tmp_path / "bin", "apptainer", 'echo "cat: $4: No such file or directory"; exit 1')
    assert ended(f"{tmp_path}/bin/apptainer exec a.sif cat /etc/passwd").cause == "container-bind"


def test_submit_shows_the_diagnosis_of_a_job_that_fails(cluster):
    Path("job.sh").write_text(f'#!/bin/bash\n#SBATCH --mem=100M\necho "{OOM} $1$2"; exit 1\n')
    done = course("submit", "job.sh", "--wait", "--json", "--", TOKEN[:9], TOKEN[9:])
    assert (done.returncode, (job := json.loads(done.stdout))["state"]) == (1, "FAILED")
    assert f"$ course diagnose {job['job_id']}\nThe GPU ran out of memory [gpu-oom]" in done.stderr
    assert TOKEN in Path(job["log"]).read_text()
    assert TOKEN not in done.stderr


def test_a_job_that_only_sacct_remembers(tmp_path):
    """A script answers for a Slurm before 24.05 that keeps no job scripts."""
    put_on_path(tmp_path / "bin", "scontrol", "echo Invalid job id specified >&2; exit 1")
    answers = f"""case "$*" in
        *=JobID,UID*) echo '71|0|OUT_OF_MEMORY|00:00:40|00:05:00|cpu=2,mem=1024M,node=1|00:04.418||';;
        *=State,*) echo 'OUT_OF_MEMORY|00:00:40|00:05:00|node1|0:125';;
        *=JobIDRaw,*) echo '71|ada|{tmp_path}|train';;
        *) exit 1;;
    esac"""
    put_on_path(tmp_path / "bin", "sacct", answers)
    slurm = Slurm("centre", os.environ)
    Path("train-171.out").write_text(OOM)
    found = of_job(slurm, "71")
    assert (found.cause, found.evidence, found.log) == ("host-oom", "JobState=OUT_OF_MEMORY", None)
    Path("train-71.out").write_text("job.sh: line 3: 412 Killed python train.py\n")
    found = of_job(slurm, "71")
    assert (found.cause, found.line, found.alternatives) == ("host-oom", 1, [])
    assert found.log == str(tmp_path / "train-71.out")
