"""Hand a model over: write it in a format, check it in its own runtime, and describe it in a card."""
