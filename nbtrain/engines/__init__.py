"""Training engines. They know nothing of Jupyter and launch nothing."""
