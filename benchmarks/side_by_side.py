"""Our runs and their peers, taking turns on the same data. Only training steps are timed, on both sides."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from common import TURNS, report, report_ratio, report_text

from nbtrain.kernels_support.execution.gpus import visible_gpus
from nbtrain.kernels_support.store.event_log import EventReader

PEER_PACKAGES = Path(os.environ.get("NBTRAIN_PEERS") or Path(__file__).parents[1] / ".venv-peers")
DEFAULT_TURNS = int(os.environ.get("DEFAULT_TURNS", TURNS))
"""For peers on their defaults, which are the slowest to run and have no target."""

ON_GPU = bool(visible_gpus())
RACING = {"eval_every": 10**6, "fresh": True, "compile": os.environ.get("COMPILE", "auto")}
"""Our options in a race. COMPILE=on also tries the fast paths that `auto` leaves off."""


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


def follow(run: Any) -> tuple[list[dict[str, Any]], int]:
    """Wait for a run. Returns its events and its worker's peak memory."""
    peak = 0
    while run.status in ("queued", "running"):
        for pid in run._folder.state().get("workers", ()):
            peak = max(peak, _memory(pid))
        time.sleep(0.1)
    return list(EventReader(run.wait().path / "events.jsonl").new_events()), peak


def our_turn(run: Any, quality: str, amount: float | None = None, preparing: str | None = None) -> Turn:
    """`preparing` is a phase whose work we do before step 0, and a peer does during its steps."""
    events, peak = follow(run)
    seconds = training_seconds(events)
    if preparing:
        phases = [event.get("phase") for event in events]
        began = phases.index(preparing)
        seconds += events[phases.index("Evaluating", began)]["time"] - events[began]["time"]
    rate = (amount or run.metrics["train_rows"]) / seconds
    return Turn(rate, run.history[quality].dropna().iloc[-1], peak)


def peer_packages(trl: str) -> Path:
    """The folder that holds this version of TRL."""
    if not (packages := PEER_PACKAGES / f"trl-{trl}").exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", packages, f"trl=={trl}"]
        subprocess.run(install, check=True)
    return packages


def peer_turn(script: str, seed: int, *arguments: Any, trl: str | None = None) -> Turn:
    """The script's last line of JSON has its `rate` and its `quality`. `trl` is the version that it needs."""
    output, peak = Path(os.environ["NBTRAIN_DIR"], ".peer.log"), 0
    command = [sys.executable, Path(__file__).parent / "peers" / script, *map(str, arguments)]
    variables = os.environ | {"SEED": str(seed)} | ({"PYTHONPATH": str(peer_packages(trl))} if trl else {})
    with output.open("w") as log, subprocess.Popen(command, env=variables, stdout=log, stderr=log) as peer:
        while peer.poll() is None:
            peak = max(peak, _memory(peer.pid))
            time.sleep(0.1)
    if peer.returncode:
        sys.exit(f"{script} failed:\n{output.read_text()[-2000:]}")
    return Turn(
        **json.loads([line for line in output.read_text().splitlines() if line.startswith('{"rate')][-1]),
        peak_bytes=peak,
    )


def race(
    ours: Callable[[int], Turn], peers: Mapping[str, tuple[Callable[[int], Turn], float | None]], quality: str
) -> float:
    """Each turn has its own seed, which every side is given. `peers` have their target ratios. Returns our rate."""
    os.environ["NBTRAIN_SPARE_SECONDS"] = "0"  # A spare's imports would take a core from the first turn.
    peers = {name: peer for name, peer in peers.items() if DEFAULT_TURNS or "defaults" not in name}
    sides = {"ours": ours} | {name: turn for name, (turn, _) in peers.items()}
    rounds = [
        {name: turn(seed) for name, turn in sides.items() if seed < DEFAULT_TURNS or "defaults" not in name}
        for seed in range(TURNS)
    ]
    for name in sides:
        rates, qualities, peaks = zip(*(astuple(turns[name]) for turns in rounds if name in turns), strict=True)
        report_text(
            name,
            f"{statistics.median(rates):,.2f} a second, peak memory {max(peaks) / 1e9:.2f} GB, "
            f"{quality} {statistics.mean(qualities):.3f} ({min(qualities):.3f} to {max(qualities):.3f})",
        )
    for name, (_, least) in peers.items():
        report_ratio(
            f"ratio to {name}",
            *([turns[side].rate for turns in rounds if name in turns] for side in ("ours", name)),
            least=least,
        )
    return statistics.median(turns["ours"].rate for turns in rounds)


def on_defaults_and_tuned(
    name: str, turn: Callable[[int, str], Turn], least: float | None
) -> dict[str, tuple[Callable[[int], Turn], float | None]]:
    """A peer twice over, for `race`. The target is against the tuned one."""
    return {
        f"{name}, tuned": (lambda seed: turn(seed, "tuned"), least),
        f"{name} on its defaults": (lambda seed: turn(seed, "defaults"), None),
    }


def report_share_of_peak(flops: float, precision: str) -> None:
    """`flops` counts 6 operations for each matrix weight and real token in a second of training."""
    report(
        f"% of the {precision} matrix-multiply peak of {_peak(precision) / 1e9:,.0f} GFLOP/s",
        100 * flops / _peak(precision),
    )


@cache
def _peak(precision: str) -> float:
    """The best of torch's libraries counts."""
    import torch

    from nbtrain.training.fast_paths.kernels import quicker_inference

    device, side = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix, seconds = (
        torch.randn(side, side, device=device).to(torch.bfloat16 if precision == "bf16" else torch.float32),
        [],
    )
    for _ in range(10):
        began = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - began)
        with torch.no_grad(), quicker_inference():
            began = time.perf_counter()
            float(torch.nn.functional.linear(matrix, matrix)[0, 0])
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 / min(seconds)


def _memory(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0
