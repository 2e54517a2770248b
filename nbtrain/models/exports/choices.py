"""What `format=`, `dtype=` and `quantization=` may be for a Hugging Face model."""

import importlib.util
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtrain.core.errors import InputError, did_you_mean, listing

DTYPES = ("float32", "bfloat16", "float16")
PRECISIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "transformers": {"dtype": DTYPES},
    "adapter": {"dtype": DTYPES},
    "onnx": {"dtype": ("float32",), "quantization": ("int8",)},
    "gguf": {"dtype": ("float16", "float32"), "quantization": ("q8_0",)},
}
"""The first dtype is the default."""
GGUF_FAMILIES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
"""llama.cpp's architecture for each."""
NO_ADAPTER = (
    'This model holds no adapter, since it was trained without --lora or was saved merged. Use format="transformers".'
)
_PACKAGES = {"onnx": ("onnx", "onnxscript", "onnxruntime"), "gguf": ("gguf",)}
_SHORT = {"fp32": "float32", "f32": "float32", "bf16": "bfloat16", "fp16": "float16", "f16": "float16"}


class Choice(NamedTuple):
    format: str
    dtype: str
    quantization: str | None


def checked_choice(format: Any, dtype: Any, quantization: Any, offered: Sequence[str], model: str) -> Choice:
    """`model` says what kind it is, for messages."""
    format = str(format or offered[0])
    if format not in offered:
        problem = (
            f"{model} cannot be exported as {format}." if format in PRECISIONS else f"There is no format {format}."
        )
        raise InputError(f"{problem}{did_you_mean(format, offered)} Choose from {listing(offered)}.")
    given = {"dtype": dtype_name(dtype), "quantization": quantization and str(quantization).lower()}
    if format == "gguf" and dtype_name(quantization) == "float16":  # llama.cpp lists f16 among its quantisations.
        given = {"dtype": "float16", "quantization": None}
    for keyword, value in given.items():
        if value and value not in (known := PRECISIONS[format].get(keyword, ())):
            advice = f"It takes {listing(known)}." if known else f"Leave {keyword} out."
            further = " llama-quantize makes the others from an f16 export." if format == "gguf" else ""
            raise InputError(f"The format {format} has no {keyword} {value}. {advice}{further}")
    for package in _PACKAGES.get(format, ()):
        require_package(package, format)
    return Choice(format, given["dtype"] or PRECISIONS[format]["dtype"][0], given["quantization"])


def dtype_name(dtype: Any) -> str | None:
    """From a name or a torch.dtype."""
    name = str(dtype).lower().removeprefix("torch.")
    return None if dtype is None else _SHORT.get(name, name)


def require_package(package: str, format: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise InputError(
            f"The format {format} needs {package}, which is not installed. "
            f'In nbtrain\'s source folder, run: pip install ".[{format}]"'
        )


def gguf_refusal(reason: str) -> InputError:
    return InputError(
        f"nbtrain writes GGUF for Llama, Mistral, Qwen2 and Qwen3 models, and cannot for this one: {reason}. "
        "Export it with run.export(\"merged\"), and convert that model's folder with the script in llama.cpp's source: "
        "python convert_hf_to_gguf.py merged --outtype f16 --outfile model.gguf"
    )
