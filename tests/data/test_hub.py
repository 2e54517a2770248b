"""hf:// addresses. `datasets` takes owner/name as a folder where one exists, which spares these tests the network."""

from pathlib import Path

import fsspec
import pandas as pd
import pytest
from checks import text_file, without_helper_process  # noqa: F401
from fsspec.implementations.dirfs import DirFileSystem

from nbtrain import InputError
from nbtrain.data.reader import read_table
from nbtrain.data.sources import ReadHints, to_source


@pytest.fixture(autouse=True)
def hub(workspace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(workspace / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", workspace / "built")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(
        "huggingface_hub.HfFileSystem", lambda: DirFileSystem(str(workspace), fsspec.filesystem("file"))
    )


def numbers(address):
    return read_table(to_source(address), ReadHints()).frame["n"].tolist()


def test_only_the_split_asked_for_is_built_and_it_may_be_sliced():
    Path("owner/set").mkdir(parents=True)
    pd.DataFrame({"n": range(10)}).to_parquet("owner/set/train.parquet")
    text_file("owner/set/test.parquet", "This would fail to build.")
    assert numbers("hf://owner/set") == list(range(10))
    assert numbers("hf://owner/set:train[:20%]+train[-1:]") == [0, 1, 9]
    with pytest.raises(InputError, match="has no dev split, only train, test"):
        numbers("hf://owner/set:dev")


def test_the_hubs_own_file_paths():
    for number in range(2):
        text_file(f"datasets/owner/set/data/part{number}.csv", f"n,text\n{number},a\n")
    assert numbers("hf://datasets/owner/set/data/part1.csv") == [1]
    assert numbers("hf://datasets/owner/set/data/*.csv") == [0, 1]
    with pytest.raises(InputError, match="The hub has no file"):
        numbers("hf://datasets/owner/set/data/none.csv")
