import errno
import fcntl
import os
import socket
import subprocess
import sys
import threading
import time

import pytest

from course import files, sheets, shell


def test_a_reader_never_sees_part_of_a_write(tmp_path):
    path, texts = tmp_path / "f", ("a" * 200_000, "b" * 100_000)
    files.write_atomic(path, texts[0])
    writer = threading.Thread(target=lambda: [files.write_atomic(path, texts[n % 2]) for n in range(100)])
    writer.start()
    while writer.is_alive():
        assert path.read_text() in texts
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_write_keeps_the_old_content_and_leaves_no_litter(tmp_path):
    files.write_atomic(tmp_path / "f", "old")
    with pytest.raises(UnicodeEncodeError):
        files.write_atomic(tmp_path / "f", "\ud800")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("f", "old")]


def test_a_torn_record_costs_only_itself(tmp_path):
    path = tmp_path / "log"
    files.append_record(path, {"n": 1})
    with path.open("a") as file:
        file.write('{"n": 2, "torn')
    files.append_record(path, {"n": 3})
    assert files.read_records(path) == [{"n": 1}, {"n": 3}]


def test_source_returns_the_environment_and_keeps_arguments_as_text():
    done = shell.source('export NEW="$1"; unset OLD; echo said', "$(touch x)\n=", env={"OLD": "1", "PATH": os.defpath})
    assert (done.status, done.output) == (0, "said\n")
    assert done.env == {"NEW": "$(touch x)\n=", "PATH": os.defpath}


@pytest.mark.parametrize("refusal", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_lock_excludes_others_even_where_flock_fails(tmp_path, monkeypatch, refusal):
    def refuse(*_):
        raise OSError(refusal, os.strerror(refusal))

    def add():
        with files.locked(tmp_path / "lock"):
            seen = count[0]
            time.sleep(0.05)
            count[0] = seen + 1

    if refusal:
        monkeypatch.setattr(fcntl, "flock", refuse)
    count, threads = [0], [threading.Thread(target=add) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert count == [6]


def test_without_flock_the_lock_of_a_job_that_was_killed_on_another_node_runs_out(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no flock")

    killed = (
        "import filelock, os; (lock := filelock.SoftFileLease('lock.lease', lease_duration=1)).acquire(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", killed], check=True)
    marker = tmp_path / "lock.lease"
    assert socket.gethostname() in marker.read_text()
    marker.write_text(marker.read_text().replace(socket.gethostname(), "another-node"))
    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(files, "LEASE_SECONDS", 1)
    with files.locked(tmp_path / "lock"):
        assert "another-node" not in marker.read_text()


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ("-1", "-1"),
        ("+3,5", "+3,5"),
        ("-1e-3", "-1e-3"),
        ("-1+2", "'-1+2"),
        ("=A1", "'=A1"),
        ("a;@b", "a;'@b"),
        ("fun ;-) really", "fun ;-) really"),
        (";-);=A1", ";-);'=A1"),
        ("a;-(A1)", "a;'-(A1)"),
        (-1, -1),
    ],
)
def test_a_spreadsheet_runs_no_cell_and_numbers_stay_numbers(value, written):
    assert sheets.cell(value) == written
