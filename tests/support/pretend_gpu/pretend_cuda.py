"""A pretend NVIDIA GPU, for a CUDA build of torch on a machine that has none.

Tensors are plain tensors on "cuda:0" whose storage is host memory. Every kernel under the CUDA dispatch key is replaced
by one that checks devices as CUDA does, and then runs the CPU's kernel on the same bytes. Autograd, autocast,
GradScaler and every `device.type == "cuda"` branch are torch's own. docs/gpu.md says what this cannot show.
"""

import contextlib
import ctypes
import os
import types
import uuid
import warnings
import weakref
from pathlib import Path
from typing import NamedTuple

import torch

CARDS = {"T4": ((7, 5), 15 << 30), "RTX4090": ((8, 9), 24 << 30), "H100": ((9, 0), 80 << 30)}
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")

_MAY_MIX = {"copy_", "_foreach_copy_", "_to_copy", "_pack_padded_sequence", "tensor_split"}
_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}
_NO_CPU_SCALARS = {"cat", "stack", "index_select", "gather", "embedding", "mm", "addmm", "searchsorted", "index_copy_"}
# These touch no data, or are built from operations that are replaced.
_LEFT_ALONE = {
    *("detach", "detach_", "alias", "lift_fresh", "set_data", "_to_copy", "is_pinned", "_pin_memory", "is_set_to"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_has_same_storage_numel", "is_same_size"),
    *("_new_zeros_with_same_feature_meta", "_make_dual", "_fw_primal", "sym_constrain_range"),
}
_RUN_ON_CUDA = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_LARGE_BYTES = 1 << 16


class AttentionCall(NamedTuple):
    """What CUDA's own choice of a kernel depends on."""

    query: torch.Size
    key: torch.Size
    dtype: torch.dtype
    may_use_cudnn: bool


class Memory:
    """This process's bytes on the card. With PRETEND_GPU_MIB, all processes share that much, and can run out."""

    def __init__(self):
        self.used = self.peak = 0

    @property
    def total(self):
        return CARDS[os.environ["PRETEND_GPU"]][1]

    @property
    def free(self):
        others = (path for path in self._folder.glob("*.used") if path.stem != str(os.getpid()))
        room = int(os.environ.get("PRETEND_GPU_MIB", 0)) << 20 or self.total
        return room - self.used - sum(int(path.read_text()) for path in others if _is_alive(path.stem))

    @property
    def _folder(self):
        return Path(os.environ["NBTRAIN_GPU_LOCKS"])

    def change(self, size):
        is_shared = abs(size) >= _LARGE_BYTES and "PRETEND_GPU_MIB" in os.environ
        if is_shared and size > max(self.free, 0):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.used += size
        self.peak = max(self.peak, self.used)
        if is_shared:
            self._folder.mkdir(exist_ok=True)
            (new := self._folder / f"{uuid.uuid4()}.new").write_text(str(self.used))
            new.replace(self._folder / f"{os.getpid()}.used")


memory = Memory()
attention_calls = set()
operations = set()
_libraries = []


def _is_alive(pid):
    return Path("/proc", pid, "exe").exists()


def _storage(host):
    memory.change(size := host.nbytes())
    weakref.finalize(host, memory.change, -size).atexit = False
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), GPU, size)
    storage.host = host  # A storage's Python object lives as long as the storage does.
    return storage


def _on_gpu(tensor, storage=None):
    layout = {"size": tensor.shape, "stride": tensor.stride(), "storage_offset": tensor.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(
        layout | {"dtype": tensor.dtype, "device": GPU},
        _storage(tensor.untyped_storage()) if storage is None else storage,
    )


def _on_host(tensor):
    empty = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return empty.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _mapped(function, value):
    """torch's own tree_map would take most of each kernel's time."""
    if isinstance(value, tuple | list):
        return type(value)([_mapped(function, item) for item in value])
    return function(value)


def _leaves(values):
    return [leaf for value in values for leaf in (value if isinstance(value, tuple | list) else (value,))]


def _check_devices(op, name, arguments, leaves):
    if any(isinstance(leaf, torch.Generator) and leaf.device.type == "cpu" for leaf in leaves):
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' ({op})")
    if name in _MAY_MIX:
        return
    if name in _CPU_INDICES and arguments[0].is_cuda:
        leaves = _leaves((arguments[0], *arguments[2:]))
    writes_to_cpu = name.endswith("_") and torch.is_tensor(arguments[0]) and arguments[0].is_cpu
    for leaf in leaves:
        if torch.is_tensor(leaf) and leaf.is_cpu and (leaf.ndim or writes_to_cpu or name in _NO_CPU_SCALARS):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({op})")


def _call_on_cpu(op, name, arguments, keywords):
    """Only CUDA's softmax takes halves and gives floats, and likewise backward."""
    if name in ("_softmax", "_log_softmax") and len(arguments) > 2 and arguments[2]:
        return op(arguments[0].float(), arguments[1], False)
    if name.endswith("softmax_backward_data") and not keywords:
        return op(*arguments[:3], arguments[0].dtype).to(arguments[3])
    return op(*arguments, **keywords)


def _kernel(op):
    name = op._schema.name.partition("::")[2]

    def kernel(*arguments, **keywords):
        operations.add(name)
        _check_devices(op, name, arguments, _leaves((*arguments, *keywords.values())))
        twins, other_devices = {}, []

        def down(value):
            if isinstance(value, torch.device):
                if value.type == "cuda":
                    return CPU
                other_devices.append(value)
            if isinstance(value, torch.Tensor):
                twin = _on_host(value) if value.is_cuda else value
                twins[id(twin)] = (twin, value, twin.shape)
                return twin
            return value

        def up(value):
            if id(value) in twins:
                return twins[id(value)][1]
            return _on_gpu(value) if isinstance(value, torch.Tensor) and not other_devices else value

        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            keywords = {key: _mapped(down, value) for key, value in keywords.items()}
            result = _call_on_cpu(op, name, _mapped(down, arguments), keywords)
            for twin, value, shape in twins.values():
                if value.is_cuda and twin.shape != shape:  # An out= argument or resize_ has grown.
                    value.data = _on_gpu(twin)
            return _mapped(up, result)

    return kernel


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Apply the rules of CUDA's fused kernels, and then run the plain one."""
    if len({query.dtype, key.dtype, value.dtype}) > 1:
        raise RuntimeError(f"Expected query, key and value of one dtype: {query.dtype} {key.dtype} {value.dtype}")
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, query.dtype):
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    attention_calls.add(AttentionCall(query.shape, key.shape, query.dtype, torch.backends.cuda.cudnn_sdp_enabled()))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _set(self, source, *rest):
    source = source if isinstance(source, torch.UntypedStorage) else source.untyped_storage()
    self.data = _on_gpu(torch.empty(0, dtype=self.dtype).set_(source.host, *rest), source)
    return self


def replace_kernels(namespace):
    library, has = torch.library.Library(namespace, "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    _libraries.append(library)
    for full in torch._C._dispatch_get_all_op_names():
        space, _, own = full.partition("::")
        name, _, overload = own.partition(".")
        if space != namespace or name in _LEFT_ALONE:
            continue
        if has(full, "CompositeImplicitAutograd") and not has(full, "CUDA"):
            continue
        op = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
        is_view = op.is_view or (torch.Tag.inplace_view in op.tags and name != "resize_")
        if name == "set_" and overload.startswith("source_Storage"):
            library.impl(own, _set, "CUDA", allow_override=True)
        elif not is_view and (namespace != "aten" or any(has(full, key) for key in _RUN_ON_CUDA)):
            library.impl(own, _kernel(op), "CUDA", allow_override=True)
    return library


@contextlib.contextmanager
def hidden():
    usual, torch.cuda.is_available = torch.cuda.is_available, lambda: False
    try:
        yield
    finally:
        torch.cuda.is_available = usual


def install(card):
    ctypes.CDLL(str(Path(os.environ["PRETEND_GPU_BUILT"], "guard.so"))).install()
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False
    with warnings.catch_warnings(action="ignore"):
        aten = replace_kernels("aten")
        aten.impl("scaled_dot_product_attention", _attention, "AutogradCUDA", allow_override=True)
        aten.impl("scaled_dot_product_attention", _attention, "CUDA", allow_override=True)
    _answer_for_the_driver(card)
    clone = torch.UntypedStorage.clone  # For deepcopy.
    torch.UntypedStorage.clone = lambda self: _storage(clone(self.host)) if self.device.type == "cuda" else clone(self)
    torch.Tensor.pin_memory = lambda self, *_: self


def _answer_for_the_driver(card):
    major, minor = CARDS[card][0]
    answers = {
        "is_initialized": True,
        "device_count": 1,
        "get_device_name": card,
        "get_device_capability": (major, minor),
        "get_arch_list": ["sm_75", "sm_80", "sm_90"],
        "is_current_stream_capturing": False,
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), 0),
        **dict.fromkeys(("_lazy_init", "set_device", "synchronize", "empty_cache")),
        # The host's generator draws for both.
        **dict.fromkeys(("set_rng_state", "seed_all", "manual_seed_all", "manual_seed")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.get_device_properties = lambda *_, **__: types.SimpleNamespace(
        name=card, total_memory=memory.total, major=major, minor=minor, multi_processor_count=40
    )
    torch.cuda.is_available = lambda: os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    torch.cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.cuda.is_bf16_supported = lambda including_emulation=True: including_emulation or major >= 8
    torch.cuda.mem_get_info = lambda *_: (memory.free, memory.total)
    torch.cuda.memory_reserved = torch.cuda.memory_allocated = lambda *_: memory.used
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.current_stream = lambda *_: types.SimpleNamespace(is_capturing=lambda: False)
    torch._C._cuda_getCurrentRawStream = lambda _: 0
