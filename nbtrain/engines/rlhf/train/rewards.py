"""Open a run's rewards, among them those that are models: our reward model, or anyone's classifier."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from nbtrain.core.errors import InputError
from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.data.turns import Turn, as_turn, transcript
from nbtrain.engines.rlhf.model import end_scores, pack
from nbtrain.engines.rlhf.reward_specs import Spec, is_model
from nbtrain.engines.rlhf.rewards import Reward, WeightedRewards
from nbtrain.engines.rlhf.setup import Setup, load_scorer, model_of
from nbtrain.engines.rlhf.stages import RM
from nbtrain.engines.rlhf.train.sft import INFERENCE_TOKENS, lengths_of
from nbtrain.models import loading
from nbtrain.models.checks import label_number
from nbtrain.models.folders import engine_of, read_notes
from nbtrain.models.loading import Use
from nbtrain.models.tokenizers import length_limit, load_config, load_tokenizer
from nbtrain.training.objective import on_device
from nbtrain.training.tokens import batches_by_tokens

_CLASSIFIER_ROWS = 32


def reward_folder(setup: Setup) -> str | None:
    """Return the reward model, if it is one of ours and the only reward."""
    spec, *others = _specs(setup)
    return str(spec) if not others and is_model(spec) and _is_ours(str(spec)) else None


def open_rewards(setup: Setup) -> WeightedRewards:
    options, plain, note = setup.options, setup.dialogue.plain, setup.context.report.note
    return load_rewards(_specs(setup), vars(options), setup.device, plain=plain, note=note, share=setup.sharing)


def load_rewards(
    specs: Sequence[Spec],
    options: Mapping[str, Any],
    device: torch.device,
    *,
    plain: bool,
    note: Callable[[str], None] = lambda _: None,
    share: Callable[[Any], Any] = lambda _: None,
) -> WeightedRewards:
    trust = options["trust_remote_code"]

    def open_model(name: str) -> Reward:
        scorer: Callable[..., list[float]]
        if _is_ours(name):
            scorer = ours = RewardModel(name, device, trust)
            share(ours.model)
        else:
            scorer = _Classifier(name, options["reward_label"], device, trust, plain=plain, note=note)
        return lambda replies: scorer([record.prompt for record in replies.records], replies.texts)

    return WeightedRewards(specs, options.get("reward_weights"), open_model)


def _specs(setup: Setup) -> list[Spec]:
    return setup.options.rewards or [model_of(RM, setup.context)]


def _is_ours(name: str) -> bool:
    return bool((read_notes(Path(name), "rlhf") or {}).get("role") == "scorer")


class RewardModel:
    """Reads text and not token ids, so its tokenizer need not be the actor's."""

    def __init__(self, folder: str, device: torch.device, trust: bool) -> None:
        self.model = load_scorer(folder, trust, Use.predicting(device)).eval().requires_grad_(False)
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
    """Gives the probability of the good label for the reply or, from a model with one output, that output.

    Such a model gets the dialogue in its own chat template if it has one, and otherwise the prompt and reply as a pair.
    """

    def __init__(
        self,
        name: str,
        label: str | None,
        device: torch.device,
        trust: bool,
        *,
        plain: bool,
        note: Callable[[str], None],
    ) -> None:
        config = load_config(name, trust)
        self._tokenizer = load_tokenizer(name, trust)
        config.pad_token_id = self._tokenizer.pad_token_id
        self._model = loading.load_model(
            AutoModelForSequenceClassification, name, config, trust, Use.predicting(device)
        ).eval()
        if self._model.new_modules:
            raise InputError(
                f"--reward {name} is not a trained classifier, so its scores would be random. Choose one that is."
            )
        self._good, self._plain = label_number(config.id2label, label, name), plain
        # What %finetune made of a chat model has that model's template, but was trained on bare texts.
        is_chat = config.num_labels == 1 and self._tokenizer.chat_template and not engine_of(Path(name))
        self._dialogue = Dialogue(self._tokenizer, None) if is_chat and not plain else None
        if self._dialogue:
            self._tokenizer.padding_side, self._tokenizer.truncation_side = "right", "left"
        if config.num_labels > 1:
            note(f"The reward is the probability of the label {config.id2label[self._good]}.")

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Sequence[Turn]], replies: Sequence[str]) -> list[float]:
        config, scores = self._model.config, []
        asked = [transcript(prompt) for prompt in prompts]
        if self._dialogue:
            answered = ([*prompt, as_turn(reply)] for prompt, reply in zip(prompts, replies, strict=True))
            columns = [list(map(self._dialogue.as_served, answered))]
        elif self._plain:
            columns = [[prompt + reply for prompt, reply in zip(asked, replies, strict=True)]]
        else:
            columns = [asked, list(replies)] if config.num_labels == 1 else [[reply or " " for reply in replies]]
        for start in range(0, len(replies), _CLASSIFIER_ROWS):
            inputs = self._tokenizer(
                *(column[start : start + _CLASSIFIER_ROWS] for column in columns),
                add_special_tokens=not self._dialogue,
                padding=True,
                truncation=True,
                max_length=length_limit(config, self._tokenizer),
                return_tensors="pt",
            )
            logits = self._model(**inputs.to(self._model.device)).logits.float()
            scores += (logits if config.num_labels == 1 else logits.softmax(-1))[:, self._good].tolist()
        return scores
