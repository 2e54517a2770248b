"""GRPO on answers that can be checked: what it learns and how fast, beside TRL's GRPOTrainer."""

import json
import os
import time
from pathlib import Path
from typing import Any

from common import DATA, main, report
from side_by_side import ON_GPU, RACING, Turn, on_defaults_and_tuned, our_turn, peer_turn, race

import nbtrain
from nbtrain.data import samples

SUMS = samples.make("sums").rename(columns={"question": "prompt"})
SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "reward": "number:answer",
    "lora": 16,
    "lr": 3e-4,
    "generations": 8,
    "batch_size": 4,
    "max_new_tokens": 16,
}


def _trl(run: Any, seed: int, setup: str, *test: Path) -> Turn:
    options = json.dumps(run.options)
    return peer_turn("trl_grpo.py", seed, setup, run.path / "stages" / "grpo", options, *test, trl="1.20.0")


def sums() -> None:
    """Each side samples 8 replies to each of the same 80 prompts, and is judged by its last weights."""
    train, held, test = SUMS[:80], SUMS[-32:], SUMS[1000:1200]
    began = time.monotonic()
    run = nbtrain.rlhf(train, eval=held, eval_every=10**6, **SETTINGS).wait()
    report("minutes", (time.monotonic() - began) / 60, most=30)
    report("accuracy on the evaluation rows, before", run.metrics["reward_before"])
    report("accuracy on the evaluation rows, after", run.metrics["reward_after"])
    before, after = (run.evaluate(test, variant=variant)["reward"] for variant in ("base", "actor"))
    report(f"accuracy on {len(test)} test rows, before", before)
    report("after", after, least=before + 0.3)
    test.to_json(path := Path(os.environ["NBTRAIN_DIR"], ".sums.jsonl"), orient="records", lines=True)
    report("TRL's, on as many episodes", _trl(run, 0, "tuned", path).quality, most=after)


def speed() -> None:
    train, runs = SUMS[:8], []

    def ours(seed: int) -> Turn:
        runs.append(nbtrain.rlhf(train, eval=SUMS[-2:], seed=seed, **RACING, **SETTINGS))
        return our_turn(runs[-1], "train_reward", len(train) * SETTINGS["generations"])

    peers = on_defaults_and_tuned("TRL", lambda seed, setup: _trl(runs[-1], seed, setup), 5 if ON_GPU else 2.5)
    race(ours, peers, "train_reward")


def gsm8k() -> None:
    """That the usual line runs. A model of this size solves almost none of these."""
    few = {"max_steps": 2, "batch_size": 1, "generations": 4, "max_new_tokens": 96, "eval": 4 / 7473}
    run = nbtrain.rlhf(
        DATA / "rlhf/gsm8k/train.jsonl", prompt="question", reward="number:answer", stages="grpo", lora=16, **few
    )
    report("steps", run.wait().history["step"].max(), least=2)
    report("accuracy", run.metrics["reward_after"])


if __name__ == "__main__":
    main(sums, speed, gsm8k)
