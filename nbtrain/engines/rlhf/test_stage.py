"""Score each stage's finished model on --test. Long records are truncated, so that all of the data counts."""

from dataclasses import dataclass

import pandas as pd
import torch

from nbtrain.core.helper_process import imported
from nbtrain.data.findings import Findings
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.engines.rlhf.predict import ActorPredictor, RewardPredictor
from nbtrain.engines.rlhf.setup import Setup, model_of
from nbtrain.engines.rlhf.stages import SFT, Method, Online
from nbtrain.engines.rlhf.train.episodes import REWARD, Player
from nbtrain.engines.rlhf.train.kto import Rated
from nbtrain.engines.rlhf.train.pairs import PAIR_ACCURACY
from nbtrain.engines.rlhf.train.rewards import open_rewards
from nbtrain.engines.rlhf.train.sft import PERPLEXITY
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Measure, Metrics, Tally, intervals_of, own_metrics
from nbtrain.training.verdict import Headline, report_test


@dataclass
class Tested:
    evaluation: Evaluation
    measure: Measure
    """Of the evaluation's first metric, which is the headline."""
    unit: str
    actor: ActorPredictor | None = None
    """The model that writes replies for --metric, where the evaluation has none."""


@torch.no_grad()
def test(options: RlhfOptions, context: Context) -> Metrics:
    assert options.test
    context.report.progress("Scoring the test data")
    records = splits.read(options.test, options, Findings())
    metrics: Metrics = {"rows": len(records)}
    headlines = []
    for method in options.methods:
        if not (usable := method.usable(records)):
            continue
        tested: Tested = imported(f"{__name__}:{method.tester}")(usable, method, options, context)
        evaluation = tested.evaluation
        figure = next(iter(evaluation.metrics))
        name = figure if isinstance(method, Online) else method.headline
        metrics[name] = evaluation.metrics[figure]
        metrics |= intervals_of({name: tested.measure}, evaluation.tally, [name], evaluation.units)
        metrics |= {key: value for key, value in evaluation.metrics.items() if key.startswith("reward_")}
        headlines.append(Headline(name, method.size(usable), tested.unit, called=f"{figure} of {method.name}"))
        if options.metric and method is options.methods[-1]:
            metrics |= own_metrics(
                options.metric, tested.actor.with_replies(evaluation, usable) if tested.actor else evaluation
            )
    return report_test(context.report, metrics, headlines)


def test_imitation(records: list[Record], method: Method, options: RlhfOptions, context: Context) -> Tested:
    actor = _actor(method, options, context)
    return Tested(actor.evaluate_rows(records), PERPLEXITY, "row", actor)


def test_scorer(records: list[Record], method: Method, options: RlhfOptions, context: Context) -> Tested:
    scorer = RewardPredictor(model_of(method, context), context.device, vars(options))
    return Tested(scorer.evaluate_rows(records), PAIR_ACCURACY, "pair")


def test_preferences(records: list[Record], method: Method, options: RlhfOptions, context: Context) -> Tested:
    """Count how often the better reply has gained more probability than the worse."""
    actor = _actor(method, options, context)
    dialogues = [(record.prompt, reply) for record in records for pair in record.pairs for reply in pair]
    gains, of_pairs = actor.gains(dialogues, _reference(options, context)), [one for one in records for _ in one.pairs]
    scored = _scored({"score": gains[::2] - gains[1::2]}, of_pairs, PAIR_ACCURACY, method)
    return Tested(scored, PAIR_ACCURACY, "pair", actor)


def test_ratings(records: list[Record], method: Method, options: RlhfOptions, context: Context) -> Tested:
    actor, rated = _actor(method, options, context), Rated(records)
    gains = actor.gains(rated.dialogues(), _reference(options, context))
    return Tested(
        _scored({"score": gains, "truth": rated.is_good}, rated.records, rated.measure, method),
        rated.measure,
        "row",
        actor,
    )


def test_rewards(records: list[Record], method: Method, options: RlhfOptions, context: Context) -> Tested:
    actor, setup = _actor(method, options, context), Setup(options, context, method, trains=False)
    player = Player(actor.model, actor.dialogue, open_rewards(setup), vars(options), setup.limit)
    return Tested(player.evaluation(records), REWARD, "prompt")


def _actor(method: Method, options: RlhfOptions, context: Context) -> ActorPredictor:
    return ActorPredictor(model_of(method, context), context.device, vars(options))


def _reference(options: RlhfOptions, context: Context) -> str:
    return model_of(SFT, context) if options.imitates else str(options.model)


def _scored(tally: Tally, records: list[Record], measure: Measure, method: Method) -> Evaluation:
    # With all the names that training has, so that a figure of --metric is renamed as it was there.
    evaluation = Evaluation.of({"accuracy": measure}, pd.DataFrame(tally))
    evaluation.units = splits.prompt_units(records)
    evaluation.metrics = dict.fromkeys(method.metrics) | evaluation.metrics
    return evaluation
