"""What every stage does first and last: prepare the data, load the models that it starts from, and finish."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, set_seed

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json
from nbtrain.data import snapshots
from nbtrain.data.findings import EXAMPLES_TITLE, Findings
from nbtrain.data.splits import sample_positions
from nbtrain.engines.base import Metrics
from nbtrain.engines.rlhf import memory
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.data.encoding import Encoder
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import transcript
from nbtrain.engines.rlhf.model.scoring import is_causal, without_dropout
from nbtrain.engines.rlhf.options import METRICS, ONLINE, RlhfOptions
from nbtrain.models import loading
from nbtrain.models.fitting import fitted
from nbtrain.models.frozen import share_weights
from nbtrain.models.loading import TO_TRAIN, Use
from nbtrain.models.memory import Lengths
from nbtrain.models.scalar_head import scorer_class
from nbtrain.models.tokenizers import load_config
from nbtrain.training.context import Context
from nbtrain.training.fit import fit
from nbtrain.training.loop import Outcome
from nbtrain.training.objective import Objective
from nbtrain.training.progress import LATEST, SAMPLE_LOSS, WATCHED_ROWS, Evaluation
from nbtrain.training.ranks import join
from nbtrain.training.results import PREDICTIONS, SIZES, adopt, record_split
from nbtrain.training.sharding import gathered

_LR_FACTORS = {"sft": 1.0, "rm": 0.5, "dpo": 0.1, "kto": 0.025, "ppo": 0.2, "grpo": 0.2}


def load_actor(name: str, trust: bool, use: Use = TO_TRAIN, *, keep_adapter: bool = False) -> Any:
    config = load_config(name, trust)
    if not is_causal(config):
        raise InputError(
            f"A {config.model_type} model cannot write replies. "
            "Give --model a causal language model; this one could be --rm-model."
        )
    config = without_dropout(config)
    return loading.load_model(AutoModelForCausalLM, name, config, trust, use, keep_adapter=keep_adapter)


def load_scorer(name: str, trust: bool, use: Use = TO_TRAIN, *, keep_adapter: bool = False) -> Any:
    """A reward model or a critic: the backbone with one output at every token."""
    auto_class, config = scorer_class(without_dropout(load_config(name, trust)), trust)
    model = loading.load_model(auto_class, name, config, trust, use, keep_adapter=keep_adapter)
    for module in () if loading.has_adapter(model) else map(model.get_submodule, model.new_modules):
        if getattr(module, "out_features", None) == 1:  # Every reply starts out as good as any other.
            with gathered(module.weight):
                torch.nn.init.zeros_(module.weight)
    return model


def save(
    model: Any,
    dialogue: Dialogue,
    folder: Path,
    role: str,
    weights: dict[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    if role == "actor":
        model.generation_config.eos_token_id = dialogue.end_ids
    loading.save_model(model, dialogue.tokenizer, folder, weights, dtype)
    dialogue.save(folder, role)


def _workloads(given: RlhfOptions, stages: list[str], eval_rows: int, own: RlhfOptions, lengths: Lengths) -> Any:
    """A stage's `own` options lack the other stages' batch sizes."""
    return memory.workloads(dataclasses.replace(own, batch_size=given.batch_size), lengths, stages, eval_rows)


def _without_scores(objective: Any) -> None:
    """What it evaluates are training rows, whose figures must not pass for a result."""
    evaluate = objective.evaluate

    def watch(step: int) -> Evaluation:
        watched = evaluate(step)
        name, own = (SAMPLE_LOSS, "loss") if "loss" in watched.metrics else ("train_sample_reward", "reward")
        return Evaluation({name: watched.metrics[own]}, pd.DataFrame(columns=["prompt", "prediction"]))

    objective.evaluate, objective.named, objective.best_by = watch, lambda metrics: metrics, LATEST


class Setup(Encoder):
    def __init__(self, options: RlhfOptions, context: Context, stage: str) -> None:
        assert options.model and options.stages
        self.context, self.stage, self.trust = context, stage, options.trust_remote_code
        self.earlier = options.stages[: options.stages.index(stage)] if stage in options.stages else options.stages
        self.options = options.for_stage(stage) if stage in options.stages else options
        self.device = join(context, even_alone=bool(options.deepspeed) and stage in options.stages)
        self.start = str(context.stage_folder("sft") / "models" / "sft") if "sft" in self.earlier else options.model
        context.report.progress("Preparing the data")
        super().__init__(options, splits.has_only_bare_prompts(options))
        self.train: list[Record] = []
        self.held: list[Record] = []
        self._loaded: list[Any] = []
        if stage in options.stages:
            self._split(options)
            stages = options.stages[len(self.earlier) :]
            workloads = partial(_workloads, options, stages, len(self.held))
            self.options = fitted(workloads, self.options, self.lengths(self.train), context, self.device)
        set_seed(options.seed)

    def _split(self, options: RlhfOptions) -> None:
        findings = Findings()
        parts = splits.of_stage(options, self.stage, self.context.folder, findings, self.fits)
        self.train, self.held = parts.train[self.stage], parts.held[self.stage]
        self.show(self.train, findings, [self.stage])
        title = EXAMPLES_TITLE if options.stages == [self.stage] else f"{EXAMPLES_TITLE} in the {self.stage} stage"
        self.context.report.findings(findings, examples_title=title)
        if self.context.is_main:
            for name, records in zip(splits.FILES, (self.train, self.held), strict=True):
                splits.write(records, self.stage, self.context.folder / name)
        if not options.holds_out:  # The panel still needs some rows to follow, which are in no result.
            self.held = [self.train[row] for row in sample_positions(len(self.train), WATCHED_ROWS, options.seed)]
        self.shown = (parts.held.get("ppo") or self.held)[:3]

    def trainable(self, load: Any, variant: str, start: str) -> Any:
        """The variant as the last checkpoint has it, or else the starting model with any adapters."""
        self.context.report.progress("Loading the model")
        use = Use.training(self.options, self.context, self.device)
        if last := self.context.checkpoints.last():
            model = load(str(last.path / "models" / variant), self.trust, use, keep_adapter=True)
        else:
            model = load(start, self.trust, use)
            if variant != "reward" or not self.options.rm_model:
                loading.fit_vocabulary(model, self.dialogue.tokenizer)
            model = loading.add_lora(model, self.options) if self.options.lora else model
        return self.sharing(model)

    def reference(self) -> Any:
        """The starting model, frozen. None with LoRA, where it is the actor with its adapter off."""
        if self.options.lora:
            return None
        model = load_actor(self.start, self.trust, Use(self.device, is_frozen=True))
        loading.fit_vocabulary(model, self.dialogue.tokenizer)
        # The loss rounds a vocabulary layer by how it is stored, and the reference must round as the actor does.
        head = model.get_output_embeddings().weight
        head.data = head.data.float()
        return model.eval().requires_grad_(False)

    def sharing(self, model: Any) -> Any:
        """Under LoRA the actor, the critic and the reward model rest on one base, which is then held once."""
        if self.options.lora and not self.options.deepspeed:
            for other in self._loaded:
                share_weights(model, other)
            self._loaded.append(model)
        return model

    def fit(self, objective: Objective, config: Any, train_rows: int, held: list[Record]) -> tuple[Outcome, Metrics]:
        """Train, and leave the best models. Also returns the counts of rows, and the figures of --metric."""
        options, context = self.options, self.context
        usual = loading.default_lr(config, lora=bool(options.lora))
        if self.stage in ONLINE:  # Their gradients are mostly noise, and a narrow model takes noise no better.
            usual = min(usual, 4e-4 if options.lora else 5e-5)
        lr = options.lr or float(f"{usual * _LR_FACTORS[self.stage]:.2g}")
        options = dataclasses.replace(options, lr=lr, batch_size=options.batch_size or 8)
        context.record_choices({f"{self.stage}_lr": lr, f"{self.stage}_batch_size": options.batch_size})
        before = (
            read_json(context.stage_folder(self.earlier[-1]) / SIZES, {}).get("train_rows", 0) if self.earlier else 0
        )
        held = held if options.holds_out else []
        frame = pd.DataFrame(
            {"prompt": [transcript(record.prompt) for record in held]}, index=[record.index for record in held]
        )
        sizes = record_split(context, before + train_rows, frame, from_data=False) | {f"{self.stage}_rows": train_rows}
        objective.best_by = options.best_by or METRICS[self.stage][0]
        if not options.holds_out:
            _without_scores(objective)
            context.report.note("Nothing is held out, so the model is that of the last step, and has no evaluation.")
        outcome = fit(objective, options, context, self.device)
        if context.is_main:
            adopt(outcome.best, context.folder)
        return outcome, outcome.own | sizes | {f"{self.stage}_eval_rows": len(held)}

    def best_predictions(self, outcome: Outcome) -> pd.DataFrame:
        return snapshots.load(outcome.best.path / PREDICTIONS)
