"""Load a Hugging Face model straight to its device: a whole one, or a base with its adapters."""

import copy
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from nbtrain.core import heap
from nbtrain.core.errors import InputError, listing, require_package
from nbtrain.models import frozen
from nbtrain.models.bases import Base, adapter_in, base_of
from nbtrain.models.checks import require_trainable
from nbtrain.models.folders import ONNX_FILE, format_of
from nbtrain.models.frozen import is_quantised
from nbtrain.models.lora import Adapter, add_lora, has_adapter, resume_lora, without_wrapper
from nbtrain.models.memory import LARGE_MATRIX
from nbtrain.models.revisions import revision_of
from nbtrain.models.saving import EARLIER, GENERATION_CONFIG, save_model, standalone
from nbtrain.models.tokenizers import explained, on_disk_if_adapter
from nbtrain.training.context import Context
from nbtrain.training.fast_paths import kernels
from nbtrain.training.ranks import DTYPES, gpu_precision
from nbtrain.training.sharding import is_sharded, loading_config, sharded_loading
from nbtrain.training.torch_options import PretrainedOptions

Loaded = tuple[Any, list[str]]
"""A model, and the names of its weights that no file provided."""
NO_VECTORS = 'An ONNX export gives its head\'s outputs and no more. For vectors, use format="transformers".'
_SET_BY_LOADING = ("dtype", "quantization_config")
__all__ = [
    "TO_TRAIN",
    "Use",
    "add_lora",
    "default_lr",
    "fit_vocabulary",
    "has_adapter",
    "load_model",
    "save_model",
    "without_wrapper",
]

transformers.utils.logging.disable_progress_bar()


class OnnxModel(torch.nn.Module):
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__()
        require_package("onnxruntime", "An ONNX model", "onnx")
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
        self.config = config
        self.session = onnxruntime.InferenceSession(folder / ONNX_FILE, settings, ["CPUExecutionProvider"])

    def forward(self, **inputs: Any) -> Any:
        wanted = [one.name for one in self.session.get_inputs()]
        first = next(iter(inputs.values()))
        arrays = {name: inputs.get(name, torch.zeros_like(first)).numpy() for name in wanted}
        names = [one.name for one in self.session.get_outputs()]
        outputs = dict(zip(names, map(torch.from_numpy, self.session.run(None, arrays)), strict=True))
        # Tasks average these for their map of the rows, which an export does not draw.
        return SimpleNamespace(**outputs, hidden_states=[torch.zeros(*first.shape[:2], 1)])

    def can_generate(self) -> bool:
        return False

    @property
    def base_model(self) -> Any:
        raise InputError(NO_VECTORS)


class SharedBase:
    active: ContextVar["SharedBase | None"] = ContextVar("shared_base", default=None)

    def __init__(self) -> None:
        self._kept: dict[Hashable, Loaded] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Let the models that are loaded meanwhile rest on this base."""
        token = self.active.set(self)
        try:
            yield
        finally:
            self.active.reset(token)

    def model(self, key: Hashable, config: Any, load: Callable[[], Loaded]) -> Loaded:
        """Return a model with modules and settings of its own. Its weights must not be changed in place."""
        if key not in self._kept:
            self._kept.clear()
            self._kept[key] = load()
        original, new_weights = self._kept[key]
        copies = {id(weight): torch.nn.Parameter(weight.data, requires_grad=False) for weight in original.parameters()}
        for layer in filter(is_quantised, original.modules()):
            parts = (layer.weight, getattr(layer, "quant_state", None), getattr(layer, "state", None))
            copies |= {id(part): part for part in parts if part is not None}
        model = copy.deepcopy(original, copies)
        for name, value in vars(config).items():
            if not name.startswith("_") and name not in (*_SET_BY_LOADING, *config.sub_configs):
                setattr(model.config, name, value)
        return model, new_weights


@dataclass(frozen=True)
class Use:
    """What a model is loaded for. By default all of it trains, in float32 on the CPU."""

    device: torch.device | str = "cpu"
    is_frozen: bool = False
    """Its weights stay in the precision of its checkpoint."""
    predicts: bool = False
    """No model that trains has to agree with it to the last digit."""
    quantize: str | None = None
    options: PretrainedOptions | None = None
    """Given under DeepSpeed, which casts and shards a model itself."""
    world_size: int = 1

    @classmethod
    def predicting(cls, device: torch.device | str) -> "Use":
        return cls(device, is_frozen=True, predicts=True)

    @classmethod
    def training(cls, options: PretrainedOptions, context: Context, device: torch.device) -> "Use":
        deepspeed = options if options.deepspeed else None
        return cls(device, bool(options.lora), False, options.quantize, deepspeed, context.world_size)


TO_TRAIN = Use()


def load_model(
    auto_class: Any,
    name: str,
    config: Any,
    trust_remote_code: bool,
    use: Use = TO_TRAIN,
    *,
    keep_adapter: bool = False,
) -> Any:
    """With `keep_adapter`, a checkpoint's own adapter goes on training.

    The model gets `new_modules`, the parts that no file provided, `base`, and `earlier`, the adapters applied to that.
    """
    if (format := format_of(Path(name))) == "onnx" and use.predicts:
        return OnnxModel(Path(name), config)
    if format in ("onnx", "gguf"):
        raise InputError(f"{name} is an export in {format}, which only predicts. Give the run, or its default export.")
    adapter = adapter_in(on_disk_if_adapter(name))
    base = base_of(adapter) if adapter else Base(name, revision_of(name))
    base = Base(base.name, base.revision, use.quantize or base.quantize)
    earlier = Adapter.read(adapter / EARLIER) if adapter and (adapter / EARLIER).exists() else Adapter()
    if adapter and not keep_adapter:
        earlier = earlier.then(Adapter.read(adapter))
    load = partial(_load_base, auto_class, base, config, trust_remote_code, use)
    if shared := SharedBase.active.get() if use.predicts else None:
        model, new_weights = shared.model((auto_class, base, config.get_text_config().vocab_size), config, load)
    else:
        model, new_weights = load()
    model.earlier = earlier.for_model(model, name)
    model.earlier.apply(model, may_merge=not shared)
    if base.quantize and not use.is_frozen:
        applied, model = model.earlier, standalone(model).to(use.device)
        model.earlier = applied
    model.base = base
    model.new_modules = sorted({key.rpartition(".")[0] for key in new_weights if key not in model.earlier.whole})
    _fuse_gelu(model)
    if adapter and model.can_generate() and Path(name, GENERATION_CONFIG).exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    if adapter and keep_adapter:
        return resume_lora(model, adapter)
    if model.new_modules:
        print(f"Loaded {name}. Newly initialised: {listing(model.new_modules)}.", flush=True)
    return model


def _load_base(auto_class: Any, base: Base, config: Any, trust: bool, use: Use) -> tuple[Any, list[str]]:
    with explained(base.name):
        stored = transformers.AutoConfig.from_pretrained(base.name, revision=base.revision, trust_remote_code=trust)
    if torch.device(use.device).type == "cuda":
        kernels.use_for_every_model()
    config, settings = copy.deepcopy(config), {}
    packed = getattr(stored, "quantization_config", None)
    if packed and not use.predicts:
        require_trainable(base.name, {"quantization_config": packed}, has_lora=use.is_frozen)
    if packed or base.quantize:
        vars(config).pop("quantization_config", None)
        with torch.device("meta"):
            skeleton = auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust)
    if packed:
        config.quantization_config = _sparing_heads(packed, skeleton)
    elif base.quantize:
        settings["quantization_config"] = frozen.quantization_config(base.quantize, skeleton)
    is_narrow = bool(base.quantize) or (use.is_frozen and not use.options)
    dtype, zero3 = (stored.dtype or "auto") if is_narrow else torch.float32, None
    if use.options:
        precision = gpu_precision(use.options.precision, torch.device(use.device), [config.model_type])
        dtype = DTYPES.get(precision, dtype)
        # transformers cannot put a head of another size in place of a sharded one.
        has_other_head = "Classification" in str(stored.architectures) and stored.num_labels != config.num_labels
        zero3 = None if has_other_head else loading_config(use.options, precision, use.world_size)
    with explained(base.name), sharded_loading(zero3), _read_and_let_go() if settings else nullcontext():
        model, loaded = auto_class.from_pretrained(
            base.name,
            revision=base.revision,
            config=config,
            dtype=dtype,
            device_map=None if zero3 else {"": str(use.device)},
            trust_remote_code=trust,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # They would come from the hub, as compiled code that nobody chose.
            **settings,
        )
    vars(model).pop("hf_device_map", None)  # Accelerate would take the model for one that is spread over devices.
    if packed or base.quantize:
        for name in (name for name, layer in skeleton.named_modules() if isinstance(layer, Conv1D)):
            model.get_submodule(name).was_conv1d = True
    is_foreign = packed and not any(map(frozen.is_quantised, model.modules()))
    if is_narrow and not is_foreign and any(weight.dtype != torch.float32 for weight in model.parameters()):
        frozen.keep_narrow(model, predicts=use.predicts)
        if not use.predicts and frozen.largest_matrix(model) > LARGE_MATRIX:
            heap.give_back_from_now_on()
    return model, [*loaded["missing_keys"], *(key for key, *_ in loaded["mismatched_keys"])]


def _sparing_heads(packed: dict[str, Any], skeleton: Any) -> dict[str, Any]:
    """Return a quantised checkpoint's settings, for a model that may have a head which the checkpoint lacks."""
    if packed.get("quant_method", "bitsandbytes") != "bitsandbytes" or skeleton.get_output_embeddings() is not None:
        return packed
    in_body = set(skeleton.base_model.modules())
    heads = [name for name, one in skeleton.named_modules() if isinstance(one, frozen.LINEAR) and one not in in_body]
    return packed | {"llm_int8_skip_modules": (packed.get("llm_int8_skip_modules") or []) + frozen.patterns_of(heads)}


@contextmanager
def _read_and_let_go() -> Iterator[None]:
    """Mapped files would keep every unquantised weight in this process's memory until the last one is loaded."""
    module = transformers.modeling_utils
    usual = module.safe_open
    module.safe_open = lambda *given, **named: usual(
        *given, **named | ({"backend": "pread"} if "backend" in named else {})
    )
    try:
        with heap.giving_back():
            yield
    finally:
        module.safe_open = usual


def _fuse_gelu(model: Any) -> None:
    """GPT-2 spells its activation out in eight operations. torch has the same formula in one."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, torch.nn.GELU(approximate="tanh"))


def fit_vocabulary(model: Any, tokenizer: Any) -> None:
    table = model.get_input_embeddings()
    if len(tokenizer) <= table.num_embeddings:
        return
    if is_sharded(table.weight):
        raise InputError(
            "The tokenizer has more tokens than the model, whose embedding cannot grow under ZeRO-3. Call "
            "resize_token_embeddings on the model and save it first, or use --deepspeed 2."
        )
    model.resize_token_embeddings(len(tokenizer))
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    grown = [name for name, module in model.named_modules() if module in tables]
    model.new_modules = sorted({*getattr(model, "new_modules", ()), *grown})


def default_lr(config: Any, *, lora: bool, from_scratch: bool = False) -> float:
    """Return the learning rate, which is 5e-5 at BERT-base's width.

    Narrower models need more, and adapters and new weights more still.
    """
    text = config if config.is_encoder_decoder else config.get_text_config()
    width = getattr(text, "hidden_size", None) or 768
    narrowness = 768 / width
    if lora and narrowness < 1:  # An adapter's own scale already allows for width.
        narrowness **= 0.2
    return float(f"{min(5e-5 * narrowness * (8 if lora or from_scratch else 1), 2e-3):.2g}")
