"""Write an encoder with its head as model.onnx."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from nbtrain.core.errors import InputError
from nbtrain.models.folders import ONNX_FILE
from nbtrain.training.fast_paths.layers import after_last_attention

Outputs = Callable[[Any, Any], Mapping[str, torch.Tensor]]
"""From the model's output and the attention mask, the graph's outputs by name."""
_MOST_BYTES = 1_900_000_000
"""Protocol buffers end at 2 GB, so a larger model keeps its weights in a second file."""


def write_onnx(
    model: Any, processor: Any, folder: Path, others: Mapping[str, Any], outputs: Outputs, max_length: int, int8: bool
) -> None:
    """`model` is a plain one in float32, on the CPU. `others` are examples of its inputs that are no tokens."""
    tokens = {}
    if reads_text := isinstance(processor, PreTrainedTokenizerBase):
        example = processor(["a b c d e", "a", "a b"], padding=True, padding_side="right", return_tensors="pt")
        tokens = {name: example[name] for name in ("input_ids", "attention_mask", "token_type_ids") if name in example}
    inputs = {**tokens, **others}
    graph = _Graph(model, list(inputs), outputs).eval()
    is_large = sum(weight.nbytes for weight in model.parameters()) > _MOST_BYTES
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory(dir=folder) as scratch:
        path, names = Path(scratch if int8 else folder, ONNX_FILE), list(graph(*inputs.values()))
        _skip_unread_tokens(graph, list(inputs.values()))
        try:
            program = torch.onnx.export(
                graph,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=names,
                dynamic_shapes=(({0: "rows", 1: "tokens"},) * len(tokens) + ({0: "rows"},) * len(others),),
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(
                f'torch cannot write this {model.config.model_type} model as ONNX. Use format="transformers".\n{reason}'
            ) from None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Each names the file on this machine that it was traced from.
        program.save(path, external_data=is_large)
        if int8:
            _quantize(path, folder / ONNX_FILE, is_large)
    if reads_text:
        _write_tokenizer(processor, folder, max_length)


class _Graph(torch.nn.Module):
    def __init__(self, model: Any, names: list[str], outputs: Outputs) -> None:
        super().__init__()
        self.model, self._names, self._outputs = model, names, outputs

    def forward(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        inputs = dict(zip(self._names, tensors, strict=True))
        no_cache = {"use_cache": False} if getattr(self.model.config, "use_cache", False) else {}
        return dict(self._outputs(self.model(**inputs, **no_cache), inputs.get("attention_mask")))


def _skip_unread_tokens(graph: _Graph, inputs: list[torch.Tensor]) -> None:
    """Most classifiers read only the first token, so the last layer can drop the others. A trial shows that."""
    if (module := after_last_attention(graph.model)) is None:
        return
    whole = graph(*inputs)
    hook = module.register_forward_pre_hook(lambda _, arguments: tuple(states[:, :1] for states in arguments))
    try:
        torch.testing.assert_close(graph(*inputs), whole)
    except (AssertionError, RuntimeError, IndexError):
        hook.remove()


def _quantize(source: Path, target: Path, is_large: bool) -> None:
    """Weights have 7 bits and a scale for each output: with 8, processors without VNNI overflow their sums."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantiser transposes some weights, and would trip over their old shapes.
    quantize_dynamic(
        model,
        target,
        ["MatMul", "Gather"],
        per_channel=True,
        reduce_range=True,
        weight_type=QuantType.QInt8,
        use_external_data_format=is_large,
    )


def _write_tokenizer(tokenizer: Any, folder: Path, max_length: int) -> None:
    """Write the tokenizer so that the tokenizers library, by itself, cuts and pads as training did."""
    if not tokenizer.is_fast:
        raise InputError('This model\'s tokenizer runs only in transformers. Use format="transformers".')
    tokenizer.save_pretrained(folder)
    alone = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    alone.enable_truncation(max_length, direction=tokenizer.truncation_side)
    alone.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
    alone.save(str(folder / "tokenizer.json"))
