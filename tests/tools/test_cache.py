import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import jitnn
from jitnn.support import digests
from jitnn.support.cache import DiskCache, cache_key

ROOT = Path(__file__).parents[2]
KEY = cache_key("kernel")
PRELUDE = """
import os, pathlib, resource, signal, sys
from jitnn.support.cache import DiskCache, cache_key
cache, key = DiskCache(pathlib.Path(sys.argv[1])), cache_key("kernel")
"""


def start(script, folder):
    return subprocess.Popen([sys.executable, "-c", PRELUDE + script, folder], cwd=ROOT)


def doubled(cache):
    x = np.arange(5, dtype=np.float32)
    engine = jitnn.compile(lambda x: x * 2, x, device="cpu", cache=cache)
    assert engine(x).tolist() == [0, 2, 4, 6, 8]
    return engine.stats.kernels_compiled


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:-1], lambda data: data[:40] + b"?" + data[41:]],
    ids=["empty", "cut", "changed"],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    assert [doubled(tmp_path), doubled(tmp_path)] == [1, 0]
    for path in tmp_path.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [doubled(tmp_path), doubled(tmp_path)] == [1, 0]


def test_an_entry_under_another_name_is_a_miss(tmp_path):
    cache, other = DiskCache(tmp_path), cache_key("other")
    cache.write(KEY, b"code")
    (tmp_path / f"{KEY}.kernel").rename(tmp_path / f"{other}.kernel")
    assert cache.read(other) is None


def test_the_least_recently_used_entries_go_first(tmp_path, monkeypatch):
    monkeypatch.setenv("JITNN_CACHE_BYTES", "10000")
    (tmp_path / "notes.kernel").write_bytes(bytes(20000))
    cache, keys = DiskCache(tmp_path), [cache_key(str(number)) for number in range(30)]
    for number, key in enumerate(keys):
        cache.write(key, bytes(1000))
        os.utime(tmp_path / f"{key}.kernel", (number, number))
        assert cache.read(keys[0]) is not None
        assert sum(entry.size for entry in cache.entries()) <= 10000
    cache.write(KEY, bytes(10000))

    assert {entry.path.stem for entry in cache.entries()} == {keys[0], *keys[-8:]}
    assert (tmp_path / "notes.kernel").exists()


def test_a_new_engine_does_not_list_the_folder_again(tmp_path, monkeypatch):
    DiskCache(tmp_path).write(KEY, b"code")
    monkeypatch.delattr(DiskCache, "entries")
    DiskCache(tmp_path).write(KEY, b"other code")
    assert DiskCache(tmp_path).read(KEY) == b"other code"


def test_a_malformed_limit_is_named(monkeypatch):
    monkeypatch.setenv("JITNN_CACHE_BYTES", "plenty")
    with pytest.raises(jitnn.OptionError, match=r"JITNN_CACHE_BYTES.*plenty"):
        doubled(None)


def test_processes_share_a_folder_that_keeps_filling_up(tmp_path, monkeypatch):
    monkeypatch.setenv("JITNN_CACHE_BYTES", "400000")
    script = """
for turn in range(300):
    data = bytes([turn % 20]) * 50_000
    assert cache.cached(str(turn % 20), lambda: data) == data
"""
    assert [process.wait() for process in [start(script, tmp_path) for _ in range(3)]] == [0, 0, 0]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 400_000
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}


FILE_SIZE_LIMIT = """
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
cache.write(key, bytes(100_000))
"""


def test_a_kill_in_mid_write_loses_nothing_and_is_cleaned_up(tmp_path):
    DiskCache(tmp_path).write(KEY, b"earlier")
    fatal = "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"
    assert start(fatal + FILE_SIZE_LIMIT, tmp_path).wait() < 0
    (partial,) = tmp_path.glob("*.partial")

    another = "cache.write('0' * 64, b'code')"
    assert start(another, tmp_path).wait() == 0
    assert partial.exists(), "it might be another process's write in progress"
    os.utime(partial, (0, 0))
    assert start(another, tmp_path).wait() == 0

    assert not partial.exists()
    assert DiskCache(tmp_path).read(KEY) == b"earlier"


def test_a_write_that_runs_out_of_room_leaves_nothing(tmp_path):
    assert start(FILE_SIZE_LIMIT, tmp_path).wait() == 0
    assert list(tmp_path.iterdir()) == []


def test_a_read_only_folder_still_serves(tmp_path):
    DiskCache(tmp_path).write(KEY, b"code")
    tmp_path.chmod(0o555)
    script = """
os.chdir(cache.folder)
cache.folder = pathlib.Path()
if os.getuid() == 0:
    os.setuid(65534)  # Permissions do not bind root.
assert cache.read(key) == b"code"
assert cache.cached("new", lambda: b"built") == b"built"
"""
    assert start(script, tmp_path).wait() == 0
    assert len(list(tmp_path.iterdir())) == 1


def test_an_impossible_folder_only_costs_compiles(tmp_path):
    (tmp_path / "file").touch()
    assert [doubled(tmp_path / "file" / "cache") for _ in range(2)] == [1, 1]


def test_the_remembered_digest_of_the_code_follows_its_contents(tmp_path, monkeypatch):
    cache = DiskCache(tmp_path / "cache")

    def digest_in_a_new_process(package, text=None, imported_at=None):
        if text is not None:
            (tmp_path / package / "inner").mkdir(parents=True, exist_ok=True)
            (tmp_path / package / "inner" / "module.py").write_text(text)
            time.sleep(0.03)  # A file that is newer than that could still change unseen.
        monkeypatch.setattr(digests, "_CODE_DIGESTS", {})
        monkeypatch.setattr(digests, "IMPORTED_AT", imported_at or time.time_ns())
        return digests.code_digest(cache, str(tmp_path / package))

    first = digest_in_a_new_process("a", "x = 1")
    with monkeypatch.context() as patch:
        patch.setattr(digests, "open", None, raising=False)
        assert digest_in_a_new_process("a") == first
    assert digest_in_a_new_process("b", "x = 1") == first != digest_in_a_new_process("a", "x = 2")
    before_the_edit = time.time_ns() - 20_000_000
    assert digest_in_a_new_process("b", "x = 1", before_the_edit) != first
