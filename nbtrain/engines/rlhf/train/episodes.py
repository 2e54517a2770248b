"""Judge an actor by sampling a reply to each held-out prompt, and watch for the ways in which PPO goes wrong."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import transcript
from nbtrain.engines.rlhf.model.policy import Policy, lay_out
from nbtrain.engines.rlhf.setup import Setup
from nbtrain.engines.rlhf.views import Scorer
from nbtrain.training.batching import batches_by_tokens
from nbtrain.training.objective import on_device
from nbtrain.training.progress import Evaluation
from nbtrain.training.ranks import map_rows, seed_step
from nbtrain.training.reporter import Reporter

_BATCH_TOKENS = 8192
_RUNAWAY_NATS_PER_TOKEN, _RUNAWAY_NATS = 1.0, 15.0


def prompt_ids(setup: Setup, records: Sequence[Record]) -> list[list[int]]:
    room = min(setup.prompt_most, setup.limit - setup.options.max_new_tokens)
    return [setup.dialogue.prompt_ids(record.prompt)[-room:] for record in records]


def eos_penalty(setup: Setup) -> float:
    given = setup.options.missing_eos_penalty
    return given if given is not None else 0.0 if setup.dialogue.plain else 1.0


@torch.no_grad()
def play(setup: Setup, policy: Policy, reward: Scorer, records: Sequence[Record]) -> Evaluation:
    """The seeds are the same at every evaluation, so that scores differ by the model and not by luck."""
    prompts, options = prompt_ids(setup, records), setup.options

    def work(rows: np.ndarray) -> list[Any]:
        seed_step(setup.device, options.seed, int(rows[0]))
        asked = [prompts[row] for row in rows]
        replies, texts = policy.sample(asked, setup.dialogue, options.max_new_tokens)
        batch = on_device(lay_out(asked, replies, setup.dialogue.tokenizer.pad_token_id), setup.device)
        drift = (policy.log_probabilities(batch)[0] - policy.reference_log_probabilities(batch)).sum(1).tolist()
        scores = reward([records[row].prompt for row in rows], texts)
        return list(
            zip(
                texts,
                scores,
                drift,
                map(len, replies),
                (reply[-1] in setup.dialogue.end_ids for reply in replies),
                strict=True,
            )
        )

    lengths = np.array([len(prompt) + options.max_new_tokens for prompt in prompts])
    results = map_rows(batches_by_tokens(lengths, _BATCH_TOKENS, most_rows=64), work, setup.context)
    frame = pd.DataFrame(
        results, columns=["prediction", "score", "kl", "length", "ended"], index=[record.index for record in records]
    )
    frame.insert(0, "prompt", [transcript(record.prompt) for record in records])
    # The mean log-ratio estimates KL without bias. Only noise takes it below zero.
    metrics = {
        "reward": frame["score"].mean(),
        "kl": max(frame["kl"].mean(), 0.0),
        "length": frame["length"].mean(),
        "ended": frame["ended"].mean(),
    }
    metrics["objective"] = (
        metrics["reward"] - options.kl_coef * metrics["kl"] - eos_penalty(setup) * (1 - metrics["ended"])
    )
    return Evaluation({name: float(value) for name, value in metrics.items()}, frame)


def warn_of_clipping(evaluation: Evaluation, setup: Setup, step: int) -> None:
    assert evaluation.predictions is not None
    sizes, clip = evaluation.predictions["score"].abs(), setup.options.score_clip
    if (sizes > clip).mean() > 0.5:
        text = (
            f"Most scores lie beyond ±{clip:g}, where they all count the same. Scale the reward down, "
            f"or add --score-clip {sizes.max():.0f}."
        )
        setup.context.report.warning(text, step, topic="clipping")


def warn(evaluation: Evaluation, report: Reporter, step: int) -> None:
    frame, metrics = evaluation.predictions, evaluation.metrics
    assert frame is not None
    if metrics["kl"] > max(_RUNAWAY_NATS, _RUNAWAY_NATS_PER_TOKEN * metrics["length"]):
        text = (
            f"KL reached {metrics['kl']:.0f} at step {step:,}, so the actor may be gaming the reward. "
            "Read the samples; raise --kl-coef or lower --ppo-lr."
        )
        report.warning(text, step, topic="runaway KL")
    reply, count = Counter(frame["prediction"].str.strip()).most_common(1)[0]
    if len(frame) >= 8 and count > len(frame) / 2:
        text = (
            f"At step {step:,}, {count} of {len(frame)} prompts got the same reply, {reply[:60]!r}. "
            "Raise --kl-coef, or mend the reward."
        )
        report.warning(text, step, topic="collapse")
    varied = len(frame) >= 16 and frame["score"].nunique() > 1 and frame["length"].nunique() > 1
    if varied and abs(correlation := frame["score"].corr(frame["length"])) > 0.7:
        text = (
            f"The reward mostly follows the reply's length (correlation {correlation:.2f}). "
            "Balance lengths in the preferences, or correct the reward for length."
        )
        report.warning(text, step, topic="length")
