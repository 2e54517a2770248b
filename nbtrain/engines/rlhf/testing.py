"""Score the finished models on --test."""

import torch

from nbtrain.data.findings import Findings
from nbtrain.engines.base import Metrics
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.options import METRICS, ONLINE, RlhfOptions
from nbtrain.engines.rlhf.predict import ActorPredictor, RewardPredictor
from nbtrain.engines.rlhf.setup import Setup
from nbtrain.engines.rlhf.train.episodes import Player, reward_interval
from nbtrain.engines.rlhf.train.rewards import open_rewards
from nbtrain.training import intervals
from nbtrain.training.context import Context
from nbtrain.training.own_metrics import own_metrics
from nbtrain.training.progress import Evaluation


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

    def keep(found: Metrics, name: str, prefix: str) -> None:
        """The headline and its interval."""
        metrics.update({prefix + key: found[key] for key in (name, f"{name}_low", f"{name}_high") if key in found})

    last, compared = options.stages[-1], None
    if "sft" in options.stages and splits.usable(records, "sft"):
        actor = ActorPredictor(folder("sft", "sft"), context.device, settings)
        keep(actor.metrics_of(records), "perplexity", "test_sft_")
    if "rm" in options.stages and splits.usable(records, "rm"):
        scorer = RewardPredictor(folder("rm", "reward"), context.device, settings)
        keep(scorer.metrics_of(records), "accuracy", "test_rm_")
        compared = scorer.evaluate_rows(records) if last == "rm" and options.metric else None
    if last in ("dpo", "kto") and splits.usable(records, last):
        start = folder("sft", "sft") if "sft" in options.stages else str(options.model)
        actor = ActorPredictor(folder(last, "actor"), context.device, settings)
        share, interval = (actor.preference_accuracy if last == "dpo" else actor.rating_accuracy)(records, start)
        keep({"accuracy": share} | intervals.as_metrics("accuracy", interval), "accuracy", f"test_{last}_")
    if last in ONLINE:
        actor, setup = ActorPredictor(folder(last, "actor"), context.device, settings), Setup(options, context, "test")
        player = Player(actor.model, actor.dialogue, open_rewards(setup), vars(options), setup.limit)
        compared = player.evaluation(records)
        assert compared.predictions is not None
        found = compared.metrics | reward_interval(compared.predictions)
        metrics |= {f"test_{name}": value for name, value in found.items() if name.startswith("reward")}
    elif options.metric and last != "rm" and splits.usable(records, last):
        compared = actor.with_replies(Evaluation(dict.fromkeys(METRICS[last], 0.0)), records)
    own = own_metrics(options.metric, compared) if compared else {}
    return metrics | {f"test_{name}": value for name, value in own.items()}
