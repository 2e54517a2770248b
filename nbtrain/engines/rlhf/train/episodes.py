"""Reply to prompts and reward the replies: the same in training, in evaluation and on a user's data."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import transcript
from nbtrain.engines.rlhf.rewards import Replies, WeightedRewards
from nbtrain.engines.rlhf.stages import Online, last_method
from nbtrain.models.generation import Generator
from nbtrain.models.rollout.rollout import Rollout
from nbtrain.models.rollout.sampling import Sampled, Sampling, Seed
from nbtrain.training.context import Ranks
from nbtrain.training.evaluation import Evaluation, Interval, Measure, Tally, mean_of, pairs_of

TRAINING, EVALUATION, SHOWING = range(3)
"""The first number of a seed after the run's own."""


class Means:
    def __init__(self) -> None:
        self._sums: defaultdict[str, list[Any]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, totals: Mapping[str, Any], count: Any = 1) -> None:
        """Each total is a sum over `count` things. Tensors stay on their device until `take`, and a NaN is left out."""
        for name, total in totals.items():
            if not (isinstance(total, float) and math.isnan(total)):
                self._sums[name] = [self._sums[name][0] + total, self._sums[name][1] + count]

    def take(self, ranks: Ranks) -> dict[str, float]:
        everyone = ranks.gather({name: (float(total), float(count)) for name, (total, count) in self._sums.items()})
        self._sums.clear()
        for sums in everyone:
            for name, (total, count) in sums.items():
                self.add({name: total}, count)
        means = {name: total / count for name, (total, count) in self._sums.items() if count}
        self._sums.clear()
        return means


@dataclass
class Episode:
    record: Record
    prompt: list[int]
    reply: Sampled
    text: str
    scores: dict[str, float]
    """`reward`, and each of several rewards under its curve's name. NaN stands for None."""
    extras: dict[str, Any]
    per_token: dict[str, np.ndarray] = field(default_factory=dict)
    """What the loss needs besides the tokens."""

    @property
    def reward(self) -> float:
        return self.scores["reward"]


class Player:
    def __init__(
        self, model: Any, dialogue: Dialogue, rewards: WeightedRewards, options: Mapping[str, Any], limit: int
    ) -> None:
        """`options` are the run's, and `limit` is the most tokens that the model takes."""
        self.dialogue, self.rewards, self.seed = dialogue, rewards, options["seed"]
        method = last_method(options)
        assert isinstance(method, Online)
        self._seeks_answers = method.seeks_answers
        new = options["max_new_tokens"] or method.usual_new_tokens(limit)
        if new >= limit - 1:
            raise InputError(f"--max-new-tokens {new} leaves no room for a prompt: the model takes {limit:,} tokens.")
        most = min(options["max_length"], limit)
        self._room = min(options["prompt_max_length"] or most * 3 // 4, most - 2, limit - new)
        self.sampling = Sampling(new, dialogue.end_ids, temperature=options["temperature"])
        self.rollout = Rollout(model)
        self.check_cancelled: Callable[[], None] = lambda: None
        self.step = self.total_steps = 0
        self.logged: dict[str, list[float]] = {}
        """What reward functions passed to `log_metric` in the last call."""
        self._generator = Generator(
            model, dialogue.tokenizer, stop_text=dialogue.stop_text if self._seeks_answers else None
        )

    def prompt_ids(self, records: Sequence[Record]) -> list[list[int]]:
        return [self.dialogue.prompt_ids(record.prompt)[-self._room :] for record in records]

    def play(
        self, records: Sequence[Record], prompts: Sequence[list[int]], seeds: Sequence[Seed], *, greedy: bool = False
    ) -> list[Episode]:
        sampling = dataclasses.replace(self.sampling, do_sample=not greedy)
        seeds = [(self.seed, *seed) for seed in seeds]
        replies = self.rollout.sample(prompts, sampling, seeds, self._generator.holds_stop_text, self.check_cancelled)
        return self.rewarded(records, prompts, replies)

    def evaluate(self, records: Sequence[Record], numbers: Sequence[int]) -> list[Episode]:
        """GRPO is judged by its likeliest reply. PPO's is sampled, with the same seeds every time, to estimate KL."""
        seeds = [(EVALUATION, number) for number in numbers]
        return self.play(records, self.prompt_ids(records), seeds, greedy=self._seeks_answers)

    def evaluation(self, records: Sequence[Record]) -> Evaluation:
        """Evaluate on one process."""
        return evaluation_of(records, list(map(summary, self.evaluate(records, range(len(records))))))

    def rewarded(
        self, records: Sequence[Record], prompts: Sequence[list[int]], replies: Sequence[Sampled]
    ) -> list[Episode]:
        texts = [self._text(prompt, reply.tokens) for prompt, reply in zip(prompts, replies, strict=True)]
        given = Replies(records, texts, [reply.tokens for reply in replies], self.step, self.total_steps)
        scores, self.logged = self.rewards(given).to_dict("records"), given.metrics
        extras = [
            {name: values[number] for name, values in given.extras.items() if len(values) == len(texts)}
            for number in range(len(texts))
        ]
        return [Episode(*parts) for parts in zip(records, prompts, replies, texts, scores, extras, strict=True)]

    def _text(self, prompt: list[int], tokens: list[int]) -> str:
        text = self._generator.text_after(prompt, tokens)
        return self.dialogue.cut(text) if self._seeks_answers else text if self.dialogue.plain else text.strip()


def summary(episode: Episode) -> dict[str, Any]:
    """Return an episode's part of a row of `predictions`."""
    scores = {"score" if name == "reward" else name: score for name, score in episode.scores.items()}
    facts = {"length": len(episode.reply.tokens), "ended": episode.reply.ended}
    return {"prediction": episode.text, **scores, **facts} | {f"extra_{k}": v for k, v in episode.extras.items()}


def evaluation_of(records: Sequence[Record], summaries: Sequence[Mapping[str, Any]]) -> Evaluation:
    frame = pd.DataFrame(list(summaries), index=[record.index for record in records])
    if frame["score"].isna().all():
        raise InputError("--reward returned None for every evaluation row, so there is nothing to measure.")
    averaged = ["score", *(name for name in frame.columns if name.startswith("reward_")), "length", "ended"]
    metrics = {"reward" if name == "score" else name: float(frame[name].mean()) for name in averaged}
    frame.insert(0, "prompt", [transcript(record.prompt) for record in records])
    repeated = [] if any(record.is_chat for record in records) else ["prompt"]
    for name, column in (
        pd.DataFrame([record.row for record in records]).drop(columns=repeated, errors="ignore").items()
    ):
        frame[f"data_{name}" if name in frame.columns else name] = column.array
    return Evaluation(metrics, frame, pairs_of((record.truth for record in records), frame["prediction"]))


def _reward_interval(tally: Tally) -> Interval | None:
    scores = tally["score"][~np.isnan(tally["score"])]
    return mean_of("score", is_share=bool(np.isin(scores, (0, 1)).all())).interval({"score": scores})


REWARD = Measure(mean_of("score").value, formula=_reward_interval)
