"""Hand a run to Slurm through submitit. The job is the run's supervisor, and this side only keeps watch."""

import os
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.kernels_support.folder import ACTIVE, HEARTBEAT_SECONDS, RunFolder, tail

_DEFAULT_MINUTES, _WARNING_SECONDS = 720, 120
_OWN_NAMES = {"gpus": "gpus_per_node", "cpus": "cpus_per_task", "time": "timeout_min"}
_POLL_SECONDS = 0.2


def executor(folder: RunFolder, settings: Mapping[str, Any]) -> Any:
    """NBTRAIN_SLURM_CLUSTER=local runs the job on this machine, to try things out."""
    import submitit

    try:
        made = submitit.AutoExecutor(folder.path / "slurm", cluster=os.environ.get("NBTRAIN_SLURM_CLUSTER", "slurm"))
    except RuntimeError as error:
        raise InputError(f"--slurm needs a machine that can submit jobs. {error}") from None
    parameters = {"timeout_min": _DEFAULT_MINUTES, "cpus_per_task": 4 * max(settings.get("gpus", 1), 1)}
    parameters |= {_OWN_NAMES[name]: value for name, value in settings.items() if name in _OWN_NAMES}
    others = {name: value for name, value in settings.items() if name not in _OWN_NAMES}
    made.update_parameters(
        name="nbtrain", slurm_signal_delay_s=_WARNING_SECONDS, slurm_additional_parameters=others, **parameters
    )
    return made


def submit_and_watch(folder: RunFolder) -> None:
    started = folder.path / "slurm" / "started"
    started.unlink(missing_ok=True)
    try:
        job = executor(folder, folder.record()["options"]["slurm"]).submit(_supervise, str(folder.path))
    except Exception as error:  # submitit raises its own types, and sbatch's words are in them.
        folder.write_state("failed", cause=f"Slurm did not take the job. {error}")
        return
    beat = 0.0
    while folder.exists() and not job.done() and not started.exists():
        if folder.stop_requested():
            job.cancel(check=False)
            folder.write_state("stopped")
            return
        if time.monotonic() - beat > HEARTBEAT_SECONDS:
            beat = time.monotonic()
            folder.write_state("queued", waiting=f"Waiting for Slurm job {job.job_id}", supervisor=os.getpid())
        time.sleep(_POLL_SECONDS)
    while folder.exists() and folder.state()["status"] in ACTIVE and not job.done():
        time.sleep(_POLL_SECONDS)
    if not folder.exists():
        job.cancel(check=False)
    elif folder.state()["status"] in ACTIVE:
        output = tail(Path(job.paths.stderr), 600).strip()
        cause = f"Slurm job {job.job_id} ended as {job.state}. run.resume() submits it again.\n{output}"
        folder.write_state("failed", cause=cause.strip())


def _supervise(path: str) -> None:
    from nbtrain.kernels_support.supervisor import Supervisor

    folder = RunFolder(Path(path))
    # Slurm sends the first shortly before the time limit, and the second on scancel.
    for number in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, lambda *_: folder.request_stop())
    (folder.path / "slurm" / "started").touch()
    Supervisor(folder, in_job=True).run()
