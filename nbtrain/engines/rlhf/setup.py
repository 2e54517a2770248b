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
from nbtrain.data.findings import EXAMPLES_TITLE, Findings
from nbtrain.data.split import sample_positions
from nbtrain.engines.forgetting import Forgetting, Speaker, replay_remedy
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.data.encoding import Encoder
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import transcript
from nbtrain.engines.rlhf.model import is_causal, scorer_class, without_dropout
from nbtrain.engines.rlhf.options import RlhfOptions, workloads
from nbtrain.engines.rlhf.stages import Method, Online
from nbtrain.models import loading
from nbtrain.models.fitting import fitted
from nbtrain.models.frozen import share_weights
from nbtrain.models.loading import TO_TRAIN, Use
from nbtrain.models.memory import Lengths
from nbtrain.models.tokenizers import load_config
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics, forgetting_of
from nbtrain.training.fit import fit
from nbtrain.training.loop import Outcome
from nbtrain.training.objective import Objective
from nbtrain.training.progress import LATEST, SAMPLE_LOSS, WATCHED_ROWS
from nbtrain.training.ranks import join
from nbtrain.training.results import SIZES, adopt, load_tally, record_split
from nbtrain.training.sharding import gathered
from nbtrain.training.stage import Judged, judge, resumed_model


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
    """Return a reward model or a critic: the backbone with one output at every token."""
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
    return workloads(dataclasses.replace(own, batch_size=given.batch_size), lengths, stages, eval_rows)


def _without_scores(objective: Any) -> None:
    """What it evaluates are training rows, whose figures must not pass for a result."""
    evaluate = objective.evaluate

    def watch(step: int) -> Evaluation:
        watched = evaluate(step)
        name, own = (SAMPLE_LOSS, "loss") if "loss" in watched.metrics else ("train_sample_reward", "reward")
        return Evaluation({name: watched.metrics[own]}, pd.DataFrame(columns=["prompt", "prediction"]))

    objective.evaluate, objective.named, objective.best_by = watch, lambda metrics: metrics, LATEST


def model_of(method: Method, context: Context) -> str:
    """Return the folder of a finished stage's main model."""
    return str(context.stage_folder(method.name) / "models" / method.variants[0])


class Setup(Encoder):
    def __init__(self, options: RlhfOptions, context: Context, method: Method, *, trains: bool = True) -> None:
        """Unless it `trains`, it only serves to score the stage's finished model."""
        assert options.model
        self.context, self.method, self.stage, self.trust = context, method, method.name, options.trust_remote_code
        self.earlier = options.methods[: options.methods.index(method)]
        self.is_last = method is options.methods[-1]
        self.options = options.for_stage(self.stage) if trains else options
        self.device = join(context, even_alone=bool(options.deepspeed) and trains)
        self.imitator = next((earlier for earlier in self.earlier if earlier.imitates), None)
        self.start = model_of(self.imitator, context) if self.imitator else options.model
        context.report.progress("Preparing the data")
        super().__init__(options, splits.has_only_bare_prompts(options))
        self.train: list[Record] = []
        self.held: list[Record] = []
        self._loaded: list[Any] = []
        if trains:
            self._split(options)
            stages = [one.name for one in options.methods[len(self.earlier) :]]
            needs = partial(_workloads, options, stages, len(self.held))
            self.options = fitted(needs, self.options, self.lengths(self.train), context, self.device)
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
        self.shown = (parts.held.get(options.methods[-1].name) or self.held)[:3]

    def trainable(self, load: Any, variant: str, start: str) -> Any:
        """Return the variant as the last checkpoint has it, or else the starting model with any adapters."""
        self.context.report.progress("Loading the model")
        use = Use.training(self.options, self.context, self.device)
        if resumed := resumed_model(self.context, variant):
            model = load(str(resumed), self.trust, use, keep_adapter=True)
        else:
            model = load(start, self.trust, use)
            if not (self.method.scores and self.options.rm_model):
                loading.fit_vocabulary(model, self.dialogue.tokenizer)
            model = loading.add_lora(model, self.options) if self.options.lora else model
        return self.sharing(model)

    def forgetting(self, actor: Any) -> Forgetting:
        """Return the watch on what the actor loses of the run's starting model."""

        def prompt_ids(prompt: str) -> list[int]:
            return self.dialogue.prompt_ids([{"role": "user", "content": prompt}])

        speaker = Speaker(actor, self.dialogue.tokenizer, prompt_ids, self.dialogue.end_ids, self.limit)
        replay = self.options.replay
        if self.method.imitates:
            return Forgetting(speaker, self.context, replay_remedy(replay), replay=replay)
        lower = f"A lower --{self.stage}-lr would keep more of what it knew"
        if not self.imitator:
            return Forgetting(speaker, self.context, lower)
        remedy = f"{replay_remedy(replay)} through SFT, as would a lower --{self.stage}-lr afterwards"
        return Forgetting(speaker, self.context, remedy, earlier=self.context.stage_folder(self.imitator.name))

    def reference(self) -> Any:
        """Return the starting model, frozen. None with LoRA, where it is the actor with its adapter off."""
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


class StageObjective(Objective, Judged):
    """A stage's training, which `run` takes from its first step to its verdict."""

    setup: Setup

    @property
    def held_records(self) -> list[Record]:
        """Return the record of each evaluation row."""
        return self.setup.held

    def warn(self, outcome: Outcome) -> None:
        """Point out what has gone wrong in a finished training."""

    def caveat(self, metrics: Metrics) -> str:
        return self.forgetting.caveat(metrics) if self.forgetting else ""

    def run(self) -> Metrics:
        setup, context, method = self.setup, self.setup.context, self.setup.method
        options, rows = self._resolved(), len(self.lengths)
        held = self.held_records if options.holds_out else []
        frame = pd.DataFrame({"prompt": [transcript(one.prompt) for one in held]}, index=[one.index for one in held])
        earlier = read_json(context.stage_folder(setup.earlier[-1].name) / SIZES, {}) if setup.earlier else {}
        sizes = record_split(context, earlier.get("train_rows", 0) + rows, frame, from_data=False)
        sizes |= {f"{method.name}_rows": rows, f"{method.name}_eval_rows": len(held)}
        self.title, self.best_by = method.title, options.best_by or method.metrics[0]
        self.further = "max_steps={}" if self.setup.is_last else None
        self.units = splits.prompt_units(held, by_group=bool(options.group)) if held else None
        if not options.holds_out:
            _without_scores(self)
            context.report.note("Nothing is held out, so the model is that of the last step, and has no evaluation.")
        outcome = fit(self, options, context, setup.device)
        if not context.is_main:
            return {}
        adopt(outcome.best, context.folder)
        forgotten = forgetting_of(outcome.metrics)
        if not options.holds_out:
            if caveat := self.caveat(forgotten):
                context.report.warning(f"{caveat}.")
            return forgotten | outcome.own | sizes
        self.warn(outcome)
        metrics = judge(
            self,
            self.named(outcome.metrics) | forgotten,
            load_tally(outcome.best.path),
            self.baselines(outcome.before),
            context,
        ).metrics
        return metrics | outcome.own | sizes

    def _resolved(self) -> RlhfOptions:
        options, method = self.setup.options, self.setup.method
        usual = loading.default_lr(self.model.config, lora=bool(options.lora))
        if isinstance(method, Online):  # Their gradients are mostly noise, and a narrow model takes noise no better.
            usual = min(usual, 4e-4 if options.lora else 5e-5)
        lr, batch_size = options.lr or float(f"{usual * method.lr_factor:.2g}"), options.batch_size or 8
        self.setup.context.record_choices({f"{method.name}_lr": lr, f"{method.name}_batch_size": batch_size})
        return dataclasses.replace(options, lr=lr, batch_size=batch_size)
