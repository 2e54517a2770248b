"""A real sshd on loopback that cannot see the test's files or nbtrain's source, behind a link that can be cut."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from helpers import PROJECT, need, until

from nbtrain.kernels_support.execution.children import ssh_command

SSHD = "/usr/sbin/sshd"


class Link:
    """It passes bytes on and counts them. `cut_after` bytes in one direction, or when told, it goes down."""

    def __init__(self, port):
        self._target, self._listener = ("127.0.0.1", port), socket.create_server(("127.0.0.1", 0))
        self.port, self._open = self._listener.getsockname()[1], []
        self.reset()
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        self.is_up, self.is_frozen, self.bytes_a_second = True, False, None
        self.passed, self.cut_after = {"up": 0, "down": 0}, {}

    def cut(self):
        self.is_up, self.cut_after = False, {}
        while self._open:
            with suppress(OSError, IndexError):
                self._open.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if not self.is_up:
                    client.close()
                    continue
                server = socket.create_connection(self._target)
                self._open += [client, server]
                for ends in ((client, server, "up"), (server, client, "down")):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, way):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                while self.is_frozen:
                    time.sleep(0.05)
                target.sendall(data)
                self.passed[way] += len(data)
                time.sleep(len(data) / self.bytes_a_second if self.bytes_a_second else 0)
                if self.passed[way] > self.cut_after.get(way, float("inf")):
                    self.cut()
            target.shutdown(socket.SHUT_RDWR)


class Machine:
    """`ssh gpu-box` reaches it. Its python3 has this one's packages, as a rented machine has its PyTorch."""

    def __init__(self, folder, hidden, variables, disk):
        self.folder, self.home = folder, folder / "home"
        self.home.mkdir()
        for key in ("host_key", "user_key", "other_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        variables = {
            "HOME": self.home,
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "PIP_NO_INDEX": 1,
            "NBTRAIN_GPU_LOCKS": folder / "locks",
            "NBTRAIN_SPARE_DIR": folder / "spares",
            "OMP_NUM_THREADS": 1,
            "NBTRAIN_SLURM_CLUSTER": "local",
            "HF_HUB_OFFLINE": 1,
            **variables,
        }
        settings = {
            "ListenAddress": f"127.0.0.1:{port}",
            "HostKey": folder / "host_key",
            "PidFile": "none",
            "AuthorizedKeysFile": folder / "user_key.pub",
            "StrictModes": "no",
            "UsePAM": "yes",
            "PasswordAuthentication": "no",
            "KbdInteractiveAuthentication": "no",
            "LogLevel": "ERROR",
            "SetEnv": " ".join(f'"{name}={value}"' for name, value in variables.items()),
        }
        (folder / "sshd_config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        steps = ["mount -t tmpfs none /run", "mkdir /run/sshd"]
        steps += [f"mount -t tmpfs none {shlex.quote(str(path))}" for path in (*hidden, PROJECT / "nbtrain")]
        steps += [f"mount -t tmpfs -o size={disk} none {self.home}"] if disk else []
        script = " && ".join([*steps, f"exec {SSHD} -D -e -f {folder}/sshd_config"])
        self._sshd = subprocess.Popen(["unshare", "--mount", "sh", "-c", script], cwd="/")
        until(lambda: self._sshd.poll() is not None or _listens(port), 20)
        assert self._sshd.poll() is None
        self.link = Link(port)
        self.know_as("host_key")
        (folder / "config").write_text(
            f"Host gpu-box\nHostName 127.0.0.1\nPort {self.link.port}\nIdentityFile {folder}/user_key\n"
            f"IdentitiesOnly yes\nUserKnownHostsFile {folder}/known_hosts\nGlobalKnownHostsFile /dev/null\n"
            # Any other name fails here, and is never looked up.
            "Host * !gpu-box\nProxyCommand sh -c 'echo \"ssh: Could not resolve hostname %h\" >&2'\n"
        )
        self.ssh = shlex.join([*ssh_command(), "-F", str(folder / "config")])

    def know_as(self, key):
        public = (self.folder / f"{key}.pub").read_text()
        (self.folder / "known_hosts").write_text(f"[127.0.0.1]:{self.link.port} {public}")

    def path(self, inside=""):
        """A path in its ~/.nbtrain, as its own processes see that."""
        return Path(f"/proc/{self._sshd.pid}/root{self.home}/.nbtrain", inside)

    def processes(self, word=""):
        """Those that were started on it, which all share the mount namespace that was made for it."""
        found, own = [], Path(f"/proc/{self._sshd.pid}/ns/mnt").readlink()
        assert own != Path("/proc/self/ns/mnt").readlink()
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if Path(f"/proc/{process.pid}/ns/mnt").readlink() == own and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def close(self):
        self.link.close()
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self._sshd.wait()


def _listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextmanager
def remote_machine(hidden, variables=(), disk=None):
    need(Path(SSHD).exists() and shutil.which("ssh"), "needs openssh-server")
    if os.getuid() or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("a mount namespace needs root")
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="box-", ignore_cleanup_errors=True) as folder:
        machine = Machine(Path(folder), hidden, dict(variables), disk)
        try:
            yield machine
        finally:
            machine.close()
