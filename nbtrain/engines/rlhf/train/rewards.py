"""Where PPO's scores come from: our reward model, anyone's classifier, or the user's function."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from nbtrain.core.errors import InputError
from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.data.turns import Turn, transcript
from nbtrain.engines.rlhf.model.scoring import end_scores, pack
from nbtrain.engines.rlhf.setup import Setup, load_scorer
from nbtrain.engines.rlhf.train.sft import INFERENCE_TOKENS, lengths_of
from nbtrain.engines.rlhf.views import Scorer
from nbtrain.models import loading
from nbtrain.models.checks import label_number
from nbtrain.models.notes import read_notes
from nbtrain.models.tokenizers import length_limit, load_config, load_tokenizer
from nbtrain.training.batching import batches_by_tokens
from nbtrain.training.objective import on_device

_CLASSIFIER_ROWS = 32


def reward_folder(setup: Setup) -> str | None:
    """The reward model, if it is one of ours."""
    reward = setup.options.reward
    if reward is None:
        return str(setup.context.stage_folder("rm") / "models" / "reward")
    return (
        reward if isinstance(reward, str) and (read_notes(Path(reward), "rlhf") or {}).get("role") == "scorer" else None
    )


def open_reward(setup: Setup) -> Scorer:
    reward = setup.options.reward
    if folder := reward_folder(setup):
        return RewardModel(folder, setup.device, setup.trust)
    assert reward is not None
    return _Classifier(reward, setup) if isinstance(reward, str) else _checked(reward)


class RewardModel:
    """Reads text and not token ids, so its tokenizer need not be the actor's."""

    def __init__(self, folder: str, device: torch.device, trust: bool) -> None:
        self.model = load_scorer(folder, trust).to(device).eval().requires_grad_(False)
        self.dialogue = Dialogue.saved_with(load_tokenizer(folder, trust), folder)
        self.check_cancelled: Callable[[], None] = lambda: None

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Sequence[Turn]], replies: Sequence[str]) -> list[float]:
        most = length_limit(self.model.config, self.dialogue.tokenizer)
        rows = [
            row.fitted(*self.dialogue.limits or (most * 3 // 4, most))
            for row in self.dialogue.encode(
                [(prompt, reply.strip()) for prompt, reply in zip(prompts, replies, strict=True)]
            )
        ]
        scores = np.zeros(len(rows))
        for batch in batches_by_tokens(lengths_of(rows), INFERENCE_TOKENS):
            self.check_cancelled()
            inputs = on_device(
                pack([rows[row] for row in batch], self.dialogue.tokenizer.pad_token_id), self.model.device
            )
            scores[batch] = end_scores(self.model, inputs).cpu().numpy()
        return list(scores.tolist())


class _Classifier:
    """The probability of the good label for the reply or, from a model with one output, that output for the pair."""

    def __init__(self, name: str, setup: Setup) -> None:
        config = load_config(name, setup.trust)
        self._tokenizer = load_tokenizer(name, setup.trust)
        config.pad_token_id = self._tokenizer.pad_token_id
        self._model = (
            loading.load_model(AutoModelForSequenceClassification, name, config, setup.trust).to(setup.device).eval()
        )
        if self._model.new_modules:
            raise InputError(
                f"--reward {name} is not a trained classifier, so its scores would be random. Choose one that is."
            )
        self._good, self._plain = label_number(config.id2label, setup.options.reward_label, name), setup.dialogue.plain
        if config.num_labels > 1:
            setup.context.report.note(f"The reward is the probability of the label {config.id2label[self._good]}.")

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Sequence[Turn]], replies: Sequence[str]) -> list[float]:
        config, scores = self._model.config, []
        asked = [transcript(prompt) for prompt in prompts]
        if self._plain:
            columns = [[prompt + reply for prompt, reply in zip(asked, replies, strict=True)]]
        else:
            columns = [asked, list(replies)] if config.num_labels == 1 else [[reply or " " for reply in replies]]
        for start in range(0, len(replies), _CLASSIFIER_ROWS):
            inputs = self._tokenizer(
                *(column[start : start + _CLASSIFIER_ROWS] for column in columns),
                padding=True,
                truncation=True,
                max_length=length_limit(config, self._tokenizer),
                return_tensors="pt",
            )
            logits = self._model(**inputs.to(self._model.device)).logits.float()
            scores += (logits if config.num_labels == 1 else logits.softmax(-1))[:, self._good].tolist()
        return scores


def _checked(function: Callable[..., Any]) -> Scorer:
    def score(prompts: Sequence[Sequence[Turn]], replies: Sequence[str]) -> list[float]:
        result = function([transcript(prompt) for prompt in prompts], list(replies))
        try:
            scores = [float(value) for value in result]
        except (TypeError, ValueError):
            scores = []
        if len(scores) != len(replies) or not np.isfinite(scores).all():
            raise InputError(
                "--reward must return a finite number for each reply. "
                f"For {len(replies)} replies it returned {str(result)[:200]}"
            )
        return scores

    return score
