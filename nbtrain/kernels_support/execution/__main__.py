"""The process that supervises a run, or hands it to Slurm or to another machine."""

import os
import sys
from pathlib import Path

from nbtrain.kernels_support.execution import slurm
from nbtrain.kernels_support.execution.children import stop_on_signals
from nbtrain.kernels_support.execution.remote.mirror import Mirror
from nbtrain.kernels_support.execution.supervisor import Supervisor
from nbtrain.kernels_support.store.folder import RunFolder


def main() -> None:
    # Forking again leaves the kernel's family, so that nothing which cleans up its children takes the run along.
    if os.fork():
        os._exit(0)
    folder = RunFolder(Path(sys.argv[1]))
    if folder.record()["options"].get("on"):  # That this machine shuts down is no reason to stop the run there.
        return Mirror(folder).run()
    stop_on_signals(folder)
    slurm.submit_and_watch(folder) if folder.record()["options"].get("slurm") else Supervisor(folder).run()


if __name__ == "__main__":
    main()
