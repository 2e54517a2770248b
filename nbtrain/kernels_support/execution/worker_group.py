"""Start a stage's ranks, here or on other machines, and leave none of them behind."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nbtrain.kernels_support.execution import children, cluster, environment, mpi, spare

_WORKER = "nbtrain.kernels_support.execution.worker"


class WorkerGroup:
    def __init__(
        self, framework: str, stage: Mapping[str, Any], arguments: list[str], scratch: Path, logs: list[Path]
    ) -> None:
        """There is a log for each rank. Ranks that share a launcher end up with the same one."""
        self.logs = logs
        self.ranks: Sequence[Any] = []
        """Each has `pid` and `poll`."""
        self._arguments, self._scratch, self._count = arguments, scratch, len(logs)
        self._framework, self._variables = framework, environment.anywhere(framework)
        self._uses_mpi = stage["launcher"] == "mpi" and self._count > 1
        self._children: Sequence[Any] = []
        self._local_mpi_ranks: list[mpi.Rank] = []

    def start_here(self, gpus: list[str], *, deepspeed: bool) -> None:
        count = self._count
        if self._uses_mpi:
            self.logs = self.logs[:1] * count
            variables = self._variables | environment.on_this_machine(None, count, gpus, distributed=False)
            self._children = [mpi.start(_WORKER, self._arguments, variables, self.logs[0], count)]
            self._local_mpi_ranks = [mpi.Rank(self._children[0], self._scratch, rank) for rank in range(count)]
        else:
            # A spare has imported Accelerate as if there were no DeepSpeed.
            start = children.start_child if deepspeed else partial(spare.start_child, self._framework)
            started: list[children.Child] = []
            self._children = started
            for rank, log in enumerate(self.logs):
                own = environment.on_this_machine(rank, count, gpus, distributed=count > 1 or deepspeed)
                started.append(start(_WORKER, self._arguments, self._variables | own, log))
        self.ranks = self._local_mpi_ranks or self._children

    def start_on(self, hosts: list[str]) -> None:
        count, each = self._count, self._count // len(hosts)
        shared = (_WORKER, self._arguments, self._variables, hosts, each)
        if self._uses_mpi:
            self.logs = self.logs[:1] * count
            self._children = [cluster.start_with_mpiexec(*shared, self.logs[0])]
        else:
            self._children = cluster.start_with_torchrun(*shared, self.logs[::each])
            self.logs = [self.logs[rank - rank % each] for rank in range(count)]
        self.ranks = [
            cluster.RemoteRank(self._children[rank * len(self._children) // count], self._scratch, rank)
            for rank in range(count)
        ]

    def end(self) -> None:
        for rank in self._local_mpi_ranks:
            rank.kill()
        for child in self._children:
            children.end_child(child)
