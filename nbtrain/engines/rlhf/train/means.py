"""Training metrics that are averaged over all steps and ranks since they were last logged."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from nbtrain.training.context import Ranks


class Means:
    def __init__(self) -> None:
        self._sums: defaultdict[str, list[Any]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, totals: Mapping[str, Any], count: Any = 1) -> None:
        """Each total is a sum over `count` things. Tensors stay on their device until `take`, and a NaN is left out."""
        for name, total in totals.items():
            if not (isinstance(total, float) and math.isnan(total)):
                self._sums[name] = [self._sums[name][0] + total, self._sums[name][1] + count]

    def take(self, ranks: Ranks) -> dict[str, float]:
        everyone = ranks.gather({name: (float(total), float(count)) for name, (total, count) in self._sums.items()})
        self._sums.clear()
        for sums in everyone:
            for name, (total, count) in sums.items():
                self.add({name: total}, count)
        means = {name: total / count for name, (total, count) in self._sums.items() if count}
        self._sums.clear()
        return means
