"""Memory: a 7B model as QLoRA beside TRL, the plan beside the measured peak, and what 4 bits cost in quality."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
from common import DATA, main, report, report_text
from random_models import TOKENIZER, llama
from side_by_side import peer_packages

import nbtrain

os.environ["NBTRAIN_SPARE_SECONDS"] = "0"  # A forked worker would not be charged for all of its libraries.

_METHODS = {"full": {}, "LoRA": {"lora": 16}, "4-bit": {"quantize": "4bit"}}
_SETTINGS = [
    # Size, method, stage, rows in a pass, the most tokens, and gradient checkpointing.
    ("30M", "full", "sft", 16, 256, False),
    ("30M", "LoRA", "ppo", 16, 128, False),
    ("30M", "4-bit", "dpo", 8, 256, False),
    ("30M", "full", "ppo", 8, 128, False),
    ("135M", "full", "sft", 4, 192, False),
    ("135M", "full", "dpo", 2, 128, True),
    ("135M", "full", "ppo", 2, 64, False),
    ("135M", "LoRA", "dpo", 2, 192, False),
    ("135M", "4-bit", "sft", 4, 192, True),
    ("135M", "4-bit", "ppo", 4, 64, False),
    ("500M", "full", "sft", 1, 96, False),
    ("500M", "LoRA", "sft", 2, 128, False),
    ("500M", "4-bit", "dpo", 1, 128, False),
    ("30M", "4-bit", "sft", 16, 128, True),
    ("30M", "4-bit", "ppo", 8, 96, False),
]


def peaks(pids: Callable[[], Iterable[int]], is_going: Callable[[], bool]) -> tuple[int, int]:
    """The most resident memory, by the kernel's own count, and the most of it that was not a mapped file."""
    resident = anonymous = 0
    while is_going():
        for pid in pids():
            with suppress(OSError, psutil.Error, IndexError):
                now = psutil.Process(pid).memory_info()
                highest = Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]
                resident, anonymous = max(resident, 1024 * int(highest)), max(anonymous, now.rss - now.shared)
        time.sleep(0.05)
    return resident, anonymous


def peaks_of(run: Any) -> tuple[int, int]:
    found = peaks(lambda: run._folder.state().get("workers", ()), lambda: run.status in ("queued", "running"))
    run.wait()
    return found


def models() -> Path:
    return Path(os.environ.get("MODELS") or os.environ["NBTRAIN_DIR"])


def seven_billion() -> None:
    """Two steps, since the optimiser's moments exist only from the second."""
    text = (DATA / "finetune/tinyshakespeare/input.txt").read_text()
    given = {"model": llama("7B", models()), "task": "lm", "block_size": 512, "batch_size": 1, "max_steps": 2}
    given |= {"eval": [text[-100:]], "quantize": "4bit", "memory": "10GB", "eval_every": 2}
    report("GB planned", nbtrain.finetune([text[:20_000]], check=True, **given).memory["total"] / 1e9)
    resident, anonymous = peaks_of(nbtrain.finetune([text[:20_000]], **given))
    report("GB resident", resident / 1e9, most=10)
    report("GB without mapped files", anonymous / 1e9)


def seven_billion_in_trl() -> None:
    command = [sys.executable, str(Path(__file__).parent / "peers/trl_qlora.py"), llama("7B", models()), "512", "2"]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(peer_packages("1.20.0"))}) as peer:
        resident, anonymous = peaks(lambda: [peer.pid], lambda: peer.poll() is None)
    if peer.returncode:
        sys.exit("TRL failed.")
    report("GB resident", resident / 1e9)
    report("GB without mapped files", anonymous / 1e9)


def plan() -> None:
    pairs = pd.read_json(DATA / "rlhf/hh_harmless_base/test.jsonl", lines=True)
    pairs = pairs[pairs["chosen"].str.len().between(600, 1500)]
    chosen, ratios = os.environ.get("SETTINGS"), []
    for number, (size, method, stage, rows, length, checkpoints) in enumerate(_SETTINGS):
        if chosen and str(number) not in chosen.split(","):
            continue
        given = {"model": llama(size, models()), "stages": stage, "batch_size": rows, "max_length": length}
        given |= {"overlong": "truncate", "max_steps": 2, "eval_every": 2, "eval": pairs[-2:], **_METHODS[method]}
        given |= {"gradient_checkpointing": checkpoints}
        given |= {"reward": length_of, "max_new_tokens": 8} if stage == "ppo" else {}
        planned = nbtrain.rlhf(pairs[: 2 * rows], check=True, **given).memory
        run = nbtrain.rlhf(pairs[: 2 * rows], fresh=True, **given)
        ratios.append(planned["total"] / (peak := peaks_of(run)[0]))
        report_text(
            f"{size} {method} {stage}, {rows} x {length}{', checkpointed' * checkpoints}",
            f"{planned['total'] / 1e9:.2f} GB planned, {peak / 1e9:.2f} measured, ratio {ratios[-1]:.2f}",
        )
        nbtrain.api.functions.remove_runs(run.name)
    report("lowest ratio of plan to peak", min(ratios), least=0.9)
    report("highest ratio", max(ratios), most=1.2)


def length_of(replies: list[str]) -> list[float]:
    return [len(reply) / 100 for reply in replies]


def qlora() -> None:
    dialogues = pd.read_json(DATA / "rlhf/hh_harmless_base/test.jsonl", lines=True)[["chosen"]]
    dialogues = dialogues[dialogues["chosen"].str.len() < 400]
    losses = {}
    for method in ("LoRA", "4-bit"):
        given = {"model": TOKENIZER, "stages": "sft", "epochs": 1, "eval_every": 10**6, **_METHODS[method]}
        run = nbtrain.rlhf(dialogues[:400], eval=dialogues[400:500], **given).wait()
        before, losses[method] = run.history["loss"].dropna().iloc[[0, -1]]
        report(f"{method}: held-out loss, from {before:.3f}", losses[method])
    report("% more loss with 4 bits", 100 * (losses["4-bit"] / losses["LoRA"] - 1), most=3)


if __name__ == "__main__":
    main(seven_billion, seven_billion_in_trl, plan, qlora)
