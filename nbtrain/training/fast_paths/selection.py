"""Choose the fast paths of a step under --compile. Each is checked against the plain step, and `auto` times it too.

`mask-pool` suits every objective. What each of the others asks of one that lists it:

- `used-rows`: the weights are read only by the model's forward pass, or in `evaluate` and `save`.
- `last-layer`: the loss reads the last hidden states only at a batch's `places`, or without those at the first token.
- `packed`: `batch` goes through `layout.arrange`, and the loss is a sum over the labelled tokens of a causal model.
- `layers`, `graphs`: `summed_loss` has no side effects. For `graphs`, it also reads nothing back from the device.
"""

import dataclasses
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from nbtrain.core.errors import is_out_of_memory, listing
from nbtrain.core.files import digest
from nbtrain.training.backends import Backend
from nbtrain.training.context import Context
from nbtrain.training.fast_paths import layers, outcomes
from nbtrain.training.fast_paths.graphs import (
    MAX_GRAPHS,
    CapturedPasses,
    CudaRecorder,
    Fingerprint,
    Mismatch,
    Pass,
    require_same,
)
from nbtrain.training.fast_paths.kernels import MaskPool, attention_span, quicker_on_cpu, training_attention
from nbtrain.training.fast_paths.outcomes import Outcome, Spoiled
from nbtrain.training.fast_paths.trials import Trials, Workload
from nbtrain.training.layout import Batch, Layout
from nbtrain.training.objective import Objective
from nbtrain.training.torch_options import FAST_PATHS, TorchOptions
from nbtrain.training.used_rows import UsedRows, large_untied_table

# These change the update or draw other masks, so a pass can neither check nor time them. They are for a CPU alone.
_UNTIMED = ("used-rows", "mask-pool")
# These only leave work out, and gain on the CPUs that we have measured.
_PROVEN_ON_CPU = ("last-layer", "packed")
# Times are noisy, so a proven path goes only if it clearly loses, and any other stays only if it clearly gains.
_LEAST_GAIN_IF_PROVEN, _LEAST_GAIN = 0.8, 1.1
# Timing a path takes ten passes. A GPU has more to gain, and short passes.
_PASSES_TO_TIME_ON_CPU, _PASSES_TO_TIME = 1000, 50
# About half an hour of training. Compiling takes a minute or two, and saves a fifth at best.
_FLOPS_TO_REPAY_COMPILING, _SECONDS_TO_REPAY_COMPILING = {"cpu": 3e14, "cuda": 9e16}, 1800


class FastPaths:
    def __init__(self, objective: Objective, options: TorchOptions, context: Context, backend: Backend) -> None:
        self.objective, self.options, self.context, self.backend = objective, options, context, backend
        self.in_use: list[str] = []
        self.captured: CapturedPasses | None = None
        self.choice: dict[str, Any] | None = None
        """What `auto` chose and where, for a checkpoint to keep."""
        self._device = backend.device.type
        self._undo = ExitStack()
        self._plain: Fingerprint | None = None
        self._seconds: float | None = None
        """Of a pass with the paths that are in use so far."""
        self._gain = 1.0
        self._mask_pool: MaskPool | None = None
        self._batch: Batch = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def start(self, workload: Workload) -> None:
        """Call before the first step."""
        asked, earlier = self.options.compile, self.choice
        self._workload, self._trials = workload, Trials(self.objective, self.backend, workload)
        self.objective.layout = Layout(fixed_shapes=self._device == "cuda")
        named = {"auto": FAST_PATHS, "on": FAST_PATHS, "off": ()}.get(asked, asked.split(","))
        is_settled = asked != "auto"
        if not is_settled and earlier and earlier["device"] == self._trials.device_name:
            named, is_settled = earlier["paths"], True
        for name in (name for name in FAST_PATHS if name in named):
            try:
                self._require_suitable(name)
            except Mismatch as reason:
                if asked != "auto" and (asked != "on" or name in ("layers", "graphs")):
                    self._say_unused(name, str(reason))
                continue
            self._use(name) if is_settled or name in _UNTIMED else self._use_if_it_gains(name)
        self.backend.saved_rows = self._plain = None
        self._report()
        if self.in_use:
            gained = f" As timed on this device, a forward and backward pass is {self._gain:.1f} times as fast."
            self.context.report.note(
                f"Fast paths in use (--compile): {listing(self.in_use)}.{gained if self._gain >= 1.05 else ''}"
            )

    @contextmanager
    def kernels(self) -> Iterator[None]:
        """Wrap a step's forward and backward passes."""
        is_compiled = "layers" in self.in_use or self.options.tuning.compiles_whole_model
        with (
            training_attention(right_padded=not self.objective.samples_from_model),
            quicker_on_cpu(self._device == "cpu" and not is_compiled, self._mask_pool),
            # A later shape that cannot be compiled then runs plainly, and does not end the run.
            torch._dynamo.config.patch(suppress_errors=True) if "layers" in self.in_use else nullcontext(),
        ):
            yield

    def run(self, forward_backward: Pass, batch: Batch, *, first: bool = True) -> torch.Tensor:
        def work(inputs: Batch) -> torch.Tensor:
            self._batch = inputs
            return forward_backward(inputs)

        return self.captured.run(work, batch, first=first) if self.captured else work(batch)

    def drop_graphs(self) -> bool:
        """Give back the memory that graphs keep to themselves. Returns whether there were any."""
        if not self.captured:
            return False
        self._stop_capturing()
        self._leave_out("graphs")
        self._report()
        return True

    def _use_if_it_gains(self, name: str) -> None:
        is_cpu, key = self._device == "cpu", self._key(name)
        is_long = self._workload.passes >= (_PASSES_TO_TIME_ON_CPU if is_cpu else _PASSES_TO_TIME)
        # A short run on a CPU gives the same weights, whatever other runs have found.
        known = self._agreed(outcomes.remembered(key) if is_long or not is_cpu else None)
        if known:
            if not known.failure and self._repays(known) and self._use(name):
                self._seconds, self._gain = None, self._gain * known.gain
        elif is_long and self._can_time():
            self._use(name, timed=True)
        elif is_cpu and name in _PROVEN_ON_CPU:
            self._use(name)

    def _use(self, name: str, *, timed: bool = False) -> bool:
        """Turn a path on, and keep it if it is sound and, where it is `timed`, worth its start."""
        key, outcome = self._key(name), Outcome(self._trials.device_name, self._trials.model_name, name)
        failure, is_lasting = outcomes.blamed(self.context.folder, name, key) or (None, timed)
        with ExitStack() as undo:
            try:
                if not failure:
                    outcome = self._try(outcome, key, undo, timed=timed)
            except Exception as error:  # Each model refuses in its own way, and the plain step still works.
                failure, is_lasting = _reason(error), timed and not is_out_of_memory(error)
            outcome = self._agreed(dataclasses.replace(outcome, failure=failure)) or outcome
            if is_lasting and self.context.is_main:
                outcomes.remember(key, outcome)
            if outcome.failure:
                self._say_unused(name, outcome.failure)
                return False
            if timed and not self._repays(outcome):
                self._say_unused(name, f"it would not repay its start, being {outcome.in_words()}")
                return False
            self._undo.push(undo.pop_all())
        if timed:
            self._seconds, self._gain = outcome.after, self._gain * outcome.gain
        if name == "graphs":  # The trial's were captured outside training mode.
            self._start_capturing(key, self._graphs_failed)
        return True

    def _try(self, outcome: Outcome, key: str, undo: ExitStack, *, timed: bool) -> Outcome:
        name = outcome.path
        is_checked = name not in (*_UNTIMED, "graphs")  # A graph is checked as it is captured.
        if is_checked:
            self._plain = self._plain or self._result()
        with self._attempt(name, key):
            began = time.perf_counter()
            self._turn_on(name, undo)
            if is_checked:
                assert self._plain
                require_same(
                    self._result(), self._plain, exact=self._device == "cpu" or self.backend.precision == "fp32"
                )
            if name == "packed":
                self._trials.require_rows_apart()
            if not timed:
                return outcome
            start = time.perf_counter() - began
            with self.kernels():
                after, warming = self._trials.seconds(self.run)
        shapes = max(len(self.captured.graphs), 1) if self.captured else 1
        return dataclasses.replace(outcome, before=self._seconds or 0, after=after, start=(start + warming) / shapes)

    @contextmanager
    def _attempt(self, name: str, key: str) -> Iterator[None]:
        """Under a supervisor, this process is one that can be thrown away: the next goes on without the path."""
        if not self.context.is_supervised or name in _UNTIMED:
            yield
            return
        with outcomes.attempt(self.context.folder, self.context.rank, name, key):
            try:
                yield
            except Exception as error:
                if self._device == "cuda" and not (isinstance(error, Mismatch) or is_out_of_memory(error)):
                    raise Spoiled(_reason(error)) from error
                raise

    def _can_time(self) -> bool:
        # A static graph is learned from DDP's first pass, which must then be a real one.
        if self._updates_in_backward() or self.options.tuning.ddp_static_graph:
            return False
        if not self._seconds:
            self.context.report.progress("Timing the fast paths")
            with suppress(Exception), self.kernels():  # The first step will mend it, or say what is wrong.
                self._seconds = self._trials.seconds(self.run)[0]
        return all(self.context.ranks.gather(bool(self._seconds)))

    def _updates_in_backward(self) -> bool:
        return any(word in self.options.tuning.optimizer for word in ("lomo", "layerwise"))

    def _repays(self, outcome: Outcome) -> bool:
        if self._device == "cpu" and outcome.path in _PROVEN_ON_CPU:
            return outcome.gain >= _LEAST_GAIN_IF_PROVEN
        passes, starts = float(self._workload.passes), 1
        if self.options.max_time:
            passes = min(passes, self.options.max_time / outcome.before)
        if outcome.path == "graphs":
            widths = {Layout(fixed_shapes=True).size(int(length)) for length in np.unique(self.objective.lengths)}
            starts = min(len(widths), MAX_GRAPHS)
        return outcome.gain >= _LEAST_GAIN and passes * (outcome.before - outcome.after) > starts * outcome.start

    def _agreed(self, outcome: Outcome | None) -> Outcome | None:
        """Return any rank's failure, or else the first rank's outcome."""
        found: list[Outcome | None] = self.context.ranks.gather(outcome)
        return next((one for one in found if one and one.failure), found[0])

    def _key(self, name: str) -> str:
        return digest([self._trials.situation, self.in_use, name])

    def _require_suitable(self, name: str) -> None:
        objective, options, alone = self.objective, self.options, self.context.world_size == 1
        _require(name in (*objective.fast_paths, "mask-pool"), "it does not apply to this kind of training")
        _require(not options.deepspeed, "it does not work with DeepSpeed")
        _require(not options.tuning.compiles_whole_model, "--trainer-arg torch_compile is given")
        if name in ("last-layer", "layers"):  # They tell a step from an evaluation by whether gradients are on.
            _require(not options.tuning.checkpointing.get("use_reentrant"), "use_reentrant is given")
        if name == "used-rows":
            _require(self._device == "cpu" and alone, "it is for one process on a CPU")
            tuning = options.tuning
            _require(tuning.uses_adamw and tuning.adam_beta1**2 < tuning.adam_beta2, "it is for AdamW")
            _require(large_untied_table(objective.model), "the model has no large embedding of its own to train")
        elif name == "mask-pool":
            _require(
                self._device == "cpu" and not {"layers", "graphs"} & set(self.in_use), "it is for a CPU's own step"
            )
            _require(any(map(_drops, objective.model.modules())), "the model has no dropout")
        elif name == "last-layer":
            find = layers.last_feed_forward if self._reads_places() else layers.after_last_attention
            _require(find(objective.model), "the model's last layer is of another kind")
        elif name == "packed":
            lengths = objective.lengths
            _require((options.batch_size or 1) > 1 and np.median(lengths) < lengths.max(), "there is no padding")
            _require(lengths.max() <= attention_span(objective.model.config), "rows are longer than the model's window")
            # NEFTune's noise is scaled by the length of a row.
            _require(not options.tuning.neftune, "--neftune is given")
            has_dropout = any(
                value for key, value in objective.model.config.to_dict().items() if _is_attention_dropout(key)
            )
            _require(self._device != "cuda" or not has_dropout, "its GPU kernel has no attention dropout")
        elif name == "layers":
            _require(layers.repeated_layers(objective.model), "the model has no repeated layers")
            weights = sum(weight.numel() for weight in objective.model.parameters())
            flops = 6.0 * weights * self._workload.epochs * float(objective.lengths.sum(dtype=np.int64))
            repays = flops > _FLOPS_TO_REPAY_COMPILING.get(self._device, np.inf)
            _require(
                (repays and (options.max_time or np.inf) >= _SECONDS_TO_REPAY_COMPILING) or name in options.compile,
                "the run is too short to repay it (--compile layers insists)",
            )
        elif name == "graphs":
            _require(self._recorder_class(), "it needs an NVIDIA GPU")
            _require(alone, "it is for one process")
            _require(not self._updates_in_backward(), "the optimiser updates during the backward pass")
            is_short = self._trials.is_tight or options.tries_longest_first
            _require(options.compile != "auto" or not is_short, "its graphs would keep memory that is short")

    def _turn_on(self, name: str, undo: ExitStack) -> None:
        objective, backend = self.objective, self.backend
        undo.callback(setattr, objective, "layout", objective.layout)
        if name == "used-rows":
            table = large_untied_table(objective.model)
            assert table
            backend.used_rows = UsedRows(table, backend.optimizer, backend.saved_rows)
            undo.callback(backend.used_rows.close)
        elif name == "mask-pool":
            self._mask_pool = MaskPool(self.options.seed)
        elif name == "graphs":
            objective.layout = dataclasses.replace(objective.layout, fixed_shapes=True)
            undo.callback(self._stop_capturing)
            self._start_capturing(None, _raise)
        elif name == "packed":
            objective.layout = dataclasses.replace(objective.layout, packed=True)
        elif name == "last-layer" and self._reads_places():
            undo.callback(layers.keep_places(objective.model, lambda: self._batch["places"]))
        elif name == "last-layer":
            undo.callback(layers.keep_first_token(objective.model))
        else:
            self.context.report.progress("Compiling")
            undo.callback(layers.compile_layers(objective.model))
        self.in_use.append(name)
        undo.callback(self._leave_out, name)

    def _start_capturing(self, key: str | None, give_up: Callable[[Exception], None]) -> None:
        """Without a `key`, the captures are part of an attempt that has begun already."""
        guard = partial(self._attempt, "graphs", key) if key else nullcontext
        self.captured = CapturedPasses(self.backend, self._recorder_class()(), guard, give_up)

    def _stop_capturing(self) -> None:
        self.captured, self.backend.keeps_gradients = None, False
        self.backend.clear_gradients()

    def _reads_places(self) -> bool:
        return "places" in self._trials.short_batch()

    def _result(self) -> Fingerprint:
        self._batch = self._trials.short_batch()
        return self._trials.result(self._batch)

    def _recorder_class(self) -> Any:
        return CudaRecorder if self._device == "cuda" else None

    def _graphs_failed(self, error: Exception) -> None:
        self._leave_out("graphs")
        self._say_unused("graphs", _reason(error))
        self._report()

    def _leave_out(self, name: str) -> None:
        self.in_use = [other for other in self.in_use if other != name]

    def _say_unused(self, name: str, reason: str) -> None:
        self.context.report.note(f"The fast path {name} is not used: {reason}.")

    def _report(self) -> None:
        if self.options.compile == "auto":
            self.choice = {"device": self._trials.device_name, "paths": list(self.in_use)}
        self.context.record_choices({"compile": ",".join(self.in_use) or "off"})


def _reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:200]
    return first_line if isinstance(error, Mismatch) else f"it raised {type(error).__name__}: {first_line}"


def _raise(error: Exception) -> None:
    raise error


def _require(condition: Any, reason: str) -> None:
    if not condition:
        raise Mismatch(reason)


def _drops(module: torch.nn.Module) -> bool:
    share = module.p if isinstance(module, torch.nn.Dropout) else getattr(module, "dropout", 0)
    return isinstance(share, float) and share > 0


def _is_attention_dropout(key: str) -> bool:
    return "drop" in key and key.startswith(("attn", "attention"))
