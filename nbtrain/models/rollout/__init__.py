"""Sampling many replies quickly. `rollout.Rollout` is the way in."""
