from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recorder(TorchDispatchMode):
    """Stands in for a CUDA graph: a replay repeats the operations on the same memory, and runs no model code."""

    replays = 0
    warming_up = nullcontext

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if not function.is_view:
            self.operations.append((function, arguments, keywords or {}, result))
        return result

    def record(self, work):
        operations = self.operations = []
        with self:
            work()

        @torch.no_grad()
        def replay():
            Recorder.replays += 1
            for function, arguments, keywords, recorded in operations:
                for old, new in zip(tree_leaves(recorded), tree_leaves(function(*arguments, **keywords)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay

    @contextmanager
    def same_random_state(self):
        with torch.random.fork_rng():
            yield
