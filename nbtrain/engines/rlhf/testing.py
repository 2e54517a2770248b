"""Score the finished models on --test."""

import numpy as np
import torch

from nbtrain.data.findings import Findings
from nbtrain.engines.base import Metrics
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.engines.rlhf.predict import ActorPredictor, RewardPredictor
from nbtrain.engines.rlhf.setup import Setup
from nbtrain.engines.rlhf.train.rewards import open_reward
from nbtrain.training.context import Context


@torch.no_grad()
def test(options: RlhfOptions, context: Context) -> Metrics:
    """Long records are truncated and not dropped, so that the figures are for all of the data."""
    assert options.test and options.stages
    context.report.progress("Scoring the test data")
    records = splits.read(options.test, options, Findings())
    metrics: Metrics = {"test_rows": len(records)}
    settings = {"trust_remote_code": options.trust_remote_code}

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
    if "dpo" in options.stages and splits.usable(records, "dpo"):
        start = folder("sft", "sft") if "sft" in options.stages else str(options.model)
        actor = ActorPredictor(folder("dpo", "actor"), context.device, settings)
        metrics["test_dpo_accuracy"] = actor.preference_accuracy(records, start)
    if "ppo" in options.stages:
        actor = ActorPredictor(folder("ppo", "actor"), context.device, settings)
        torch.manual_seed(options.seed)
        prompts = [record.prompt for record in records]
        replies = actor.sample(prompts, options.max_new_tokens, options.temperature)
        metrics["test_reward"] = float(np.mean(open_reward(Setup(options, context, "test"))(prompts, replies)))
    return metrics
