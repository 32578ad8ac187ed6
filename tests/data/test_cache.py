import os

import pytest

from zoo.data import cache
from zoo.data.sources.files import list_files


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0)
    return tmp_path / "mixer-zoo/data"


def test_a_damaged_entry_is_rebuilt(folder, tmp_path):
    (tmp_path / "a").write_text("a")

    def read():
        store = cache.Store([], "key", lambda: [{"values": b"abc"}])
        return store.array(0, "u1").tobytes(), cache.remembered(list_files(tmp_path / "a"), "key", lambda: [1, 2])

    assert read() == (b"abc", [1, 2])
    for entry in [*folder.glob("*.arrow"), *folder.glob("*.json")]:
        os.truncate(entry, entry.stat().st_size - 3)
    assert read() == (b"abc", [1, 2])


def test_the_entry_that_was_used_longest_ago_is_dropped(folder, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE_GB", "0.0025")
    built = []
    for key in "abacab":
        cache.Store([], key, lambda key=key: built.append(key) or [{"values": bytes(10**6)}])
        for entry in folder.iterdir():  # a file's time is coarser than this loop
            os.utime(entry, (entry.stat().st_mtime - 10,) * 2)
    assert built == ["a", "b", "c", "b"]
    assert len(list(folder.glob("*.arrow"))) == 2
