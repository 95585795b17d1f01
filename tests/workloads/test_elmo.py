import math

import pytest
import torch

from course.workloads import elmo
from tests.workloads import tiny

pytestmark = pytest.mark.usefixtures("one_core")


def test_it_learns_what_the_context_decides_and_cannot_see_the_rest():
    run = tiny.train(*tiny.command("elmo"), "--steps=150", "--batch=16", "--length=16", "--rate=0.02")
    # Every second word follows from its neighbour, and the others are one of four.
    assert 0.45 * math.log(4) < run.record["metrics"]["eval_loss_after"] < 0.75 * math.log(4)


def test_the_saved_vectors_depend_on_the_context_in_each_direction():
    model = elmo.load(tiny.train(*tiny.command("elmo")).folder)
    one, other = (model.vectors([first, "wine", "päivää-never-seen-before"]) for first in ("red", "long"))
    assert one.shape == (3, 3, 32)
    torch.testing.assert_close(one[0, 1], other[0, 1])
    torch.testing.assert_close(one[2, 1, 16:], other[2, 1, 16:])  # the half that reads from the right
    assert not torch.allclose(one[2, 1, :16], other[2, 1, :16], atol=0.001)


def test_rows_cover_every_word_with_one_more_at_each_end():
    assert elmo.in_rows(torch.arange(7), 3).tolist() == [[0, 1, 2, 3, 4], [3, 4, 5, 6, 0], [6, 0, 1, 2, 3]]
