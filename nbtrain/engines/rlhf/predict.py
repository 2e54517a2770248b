"""Chat with an actor, or score with a reward model."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.errors import InputError
from nbtrain.data.sources import Source
from nbtrain.engines.language_model import LanguageModelPredictor
from nbtrain.engines.predictor import Predictor, Prompt, texts_only
from nbtrain.engines.rlhf.data.dialogue import Dialogue, Encoded
from nbtrain.engines.rlhf.data.records import Record, as_prompt
from nbtrain.engines.rlhf.data.splits import prompts_in, read_rows
from nbtrain.engines.rlhf.data.turns import Turn
from nbtrain.engines.rlhf.model import pack
from nbtrain.engines.rlhf.options import as_specs
from nbtrain.engines.rlhf.reward_specs import Spec
from nbtrain.engines.rlhf.setup import load_actor
from nbtrain.engines.rlhf.stages import RM, SFT, Online, last_method, only_scores
from nbtrain.engines.rlhf.train import sft
from nbtrain.engines.rlhf.train.episodes import REWARD, Player
from nbtrain.engines.rlhf.train.pairs import PAIR_ACCURACY, Pairs
from nbtrain.engines.rlhf.train.rewards import RewardModel, load_rewards
from nbtrain.engines.rlhf.views import greedy_replies, room_for_replies
from nbtrain.export.formats.pretrained import FORMATS, Loaded
from nbtrain.models.chat import alternating
from nbtrain.models.folders import read_notes
from nbtrain.models.generation import DEFAULT_NEW_TOKENS, Decoding, Generator
from nbtrain.models.loading import Use, fit_vocabulary
from nbtrain.models.saving import standalone
from nbtrain.models.tokenizers import length_limit, load_tokenizer
from nbtrain.training.evaluation import Evaluation, Measures, Metrics, pairs_of
from nbtrain.training.layout import model_inputs
from nbtrain.training.losses import TokenScorer
from nbtrain.training.objective import on_device
from nbtrain.training.ranks import torch_device
from nbtrain.training.tokens import batches_by_tokens


def open_predictor(model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
    is_scorer = (read_notes(Path(model), "rlhf") or {}).get("role") == "scorer"
    return (RewardPredictor if is_scorer else ActorPredictor)(model, device, settings)


class _DialoguePredictor(Predictor):
    model: Any
    dialogue: Dialogue
    role: str

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._trust = settings.get("trust_remote_code", False)

    def export(self, folder: Path, format: str, dtype: str, quantization: str | None) -> list[str]:
        dialogue = self.dialogue
        loaded = Loaded(self.model, dialogue.tokenizer, is_chat=not dialogue.plain, stop=dialogue.stop_text)
        notes = FORMATS[format].write(loaded, folder, dtype, quantization)
        dialogue.save(folder, self.role)
        return notes

    @torch.no_grad()
    def embed(self, source: Source) -> np.ndarray:
        """Return the last hidden state at the end of each prompt. NaN for a row that has none."""
        records = self._rows(source, prompts_only=True)[1]
        vectors = np.full((len(records), self.model.config.get_text_config().hidden_size), np.nan, dtype=np.float32)
        for number, record in enumerate(records):
            self.check_cancelled()
            if record:
                ids = self.dialogue.prompt_ids(record.prompt)[-self._limit :]
                batch = on_device(pack([Encoded(ids, [0] * len(ids), len(ids))], 0), self.model.device)
                vectors[number] = self.model.base_model(**model_inputs(batch)).last_hidden_state[0, -1].cpu().numpy()
        return vectors

    def native(self) -> Any:
        return standalone(self.model)

    @property
    def _limit(self) -> int:
        return length_limit(self.model.config, self.dialogue.tokenizer)

    def _rows(
        self, source: Source, *, prompts_only: bool = False, rewards: Sequence[Spec] = ()
    ) -> tuple[pd.Index, list[Record | None]]:
        return read_rows(source, self.settings, self.dialogue.markers, prompts_only=prompts_only, rewards=rewards)

    def _prompt(self, value: Any) -> list[Turn]:
        if self.dialogue.plain:
            return alternating(texts_only([value], "it was trained on plain prompts"))
        if not (prompt := as_prompt(value, self.dialogue.markers)):
            raise InputError("A prompt is empty. Give the model something to answer.")
        return prompt


class ActorPredictor(LanguageModelPredictor, _DialoguePredictor):
    role = "actor"

    def __init__(self, model: str, device: str, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        # A run that trained on a quantised base started from that. Its trained folders say so themselves, and the
        # merged weights of its export must not be quantised again.
        use = Use.predicting(torch_device(device))
        self._base_use = dataclasses.replace(use, quantize=settings.get("quantize"))
        self.model = load_actor(model, self._trust, self._base_use if "prompted_as" in settings else use).eval()
        trained = settings.get("prompted_as", model)
        self.dialogue = Dialogue.saved_with(load_tokenizer(trained, self._trust), trained)
        fit_vocabulary(self.model, self.dialogue.tokenizer)
        self.model.generation_config.eos_token_id = self.dialogue.end_ids
        self.is_chat = not self.dialogue.plain
        self.generator = Generator(
            self.model, self.dialogue.tokenizer, lambda: self.check_cancelled(), self.dialogue.stop_text
        )

    def prompts(self, source: Source) -> tuple[pd.Index, list[Prompt | None]]:
        return prompts_in(source, self.settings, self.dialogue)

    def prompt_ids(self, prompt: Prompt, decoding: Mapping[str, Any]) -> list[int]:
        """Leave room for the reply, for which a long chat loses its oldest tokens."""
        asked = Decoding.checked(decoding).with_defaults(max_new_tokens=DEFAULT_NEW_TOKENS)
        room = max(self._limit - asked.get("max_new_tokens", 1), 1)
        return self.dialogue.prompt_ids(self._prompt(prompt))[-room:] or self.generator.encode("")

    def tidied(self, reply: str) -> str:
        return self.dialogue.cut(reply)

    def likeliest_replies(self, source: Source) -> list[str | None]:
        """Write the replies for `predictions`, with room for one somewhat longer than any of the data's."""
        most = room_for_replies(self.dialogue.tokenizer, list(filter(None, self._rows(source)[1])), self._limit)
        return self.predict(source, do_sample=False, max_new_tokens=most)["prediction"].tolist()

    @property
    def measures(self) -> Measures:
        return {"reward": REWARD} if self._reward_specs else {"perplexity": sft.PERPLEXITY}

    def evaluation(self, source: Source) -> Evaluation:
        """Score the rewards of its own replies, if its run has any, and the perplexity of the data's replies."""
        records = list(filter(None, self._rows(source, rewards=self._reward_specs)[1]))
        if not self._reward_specs:
            evaluation = self.evaluate_rows(records)
            return self.with_replies(evaluation, records) if self.metric_function else evaluation
        if not records:
            raise InputError(f"{source.name} has no prompt to answer.")
        played = self._player.evaluation(records)
        played.metrics |= self.evaluate_rows(records).metrics if SFT.usable(records) else {}
        return played

    def with_replies(self, evaluation: Evaluation, records: list[Record]) -> Evaluation:
        """Add the model's own replies, for --metric."""
        new = room_for_replies(self.dialogue.tokenizer, records, self._limit)
        replies = greedy_replies(self.model, self.dialogue, records, new, self._limit, lambda: self.check_cancelled())
        return dataclasses.replace(evaluation, compared=pairs_of((record.truth for record in records), replies))

    @cached_property
    def _reward_specs(self) -> list[Spec]:
        if not self.run or not isinstance(last_method(self.settings), Online):
            return []
        return as_specs(self.run.option("reward") or self.run.model("reward"))

    @cached_property
    def _player(self) -> Player:
        rewards = load_rewards(self._reward_specs, self.settings, self.model.device, plain=self.dialogue.plain)
        player = Player(self.model, self.dialogue, rewards, self.settings, self._limit)
        player.check_cancelled = lambda: self.check_cancelled()
        return player

    def evaluate_rows(self, records: list[Record]) -> Evaluation:
        if not (records := SFT.usable(records)):
            raise InputError("An actor is evaluated by the perplexity of replies, and this data has none.")
        return sft.evaluate_outputs(
            records,
            self._log_probabilities(
                self.model, self._encode([(record.prompt, record.reply or "") for record in records])
            ),
        )

    def gains(self, dialogues: list[tuple[list[Turn], str]], reference: str) -> np.ndarray:
        """Return how much log-probability each reply has gained against the reference."""
        rows = [row.last_reply_only() for row in self._encode(dialogues)]
        ours, theirs = (
            np.array(self._log_probabilities(model, rows))[:, 0]
            for model in (self.model, load_actor(reference, self._trust, self._base_use).eval())
        )
        return np.asarray(ours - theirs)

    def playground(self) -> dict[str, Any]:
        return {
            "mode": "generate" if self.dialogue.plain else "chat",
            "starter": "",
            "controls": {"start": {"max_new_tokens": min(100, self._limit // 2)}},
        }

    def _encode(self, dialogues: list[tuple[list[Turn], str]]) -> list[Encoded]:
        return [row.fitted(self._limit * 3 // 4, self._limit) for row in self.dialogue.encode(dialogues)]

    @torch.no_grad()
    def _log_probabilities(self, model: Any, rows: list[Encoded]) -> list[tuple[float, int]]:
        scorer, results = TokenScorer(model), {}
        for batch in batches_by_tokens(sft.lengths_of(rows), sft.INFERENCE_TOKENS):
            self.check_cancelled()
            found = sft.reply_log_probabilities(
                model, scorer, [rows[row] for row in batch], self.dialogue.tokenizer.pad_token_id
            )
            results.update(dict(zip(batch.tolist(), found, strict=True)))
        return [results[row] for row in range(len(rows))]


class RewardPredictor(_DialoguePredictor):
    role = "scorer"

    def __init__(self, model: str, device: str, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._reward = RewardModel(model, torch_device(device), self._trust)
        self._reward.check_cancelled = lambda: self.check_cancelled()
        self.model, self.dialogue = self._reward.model, self._reward.dialogue

    def score(self, prompts: list[Any], replies: list[Any]) -> list[float]:
        return self._reward([self._prompt(prompt) for prompt in prompts], [str(reply) for reply in replies])

    def answers(self, source: Source) -> pd.DataFrame:
        """Return the score of each row's reply, or of its chosen one."""
        index, records = self._rows(source)
        answered = [record for record in records if record and record.reply]
        if records and not answered:
            raise InputError(
                "A reward model scores replies. Give (prompt, reply) pairs, or use run.score(prompts, replies)."
            )
        scores = iter(self._reward([record.prompt for record in answered], [record.reply or "" for record in answered]))
        return pd.DataFrame(
            {"prediction": [next(scores) if record and record.reply else np.nan for record in records]}, index=index
        )

    def evaluate_rows(self, records: list[Record]) -> Evaluation:
        if not (records := RM.usable(records)):
            raise InputError(
                "A reward model is evaluated on pairs of a better and a worse reply, and this data has none."
            )
        pairs = Pairs(records, self.dialogue.encode, 0)
        better, worse = (
            np.array(self._reward([record.prompt for record in pairs.records], side))
            for side in zip(*pairs.texts, strict=True)
        )
        return pairs.evaluate_outputs(better - worse)

    def evaluation(self, source: Source) -> Evaluation:
        return self.evaluate_rows(list(filter(None, self._rows(source)[1])))

    @property
    def measures(self) -> Measures:
        return {"accuracy": PAIR_ACCURACY}

    def summary(self, evaluation: Evaluation) -> Metrics:
        metric = self.metric_function if only_scores(self.settings) else None  # Otherwise it is for an actor's replies.
        return evaluation.summary(self.measures, self.headlines, metric)

    def playground(self) -> dict[str, Any]:
        return {"mode": "predict", "fields": ["prompt", "reply"], "starter": ""}

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield {"result": {"headline": f"score {self.score(texts[:1], texts[1:])[0]:+.3f}"}}
