"""The names under which this engine's stages leave their results."""

from pathlib import Path

ENGINE_NAME = "nmt_compress"
"""As a model's nbtrain.json gives it."""
ROW, TABLE = "variant.json", "variants.json"
"""A stage's own metrics, and the comparison of all."""
VECTOR_FORMATS = ("glove", "word2vec", "npy")
FORMATS = ("compact", "transformers", "ctranslate2", *VECTOR_FORMATS)
SWAPPED = "swapped"
"""The folder of a variant before any recovery."""


def export_format(folder: Path) -> str | None:
    """Of an export that is another program's files, which transformers cannot read."""
    if (folder / "model.bin").exists() and (folder / "tokenizer").is_dir():
        return "ctranslate2"
    is_matrix = any((folder / f"embeddings.{suffix}").exists() for suffix in ("txt", "npy"))
    return "vectors" if is_matrix and not any(folder.glob("*.safetensors")) else None
