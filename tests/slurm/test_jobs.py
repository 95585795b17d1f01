import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from course.errors import CourseError
from course.slurm.client import SlurmError
from course.slurm.status import Status, from_sacct, from_scontrol
from course.slurm.submission import submit
from tests.support import eventually

FILE = Path("job.sh")
QUICK, SLOW, BROKEN = (f"#!/bin/bash\n{body}\n" for body in ("echo done", "sleep 300", "exit 3"))
HELD = "#!/bin/bash\n#SBATCH --hold\ntrue\n"


def test_a_job_runs_and_its_arguments_arrive_unchanged(slurm):
    args = ["two words", "$HOME", "it's", "--time=9"]
    job = submit(slurm, '#!/bin/bash\n#SBATCH -o "my %x-%j.out"\nprintf "%s\\n" "$@"\n', Path("a b/x y.sh"), args)
    assert job.wait(60).state == "COMPLETED"
    assert job.log == Path(f"a b/my x y.sh-{job.id}.out").absolute()
    assert job.tail().splitlines() == args


@pytest.mark.parametrize(("script", "state"), [(HELD, "PENDING"), (SLOW, "RUNNING"), (QUICK, "COMPLETED")])
def test_submitting_again_attaches(slurm, script, state):
    job = submit(slurm, script, FILE)
    eventually(lambda: job.status().state == state)
    assert submit(slurm, script, FILE).id == job.id


def test_two_submissions_at_once_make_one_job(slurm):
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(lambda _: submit(slurm, HELD, FILE).id, range(4)))) == 1


def test_a_failed_or_cancelled_job_is_submitted_anew(slurm):
    failed = submit(slurm, BROKEN, FILE)
    assert (failed.wait(60).state, failed.status().exit_code) == ("FAILED", "3:0")
    assert submit(slurm, BROKEN, FILE).id != failed.id
    cancelled = submit(slurm, SLOW, FILE)
    cancelled.wait(60, until_running=True)
    cancelled.cancel()
    assert cancelled.wait(60).state == "CANCELLED"
    assert submit(slurm, SLOW, FILE).id != cancelled.id


def test_a_change_or_a_request_makes_a_new_job(slurm, capsys):
    calls = [(HELD, [], False), (HELD + "# edited\n", [], False), (HELD, ["x"], False), (HELD, ["x"], True)]
    ids = [submit(slurm, script, FILE, args, again).id for script, args, again in calls]
    assert len(set(ids)) == 4
    assert f"Job {ids[0]} of job.sh is still in the queue" in capsys.readouterr().out
    assert sorted(path.name for path in Path().glob("job.sh*")) == ["job.sh"]


def test_a_file_edited_by_hand_is_kept(slurm):
    submit(slurm, HELD, FILE)
    FILE.write_text("my edit")
    submit(slurm, HELD, FILE)
    assert (FILE.read_text(), Path("job.sh.1").read_text()) == (HELD, "my edit")


def test_sbatchs_refusal_is_passed_on_and_leaves_no_spare_copies(slurm):
    for partition in ("nowhere", "nor-here"):
        with pytest.raises(SlurmError, match="invalid partition"):
            submit(slurm, f"#!/bin/bash\n#SBATCH -p {partition}\n", FILE)
    assert list(Path().glob("job.sh*")) == [FILE]


def test_a_waiting_job_is_explained_and_wait_can_time_out(slurm):
    submit(slurm, "#!/bin/bash\n#SBATCH -N2 --exclusive\nsleep 300\n", Path("hog.sh")).wait(60, until_running=True)
    job = submit(slurm, QUICK, FILE)
    eventually(lambda: job.status().reason == "Resources")
    with pytest.raises(CourseError, match=r"still PENDING.*to become free"):
        job.wait(0.2)


def test_an_array_completes_only_if_every_task_does(slurm):
    job = submit(slurm, "#!/bin/bash\n#SBATCH --array=0-2%1\n[ $SLURM_ARRAY_TASK_ID != 1 ]\n", FILE)
    assert set(job.status().tasks) == {"0", "1", "2"}
    assert job.wait(60).state == "FAILED"
    assert not slurm.run("squeue", "--noheader", f"--jobs={job.id}")


@pytest.mark.parametrize(
    "damage", ["", "\0\xff", "[]", '{"format": 1}', {"id": 7}, {"status": 3}, {"status": {"x": 1}}]
)
def test_a_damaged_record_does_not_block_a_new_job(slurm, damage, capsys):
    first, note = submit(slurm, HELD, FILE), Path(".jobs/job.sh.json")
    note.write_text(damage if isinstance(damage, str) else json.dumps(json.loads(note.read_text()) | damage))
    second = submit(slurm, HELD, FILE)
    assert "is damaged" in capsys.readouterr().out
    assert first.id != second.id == submit(slurm, HELD, FILE).id


def test_a_newer_record_is_refused_and_kept(slurm):
    Path(".jobs").mkdir()
    Path(".jobs/job.sh.json").write_text('{"format": 2}')
    with pytest.raises(CourseError, match="has format 2"):
        submit(slurm, HELD, FILE)
    assert Path(".jobs/job.sh.json").read_text() == '{"format": 2}'


@pytest.mark.parametrize("has_folder", [True, False])
@pytest.mark.parametrize("log", ["%j.out", "logs/%j.out", "../%j.out"])
def test_a_log_is_found_after_the_workspace_has_moved(slurm, log, has_folder):
    script = f"#!/bin/bash\n#SBATCH -o {log}\necho done\n"
    Path("old/lesson/logs").mkdir(parents=True)
    job = submit(slurm, script, "old/lesson" / FILE)
    job.wait(60)
    if not has_folder:
        record = json.loads((note := Path("old/lesson/.jobs/job.sh.json")).read_text())
        del record["folder"]
        note.write_text(json.dumps(record))
    Path("old").rename("new name")
    again = submit(slurm, script, "new name/lesson" / FILE)
    assert (again.id, again.tail()) == (job.id, "done")


def test_tail_shows_a_log_as_a_terminal_would(slurm):
    job = submit(slurm, "#!/bin/bash\nseq 100000\nprintf '1%%\\r99%%\\r\\n\\xff\\n'\n", FILE)
    job.wait(60)
    assert job.tail(3) == "100000\n99%\n\ufffd"


def test_polling_does_not_ask_the_controller_each_time(slurm, monkeypatch):
    slurm.slowest_poll = 3000
    job = submit(slurm, HELD, FILE)
    monkeypatch.setattr(slurm, "run", None)
    assert job.poll().state == "PENDING"


def test_a_kernel_inside_a_job_can_submit_a_job_with_other_resources(slurm):
    inner = "#!/bin/bash\n#SBATCH --mem-per-cpu=100M -c 1\nsrun bash -c 'echo cores=$SLURM_CPUS_ON_NODE'\n"
    code = f"import course; job = course.submit({inner!r}, 'inner.sh'); print(job.wait().state, job.tail())"
    outer = f"#!/bin/bash\n#SBATCH --mem=2G -c 3\n{shlex.join([sys.executable, '-c', code])}\n"
    job = submit(slurm, outer, FILE)
    job.wait(120)
    assert job.tail(1) == "COMPLETED cores=1"
    assert json.loads(Path(".jobs/inner.sh.json").read_text())["id"] != job.id


def test_sacct_rows():
    assert from_sacct("CANCELLED by 1000|00:01:02|1-00:00:00|nid[1-2]|0:15\n") == Status(
        "CANCELLED", "None", "00:01:02", "1-00:00:00", "nid[1-2]", "0:15"
    )
    assert from_sacct("").state == "UNKNOWN"


@given(st.text(st.characters(exclude_characters="\n")) | st.just(" JobState=FAILED StdOut=/etc"))
def test_a_jobs_name_cannot_pass_for_its_state(name):
    status = from_scontrol(f"JobId=7 JobName={name}\n   JobState=RUNNING Reason=None\n   StdOut=/a b/c.out\n")
    assert (status.state, status.log) == ("RUNNING", "/a b/c.out")
