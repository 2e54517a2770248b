from pathlib import Path

import pytest

from nbtrain.training.checkpoints import Checkpoints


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
