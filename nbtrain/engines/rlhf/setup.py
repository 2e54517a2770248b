"""What every stage does first and last: prepare the data, load the models that it starts from, and finish."""

import dataclasses
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, set_seed

from nbtrain.core.errors import InputError
from nbtrain.core.files import new_folder, read_json
from nbtrain.data.findings import Findings
from nbtrain.engines.base import Metrics
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.data.dialogue import Dialogue, Encoded
from nbtrain.engines.rlhf.data.records import Record, transcript
from nbtrain.engines.rlhf.model.scoring import is_causal, without_dropout
from nbtrain.engines.rlhf.options import METRICS, RlhfOptions, stage_of_option
from nbtrain.models import loading
from nbtrain.models.notes import read_notes
from nbtrain.training.context import Context
from nbtrain.training.fit import fit
from nbtrain.training.loop import Outcome
from nbtrain.training.objective import Objective
from nbtrain.training.ranks import join
from nbtrain.training.results import SIZES, adopt, record_split

_LR_FACTORS = {"sft": 1.0, "rm": 0.5, "dpo": 0.1, "ppo": 0.2}


def load_actor(name: str, trust: bool, *, keep_adapter: bool = False) -> Any:
    config = loading.load_config(name, trust)
    if not is_causal(config):
        raise InputError(
            f"A {config.model_type} model cannot write replies. "
            "Give --model a causal language model; this one could be --rm-model."
        )
    return loading.load_model(AutoModelForCausalLM, name, without_dropout(config), trust, keep_adapter=keep_adapter)


def load_scorer(name: str, trust: bool, *, keep_adapter: bool = False) -> Any:
    """A reward model or a critic: the backbone with one output at every token."""
    config = without_dropout(loading.load_config(name, trust))
    config.num_labels = 1
    model = loading.load_model(AutoModelForTokenClassification, name, config, trust, keep_adapter=keep_adapter)
    if not (Path(name) / loading.ADAPTER).exists():
        for module in (model.get_submodule(part) for part in model.new_modules):
            if getattr(module, "out_features", None) == 1:  # Every reply starts out as good as any other.
                torch.nn.init.zeros_(module.weight)
    return model


def save(model: Any, dialogue: Dialogue, folder: Path, role: str, weights: dict[str, Any] | None = None) -> None:
    if role == "actor":
        model.generation_config.eos_token_id = dialogue.end_ids
    loading.save_model(model, dialogue.tokenizer, folder, weights)
    dialogue.save(folder, role)


class Setup:
    def __init__(self, options: RlhfOptions, context: Context, stage: str) -> None:
        assert options.model and options.stages
        self.context, self.stage, self.trust = context, stage, options.trust_remote_code
        self.earlier = options.stages[: options.stages.index(stage)] if stage in options.stages else options.stages
        self.options = options.for_stage(stage) if stage in options.stages else options
        self.device = join(context, even_alone=bool(options.deepspeed) and stage in options.stages)
        self.start = str(context.stage_folder("sft") / "models" / "sft") if "sft" in self.earlier else options.model
        context.report.progress("Preparing the data")
        tokenizer = loading.load_tokenizer(options.tokenizer or options.model, self.trust)
        self.limit = loading.length_limit(loading.load_config(options.model, self.trust), tokenizer)
        self.most = min(options.max_length, self.limit)
        self.prompt_most = min(options.prompt_max_length or self.most * 3 // 4, self.most - 2)

        inherited = read_notes(Path(options.model), "rlhf") or {}
        markers = splits.markers_of(options) or (inherited.get("markers") and tuple(inherited["markers"]))
        plain = options.stages == ["ppo"] and not (markers or tokenizer.chat_template)
        plain = plain and all(
            record.is_bare
            for record in splits.read(options.ppo_data or options.data, options, Findings(), thorough=False)
        )
        self.dialogue = Dialogue(tokenizer, markers, plain=plain)
        self.train: list[Record] = []
        self.held: list[Record] = []
        if stage in options.stages:
            self._split(options)
        set_seed(options.seed)

    def _split(self, options: RlhfOptions) -> None:
        # Data for other stages is theirs to read, so that changing it leaves this stage's result alone.
        others: dict[str, Any] = {
            name: None for name in vars(options) if name.endswith("_data") and stage_of_option(name) != self.stage
        }
        findings = Findings()
        options = dataclasses.replace(options, **others)
        records = splits.read(options.data, options, findings, self.fits)
        parts = splits.split(options, records, findings, self.fits, only=self.stage)
        self.train, self.held = parts.train[self.stage], parts.held[self.stage]
        self.context.report.findings(findings)
        if self.context.is_main:
            splits.write(self.train, self.stage, self.context.folder / "train.jsonl")
            splits.write(self.held, self.stage, self.context.folder / "eval.jsonl")
        self.shown = parts.held.get("ppo", self.held)[:3]

    def fits(self, records: list[Record]) -> tuple[list[Record], dict[str, pd.Index]]:
        if self.options.overlong == "truncate":
            return records, {}
        advice = "which --overlong truncate would keep"
        dropped: dict[str, list[Any]] = {
            f"with a prompt over {self.prompt_most:,} tokens, {advice}": [],
            f"over {self.most:,} tokens in all, {advice}": [],
        }
        long_prompts, long_dialogues = dropped.values()
        kept = []
        for record in records:
            replies = {*filter(None, [record.reply]), *(reply for pair in record.pairs for reply in pair)}
            if len(self.dialogue.prompt_ids(record.prompt)) > self.prompt_most:
                long_prompts.append(record.index)
                continue
            encoded = self.dialogue.encode([(record.prompt, reply) for reply in replies])
            fitting = {reply for reply, row in zip(replies, encoded, strict=True) if len(row.ids) <= self.most}
            # One long reply among many ranked ones costs only its own pairs.
            pairs = [pair for pair in record.pairs if set(pair) <= fitting]
            if (record.pairs and not pairs) or (replies and not fitting):
                long_dialogues.append(record.index)
            else:
                kept.append(
                    dataclasses.replace(record, pairs=pairs, reply=record.reply if record.reply in fitting else None)
                )
        return kept, {reason: pd.Index(index) for reason, index in dropped.items()}

    def encode(self, dialogues: list[tuple[Any, str]]) -> list[Encoded]:
        return [row.fitted(self.prompt_most, self.most) for row in self.dialogue.encode(dialogues)]

    def trainable(self, load: Any, variant: str, start: str) -> Any:
        """The variant as the last checkpoint has it, or else the starting model with any adapters."""
        self.context.report.progress("Loading the model")
        if last := self.context.checkpoints.last():
            return load(str(last.path / "models" / variant), self.trust, keep_adapter=True)
        model = load(start, self.trust)
        if load is load_actor:
            loading.fit_vocabulary(model, self.dialogue.tokenizer)
        return loading.add_lora(model, self.options.lora) if self.options.lora else model

    def fit(self, objective: Objective, config: Any, train_rows: int, held: list[Record]) -> tuple[Outcome, Metrics]:
        """Train, and leave the best models with their adapters merged. Also returns the counts of rows."""
        options, context = self.options, self.context
        usual = loading.default_lr(config, lora=bool(options.lora))
        if self.stage == "ppo":  # Its gradients are mostly noise, and a narrow model takes noise no better.
            usual = min(usual, 4e-4 if options.lora else 5e-5)
        lr = options.lr or float(f"{usual * _LR_FACTORS[self.stage]:.2g}")
        options = dataclasses.replace(options, lr=lr, batch_size=options.batch_size or 8)
        context.record_choices({f"{self.stage}_lr": lr, f"{self.stage}_batch_size": options.batch_size})
        before = (
            read_json(context.stage_folder(self.earlier[-1]) / SIZES, {}).get("train_rows", 0) if self.earlier else 0
        )
        frame = pd.DataFrame(
            {"prompt": [transcript(record.prompt) for record in held]}, index=[record.index for record in held]
        )
        sizes = record_split(context, before + train_rows, frame) | {f"{self.stage}_rows": train_rows}
        objective.best_by = options.best_by or METRICS[self.stage][0]
        outcome = fit(objective, options, context, self.device)
        if context.is_main:
            adopt(outcome.best, context.folder)
            for folder in (outcome.best.path / "models").iterdir() if options.lora else ():
                role = (read_notes(folder, "rlhf") or {})["role"]
                merged = (load_actor if role == "actor" else load_scorer)(str(folder), self.trust)
                with new_folder(context.folder / "models" / folder.name) as target:
                    save(
                        merged,
                        Dialogue.saved_with(loading.load_tokenizer(str(folder), self.trust), str(folder)),
                        target,
                        role,
                    )
        return outcome, sizes
