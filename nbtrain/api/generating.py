"""`generate`, as runs and opened models both have it."""

from collections.abc import Callable, Mapping
from typing import Any

from nbtrain.engines.prompts import as_prompts
from nbtrain.kernels_support.serving.model_client import ServedModel


def generate(model: Callable[[], ServedModel], prompt: Any, decoding: Mapping[str, Any]) -> Any:
    """`model` may wait for a run, so the prompt is checked first."""
    prompts, is_single = as_prompts(prompt, "generate")
    texts = [several if len(several) > 1 else several[0] for several in model().call("generate", prompts, **decoding)]
    return texts[0] if is_single else texts
