"""The training of each kind of captioner."""
