"""Score the finished models on --test."""

import torch

from nbtrain.data.findings import Findings
from nbtrain.engines.base import Metrics
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.options import ONLINE, RlhfOptions
from nbtrain.engines.rlhf.predict import ActorPredictor, RewardPredictor
from nbtrain.engines.rlhf.setup import Setup
from nbtrain.engines.rlhf.train.episodes import Player
from nbtrain.engines.rlhf.train.rewards import open_rewards
from nbtrain.training.context import Context


@torch.no_grad()
def test(options: RlhfOptions, context: Context) -> Metrics:
    """Long records are truncated and not dropped, so that the figures are for all of the data."""
    assert options.test and options.stages
    context.report.progress("Scoring the test data")
    records = splits.read(options.test, options, Findings())
    metrics: Metrics = {"test_rows": len(records)}
    settings = {"trust_remote_code": options.trust_remote_code, "quantize": options.quantize}

    def folder(stage: str, variant: str) -> str:
        return str(context.stage_folder(stage) / "models" / variant)

    if "sft" in options.stages and splits.usable(records, "sft"):
        metrics["test_sft_perplexity"] = (
            ActorPredictor(folder("sft", "sft"), context.device, settings).evaluate_rows(records).metrics["perplexity"]
        )
    if "rm" in options.stages and splits.usable(records, "rm"):
        metrics["test_rm_accuracy"] = (
            RewardPredictor(folder("rm", "reward"), context.device, settings).evaluate_rows(records).metrics["accuracy"]
        )
    last = options.stages[-1]
    if last in ("dpo", "kto") and splits.usable(records, last):
        start = folder("sft", "sft") if "sft" in options.stages else str(options.model)
        actor = ActorPredictor(folder(last, "actor"), context.device, settings)
        measure = actor.preference_accuracy if last == "dpo" else actor.rating_accuracy
        metrics[f"test_{last}_accuracy"] = measure(records, start)
    if last in ONLINE:
        actor, setup = ActorPredictor(folder(last, "actor"), context.device, settings), Setup(options, context, "test")
        player = Player(actor.model, actor.dialogue, open_rewards(setup), vars(options), setup.limit)
        found = player.evaluation(records).metrics
        metrics |= {f"test_{name}": value for name, value in found.items() if name.startswith("reward")}
    return metrics
