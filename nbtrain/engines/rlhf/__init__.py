"""%rlhf: supervised tuning, then a reward model and PPO, or DPO."""
