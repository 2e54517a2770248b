import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.core.options import declared
from nbtrain.data.columns import quoted
from nbtrain.data.findings import Findings
from nbtrain.data.kinds import CATEGORY, TEXT
from nbtrain.data.sources import to_source
from nbtrain.engines.base import Engine, require_room
from nbtrain.engines.predictor import Predictor, as_prompts, texts_only
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.data.preview import pending_examples
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.export import RlhfExporter
from nbtrain.engines.rlhf.options import (
    RlhfOptions,
    stages_of_option,
    workloads,
)
from nbtrain.engines.rlhf.reward_specs import curve_names, is_model, wanted_columns
from nbtrain.engines.rlhf.rewards import look_for_answers, try_rewards
from nbtrain.engines.rlhf.stages import SFT, only_scores, possible_stages
from nbtrain.models.checks import label_number, require_head, require_tokenizer, saved_model
from nbtrain.models.folders import format_of, read_notes
from nbtrain.models.memory import Lengths, Workload
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Metrics, choose_metric
from nbtrain.training.stage import Stage

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def score(call: Callable[..., Any], prompts: Any, replies: Any, *, live: bool = False) -> list[float]:
    """Return the reward model's score of each reply to its prompt."""
    prompts, replies = as_prompts(prompts, "score")[0], as_prompts(replies, "score")[0]
    replies = texts_only(replies, "a reply is scored as text")
    if len(prompts) != len(replies):
        raise InputError(
            f"score takes a reply for each prompt, and got {len(prompts)} prompts and {len(replies)} replies."
        )
    return list(call("score", prompts, replies, variant="reward", live=live))


class Rlhf(Engine):
    name = extra = "rlhf"
    summary = "Tune a chat model on preferences or on answers that can be checked: SFT, then PPO, GRPO, DPO or KTO."
    options = RlhfOptions
    exporter = RlhfExporter
    requires = ("torch", "transformers", "accelerate", "peft")
    scoring_variants = ("reward", "critic")
    members: ClassVar[Mapping[str, Callable[..., Any]]] = {"score": score}

    def check(self, options: RlhfOptions, *, thorough: bool) -> tuple[RlhfOptions, Findings]:
        findings = Findings()
        require_room(options)
        if not options.prompt and (joined := splits.whole_prompt(options)):
            options = dataclasses.replace(options, prompt=joined)
            findings.choices.append(f"--prompt {quoted(joined)}")
        records = splits.read(options.data, options, findings, thorough=thorough)
        chosen: dict[str, Any] = {
            "stages": options.stages or _possible_stages(options, records, findings),
            "model": options.model or _DEFAULT_MODEL,
        }
        findings.choices += [
            f"--{name} {value if name == 'model' else ','.join(value)}"
            for name, value in chosen.items()
            if not getattr(options, name)
        ]
        options = dataclasses.replace(options, **chosen)
        last = options.methods[-1]
        options = dataclasses.replace(options, **last.defaults(options))
        rewarded = splits.split(options, records, findings, thorough=thorough).train[last.name]
        look_for_answers(options.rewards, rewarded, findings)
        if options.best_by:
            curves = curve_names(options.rewards) if len(options.rewards) > 1 else []
            options = dataclasses.replace(options, best_by=choose_metric(options.best_by, (*last.metrics, *curves)))
        if thorough:
            try_rewards(options.rewards, rewarded, findings)
            findings.notes.append("The lengths of all records are checked when the run starts.")
            findings.pending = pending_examples(options, records)
        return options, findings

    def wanted(self, options: RlhfOptions) -> dict[str, str]:
        keys = dict.fromkeys(wanted_columns(options.rewards), CATEGORY)
        return {"prompt": TEXT} | (keys if options.rewards else {"chosen": TEXT})

    def check_models(self, options: RlhfOptions, given: Collection[str]) -> None:
        trusted, head = options.trust_remote_code, "SCORER" if only_scores(vars(options)) else "CAUSAL_LM"
        if "model" in given:
            require_head("--model", options.model, head, trusted=trusted)
        if source := next((name for name in ("tokenizer", "model") if name in given), None):
            require_tokenizer(f"--{source}", getattr(options, source))
        require_head("--rm-model", options.rm_model, "SCORER", trusted=trusted)
        require_tokenizer("--rm-model", options.rm_model)
        for given_reward in map(str, filter(is_model, options.rewards)):
            if reward := saved_model(given_reward):
                _check_reward(reward, given_reward, options)

    def longest_allowed(self, options: RlhfOptions) -> Lengths:
        return Lengths(options.max_length, options.prompt_max_length or options.max_length * 3 // 4)

    def workloads(self, options: RlhfOptions, lengths: Lengths) -> list[Workload]:
        return workloads(options, lengths)

    def stages(self, options: RlhfOptions) -> list[Stage]:
        stages = []
        for method in options.methods:
            name = method.name
            ignores = {option for option in declared(RlhfOptions) if name not in (stages_of_option(option) or [name])}
            ignores |= {"test"} if method is options.methods[-1] else {"test", "best_by"}
            answers = not method.scores or len(options.methods) == 1
            function = f"nbtrain.engines.rlhf.train.{name}:train"
            stages.append(Stage(name, function, frozenset(ignores), method.variants, answers=answers))
        return [*stages, *self.test_stages(options)]

    def test(self, options: RlhfOptions, context: Context) -> Metrics:
        from nbtrain.engines.rlhf.test_stage import test

        return test(options, context)

    def headline(self, options: RlhfOptions) -> str:
        return options.methods[-1].headline

    def predictor(self, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
        settings = {"prompt": (read_notes(Path(model), self.name) or {}).get("joined"), **settings}
        if format_of(Path(model)) == "gguf":
            from nbtrain.engines.rlhf.gguf import GgufActorPredictor

            return GgufActorPredictor(model, settings)
        from nbtrain.engines.rlhf.predict import open_predictor

        return open_predictor(model, device, settings)

    def has_base(self, options: Mapping[str, Any]) -> bool:
        return not only_scores(options)

    def completed(self, predictions: pd.DataFrame, stage: Path, call: Callable[..., Any]) -> pd.DataFrame:
        """SFT is evaluated without generating, so its replies are written when they are first asked for."""
        if "prediction" in predictions.columns:
            return predictions
        replies = call("likeliest_replies", to_source(stage / splits.FILES[1]))
        return predictions.assign(prediction=replies)

    def held_data(self, stage: Path) -> Path:
        return stage / splits.FILES[1]

    def exports(self, variants: list[str]) -> dict[str, str]:
        """Export SFT's model only where it is the last actor."""
        [imitator] = SFT.variants
        folders = {name: name for name in variants if name != imitator}
        return folders if "actor" in folders or imitator not in variants else {"actor": imitator, **folders}


def _check_reward(name: str, given: str, options: RlhfOptions) -> None:
    if (read_notes(Path(name), "rlhf") or {}).get("role") == "scorer":
        return
    config = require_head("--reward", name, "SEQUENCE_CLASSIFICATION", trusted=options.trust_remote_code) or {}
    heads = config.get("architectures")
    if heads and "auto_map" not in config and not any(head.endswith("ForSequenceClassification") for head in heads):
        raise InputError(f"--reward {given} is not a trained classifier, so its scores would be random.")
    label_number(config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}, options.reward_label, name)


def _possible_stages(options: RlhfOptions, records: list[Record], findings: Findings) -> list[str]:
    if methods := possible_stages(options, records):
        return [method.name for method in methods]
    if findings.warnings:
        raise InputError(f"{' '.join(findings.warnings)} For prompts alone, PPO needs --reward.")
    if unused := findings.unused:
        raise InputError(
            f"No replies were recognised in {options.data.name}. If they are in {listing(unused, 20)}, name them with "
            "--chosen and perhaps --rejected. For prompts alone, PPO needs --reward: a classifier, or a function "
            "f(prompts, replies)."
        )
    raise InputError(
        f"{options.data.name} holds only prompts, so PPO needs --reward: "
        "a classifier, or a function f(prompts, replies)."
    )


ENGINE = Rlhf()
