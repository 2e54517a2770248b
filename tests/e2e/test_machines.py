"""--hosts on two network namespaces that the test makes, and --slurm through submitit."""

import json
import secrets
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from folders import bare_run, put_scripts_on_path, script, write
from helpers import easy, last_step, need, processes_of, state_of, until

import nbtrain
from nbtrain.kernels_support.execution import children, slurm, worker_group
from nbtrain.training.placement import Hosts, SlurmSettings, gpu_count


@pytest.fixture
def hosts(monkeypatch):
    """Two hosts and this machine on one bridge. In place of ssh, a script enters a host with a bare environment."""
    tag, subnet = f"nbt{secrets.token_hex(3)}", f"10.213.{secrets.randbelow(250)}"

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True, capture_output=True)

    made = shutil.which("ip") and not subprocess.run(["ip", "netns", "add", f"{tag}2"], capture_output=True).returncode
    if not made:
        pytest.skip("network namespaces need iproute2 and root")
    try:
        ip(f"netns add {tag}3")
        for line in (f"link add {tag} type bridge", f"addr add {subnet}.1/24 dev {tag}", f"link set {tag} up"):
            ip(line)
        for number in (2, 3):
            host = f"{tag}{number}"
            ip(f"link add {host} type veth peer name eth0 netns {host}")
            ip(f"link set {host} master {tag} up")
            for line in (f"addr add {subnet}.{number}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {host} {line}")
        enter = f'while [ "${{1#-}}" != "$1" ]; do shift; done; host={tag}${{1##*.}}; shift; cd /; exec 9<&0\n'
        # In a session of its own, so that only the closing of its input can end it.
        enter += 'ip netns exec $host setsid env -i PATH=/usr/bin:/bin HOME="$HOME" sh -c "$*" <&9 & wait $!'
        monkeypatch.setenv("NBTRAIN_SSH", str(script("ssh", enter)))
        monkeypatch.setenv("UCX_TLS", "tcp,self")
        yield [f"{subnet}.2", f"{subnet}.3"]
    finally:
        for line in (
            f"link del {tag}2",
            f"link del {tag}3",
            f"netns del {tag}2",
            f"netns del {tag}3",
            f"link del {tag}",
        ):
            subprocess.run(["ip", *line.split()], capture_output=True)


def ranks_of(run):
    """By their network namespace."""
    ranks = [
        process
        for process in processes_of(run)
        if process.cmdline()[1:4] == ["-P", "-u", "-m"] or process.cmdline()[1:3] == ["-u", "-m"]
    ]
    return {Path(f"/proc/{process.pid}/ns/net").readlink(): process for process in ranks}


@pytest.mark.wide
def test_finetune_across_two_hosts_loses_a_rank_and_resumes(bert, hosts):
    run = nbtrain.finetune(
        easy(), model=bert, hosts=hosts, max_steps=10**6, patience=0, lr=3e-3, warmup=0, eval_every=20
    )
    until(lambda: last_step(run) > 45)
    ranks = ranks_of(run)
    assert len(ranks) == 2 and Path("/proc/self/ns/net").readlink() not in ranks
    ranks.popitem()[1].kill()
    until(lambda: run.status == "failed" and not processes_of(run), 60)
    assert run.resume(max_steps=last_step(run, may_have_failed=True) + 20).metrics["accuracy"] > 0.9
    until(lambda: not processes_of(run), 10)


@pytest.mark.wide
def test_widedeep_across_two_hosts_stops_and_resumes(hosts):
    Path("hostfile").write_text("".join(f"{host} slots=1  # a comment\n" for host in hosts))
    run = nbtrain.widedeep("sample:clicks", hosts="hostfile", max_steps=10**6, patience=0)
    until(lambda: last_step(run) > 300)
    assert len(ranks_of(run)) == 2
    assert run.stop().status == "stopped"
    until(lambda: not processes_of(run), 10)
    assert run.resume(max_steps=last_step(run) + 20).metrics["auc"] > 0.65


def test_a_host_that_cannot_be_reached_is_explained(bert, monkeypatch):
    monkeypatch.setenv(
        "NBTRAIN_SSH", str(script("ssh", 'echo "ssh: connect to host $1: Connection refused" >&2; exit 255'))
    )
    with pytest.raises(nbtrain.RunFailed, match=r"connect to host .*: Connection refused"):
        nbtrain.finetune(easy(), model=bert, hosts="a,b").wait()


@pytest.mark.parametrize("value", ["-oProxyCommand=x", "a;b", "a b", "$(x)", ""])
def test_a_host_is_only_ever_a_name(value):
    with pytest.raises(ValueError, match="host names"):
        Hosts().convert(value)


def test_slurm_settings():
    minutes = {"90": 90, "90:30": 91, "2:00:00": 120, "1-12": 2160, "1h30m": 90}
    assert {text: SlurmSettings().convert(f"time={text}")["time"] for text in minutes} == minutes
    for wrong in ("partition=a;b", {"comment": "x\nrm y"}, "nodes=2", "gpu"):
        with pytest.raises(ValueError, match=r"sbatch settings|--hosts"):
            SlurmSettings().convert(wrong)
    counts = {"gpus=a100:2": 2, "gres=gpu:a100:4": 4, "gres=tmp:9,gpu": 1, "gpus-per-task=3": 3, "exclusive": 0}
    assert {text: gpu_count(SlurmSettings().convert(text)) for text in counts} == counts


def test_the_batch_script_and_stopping_in_the_queue(bert, monkeypatch):
    need(not shutil.which("sbatch"), "this machine has a real Slurm")
    for name, text in {
        "sbatch": 'cp "$1" submitted.sh; env | grep -E "^S(LURM|BATCH)_" > inherited; echo Submitted batch job 41',
        "scancel": 'echo "$@" > cancelled',
        "srun": "",
        "sacct": "echo 'JobID|State|NodeList'; echo '41|PENDING|None'",
    }.items():
        script(name, text)
    put_scripts_on_path(monkeypatch)
    for name in ("SLURM_JOB_ID", "SLURM_CPU_BIND", "SLURM_CONF", "SBATCH_ACCOUNT"):  # As in a notebook inside a job.
        monkeypatch.setenv(name, "1")
    run = nbtrain.finetune(easy(), model=bert, slurm="partition=gpu gpus=a100:4 time=2h mem=32G exclusive")
    until(lambda: run.status == "queued")
    assert (run.options["procs"], state_of(run)["waiting"]) == (4, "Waiting for Slurm job 41")
    wanted = {
        f"#SBATCH --{setting}"
        for setting in (
            "partition=gpu",
            "gpus-per-node=a100:4",
            "time=120",
            "mem=32G",
            "nodes=1",
            "signal=USR2@120",
            "exclusive",
        )
    }
    assert wanted <= set(Path("submitted.sh").read_text().splitlines())
    assert set(Path("inherited").read_text().split()) == {"SLURM_CONF=1", "SBATCH_ACCOUNT=1"}
    assert run.stop().status == "stopped" and Path("cancelled").read_text().strip() == "41"

    # Should the first job start after all, the run is no longer its own.
    old = json.loads((run.path / "slurm/claim.json").read_text())["ticket"]
    run.resume(slurm="gres=gpu:a100:2")
    until(lambda: run.status == "queued")
    slurm._supervise(str(run.path), old)
    assert (run.options["procs"], run.status) == (2, "queued") and run.history.empty


@pytest.mark.wide
def test_a_job_saves_at_its_time_limit_and_a_killed_one_fails(bert, monkeypatch):
    monkeypatch.setenv("NBTRAIN_SLURM_CLUSTER", "local")
    run = nbtrain.finetune(easy(), model=bert, slurm="time=1h", max_steps=10**6, patience=0, lr=3e-3, warmup=0)
    until(lambda: last_step(run) > 45)
    job = psutil.Process(state_of(run)["supervisor"])
    assert "submitit" in " ".join(job.cmdline())
    for process in (*job.children(recursive=True), job):  # Slurm signals them all.
        process.send_signal(signal.SIGUSR2)
    assert run.wait(60).status == "stopped" and run.metrics["accuracy"] > 0.9
    assert list(run.path.glob(f"stages/train/checkpoints/step-{last_step(run)}-*"))
    until(lambda: run.resume().status == "running" and state_of(run).get("workers"))
    psutil.Process(state_of(run)["supervisor"]).kill()
    with pytest.raises(nbtrain.RunFailed, match=r"Slurm job \d+ ended"):
        run.wait(60)
    until(lambda: not processes_of(run), 10)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_mpiexec_outlasts_a_signal_to_the_whole_job_until_its_ranks_have_saved(number, monkeypatch):
    """The ranks here only listen as workers do, since two that import TensorFlow would take half a minute."""
    folder = bare_run("first", status="running")
    code = "import os, pathlib, time\nfrom nbtrain.kernels_support.execution import children, worker_group\n"
    code += f"folder = children.RunFolder(pathlib.Path({str(folder.path)!r}))\nchildren.stop_on_signals(folder)\n"
    code += "open(f'ready-{worker_group.own_rank()}', 'w')\nwhile not folder.stop_requested(): time.sleep(0.02)\n"
    write("modules/rank.py", code + "time.sleep(0.3)\nopen(f'saved-{worker_group.own_rank()}', 'w')\n")
    monkeypatch.setenv("PYTHONPATH", str(Path("modules").absolute()), prepend=":")
    launcher = worker_group.start_mpi("rank", [], {}, Path("log"), 2)
    try:
        until(lambda: len(list(Path().glob("ready-*"))) == 2, 30)
        for process in (*psutil.Process(launcher.pid).children(recursive=True), launcher):
            process.send_signal(number)
        until(lambda: len(list(Path().glob("saved-*"))) == 2, 5)
    finally:
        children.end_child(launcher)
