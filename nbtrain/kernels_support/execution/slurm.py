"""Hand a run to Slurm through submitit. The job is the run's supervisor, and this side only keeps watch."""

import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json, write_json
from nbtrain.kernels_support.execution.children import stop_on_signals
from nbtrain.kernels_support.execution.supervisor import Supervisor
from nbtrain.kernels_support.store.folder import ACTIVE, HEARTBEAT_SECONDS, RunFolder, tail
from nbtrain.training.placement import gpu_count

_DEFAULT_MINUTES, _WARNING_SECONDS = 720, 120
_OWN_NAMES = {"cpus": "cpus_per_task", "time": "timeout_min"}
_POLL_SECONDS, _ASK_SECONDS, _LOST_SECONDS = 0.2, 30.0, 600.0


def executor(folder: RunFolder, settings: Mapping[str, Any]) -> Any:
    """NBTRAIN_SLURM_CLUSTER=local runs the job on this machine, to try things out."""
    import submitit

    try:
        made = submitit.AutoExecutor(folder.path / "slurm", cluster=os.environ.get("NBTRAIN_SLURM_CLUSTER", "slurm"))
    except RuntimeError as error:
        raise InputError(f"--slurm needs a machine that can submit jobs. {error}") from None
    parameters = {"timeout_min": _DEFAULT_MINUTES, "cpus_per_task": 4 * max(gpu_count(settings), 1)}
    parameters |= {_OWN_NAMES[name]: value for name, value in settings.items() if name in _OWN_NAMES}
    # As sbatch's own text, since submitit takes no type of GPU.
    others = {name: value for name, value in settings.items() if name not in (*_OWN_NAMES, "gpus")}
    others |= {"gpus-per-node": settings["gpus"]} if settings.get("gpus") else {}
    made.update_parameters(
        name="nbtrain", slurm_signal_delay_s=_WARNING_SECONDS, slurm_additional_parameters=others, **parameters
    )
    return made


def submit_and_watch(folder: RunFolder) -> None:
    ticket, claim = secrets.token_hex(8), folder.path / "slurm" / "claim.json"
    try:
        submitter = executor(folder, folder.record()["options"]["slurm"])
        claim.parent.mkdir(exist_ok=True)
        write_json(claim, {"ticket": ticket, "started": False})
        with _outside_any_job():
            job = submitter.submit(_supervise, str(folder.path), ticket)
    except Exception as error:  # submitit raises its own types, and sbatch's words are in them.
        folder.write_state("failed", cause=f"Slurm did not take the job. {error}")
        return
    if ending := _wait_in_queue(folder, job, claim) or _watch(folder, job):
        job.cancel(check=False)
        if folder.exists():
            output = tail(Path(job.paths.stderr), 600).strip()
            cause = f"Slurm job {job.job_id} ended as {job.state}. run.resume() submits it again.\n{output}".strip()
            folder.write_state(ending, cause=cause if ending == "failed" else None)


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """A notebook may itself run in a job, whose variables would make the new job's srun ask for the old one's CPUs."""
    from submitit.helpers import clean_env

    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    # These are the site's and the user's settings, and not the job's.
    kept = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
    with clean_env(extra_names=("CUDA_VISIBLE_DEVICES",)):
        os.environ.update(kept)
        yield


def _wait_in_queue(folder: RunFolder, job: Any, claim: Path) -> str | None:
    """Wait until the job starts. Returns how the run ended if it never did."""
    beat = 0.0
    while not read_json(claim, {}).get("started"):
        if folder.stop_requested() or not folder.exists():
            return "stopped"
        if job.done():
            return None
        if time.monotonic() - beat > HEARTBEAT_SECONDS:
            beat = time.monotonic()
            with suppress(OSError):
                folder.write_state("queued", waiting=f"Waiting for Slurm job {job.job_id}", supervisor=os.getpid())
        time.sleep(_POLL_SECONDS)
    return None


def _watch(folder: RunFolder, job: Any) -> str | None:
    """Watch until the job has recorded its end. Returns how the run ended if it could not."""
    asked, began = time.monotonic(), time.time()
    while folder.exists() and (state := folder.state())["status"] in ACTIVE:
        # submitit asks Slurm rarely, and a cluster without sacct never answers, so the heartbeat counts too.
        silence = time.time() - max(state.get("time", 0), began)
        if ask := silence > _ASK_SECONDS and time.monotonic() - asked > _ASK_SECONDS:
            asked = time.monotonic()
        is_over = job.done(force_check=ask) or silence > (_ASK_SECONDS if folder.stop_requested() else _LOST_SECONDS)
        if is_over and (job.state != "SUSPENDED" or folder.stop_requested()) and folder.state()["status"] in ACTIVE:
            return "stopped" if folder.stop_requested() else "failed"
        time.sleep(_POLL_SECONDS)
    return None if folder.exists() else "stopped"


def _supervise(path: str, ticket: str) -> None:
    folder, claim = RunFolder(Path(path)), Path(path, "slurm", "claim.json")
    if read_json(claim, {}).get("ticket") != ticket:
        return  # The run was resumed while this job was still queued, so it is another's now.
    stop_on_signals(folder)
    os.environ["NBTRAIN_SPARE_SECONDS"] = (
        "0"  # A spare would not outlive the job, nor the signal that warns of its end.
    )
    write_json(claim, {"ticket": ticket, "started": True})
    Supervisor(folder, in_job=True).run()
