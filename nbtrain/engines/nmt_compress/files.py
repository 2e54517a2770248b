"""The names under which this engine's stages leave their results."""

ENGINE_NAME = "nmt_compress"
"""As a model's nbtrain.json gives it."""
ROW, TABLE = "variant.json", "variants.json"
"""A stage's own metrics, and the comparison of all."""
SWAPPED = "swapped"
"""The folder of a variant before any recovery."""
