"""Models that ZeRO-3 shards as they load."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config


@contextmanager
def sharded_loading(config: dict[str, Any] | None) -> Iterator[None]:
    """transformers builds each layer straight into its shards for as long as it can see such a configuration."""
    visible = config and HfDeepSpeedConfig(config)
    try:
        yield
    finally:
        if visible:
            unset_hf_deepspeed_config()


def is_sharded(weight: Any) -> bool:
    return hasattr(weight, "ds_id")


def gathered(*weights: Any) -> AbstractContextManager[Any]:
    """Around reading or changing weights outside a step. Every rank enters, and the first one's changes count."""
    if not (sharded := list(filter(is_sharded, weights))):
        return nullcontext()
    from deepspeed.zero import GatheredParameters

    return GatheredParameters(sharded, modifier_rank=0)
