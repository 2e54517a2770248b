"""Runs on the same cores divide them, and take them back."""

import pytest
import torch

from nbtrain.kernels_support.execution import children, core_share


@pytest.fixture
def four_cores(monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(children, "cores", lambda: 4)
    monkeypatch.setattr(core_share, "_COUNT_SECONDS", 0)
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def threads_of(run):
    run.adjust()
    return torch.get_num_threads()


def test_a_run_gives_up_cores_while_another_trains(four_cores):
    first, second = core_share.CoreShare(), core_share.CoreShare()
    assert [threads_of(run) for run in (first, second, first)] == [4, 2, 2]
    second._seat.release()  # As the system does when its process ends.
    assert threads_of(first) == 4


def test_a_number_of_threads_that_the_user_chose_stays(four_cores, monkeypatch):
    other = core_share.CoreShare()
    other.adjust()
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert threads_of(core_share.CoreShare()) == 4
