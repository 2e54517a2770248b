import os
import shutil
import tempfile
from pathlib import Path

import pytest
import tiny_models
from helpers import need
from short_runs import short_run  # noqa: F401 - a fixture

import nbtrain
from nbtrain.kernels_support.serving.model_client import end_servers


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave to make test-wide those cases of a matrix that its marker does not name."""
    for item in items:
        if (matrix := item.get_closest_marker("matrix")) and item.callspec.id not in matrix.args:
            item.add_marker("wide")


@pytest.fixture(scope="session", autouse=True)
def spares():
    """The tests' own spare processes, which end when this folder goes. A socket's path must be short."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("NBTRAIN_SPARE_DIR", folder)
        yield


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Every test has its own folder, runs and indexes, and leaves no process behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NBTRAIN_DIR", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    monkeypatch.setenv("NBTRAIN_GPU_LOCKS", str(tmp_path / ".gpus"))
    yield tmp_path
    for record in tmp_path.rglob("run.json"):
        try:
            nbtrain.open_run(record.parent).stop()
        except nbtrain.InputError:
            continue
    end_servers()
    for runs in tmp_path.glob("**/stages"):
        shutil.rmtree(runs, ignore_errors=True)


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny_models.bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory, bert):
    return tiny_models.sentence_encoder(tmp_path_factory.mktemp("encoder"), bert)


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny_models.gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_models.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def dino(tmp_path_factory):
    return tiny_models.image_encoder(tmp_path_factory.mktemp("dino"))


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    return tiny_models.timm_model(tmp_path_factory.mktemp("resnet"), "test_resnet")


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("NBTRAIN_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    need(folder.is_dir(), f"the public data sets are not in {folder}; set NBTRAIN_TEST_DATA")
    return folder


@pytest.fixture
def in_this_process(monkeypatch):
    """Runs train, and their models answer, in the test's own process."""
    from in_process import serve_here, train_here

    monkeypatch.setattr("nbtrain.kernels_support.execution.launch._start", train_here)
    unload = serve_here(monkeypatch)
    yield
    unload()
