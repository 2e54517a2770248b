"""What each stage of %rlhf holds in memory."""

import math
from collections.abc import Iterable

from nbtrain.engines.rlhf.options import ONLINE, RlhfOptions
from nbtrain.engines.rlhf.reward_specs import is_model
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
    prompts, passes = step_size(options, stage, prompt)
    judges = [sizes_of("--reward", str(reward)) for reward in options.rewards if is_model(reward)]
    frozen = [judge.without_vocabulary_layer() for judge in judges if judge] + [scorer] * has_rm
    needs_reference = not options.lora and (is_ppo or bool(options.kl_coef))
    # After SFT in full, the reference and the reward model are this run's own, which are saved in float32.
    if not options.lora and has_rm:
        frozen[-1] = frozen[-1].in_float32()
    if needs_reference:
        frozen.append(actor.in_float32() if "sft" in (options.stages or ()) else actor)
    return Workload(
        (actor, *[actor.without_vocabulary_layer()] * is_ppo),
        rows=prompts,
        length=prompt + new_tokens(options, stage),
        tokens=prompt + generations(options, stage) * new_tokens(options, stage),
        frozen=tuple(frozen),
        shared=is_ppo + (has_rm and not options.rm_model),
        sampled=prompts * passes * generations(options, stage),
        has_average=is_ppo,
        has_dropout=False,
        eval_rows=eval_rows,
        stage=stage,
    )


def generations(options: RlhfOptions, stage: str) -> int:
    return 1 if stage == "ppo" else options.generations or 8


def new_tokens(options: RlhfOptions, stage: str) -> int:
    return options.max_new_tokens or (64 if stage == "ppo" else 256)


def step_size(options: RlhfOptions, stage: str, prompt: float) -> tuple[int, int]:
    """The prompts in a forward pass, and the passes in a step. By default, as many as the episodes' length calls for."""
    if options.batch_size:
        return options.batch_size, options.grad_accum
    prompts = max({"ppo": 32, "grpo": 64}[stage] // generations(options, stage), 1)
    tokens = prompt + generations(options, stage) * new_tokens(options, stage)
    size = int(min(2 ** max(math.floor(math.log2(3000 / tokens)), 0), prompts))
    return size, options.grad_accum * (prompts // size)
