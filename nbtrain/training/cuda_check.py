"""Say why torch cannot use a GPU that the machine has, and what to install."""

import ctypes
import re
import warnings

import torch

_CHOOSER = "https://pytorch.org/get-started/locally/"


def cuda_problem(index: int = 0) -> str | None:
    """None if torch can compute on that GPU."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built for the CPU alone. Install a CUDA build: see {_CHOOSER}"
    build = f"torch {torch.__version__} is built for CUDA {torch.version.cuda}"
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        driver = driver_version()
        if driver and driver[0] < int(torch.version.cuda.partition(".")[0]):
            return (
                f"The NVIDIA driver is too old: it supports CUDA {driver[0]}.{driver[1]}, and {build}. Update the "
                f"driver, or install a torch built for CUDA {driver[0]}: see {_CHOOSER}"
            )
        reason = str(said[0].message).partition("(Triggered")[0].strip() if said else "The driver shows it no GPU."
        return f"{build}, which does not start. {reason} Check that nvidia-smi works, or reinstall the NVIDIA driver."
    major, minor = torch.cuda.get_device_capability(index)
    targets = [
        (kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))
    ]
    # A compiled kernel runs on later cards of its generation, and PTX on any later card.
    own = 10 * major + minor
    if not targets or any(at <= own and (kind == "compute" or at // 10 == major) for kind, at in targets):
        return None
    is_old = own < min(at for _, at in targets)
    return (
        f"The {torch.cuda.get_device_name(index)} (compute capability {major}.{minor}) is too "
        f"{'old' if is_old else 'new'}: {build}, with no kernels for it. "
        f"Install a torch built for {'an older' if is_old else 'a newer'} CUDA: see {_CHOOSER}"
    )


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None
