"""The formats in which a model is handed over, and the runtimes that read them."""
