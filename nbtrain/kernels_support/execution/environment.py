"""The variables that workers and model servers start with."""

import os

from nbtrain.core import heap

# With the default, threads that wait for each other spin for so long that two runs at once both crawl.
_SPIN_BRIEFLY = "6000"
# For resuming from the sidebar, whose server has another environment. None of these holds a secret.
KEPT_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "PYTHONPATH", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"),
    *("NBTRAIN_SLURM_CLUSTER", "NBTRAIN_GPU_LOCKS"),
)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def anywhere(framework: str) -> dict[str, str]:
    ours = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "GOMP_SPINCOUNT": _SPIN_BRIEFLY}
    # A sign table grows in place, which needs a mapping of its own.
    ours["GLIBC_TUNABLES"] = heap.KEEP_FREED if framework == "torch" else heap.HUGE_PAGES
    return {name: os.environ.get(name, value) for name, value in ours.items()}


def on_this_machine(rank: int | None, count: int, gpus: list[str], *, distributed: bool) -> dict[str, str]:
    """With no rank, mpiexec will number the processes."""
    loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
    ours = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "NBTRAIN_RANK": f"{'mpi' if rank is None else rank}/{count}",
    }
    if rank is not None and distributed:
        ours |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        ours |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
        # Libraries insist on these, though the ranks meet through a file.
        ours |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    return ours | threads(count)


def threads(processes: int) -> dict[str, str]:
    """Each of several processes gets its share of the cores."""
    return (
        {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(cores() // processes, 1))}
        if processes > 1
        else {}
    )
