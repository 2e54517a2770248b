import importlib
import pickle

from nbtrain.core import moved


def test_a_pickle_may_name_a_module_that_has_moved():
    for old, new in moved._MODULES.items():
        present = importlib.import_module(new)
        name = next(name for name, value in vars(present).items() if getattr(value, "__module__", None) == new)
        assert pickle.loads(f"c{old}\n{name}\n.".encode()) is getattr(present, name)
    assert pickle.loads(b"cnbtrain.kernels_support.hosts\nHostedModel\n.").__name__ == "ServedModel"
