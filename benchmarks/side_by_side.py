"""Our runs and their peers, taking turns on the same data. Only training steps are timed, on both sides."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from common import TURNS, report, report_ratio

from nbtrain.kernels_support.event_log import EventReader

PEER_PACKAGES = Path(os.environ.get("NBTRAIN_PEERS") or Path(__file__).parents[1] / ".venv-peers")


@dataclass
class Turn:
    rate: float
    quality: float
    peak_bytes: float


def training_seconds(events: list[dict[str, Any]]) -> float:
    """From the evaluation at step 0 to the last step. The run must have no evaluation in between."""
    times = [
        event["time"]
        for event in events
        if event["kind"] == "metrics" and (not event["step"] or "lr" in event["values"])
    ]
    return float(times[-1] - times[0])


def our_turn(run: Any, quality: str, amount: float | None = None) -> Turn:
    peak = 0
    while run.status in ("queued", "running"):
        for pid in run._folder.state().get("workers", ()):
            peak = max(peak, _memory(pid))
        time.sleep(0.2)
    events = list(EventReader(run.path / "events.jsonl").new_events())
    seconds = training_seconds(events)
    # DPO scores every pair with the reference before step 0, which a peer does during its steps.
    if scoring := [event["time"] for event in events if event.get("phase") == "Scoring with the reference"]:
        seconds += next(event["time"] for event in events if event["kind"] == "metrics") - scoring[0]
    rate = (amount or run.metrics["train_rows"]) / seconds
    return Turn(rate, run.history[quality].dropna().iloc[-1], peak)


def peer_turn(script: str, *arguments: Any) -> Turn:
    if script.startswith("trl") and not PEER_PACKAGES.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", PEER_PACKAGES, "trl==1.10.0"],
            check=True,
        )
    output, peak = Path(os.environ["NBTRAIN_DIR"], ".peer.log"), 0
    command = [sys.executable, Path(__file__).parent / "peers" / script, *map(str, arguments)]
    with (
        output.open("w") as log,
        subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(PEER_PACKAGES)}, stdout=log, stderr=log) as peer,
    ):
        while peer.poll() is None:
            peak = max(peak, _memory(peer.pid))
            time.sleep(0.2)
    if peer.returncode:
        sys.exit(f"{script} failed:\n{output.read_text()[-2000:]}")
    return Turn(
        **json.loads([line for line in output.read_text().splitlines() if line.startswith('{"rate')][-1]),
        peak_bytes=peak,
    )


def race(ours: Callable[[], Turn], peers: Mapping[str, tuple[Callable[[], Turn], float]], quality: str) -> float:
    """`peers` have their target ratios. Returns our median rate."""
    sides = {"ours": ours} | {name: turn for name, (turn, _) in peers.items()}
    rounds = [{name: turn() for name, turn in sides.items()} for _ in range(TURNS)]
    for name in sides:
        medians = [
            statistics.median(getattr(turns[name], field) for turns in rounds)
            for field in ("rate", "quality", "peak_bytes")
        ]
        print(
            f"  {name}: {medians[0]:,.2f} a second, {quality} {medians[1]:.3f}, peak memory {medians[2] / 1e9:.2f} GB"
        )
    for name, (_, least) in peers.items():
        report_ratio(
            f"ratio to {name}", *([turns[side].rate for turns in rounds] for side in ("ours", name)), least=least
        )
    return statistics.median(turns["ours"].rate for turns in rounds)


def report_share_of_peak(flops: float, precision: str) -> None:
    """`flops` counts 6 operations for each matrix weight and real token in a second of training."""
    report(
        f"% of the {precision} matrix-multiply peak of {_peak(precision) / 1e9:,.0f} GFLOP/s",
        100 * flops / _peak(precision),
    )


@cache
def _peak(precision: str) -> float:
    import torch

    device, side = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix, seconds = (
        torch.randn(side, side, device=device).to(torch.bfloat16 if precision == "bf16" else torch.float32),
        [],
    )
    for _ in range(6):
        began = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 / min(seconds)


def _memory(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0
