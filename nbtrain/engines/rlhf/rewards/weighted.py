"""Several rewards as one."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from nbtrain.engines.rlhf.reward_specs import Spec, check_of, curve_names
from nbtrain.engines.rlhf.rewards.checks import Check
from nbtrain.engines.rlhf.rewards.functions import FunctionReward
from nbtrain.engines.rlhf.rewards.replies import Replies, Reward


def without_model(spec: Spec) -> Reward | None:
    if callable(spec):
        return FunctionReward(spec)
    return Check(*check) if (check := check_of(spec)) else None


class WeightedRewards:
    def __init__(
        self, specs: Sequence[Spec], weights: Sequence[float] | None, open_model: Callable[[str], Reward]
    ) -> None:
        self._parts = [without_model(spec) or open_model(str(spec)) for spec in specs]
        self._weights = np.array(weights or [1.0] * len(specs))
        self._names = curve_names(specs) if len(specs) > 1 else []

    def __call__(self, replies: Replies) -> pd.DataFrame:
        """`reward` is the weighted sum, NaN where no reward had a score. Several rewards have a column each too."""
        scores = np.array([part(replies) for part in self._parts], dtype=float).T
        total = np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self._weights, axis=1))
        return pd.DataFrame({"reward": total, **dict(zip(self._names, scores.T, strict=False))})
