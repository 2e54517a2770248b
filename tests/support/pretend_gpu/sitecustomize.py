"""With this folder on PYTHONPATH and PRETEND_GPU set, every process that imports torch gets the pretend GPU."""

import importlib.util
import os
import sys


def _torch(execute, module):
    execute(module)
    import pretend_cuda

    pretend_cuda.install(os.environ["PRETEND_GPU"])


def _safetensors(execute, module):
    """Its reader would go to the driver by itself."""
    execute(module)
    load = module.load_file

    def load_file(path, device="cpu", **more):
        return {name: tensor.to(device) for name, tensor in load(path, **more).items()}

    module.load_file = load_file


def _bitsandbytes(execute, module):
    """It loads its library for the CPU, which then serves the pretend GPU too."""
    import pretend_cuda

    with pretend_cuda.hidden():
        execute(module)
    pretend_cuda.replace_kernels("bitsandbytes")


class _ImportHook:
    def __init__(self):
        self.pending = {"torch": _torch, "safetensors.torch": _safetensors, "bitsandbytes": _bitsandbytes}

    def find_spec(self, name, path=None, target=None):
        is_asked_by_a_finder = sys._getframe(1).f_code.co_name == "find_spec"
        if name not in self.pending or is_asked_by_a_finder:
            return None
        patch = self.pending.pop(name)
        spec = importlib.util.find_spec(name)
        self.pending[name] = patch  # A library may only be looking whether it is installed.
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self.pending.pop(name)(execute, module)
        return spec


if os.environ.get("PRETEND_GPU"):
    sys.meta_path.insert(0, _ImportHook())
