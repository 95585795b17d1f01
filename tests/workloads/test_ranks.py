"""Several ranks, on real Slurm. Lesson 10's rehearsal has the job on 2 nodes x 3 ranks."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from course import sites
from course.jobscripts import wrappers
from course.lint import lint
from course.slurm.job import Job
from course.slurm.submission import sbatch
from course.workloads import ranks
from course.workloads.runs import Problem
from tests.support import REPOSITORY, eventually
from tests.workloads import tiny

WRAPPER = "slurm/multinode.sbatch"


@pytest.fixture
def submit(cluster):
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    slurm = cluster.slurm()

    def submit(program, *args, options=()):
        Path("program.py").write_text(program)
        return Job(slurm, sbatch(slurm, "--cpus-per-task=1", *options, str(REPOSITORY / WRAPPER), "program.py", *args))

    return submit


@pytest.fixture
def place(one_core, monkeypatch):
    """Makes Ranks from these variables, with no meeting."""
    monkeypatch.setattr(sys, "stdout", sys.stdout)

    def place(**variables):
        os.environ.update(variables)
        return ranks.Ranks()

    monkeypatch.setattr(ranks, "dist", mock.Mock(**{"is_initialized.return_value": False}))
    monkeypatch.setattr(ranks, "TCPStore", lambda *_, **__: torch.distributed.HashStore())
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    return place


def test_a_place_comes_from_torchrun_before_srun_and_never_from_the_batch_script(place):
    found = [
        place(SLURM_PROCID="0", SLURM_NTASKS="6"),
        place(SLURM_PROCID="4", SLURM_STEP_NUM_TASKS="6"),
        place(RANK="13", WORLD_SIZE="18"),
    ]
    assert [(one.rank, one.size) for one in found] == [(0, 1), (4, 6), (13, 18)]
    for rank in ("18", "", "-1", "$SLURM_PROCID"):
        with pytest.raises(Problem, match="no place in a job"):
            place(RANK=rank)


@pytest.mark.parametrize(("seen", "index"), [(1, 0), (4, 3), (2, None)])
def test_a_rank_takes_its_own_gpu_among_those_that_it_sees(seen, index, place, monkeypatch):
    cuda = mock.Mock(**{"device_count.return_value": seen, "is_bf16_supported.return_value": False})
    monkeypatch.setattr(torch, "cuda", cuda)
    task = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "3"}
    if index is None:
        with pytest.raises(Problem, match="more ranks than its 2 GPUs"):
            place(**task)
        return
    assert place(**task).dtype == torch.float16
    chosen = cuda.set_device.call_args.args[0], ranks.dist.init_process_group.call_args.kwargs["device_id"]
    assert chosen == (torch.device("cuda", index),) * 2


@given(st.integers(1, 60), st.integers(1, 8), st.integers(0, 9))
def test_the_ranks_rows_make_up_a_batch_and_an_epoch_has_every_row(count, size, more):
    def rows(step, rank, size):
        learner = SimpleNamespace(
            args=SimpleNamespace(batch=batch, seed=0), ranks=SimpleNamespace(rank=rank, size=size)
        )
        return ranks.Learner.rows(learner, step, count).tolist()

    batch = size + more
    steps = range(1, 1 + -(-count // batch))
    assert {row for step in steps for row in rows(step, 0, 1)} == set(range(count))
    assert sorted(row for rank in range(size) for row in rows(2, rank, size)) == sorted(rows(2, 0, 1))


@pytest.mark.usefixtures("one_core")
def test_ranks_with_nowhere_to_meet_say_so_at_once(capsys):
    os.environ |= {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    assert tiny.main("loop") == 2
    assert "Export MASTER_ADDR" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(taken.getsockname()[1])}
        assert tiny.main("loop") == 2
    assert "a port that no other job uses" in capsys.readouterr().err


# Imports cost far more than these runs, so one pair of processes makes them all.
SEVERAL_RUNS = """
import json, os, signal, sys
import psutil, pytest
sys.path.append(sys.argv[2])
from course.workloads import ranks
from tests.workloads import tiny
from tests.workloads.test_checkpoints import small_gpu

me, cases, ended, home = ranks.Ranks(), json.loads(sys.argv[1]), {}, os.getcwd()
port = int(os.environ["MASTER_PORT"])
print("listens", [x.laddr.ip for x in psutil.Process().net_connections() if x.status == "LISTEN" and x.laddr.port == port])
for case, words in cases.items():
    os.chdir("other node" if me.rank == 1 and case in ("pretrain", "elmo") else home)  # it shares no file system
    ended[case] = [tiny.main(*words, f"--out={case}")]
    with pytest.MonkeyPatch.context() as patch:
        tiny.signal_at(patch, {4} if me.rank == 1 else {})
        ended[case] += [tiny.main(*words, f"--out={case}-{name}") for name in ("resumed", "stopped")]
    ended[case] += [tiny.main(*words, f"--out={case}-resumed", "--resume", os.environ["SLURM_JOB_ID"])]
    os.chdir(home)
with pytest.MonkeyPatch.context() as patch:
    if me.rank == 1:
        patch.setattr(ranks.Learner, "learn", small_gpu(1))
    ended["others"] = [tiny.main(*cases["finetune"], "--out=split")]
    ended["others"] += [tiny.main(*cases["pretrain"], "--data=absent.txt"), tiny.main(*cases["shard"], "--batch=3")]
    patch.setattr(ranks.Learner, "add_gradients", lambda self: None)
    ended["others"] += [tiny.main(*cases["elmo"], "--out=apart")]
with pytest.MonkeyPatch.context() as patch:
    held = []
    tiny.in_each_step(patch, lambda x, _: held.append(sum(w.to_local().numel() for w in x.model.parameters()) / sum(w.numel() for w in x.model.parameters())))
    tiny.main(*cases["shard"], "--out=measured", "--steps=1")
    print(f"rank 0 holds {held[0]:.1f}")
print("ended", json.dumps(me.gather(ended)))
"""  # noqa: E501


@pytest.mark.slow
@pytest.mark.usefixtures("one_core")
def test_two_nodes_match_one_rank_and_stop_and_resume_together(submit):
    cases = {case: tiny.command(case) for case in tiny.CASES}
    cases["shard"] = [*cases["chat"], "--shard", "--pass-tokens=2048"]
    cases["shard-all"] = [*cases["chat"], "--shard", "--lora=0"]
    Path("other node").mkdir()
    job = submit(SEVERAL_RUNS, json.dumps(cases), str(REPOSITORY))
    assert job.wait(800).state == "COMPLETED", job.tail(60)
    log = job.log.read_text()
    expected = {case: [0, 75, 75, 0] for case in cases} | {"others": [0, 2, 2, 2]}
    assert json.loads(re.search(r"ended (\[.*)", log)[1]) == [expected] * 2
    assert not list(Path("other node").iterdir())
    assert re.search(r"listens \['127[\d.]+'\]", log)
    assert "rank 0 holds 0.5" in log
    assert "--batch must be a multiple of 2" in log
    apart = tiny.newest("apart")
    assert (apart.record["status"], (apart.folder / "model").exists()) == ("failed", False)
    assert "different weights" in apart.record["failure"]
    assert (apart.folder / "rank-0-model/weights.pt").exists()

    def assert_close(one, other, tolerance=3e-4):
        torch.testing.assert_close(tiny.weights(one), tiny.weights(other), rtol=0, atol=tolerance, msg=str(one))

    assert_close(tiny.newest("split"), tiny.newest("finetune"))
    for case, words in cases.items():
        first, second = (together := tiny.newest(case)).record["ranks"]
        assert (first["host"], second["host"], first["weights"]) == ("node1", "node2", second["weights"])
        assert_close(tiny.newest(f"{case}-resumed"), together, 0)
        assert_close(alone := tiny.train(*words, out=f"{case}-alone"), together)
        losses = [[row.get("loss") or row["eval_loss"] for row in run.metrics] for run in (alone, together)]
        assert losses[0] == pytest.approx(losses[1], abs=0.002), case
        assert_close(tiny.train(*words, "--resume", job.id, out=f"{case}-stopped"), together)  # now on one rank


MEET_AND_WAIT = """
import os, pathlib, time
from course.workloads import ranks

me = ranks.Ranks()
pids = me.gather(os.getpid())
print("met", set(me.gather(os.environ["SLURM_JOB_ID"])), "last", pids[-1], flush=True)
while not pathlib.Path("go").exists():  # as NCCL does, it does not notice that the other is dead
    time.sleep(0.2)
print("sum", me.total(me.rank + 1))
ranks.dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_jobs_on_the_same_nodes_keep_apart_and_a_dead_rank_ends_only_its_own(submit):
    doomed, spared = jobs = [submit(MEET_AND_WAIT) for _ in range(2)]
    met = [eventually(lambda job=job: re.search(r"met (.*) last (\d+)", job.tail()), 400) for job in jobs]
    assert [found[1] for found in met] == [str({job.id}) for job in jobs]
    assert len({re.search(r"meeting at node1:(\d+)", job.tail())[1] for job in jobs}) == 2
    os.kill(int(met[0][2]), 9)
    assert doomed.wait(120).state in ("FAILED", "CANCELLED")  # its time limit is an hour
    Path("go").touch()
    assert spared.wait(120).state == "COMPLETED"
    assert "sum [3.0]" in spared.tail()


WARNED = """
import os, signal, sys, time

rank, again = os.environ["RANK"], os.environ.get("SLURM_RESTART_COUNT", "0")
os.kill(os.getpid(), signal.SIGUSR1)  # with no handler yet, it must do no harm

def stop(number, frame):
    if rank == "0":  # it is slower than rank 3, and the other two never stop
        time.sleep(1)
        print(f"saved at {signal.Signals(number).name}.")
    sys.exit(75)

for number in (signal.SIGUSR1, signal.SIGTERM) if rank in "03" else ():
    signal.signal(number, stop)
if rank in "12":
    signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, signal.SIG_DFL))
print(f"start {again} {rank} {os.environ['LOCAL_RANK']} {os.environ['WORLD_SIZE']} {sys.argv[1:]}.")
time.sleep(600 * (again != "2"))
"""


@pytest.mark.slow
def test_the_wrapper_numbers_its_ranks_and_requeues_at_75(submit, slurm):
    job = submit(WARNED, "it's $HOME", options=["--gres=gpu:2", "--ntasks-per-node=2"])
    for start, name in enumerate(("USR1", "TERM")):
        eventually(lambda start=start: job.tail(60).count(f"start {start}") == 4, 200)
        slurm.run("scancel", f"--signal={name}", job.id)
    eventually(lambda: job.tail(60).count("start 2") == 4, 200)
    assert job.wait(120).state == "COMPLETED"
    assert re.findall(r"saved at (\w+)", job.tail(60)) == ["SIGUSR1", "SIGTERM"]
    assert all(f'start 2 {rank} {rank % 2} 4 ["it\'s $HOME"].' in job.tail(60) for rank in range(4))


def test_the_wrapper_refuses_to_leave_gpus_idle(submit):
    job = submit("", options=["--gres=gpu:3"])
    assert job.wait(120).state == "FAILED"
    assert "3 GPU(s) and 1 task(s)" in job.tail()


def test_the_wrapper_is_clean_and_fitted_at_every_site(site, shellcheck):
    assert lint((REPOSITORY / WRAPPER).read_text(), sites.load("practice")) == []
    fitted = wrappers.files(site)[WRAPPER]
    found = [finding.rule for finding in lint(fitted, site) if finding.severity != "note"]
    assert found == ([] if site.storage.shared else ["site-files"])
    assert all(f"export {name}=" in fitted for name in site.network)
    assert not site.python.launcher or f"python=({site.python.launcher} python)" in fitted
    subprocess.run([shellcheck, WRAPPER], cwd=REPOSITORY, check=True)
