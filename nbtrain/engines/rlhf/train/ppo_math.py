"""The formulas of PPO and GRPO. Tensors are episodes x reply tokens. `mask` marks real tokens, end tokens included."""

import torch

RATIO_CLIP = VALUE_CLIP = 0.2
GAMMA, LAMBDA = 1.0, 0.95


def token_rewards(
    scores: torch.Tensor,
    log_ratio: torch.Tensor,
    mask: torch.Tensor,
    kl_coef: float,
    score_clip: float = 5.0,
    penalties: torch.Tensor | float = 0.0,
) -> torch.Tensor:
    """The KL penalty at every token, and the score at the last one, so that the choice to stop is rewarded too."""
    rewards = -kl_coef * log_ratio * mask
    rewards[torch.arange(len(mask)), mask.sum(1).long() - 1] += scores.clamp(-score_clip, score_clip) - penalties
    return rewards


def advantages_and_returns(
    rewards: torch.Tensor, values: torch.Tensor, mask: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Generalised advantage estimation."""
    values = values * mask
    advantages = torch.zeros_like(rewards)
    later_value = later_advantage = torch.zeros_like(rewards[:, 0])
    for t in reversed(range(rewards.shape[1])):
        surprise = rewards[:, t] + GAMMA * later_value - values[:, t]
        later_value, later_advantage = values[:, t], surprise + GAMMA * LAMBDA * later_advantage
        advantages[:, t] = later_advantage
    return advantages, advantages + values


def policy_loss(
    log_p: torch.Tensor, old_log_p: torch.Tensor, advantages: torch.Tensor, mask: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Summed over tokens, with the number of tokens that were clipped."""
    ratio = (log_p - old_log_p).exp()
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - RATIO_CLIP, 1 + RATIO_CLIP)
    return (torch.maximum(free, clipped) * mask).sum(), ((clipped > free) * mask).sum()


def value_loss(
    values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """Summed over tokens."""
    clipped = values.clamp(old_values - VALUE_CLIP, old_values + VALUE_CLIP)
    return 0.5 * (torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) * mask).sum()


def kl_loss(
    log_p: torch.Tensor, old_log_p: torch.Tensor, reference_log_p: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """GRPO's estimate of KL, which is never negative, summed over tokens. The ratio makes its gradient unbiased."""
    gap = reference_log_p - log_p
    return ((log_p - old_log_p).exp() * (gap.exp() - gap - 1) * mask).sum()
