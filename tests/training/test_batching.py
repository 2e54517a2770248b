from itertools import islice

import numpy as np
import pytest

from nbtrain.training.tokens import BatchPlan, Position, batches_by_tokens

LENGTHS = np.random.default_rng(0).integers(3, 100, 1003)


@pytest.mark.parametrize(("sizes", "by_tokens"), [((16, 16, 16), False), ((16, 7, 50), False), ((800, 300, 800), True)])
def test_every_row_is_seen_once_an_epoch_whatever_the_resumes(sizes, by_tokens):
    position, seen = Position(), []
    for number, size in enumerate(sizes):
        plan = BatchPlan(LENGTHS, size, 0, by_tokens=by_tokens)
        for rows, after, _ in islice(plan.steps(position), 9 if number < 2 else plan.steps_left(position, 2)):
            seen += rows.tolist()
            position = after
    assert sorted(seen[:1003]) == sorted(seen[1003:]) == list(range(1003))
    assert seen[:1003] != seen[1003:]


def test_batches_hold_rows_of_like_length():
    plan = BatchPlan(LENGTHS, 16, 0)
    padded = sum(len(rows) * LENGTHS[rows].max() for rows, _, _ in islice(plan.steps(Position()), plan.steps_per_epoch))
    assert padded < 1.06 * LENGTHS.sum()


def test_few_rows_of_many_lengths_are_predicted_with_little_padding():
    lengths = np.random.default_rng(0).geometric(0.1, 500) + 2

    def padding(**given):
        batches = batches_by_tokens(lengths, 4096, **given)
        assert sorted(np.concatenate(batches)) == list(range(500))
        return sum(len(rows) * lengths[rows].max() for rows in batches) / lengths.sum()

    assert padding(enough_tokens=512) < 1.2 and padding() > 1.6
