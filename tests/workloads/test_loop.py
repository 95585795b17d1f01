from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from course.workloads import loop
from tests.workloads import tiny

pytestmark = pytest.mark.usefixtures("one_core")


def test_with_no_options_it_learns_the_spirals_and_its_weights_load():
    assert loop.main([]) == 0
    (model := loop.make_model()).load_state_dict(tiny.weights(run := tiny.newest()))
    points, spirals = loop.make_data(None).tensors
    assert (model(points).argmax(1) == spirals).float().mean() > 0.95
    assert run.record["metrics"]["eval_loss_after"] < 0.1 * run.record["metrics"]["eval_loss_before"]


def test_data_is_refused_until_the_three_functions_are_changed_for_it(monkeypatch, capsys):
    Path("line.txt").write_text(" ".join(str(n / 100) for n in range(100)))
    assert loop.main(["--data=line.txt"]) == 2
    assert "make_data does not read --data yet" in capsys.readouterr().err

    def make_data(path):
        inputs = torch.tensor([[float(word)] for word in path.read_text().split()])
        return TensorDataset(inputs, 2 * inputs - 1)

    monkeypatch.setattr(loop, "make_data", make_data)
    monkeypatch.setattr(loop, "make_model", lambda: torch.nn.Linear(1, 1))
    monkeypatch.setattr(loop, "loss_of", torch.nn.functional.mse_loss)
    weights = tiny.weights(tiny.train("loop", "--data=line.txt", "--rate=0.1"))
    assert [weights["weight"].item(), weights["bias"].item()] == pytest.approx([2, -1], abs=0.02)
