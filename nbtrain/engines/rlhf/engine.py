import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.core.options import declared
from nbtrain.data.findings import Findings
from nbtrain.data.sources import Source, to_source
from nbtrain.engines.base import Engine, Predictor, Stage, require_room
from nbtrain.engines.prompts import as_prompts, texts_only
from nbtrain.engines.rlhf import memory
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.data.preview import pending_examples
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.options import METRICS, ONLINE, PPO_KL_COEF, PPO_NEW_TOKENS, RlhfOptions, stages_of_option
from nbtrain.engines.rlhf.reward_specs import curve_names, is_model
from nbtrain.engines.rlhf.rewards.trial import look_for_answers, try_rewards
from nbtrain.models.checks import label_number, require_head, require_tokenizer, saved_model
from nbtrain.models.memory import Lengths, Workload
from nbtrain.models.notes import read_notes
from nbtrain.training.progress import choose_metric

_VARIANTS = {"sft": ("sft",), "rm": ("reward",), "ppo": ("actor", "actor_ema", "critic")}
_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def score(call: Callable[..., Any], prompts: Any, replies: Any, *, live: bool = False) -> list[float]:
    """The reward model's score of each reply to its prompt."""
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
    requires = ("torch", "transformers", "accelerate", "peft")
    scoring_variants = ("reward", "critic")
    members: ClassVar[Mapping[str, Callable[..., Any]]] = {"score": score}

    def check(self, options: RlhfOptions, *, thorough: bool) -> tuple[RlhfOptions, Findings]:
        findings = Findings()
        require_room(options)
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
        last = chosen["stages"][-1]
        if last == "ppo":
            chosen["max_new_tokens"] = options.max_new_tokens or PPO_NEW_TOKENS
            chosen["kl_coef"] = PPO_KL_COEF if options.kl_coef is None else options.kl_coef
        options = dataclasses.replace(options, **chosen)
        rewarded = splits.split(options, records, findings, thorough=thorough).train[last]
        look_for_answers(options.rewards, rewarded, findings)
        if isinstance(options.test, Source):
            splits.read(options.test, options, findings, thorough=thorough)
        if options.best_by:
            curves = curve_names(options.rewards) if len(options.rewards) > 1 else []
            options = dataclasses.replace(options, best_by=choose_metric(options.best_by, (*METRICS[last], *curves)))
        if thorough:
            try_rewards(options.rewards, rewarded, findings)
            findings.notes.append("The lengths of all records are checked when the run starts.")
            findings.pending = pending_examples(options, records)
        return options, findings

    def check_models(self, options: RlhfOptions, given: Collection[str]) -> None:
        trusted, only_scores = options.trust_remote_code, options.stages == ["rm"]
        if "model" in given:
            require_head("--model", options.model, "SCORER" if only_scores else "CAUSAL_LM", trusted=trusted)
        if source := next((name for name in ("tokenizer", "model") if name in given), None):
            require_tokenizer(f"--{source}", getattr(options, source))
        require_head("--rm-model", options.rm_model, "SCORER", trusted=trusted)
        require_tokenizer("--rm-model", options.rm_model)
        for given_reward in map(str, filter(is_model, options.rewards)):
            if reward := saved_model(given_reward):
                _check_reward(reward, given_reward, options)

    def longest_allowed(self, options: RlhfOptions) -> Lengths:
        return memory.longest_allowed(options)

    def workloads(self, options: RlhfOptions, lengths: Lengths) -> list[Workload]:
        return memory.workloads(options, lengths)

    def stages(self, options: RlhfOptions) -> list[Stage]:
        assert options.stages
        stages = []
        for name in options.stages:
            ignores = {option for option in declared(RlhfOptions) if name not in (stages_of_option(option) or [name])}
            ignores |= {"test"}
            ignores |= set() if name == options.stages[-1] else {"best_by"}
            answers = name != "rm" or options.stages == ["rm"]
            stages.append(
                Stage(
                    name,
                    f"nbtrain.engines.rlhf.train.{name}:train",
                    frozenset(ignores),
                    _VARIANTS.get(name, ("actor",)),
                    answers=answers,
                )
            )
        return [*stages, Stage("test", "nbtrain.engines.rlhf.testing:test", parallel=False)] if options.test else stages

    def headline(self, options: RlhfOptions) -> str:
        assert options.stages
        return {"sft": "sft_perplexity", **dict.fromkeys(ONLINE, "reward_after")}.get(
            options.stages[-1], f"{options.stages[-1]}_accuracy"
        )

    def predictor(self, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
        from nbtrain.engines.rlhf.predict import open_predictor

        return open_predictor(model, device, settings)

    def has_base(self, options: Mapping[str, Any]) -> bool:
        return bool(options["stages"] != ["rm"])

    def completed(self, predictions: pd.DataFrame, stage: Path, call: Callable[..., Any]) -> pd.DataFrame:
        """SFT is evaluated without generating, so its replies are written when they are first asked for."""
        if "prediction" in predictions.columns:
            return predictions
        replies = call("likeliest_replies", to_source(stage / splits.FILES[1]))
        return predictions.assign(prediction=replies)

    def exports(self, variants: list[str]) -> dict[str, str]:
        folders = {name: name for name in variants if name != "sft"}
        return folders if "actor" in folders or "sft" not in variants else {"actor": "sft", **folders}


def _check_reward(name: str, given: str, options: RlhfOptions) -> None:
    if (read_notes(Path(name), "rlhf") or {}).get("role") == "scorer":
        return
    config = require_head("--reward", name, "SEQUENCE_CLASSIFICATION", trusted=options.trust_remote_code) or {}
    heads = config.get("architectures")
    if heads and "auto_map" not in config and not any(head.endswith("ForSequenceClassification") for head in heads):
        raise InputError(f"--reward {given} is not a trained classifier, so its scores would be random.")
    label_number(config.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}, options.reward_label, name)


def _possible_stages(options: RlhfOptions, records: list[Record], findings: Findings) -> list[str]:
    has_replies = bool(options.sft_data or splits.usable(records, "sft"))
    own = options.ppo_data is None and options.grpo_data is None
    if options.grpo_data or options.generations or (own and any(record.read for record in records)):
        return ["sft", "grpo"] if options.sft_data else ["grpo"]
    if options.reward:
        return ["sft", "ppo"] if has_replies else ["ppo"]
    if options.rm_data or splits.usable(records, "rm"):
        return ["sft", "rm", "ppo"] if has_replies else ["rm", "ppo"]
    if not has_replies and findings.warnings:
        raise InputError(f"{' '.join(findings.warnings)} For prompts alone, PPO needs --reward.")
    if not has_replies and (unused := findings.unused):
        raise InputError(
            f"No replies were recognised in {options.data.name}. If they are in {listing(unused, 20)}, name them with "
            "--chosen and perhaps --rejected. For prompts alone, PPO needs --reward: a classifier, or a function "
            "f(prompts, replies)."
        )
    if not has_replies:
        raise InputError(
            f"{options.data.name} holds only prompts, so PPO needs --reward: a classifier, "
            "or a function f(prompts, replies)."
        )
    return ["sft"]


ENGINE = Rlhf()
