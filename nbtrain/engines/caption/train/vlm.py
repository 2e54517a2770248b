"""Tune a pretrained vision-language model as a captioner."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import set_seed

from nbtrain.core.errors import InputError, counted
from nbtrain.data.findings import EXAMPLES, Findings
from nbtrain.data.split import Split
from nbtrain.engines.base import decoded
from nbtrain.engines.caption.data import prompts_of
from nbtrain.engines.caption.features import Images
from nbtrain.engines.caption.metrics import evaluate_outputs, scorer_of
from nbtrain.engines.caption.options import CaptionOptions, PretrainedSpec
from nbtrain.engines.caption.train.results import Views, finish
from nbtrain.engines.caption.vlm.captioner import AUTO_CLASS, PretrainedCaptioner
from nbtrain.engines.caption.vlm.processor import CHAT_PROMPT, Prompter, fix_image_size, load_processor, unsupported
from nbtrain.models import loading
from nbtrain.models.image_features import FeatureCache
from nbtrain.models.tokenizers import length_limit, load_config
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics
from nbtrain.training.fit import fit
from nbtrain.training.layout import Batch
from nbtrain.training.objective import Objective, on_device
from nbtrain.training.ranks import join, map_rows
from nbtrain.training.results import record_split
from nbtrain.training.stage import resolve

_EPOCHS, _LEAST_STEPS, _MOST_EPOCHS = 1, 100, 10
_PROBES = ("A first caption.", "A first try at another.", "One more")


class PretrainedObjective(Objective):
    evaluation_effort = 2.0

    def __init__(
        self, captioner: PretrainedCaptioner, train: Images, held: Images, options: CaptionOptions, context: Context
    ) -> None:
        assert options.best_by
        self.captioner, self.model, self.train, self.held = captioner, captioner.model, train, held
        self.options, self.context, self.best_by, self.eval_rows = (
            options,
            context,
            options.best_by,
            len(held.captioned),
        )
        self.prompts, self._held_prompts = (prompts_of(one.captioned, captioner.spec.prompt) for one in (train, held))
        self.captions, self._references = (
            [
                [captioner.prompter.caption_ids(text, options.max_length) for text in several]
                for several in one.captioned["captions"]
            ]
            for one in (train, held)
        )
        self.lengths = np.array([sum(map(len, several)) for several in self.captions])
        self._scorer, self._views = scorer_of(held.captioned), Views(captioner, held, options.seed, context.report)

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        arguments = _each_caption(rows, self.prompts, self.captions)
        return self.captioner.batch(self.train.cached_features(rows), *arguments), float(self.lengths[rows].sum())

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.captioner.summed_loss(model, batch, self.options.label_smoothing or 0.0)

    def evaluate(self, step: int) -> Evaluation:
        batches = np.array_split(np.arange(self.eval_rows), -(-self.eval_rows // (4 * (self.options.batch_size or 1))))
        captions, losses, vectors = zip(*map_rows(batches, self._evaluate_images, self.context), strict=True)
        evaluation = evaluate_outputs(self.held.captioned, self._scorer, captions)
        evaluation.metrics["loss"] = sum(losses) / sum(len(ids) for several in self._references for ids in several)
        if self.context.is_main:
            self._views.show(step, self.state, evaluation, vectors)
        return evaluation

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        self.captioner.save(models / "model", weights)

    def _evaluate_images(self, rows: np.ndarray) -> list[tuple[str, float, np.ndarray]]:
        captioner, features = self.captioner, self.held.cached_features(rows)
        arguments = _each_caption(rows, self._held_prompts, self._references)
        with self.autocast():
            losses = np.bincount(arguments[0], -captioner.log_probabilities(features, *arguments).sum(1).numpy())
        captions = captioner.write(features, [self._held_prompts[row] for row in rows], captioner.decoding())
        return list(zip(captions, losses.tolist(), features.float().mean(1).numpy(), strict=True))


def _each_caption(
    rows: np.ndarray, prompts: list[str], captions: list[list[list[int]]]
) -> tuple[list[int], list[str], list[list[int]]]:
    images = [image for image, row in enumerate(rows) for _ in captions[row]]
    return images, [prompts[rows[image]] for image in images], [ids for row in rows for ids in captions[row]]


def train(options: CaptionOptions, split: Split, context: Context) -> Metrics:
    device, findings = join(context), Findings()
    captioner = _captioner(options, split.train, context, device)
    cache = FeatureCache(context.cache, captioner.vision)
    train, held = (
        Images.through(cache, captioned, name, context, findings)
        for captioned, name in ((split.train, "Training"), (split.eval, "Evaluation"))
    )
    batch_size = options.batch_size or (4 if device.type == "cpu" else 16)
    epochs = min(max(_EPOCHS, math.ceil(_LEAST_STEPS * batch_size / len(train.captioned))), _MOST_EPOCHS)
    chosen: dict[str, Any] = {
        "batch_size": batch_size,
        "lr": options.lr or loading.default_lr(captioner.inner.config, lora=bool(options.lora)),
        "epochs": options.epochs or (None if options.max_steps else epochs),
    }
    context.record_choices({"prompt": captioner.spec.prompt})
    options = resolve(options, context, **chosen)
    objective = PretrainedObjective(captioner, train, held, options, context)
    _describe(objective, options, findings)
    context.report.findings(findings)
    record_split(context, sum(map(len, objective.captions)), held.captioned)
    outcome = fit(objective, options, context, device)
    return finish(outcome, train, held, options.group, context, was_trained_before=True)


def _captioner(options: CaptionOptions, train: pd.DataFrame, context: Context, device: Any) -> PretrainedCaptioner:
    assert options.model
    last, trusted = context.checkpoints.last(), options.trust_remote_code
    name = str(last.path / "models" / "model") if last else options.model
    config, processor, earlier = (
        load_config(name, trusted),
        load_processor(name, trusted),
        PretrainedSpec.load(Path(name)),
    )
    own_side = getattr(getattr(config, "vision_config", None), "image_size", None)
    if options.image_size and isinstance(own_side, int) and options.image_size < own_side:
        context.report.warning(
            f"This model learned to see at {own_side} pixels, and at --image-size {options.image_size} it loses much "
            "of that. Leave the flag out, unless the images are as simple as drawn shapes."
        )
    keeps_size = earlier and not options.image_size
    prompter = Prompter(
        processor, earlier.square if earlier and keeps_size else fix_image_size(processor, config, options.image_size)
    )
    prompts = options.prompt, earlier.prompt if earlier else None, CHAT_PROMPT * prompter.is_chat
    prompt = next(one for one in prompts if one is not None)
    texts = [text for several in train["captions"].iloc[:4000] for text in several]
    longest = int(np.percentile([len(prompter.caption_ids(text, options.max_length)) for text in texts], 99))
    spec = PretrainedSpec(
        None if options.prompt_column else prompt,
        options.prompt_column,
        options.num_beams,
        longest + 4,
        prompter.square,
    )
    set_seed(options.seed)
    use = loading.Use.training(options, context, device)
    model = loading.load_model(AUTO_CLASS, name, config, trusted, use, keep_adapter=bool(last))
    captioner = PretrainedCaptioner(model.eval(), prompter, spec)
    frozen = captioner.vision.probed[1]
    if options.lora and not last:
        vocabulary = model.get_input_embeddings().num_embeddings
        heads = [one for one in model.modules() if getattr(one, "out_features", None) == vocabulary]
        captioner.model = loading.add_lora(model, options, spared=[*frozen, *heads]).eval()
    for module in frozen:
        module.requires_grad_(False)
    _try_out(captioner)
    settings = captioner.generation_settings(captioner.decoding())
    captioner.inner.generation_config.update(
        **{
            key: settings[key]
            for key in ("num_beams", "max_new_tokens", "do_sample", "eos_token_id")
            if key in settings
        }
    )
    return captioner


@torch.no_grad()
def _try_out(captioner: PretrainedCaptioner) -> None:
    """Families differ in what they do with an image, so each shortcut is held to the model's own result."""
    model, prompter, features = captioner.inner, captioner.prompter, captioner.vision.probed[0]
    captions = [prompter.caption_ids(text) for text in _PROBES]
    arguments = torch.cat([features, features.flip(1)]), [0, 0, 1], ["Look."] * len(captions), captions
    apart = captioner.log_probabilities(*arguments)
    batch = on_device(captioner.batch(features, [0], ["Look."], captions[:1]), model.device)
    with captioner.inputs(batch) as inputs:
        given = dict(inputs)
    own = model(**given).logits[0, batch["actions"][0]].float().log_softmax(-1)
    if not _agree(own[range(len(captions[0])), captions[0]].cpu(), apart[0, : len(captions[0])], 0.1):
        raise unsupported(model, "it answers differently from features that were computed earlier")
    common = next(place for place, pair in enumerate(zip(*captions[:2], strict=False)) if pair[0] != pair[1])
    if not _agree(apart[0, :common], apart[1, :common], 1e-3):
        raise unsupported(model, "it would see the words that it is to predict")
    if captioner.vision.token is not None and set(prompter.prompt_inputs("")) == {"input_ids"}:
        captioner.shares_images = True
        try:
            captioner.shares_images = _agree(captioner.log_probabilities(*arguments), apart, 1e-3)
        except (RuntimeError, ValueError, IndexError):  # It takes no mask of four dimensions.
            captioner.shares_images = False


def _agree(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    return torch.allclose(first, second, atol=tolerance, rtol=tolerance)


def _describe(objective: PretrainedObjective, options: CaptionOptions, findings: Findings) -> None:
    captioner = objective.captioner
    prompter, captions = captioner.prompter, [ids for several in objective.captions for ids in several]
    longest = max(len(prompter.prompt_ids(prompt)) for prompt in set(objective.prompts))
    room = length_limit(captioner.inner.config, prompter.tokenizer) - longest
    if (needed := max(*map(len, captions), captioner.spec.max_new_tokens)) > room:
        raise InputError(
            f"The longest prompt has {longest:,} tokens with its image, which leaves room for {max(room, 0):,} "
            f"more, and a caption needs {needed:,}. Shorten the prompts, or lower --max-length."
        )
    if cut := sum(ids[-1] != prompter.end for ids in captions):
        message = f"Cut {counted(cut, 'caption')} to {options.max_length} tokens. A higher --max-length keeps more."
        (findings.warnings if cut > len(captions) / 5 else findings.notes).append(message)
    if prompter.decode(prompter.caption_ids("A")) != "A":
        findings.notes.append("This model's tokenizer has no capital letters, so it writes in lower case.")
    for prompt, several in list(zip(objective.prompts, objective.captions, strict=True))[:EXAMPLES]:
        head = prompter.prompt_ids(prompt)
        shown = [one for place, one in enumerate(head) if one != captioner.vision.token or head[place - 1] != one]
        findings.marked.append(
            decoded(prompter.tokenizer, shown + several[0], [0] * len(shown) + [1] * len(several[0]))
        )
