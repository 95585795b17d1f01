import json
import os
from pathlib import Path

import pytest

from course.errors import CourseError
from course.workloads import saved

RUNS = Path("runs")


def save(name, record):
    (RUNS / name).mkdir(parents=True)
    (RUNS / name / "run.json").write_text(json.dumps({"format": 1} | record))


@pytest.fixture(autouse=True)
def made(isolated):
    names = ("sentiment-998", "sentiment-998.2", "sentiment-99", "finetune-100", "sentiment-101", "sentiment-102")
    for moment, name in enumerate(names):
        status = "started" if name == "sentiment-101" else "completed"
        save(name, {"workload": name.partition("-")[0], "status": status})
        os.utime(RUNS / name / "run.json", (moment, moment))
    (RUNS / "sentiment-102/run.json").write_text("{")


@pytest.mark.parametrize(
    ("name", "found"),
    [("latest", "99"), ("99", "99"), ("998", "998.2"), ("sentiment-998", "998"), ("runs/sentiment-998", "998")],
)
def test_a_run_is_found_by_job_id_folder_or_latest(name, found):
    assert saved.find(RUNS, ["sentiment"], name).folder == RUNS / f"sentiment-{found}"


def test_a_stored_run_that_was_called_completed_with_a_loss_of_nan_is_not_used():
    record = {"workload": "finetune", "status": "completed", "metrics": {"eval_loss_after": float("nan")}}
    save("finetune-200", record)
    assert saved.find(RUNS, ["finetune"], "latest").folder.name == "finetune-100"
    with pytest.raises(CourseError, match="loss is not a number"):
        saved.find(RUNS, ["finetune"], "200")


@pytest.mark.parametrize(
    ("runs", "name", "message"),
    [
        (RUNS, "9", "newest are: 998, 998.2, 99"),
        (RUNS, "101", "has not finished"),
        (RUNS, "102", "damaged"),
        (RUNS, "runs/finetune-100", "is a finetune run"),
        (Path("absent"), "latest", "makes one"),
        (None, "latest", "--runs"),
    ],
)
def test_a_run_that_cannot_be_used_is_explained(runs, name, message):
    with pytest.raises(CourseError, match=message):
        saved.find(runs, ["sentiment"], name)


def test_the_latest_may_be_of_either_of_two_workloads():
    save("classify-7", {"workload": "classify", "status": "completed"})
    assert [saved.find(RUNS, ["sentiment", "classify"], x).folder.name for x in ("latest", "99")] == [
        "classify-7",
        "sentiment-99",
    ]
