"""What each stage of %rlhf holds in memory."""

from collections.abc import Iterable
from dataclasses import replace

from nbtrain.engines.rlhf.options import ONLINE, RlhfOptions
from nbtrain.engines.rlhf.reward_specs import is_model
from nbtrain.engines.rlhf.step_size import GRPO_NEW_TOKENS, generations, step_size
from nbtrain.models.memory import Lengths, Workload
from nbtrain.models.sizes import Sizes, sizes_of

_SHOWN = 3


def longest_allowed(options: RlhfOptions) -> Lengths:
    return Lengths(options.max_length, options.prompt_max_length or options.max_length * 3 // 4)


def workloads(
    options: RlhfOptions, lengths: Lengths, stages: Iterable[str] = (), eval_rows: int | None = None
) -> list[Workload]:
    """Of the given stages, or else of all."""
    actor = sizes_of("--model", options.model)
    scorer = sizes_of("--rm-model", options.rm_model) if options.rm_model else actor
    if actor is None or scorer is None:
        return []
    found = []
    for stage in stages or options.stages or ():
        own, longest = options.for_stage(stage), lengths.longest
        if stage in ONLINE:
            found.append(_online(own, stage, actor, scorer.without_vocabulary_layer(), lengths, eval_rows))
            continue
        work = Workload(
            (scorer.without_vocabulary_layer() if stage == "rm" else actor,),
            rows=own.batch_size or 8,
            length=longest,
            tokens=2 * longest - lengths.prompt if stage in ("rm", "dpo") else longest,
            predicts_tokens=stage != "rm",
            sampled=_SHOWN,
            has_dropout=False,
            eval_rows=eval_rows,
            stage=stage,
        )
        found.append(work)
    return found


def _online(
    options: RlhfOptions, stage: str, actor: Sizes, scorer: Sizes, lengths: Lengths, eval_rows: int | None
) -> Workload:
    is_ppo, has_rm = stage == "ppo", "rm" in (options.stages or ())
    prompt = lengths.prompt or lengths.longest
    new, replies = options.max_new_tokens or GRPO_NEW_TOKENS, generations(options, stage)
    prompts, passes = step_size(options, stage, prompt + replies * new)
    judges = [sizes_of("--reward", str(reward)) for reward in options.rewards if is_model(reward)]
    frozen = [judge.without_vocabulary_layer() for judge in judges if judge]
    # The run's own models are adapters over its base, or else saved in float32.
    if has_rm:
        frozen.append(
            replace(scorer, quantize=scorer.quantize or options.quantize) if options.lora else scorer.in_float32()
        )
    needs_reference = not options.lora and (is_ppo or bool(options.kl_coef))
    if needs_reference:
        frozen.append(actor.in_float32() if "sft" in (options.stages or ()) else actor)
    return Workload(
        (actor, *[actor.without_vocabulary_layer()] * is_ppo),
        rows=prompts,
        length=prompt + new,
        tokens=prompt + replies * new,
        frozen=tuple(frozen),
        shared=is_ppo + (has_rm and not options.rm_model),
        sampled=prompts * passes * replies,
        has_reference=needs_reference,
        has_average=is_ppo,
        has_dropout=False,
        eval_rows=eval_rows,
        stage=stage,
    )
