"""What every PyTorch workload promises: it resumes, splits a batch that does not fit, and fails aloud."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from course.workloads import saved
from course.workloads.saved import SavedRun
from tests.support import REPOSITORY, eventually
from tests.workloads import tiny

pytestmark = pytest.mark.usefixtures("one_core")


def assert_same_weights(one, other, tolerance=0):
    torch.testing.assert_close(tiny.weights(one), tiny.weights(other), rtol=0, atol=tolerance)


@pytest.mark.parametrize("case", tiny.CASES)
def test_a_chain_of_stopped_runs_ends_with_the_weights_of_an_unbroken_one(case, monkeypatch):
    words = [*tiny.command(case), "--steps=20", *(["--dropout=0.1"] if case == "pretrain" else [])]
    whole, resume = tiny.train(*words, out="whole"), []
    tiny.signal_at(monkeypatch, {3, 18, 19, 20})  # a signal in the last step stops nothing
    for job in "123":
        os.environ["SLURM_JOB_ID"] = job
        assert tiny.main(*words, *resume) == 75
        assert [path.parent.name for path in Path("runs").glob("*/checkpoint-*")] == [f"{words[0]}-{job}"]
        resume = ["--resume", job]
    os.environ["SLURM_RESTART_COUNT"] = "1"  # job 3 again, whose --resume names a checkpoint that is gone
    last = tiny.train(*words, "--resume=2")
    assert_same_weights(whole, last)
    assert (last.record["resumed_at"], SavedRun.of_job(Path("runs"), "1").record["status"]) == ([3, 18, 19], "stopped")
    assert last.record["metrics"].get("eval_loss_before") == whole.record["metrics"].get("eval_loss_before")
    assert {path.name for path in last.folder.iterdir() if path.is_dir()} == {"model"}
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL


@pytest.mark.parametrize("optimizer", ["adafactor", "sgd"])
def test_so_does_fine_tuning_with_dropout_samples_and_another_optimizer(optimizer, arguments, monkeypatch):
    words = ["finetune", *arguments[:-1], "--batch=16", "--steps=12", f"--optimizer={optimizer}"]
    whole = tiny.train(*words, out="whole")
    tiny.signal_at(monkeypatch, {5})
    assert tiny.main(*words) == 75
    last = tiny.train(*words[:-2], f"--resume={tiny.newest().folder}")  # it takes --steps and --optimizer from there
    assert_same_weights(whole, last)
    assert last.record["samples"] == whole.record["samples"]


def small_gpu(rows):
    """Runs out of memory in the middle of the backward pass of more than `rows` rows, after some gradients are made."""

    def limited(self, summed_loss, batch, targets, real=tiny.ranks.Learner.learn):
        def failing(model, *part):
            loss = summed_loss(model, *part)
            if len(part[0]) > rows:
                loss.backward()
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            return loss

        real(self, failing, batch, targets)

    return limited


@pytest.mark.parametrize("case", [case for case in tiny.CASES if case != "loop"])
def test_a_batch_that_does_not_fit_is_split_and_learns_the_same(case, monkeypatch, capsys):
    whole = tiny.train(*(words := tiny.command(case)))
    monkeypatch.setattr(tiny.ranks.Learner, "learn", small_gpu(2))
    split = tiny.train(*words)
    assert (split.record["pass_rows"], capsys.readouterr().out.count("did not fit at once")) == (2, 2)
    assert_same_weights(whole, split, 2e-4)


def test_a_row_that_does_not_fit_fails_the_run_with_advice(monkeypatch, capsys):
    monkeypatch.setattr(tiny.ranks.Learner, "learn", small_gpu(0))
    assert tiny.main(*tiny.command("finetune")) == 2
    said = capsys.readouterr().err
    assert "Tried to allocate 2.00 GiB" in said
    assert "--lora" in said
    assert tiny.newest().record["status"] == "failed"


@pytest.mark.parametrize("case", ["loop", "finetune", "pretrain", "images", "chat", "elmo"])
def test_a_loss_that_is_not_a_number_fails_the_run(case, monkeypatch, capsys):
    good = tiny.train(*(words := tiny.command(case)))
    tiny.in_each_step(monkeypatch, lambda learner, step: step == 3 and learner.trained[-1].data.fill_(torch.nan))
    assert tiny.main(*words) == 2
    assert "At step 3 the loss is nan, not a finite number" in capsys.readouterr().err
    failed = tiny.newest()
    assert (failed.record["status"], (failed.folder / "model").exists()) == ("failed", False)
    assert saved.find(Path("runs"), [words[0]], "latest") == good


@pytest.mark.parametrize("free", [1, 60])
def test_too_little_space_stops_a_run_before_its_first_step(free, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=free << 20))
    assert tiny.main(*tiny.command("pretrain"), "--width=512") == 2
    assert f"has {free} MB. Delete old runs" in capsys.readouterr().err
    assert not list(Path("runs").glob("*/metrics.jsonl"))


def test_a_checkpoint_from_elsewhere_is_used_and_kept_and_a_wrong_one_is_refused(monkeypatch, capsys):
    words, resume = tiny.command("pretrain"), "--resume=theirs/pretrain-1"
    tiny.signal_at(monkeypatch, {2})
    os.environ["SLURM_JOB_ID"] = "1"
    assert tiny.main(*words, "--out=theirs") == 75
    for other, message in (
        ([*words, resume, "--layers=2"], "was made with another --layers."),
        ([*words, resume, tiny.reviews()], "was made with another --data."),
        ([*tiny.command("elmo"), resume], "another workload"),
        ([*words, "--resume=9"], "--resume 9 has no checkpoint"),
    ):
        assert tiny.main(*other) == 2
        assert message in capsys.readouterr().err
    assert not list(Path("runs").glob("*/run.json"))
    assert tiny.train(*words, resume).record["resumed_at"] == [2]
    assert Path("theirs/pretrain-1/checkpoint-2/state.pt").exists()


def test_images_that_were_added_since_a_stop_are_noticed(monkeypatch, capsys):
    tiny.signal_at(monkeypatch, {2})
    assert tiny.main(*(words := tiny.command("images"))) == 75
    tiny.photo("red", 99).save("photos/red/new.png")
    assert tiny.main(*words, f"--resume={tiny.newest().folder}") == 2
    assert "another --data" in capsys.readouterr().err


@pytest.mark.parametrize("first_again", [True, False])
def test_a_requeued_job_with_two_runs_keeps_the_first_model_and_resumes_the_second(first_again, monkeypatch):
    second = tiny.command("finetune")
    first = [*second, "--lora=2"]
    whole = tiny.train(*second, out="whole")
    os.environ["SLURM_JOB_ID"] = "4"
    model = tiny.train(*first).folder / "model/model.safetensors"
    before = model.read_bytes(), model.stat().st_mtime_ns
    tiny.signal_at(monkeypatch, {3})
    assert tiny.main(*second) == 75
    os.environ["SLURM_RESTART_COUNT"] = "1"
    if first_again:
        assert tiny.main(*first) == 0
    resumed = tiny.train(*second)
    assert (resumed.folder.name, resumed.record["resumed_at"]) == ("finetune-4.2", [3])
    assert (model.read_bytes(), model.stat().st_mtime_ns) == before
    assert_same_weights(whole, resumed)


@pytest.mark.parametrize(("job", "loss", "rate"), [("1", 1.4986, 0.005), ("2", 1.7201, 0.05)], ids=["whole", "lora"])
def test_a_run_that_the_first_release_stopped_continues(job, loss, rate, monkeypatch):
    """gpucourse 0.1.0 wrote these at step 25 of 30, and reached `loss` if not stopped. It chose LoRA itself."""
    shutil.copytree(REPOSITORY / "tests/workloads/released", ".", dirs_exist_ok=True)
    os.environ |= {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": "1"}
    words, seen = ["finetune", "--data=texts.txt", "--model=model", "--length=16", "--rate=0.005"], []

    def note(learner, step):
        seen.append((learner.args.rate, int(learner.optimizer.state[learner.trained[0]]["step"])))
        if step == 27:
            signal.raise_signal(signal.SIGUSR1)

    tiny.in_each_step(monkeypatch, note)
    assert tiny.main(*words) == 75
    os.environ["SLURM_RESTART_COUNT"] = "2"
    run = tiny.train(*words)
    assert (run.folder.name, run.record["resumed_at"]) == (f"finetune-{job}", [25, 27])
    assert seen == [(rate, step) for step in range(25, 30)]
    assert run.record["metrics"]["eval_loss_after"] == pytest.approx(loss, abs=0.01)
    assert run.record["metrics"]["eval_loss_before"] == pytest.approx(1.978, abs=0.001)


KILLED_IN_A_SAVE = """
import os, signal, sys, torch
from course.workloads import loop

def die(state, path, save=torch.save):
    save(state, path)
    if state["optimizer"]["state"][0]["step"] == 5:
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = die
loop.main()
"""


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_save_falls_back_to_the_last_whole_checkpoint():
    words = [*tiny.command("loop"), "--checkpoint-seconds=0"]
    whole = tiny.train(*words, out="whole")
    os.environ["SLURM_JOB_ID"] = "8"
    assert subprocess.run([sys.executable, "-c", KILLED_IN_A_SAVE, *words[1:]]).returncode == -signal.SIGKILL
    assert Path("runs/loop-8/staging/state.pt").exists()
    os.environ["SLURM_RESTART_COUNT"] = "1"
    resumed = tiny.train(*words)
    assert resumed.record["resumed_at"] == [4]
    assert_same_weights(whole, resumed)


JOB = """#!/bin/bash
#SBATCH --partition=preempt --requeue --cpus-per-task=1 --open-mode=append --output=log
srun "$@"
"""
# Slow steps until the last start, so that the pre-emptions land in the middle of training on any machine.
SLOWED = """
import os, sys, time
from course.workloads import loop

pause = 0.2 * (int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 2)
loop.loss_of = lambda *args, real=loop.loss_of: time.sleep(pause * args[0].requires_grad) or real(*args)
sys.exit(loop.main())
"""


@pytest.mark.slow
def test_a_job_with_a_loader_worker_that_is_preempted_twice_ends_with_the_weights_of_an_unbroken_one(slurm):
    whole = tiny.train("loop", "--steps=120", out="whole")
    Path("job.sh").write_text(JOB)
    job = slurm.run(
        "sbatch", "--parsable", "job.sh", sys.executable, "-c", SLOWED, "--steps=120", "--workers=1"
    ).strip()
    run = SavedRun(Path(f"runs/loop-{job}"))
    for _ in range(2):
        logged = len(run.metrics)
        eventually(lambda logged=logged: len(run.metrics) > logged + 1, 180)
        slurm.run("sbatch", "--partition=short", "--nodes=2", "--exclusive", "--time=1", "--wrap=true")
        eventually(lambda: "JobState=PENDING" in slurm.run("scontrol", "show", "job", job))
    eventually(lambda: run.record["status"] == "completed", 180)
    first, second = run.record["resumed_at"]
    assert 0 < first < second < 120
    assert Path("log").read_text().count("DUE TO PREEMPTION") >= 2
    assert_same_weights(whole, run)
