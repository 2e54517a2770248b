"""Whether TensorFlow can use a GPU. As `pip install tensorflow` leaves it, it lacks NVIDIA's libraries, and cannot."""

from nbtrain.core import helper_process
from nbtrain.core.errors import RunFailed

ADVICE = (
    "TensorFlow cannot use this machine's GPU. For that, give %widedeep a new environment without PyTorch, and run "
    'pip install ".[widedeep]" "tensorflow[and-cuda]" there. Beside PyTorch, that would overwrite its cuDNN and NCCL.'
)


def are_usable() -> bool:
    try:
        return bool(helper_process.call(f"{__name__}:count"))
    except RunFailed:
        return False


def count() -> int:
    import tensorflow

    return len(tensorflow.config.list_physical_devices("GPU"))
