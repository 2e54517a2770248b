"""Metrics as curves of bounded size, however long the run."""

from typing import Any

from nbtrain.core.events import Event

_MOST_POINTS = 300
_NOT_CURVES = ("epoch",)
_LAST = ("lr", "grad_norm")


class Thinned:
    """A series whose neighbouring points are averaged in pairs whenever it grows too long."""

    def __init__(self) -> None:
        self._buckets: list[list[float]] = []
        self._width = 1

    def add(self, step: int, value: float) -> None:
        if self._buckets and self._buckets[-1][0] == step and self._buckets[-1][2] == 1:
            self._buckets.pop()
        if self._buckets and self._buckets[-1][2] < self._width:
            self._buckets[-1] = [step, self._buckets[-1][1] + value, self._buckets[-1][2] + 1]
            return
        if len(self._buckets) == _MOST_POINTS:
            pairs = zip(self._buckets[::2], self._buckets[1::2], strict=True)
            self._buckets = [[second[0], first[1] + second[1], first[2] + second[2]] for first, second in pairs]
            self._width *= 2
        self._buckets.append([step, value, 1])

    def rewind(self, step: int) -> bool:
        """Drop what came after, and say whether anything is left."""
        self._buckets = [bucket for bucket in self._buckets if bucket[0] <= step]
        return bool(self._buckets)

    def points(self) -> list[list[float]]:
        return [[step, float(f"{total / count:.5g}")] for step, total, count in self._buckets]


class Curves:
    def __init__(self) -> None:
        self._series: dict[tuple[str, str], Thinned] = {}
        self._bests: dict[str, list[Event]] = {}
        self.latest: dict[str, dict[str, float]] = {}

    def add(self, event: Event) -> None:
        stage = event["stage"]
        if event.get("best"):
            self._bests[stage] = [*self._bests.get(stage, [])[-20:], event]
        for name, value in event["values"].items():
            if value is not None and name not in _NOT_CURVES:
                self._series.setdefault((stage, name), Thinned()).add(event["step"], value)
                self.latest.setdefault(stage, {})[name] = value

    def rewind(self, stage: str, step: int) -> None:
        self._series = {key: series for key, series in self._series.items() if key[0] != stage or series.rewind(step)}
        self._bests[stage] = [best for best in self._bests.get(stage, []) if best["step"] <= step]
        if left := {name: series.points()[-1][1] for (own, name), series in self._series.items() if own == stage}:
            self.latest[stage] = left
        else:
            self.latest.pop(stage, None)

    def best_steps(self) -> dict[str, int]:
        """Of each stage's model that is kept."""
        return {stage: bests[-1]["step"] for stage, bests in self._bests.items() if bests}

    def charts(self) -> list[dict[str, Any]]:
        """A chart for each stage and metric, in which train_X shares the axes with X."""
        charts: dict[tuple[str, str], dict[str, Any]] = {}
        for (stage, name), series in self._series.items():
            title, best = name.removeprefix("train_"), (self._bests.get(stage) or [{}])[-1]
            chart = charts.setdefault(
                (stage, title),
                {"stage": stage, "title": title, "best": best.get("step"), "series": []},
            )
            chart["series"].append(
                {
                    "name": name,
                    "training": name != title or name in _LAST,
                    "points": series.points(),
                    "kept": best.get("values", {}).get(name),
                }
            )
        stages = list(self.latest)
        return sorted(
            charts.values(),
            key=lambda chart: (stages.index(chart["stage"]), chart["title"] in _LAST, chart["title"] != "loss"),
        )
