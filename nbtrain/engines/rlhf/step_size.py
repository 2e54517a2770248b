"""How much a step of PPO or GRPO samples, and in how many passes it learns from that."""

import math

from nbtrain.engines.rlhf.options import RlhfOptions

GRPO_NEW_TOKENS = 256
_GENERATIONS = 8
_EPISODES = {"ppo": 32, "grpo": 64}
_TOKENS_PER_PASS = 3000


def generations(options: RlhfOptions, stage: str) -> int:
    return 1 if stage == "ppo" else options.generations or _GENERATIONS


def step_size(options: RlhfOptions, stage: str, tokens: float) -> tuple[int, int]:
    """The prompts in a forward pass and the passes in a step, if a prompt with its replies has this many tokens."""
    if options.batch_size:
        return options.batch_size, options.grad_accum
    prompts = max(_EPISODES[stage] // generations(options, stage), 1)
    size = int(min(2 ** max(math.floor(math.log2(_TOKENS_PER_PASS / tokens)), 0), prompts))
    return size, options.grad_accum * (prompts // size)
