from pathlib import Path

import pytest

from nbtrain.training.checkpoints import Checkpoints, Hold


def test_a_half_written_checkpoint_is_never_seen():
    store = Checkpoints(Path("checkpoints"))
    for step, best in [(1, 1), (2, 2), (3, 2), (4, 2)]:
        with store.writing(step, best, {}) as folder:
            (folder / "resume" / "state").write_text(str(step))
    with pytest.raises(OSError), store.writing(5, 5, {}):
        raise OSError
    assert (store.last().step, store.best().step) == (4, 2)
    assert [path.read_text() for path in store.folder.glob("step-*/resume/state")] == ["4"]
    with store.writing(5, 5, {}):
        pass
    assert [path.name for path in store.folder.iterdir()] == ["step-5-0"]


def test_a_checkpoint_stays_while_it_is_held():
    store = Checkpoints(Path("checkpoints"))

    def after_writing(step):
        with store.writing(step, step, {}):
            pass
        return sorted(path.name for path in store.folder.iterdir())

    after_writing(1)
    hold = Hold(store.folder / "step-1-0")
    assert after_writing(2) == ["step-1-0", "step-2-0"]
    assert after_writing(3) == ["step-1-0", "step-3-0"]
    del hold
    assert after_writing(4) == ["step-4-0"]
    with pytest.raises(FileNotFoundError):
        Hold(store.folder / "step-1-0")
