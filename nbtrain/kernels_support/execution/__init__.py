"""Launching a run: its supervisor, its workers, and the GPUs and machines that they use."""
