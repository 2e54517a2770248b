import re

import pytest
from helpers import largest_difference

from nbtrain.training.checkpoints import Checkpoints
from nbtrain.training.context import Stopped
from nbtrain.training.progress import Diverged


def checkpoints(run):
    return Checkpoints(run.model().parents[1] / "checkpoints")


@pytest.mark.parametrize("often", [{}, {"checkpoint_every": 0.0001}, {"eval_every": 1}])
def test_a_run_that_never_had_a_good_checkpoint_says_so_and_starts_over(short_run, often):
    run = short_run("classify", warmup=0, **often)
    with pytest.raises(Diverged, match=r"No good checkpoint had been saved\. run\.resume\(lr=1e\+19\) starts over"):
        run.train(lr=1e20)
    assert checkpoints(run).last() is None
    assert largest_difference(run.train().trained, short_run("classify", "new", warmup=0, **often).train().trained) == 0


def test_checkpoints_of_a_run_that_is_blowing_up_do_not_replace_a_good_one(short_run):
    run = short_run("classify", max_steps=60, checkpoint_every=0.0001, schedule="constant", weight_decay=1)
    with pytest.raises(Stopped):
        run.train(stop_at=10)
    with pytest.raises(Diverged, match="is kept") as error:
        run.train(lr=3.5)  # Weight decay then makes the weights 2.5 times as large at each step.
    kept = checkpoints(run).last()
    assert re.search(f"checkpoint of step {kept.step} ", str(error.value))
    assert "no periodic checkpoint is saved" in run.said("warning")
    losses = run.curve("train_loss")
    assert losses[kept.step] < 20 and sum(step > kept.step and loss > 20 for step, loss in losses.items()) > 3
