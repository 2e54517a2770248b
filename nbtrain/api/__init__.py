"""Run and the public functions."""
