"""One output at every token of any backbone, for a reward model or a critic."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, PreTrainedModel
from transformers.modeling_outputs import TokenClassifierOutput

_OURS = "ScalarHeadModel"


def scorer_class(config: Any, trust_remote_code: bool) -> tuple[Any, Any]:
    """What loads a scorer, and the configuration for it. That is transformers' token classifier where the family has
    one, since anyone can then load the export.
    """
    config.num_labels = 1
    has_own_code = "AutoModelForTokenClassification" in getattr(config, "auto_map", ())
    if (type(config) in AutoModelForTokenClassification._model_mapping or has_own_code) and config.architectures != [
        _OURS
    ]:
        return AutoModelForTokenClassification, config
    with torch.device("meta"):
        causal = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
    return _on_backbone_of(causal), causal.config


def _on_backbone_of(causal: Any) -> Any:
    prefix, backbone = next(item for item in causal.named_children() if isinstance(item[1], PreTrainedModel))
    family: Any = next(parent for parent in type(causal).__mro__ if parent.__name__.endswith("PreTrainedModel"))
    width = causal.get_output_embeddings().in_features

    class ScalarHeadModel(family):
        base_model_prefix, config_class = prefix, type(causal.config)

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            setattr(self, prefix, type(backbone)(config))
            self.score = torch.nn.Linear(width, 1)
            self.post_init()

        @classmethod
        def from_config(cls, config: Any, trust_remote_code: bool = False) -> Any:
            return cls._from_config(config)

        def forward(self, input_ids: torch.Tensor | None = None, **inputs: Any) -> Any:
            output = self.base_model(input_ids=input_ids, **inputs | {"use_cache": False})
            return TokenClassifierOutput(logits=self.score(output[0]), hidden_states=output.hidden_states)

    return ScalarHeadModel
