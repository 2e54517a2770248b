"""Watch for the ways in which learning from rewards goes wrong, and say what to do about each."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtrain.engines.rlhf.reward_specs import curve_names, name_of
from nbtrain.engines.rlhf.setup import Setup
from nbtrain.engines.rlhf.stages import Online
from nbtrain.engines.rlhf.train.episodes import Episode
from nbtrain.training.evaluation import Evaluation
from nbtrain.training.reporter import Reporter

_RUNAWAY_NATS_PER_TOKEN, _RUNAWAY_NATS = 1.0, 15.0
_ENOUGH_EPISODES, _ENOUGH_STEPS = 64, 3


class FirstSteps:
    """Gathers the first replies, so as to warn after seconds and not after hours."""

    def __init__(self, setup: Setup, longest_reply: int) -> None:
        self._setup, self._longest_reply = setup, longest_reply
        self._groups: list[list[float]] = []
        self._ended: list[bool] = []
        self._has_spoken = False
        self._scoring: set[str] = set()

    def add(self, groups: Sequence[Sequence[Episode]]) -> None:
        """A group holds the replies whose rewards are compared with each other."""
        if not self._has_spoken:
            self._groups += [[episode.reward for episode in group] for group in groups]
            self._ended += [episode.reply.ended for group in groups for episode in group]
            scores = (episode.scores.items() for group in groups for episode in group)
            self._scoring |= {name for own in scores for name, score in own if not np.isnan(score)}

    def warn(self, step: int, total: int) -> None:
        """Called on every rank after each step."""
        if self._has_spoken:
            return
        setup, ranks = self._setup, self._setup.context.ranks
        groups: list[Any] = [np.array(group) for part in ranks.gather(self._groups) for group in part]
        ended = np.concatenate(ranks.gather(self._ended))
        if len(ended) < _ENOUGH_EPISODES and step < min(_ENOUGH_STEPS, total):
            return
        self._has_spoken = True
        scores = [np.unique(group[~np.isnan(group)]) for group in groups]
        if all(len(distinct) <= 1 for distinct in scores):
            setup.context.report.warning(_all_equal(np.unique(np.concatenate(scores)), len(ended)), step, topic="equal")
        scoring, specs = set().union(*ranks.gather(self._scoring)), setup.options.rewards
        for spec, curve in zip(specs, curve_names(specs), strict=True):
            if len(specs) > 1 and curve not in scoring:
                text = f"--reward {name_of(spec)} has given None for all {len(ended)} replies so far. Check it."
                setup.context.report.warning(text, step)
        if ended.mean() < 0.5 and isinstance(setup.method, Online) and setup.method.expects_ends(setup.dialogue.plain):
            text = (
                f"Most replies ({len(ended) - ended.sum()} of {len(ended)}) were cut off at {self._longest_reply} "
                "tokens, before they had ended. Raise --max-new-tokens, or ask for shorter replies in the prompt."
            )
            setup.context.report.warning(text, step, topic="cut off")


def _all_equal(scores: np.ndarray, replies: int) -> str:
    if len(scores) > 1:
        return (
            f"In {replies} replies, all rewards for one prompt were equal, so nothing can be learned. "
            "Raise --temperature or --generations, and check that the reward reads the reply."
        )
    return (
        f"The rewards of {replies} replies were all equal ({f'{scores[0]:g}' if len(scores) else None}), so nothing "
        "can be learned. Read them in Samples, then add a --reward for partial credit, train with the sft stage first, "
        "or choose a larger --model or another level of task."
    )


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
