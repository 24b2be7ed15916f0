"""What has been read from a file stays as it was, whether it was mapped or copied."""

import fcntl
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from jitnn.support import file_image
from jitnn.support.file_image import FileImage, end_mappings

SIZE = (37 << 20) + 1234
PARTS = [(0, 1), (4097, 3 << 20), ((32 << 20) - 5, 11), (SIZE - 70_001, 70_001)]
DATA = np.random.default_rng(0).integers(1, 256, SIZE, np.uint8)


@pytest.fixture
def path(tmp_path):
    DATA.tofile(path := tmp_path / "weights")
    return path


@pytest.fixture
def image(path):
    with path.open("rb") as file:
        yield FileImage(file, SIZE)
        end_mappings()


@pytest.fixture
def _stays_mapped(path, monkeypatch):
    monkeypatch.setattr(file_image, "_DELAY_SECONDS", 3600)
    with path.open("rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            pytest.skip("the file system has no leases")


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


def read(image):
    return [image.read(start, size) for start, size in PARTS]


def are_intact(parts):
    return all(
        np.array_equal(x, DATA[at : at + n]) for x, (at, n) in zip(parts, PARTS, strict=True)
    )


@pytest.mark.usefixtures("_stays_mapped")
def test_copies_take_the_place_of_the_mapping_while_it_is_read(path, image):
    parts, copier = read(image), threading.Thread(target=end_mappings)
    assert is_mapped(path)

    copier.start()
    while copier.is_alive():
        assert are_intact(parts)

    assert not is_mapped(path) and are_intact(parts)
    np.testing.assert_array_equal(image.read(9 << 20, 5000), DATA[9 << 20 :][:5000])


@pytest.mark.parametrize("code", ["open(path, 'wb')", "open(path, 'r+b').write(bytes(5000))"])
def test_another_process_cannot_change_what_was_read(path, image, code):
    parts = read(image)

    subprocess.run([sys.executable, "-c", f"path = {str(path)!r}; {code}"], check=True)

    assert not is_mapped(path) and are_intact(parts)
    assert path.read_bytes()[:1] != DATA[:1].tobytes()


@pytest.mark.usefixtures("_stays_mapped")
def test_parts_can_be_read_after_the_copying_has_run_out_of_memory(path, image, monkeypatch):
    first, replace = image.read(5, 5), file_image._replace_by_copy

    def once(*piece):
        monkeypatch.setattr(file_image, "_replace_by_copy", Mock(side_effect=OSError))
        replace(*piece)

    monkeypatch.setattr(file_image, "_replace_by_copy", once)
    end_mappings()
    parts = read(image)
    assert is_mapped(path) and are_intact(parts)

    monkeypatch.setattr(file_image, "_replace_by_copy", replace)
    end_mappings()
    assert not is_mapped(path) and are_intact(parts) and np.array_equal(first, DATA[5:10])


def test_a_file_that_is_open_for_writing_is_copied_at_once(path, image):
    with path.open("r+b") as writer:
        parts = read(image)
        writer.truncate(0)
        assert are_intact(parts)


def test_a_short_file_is_an_error(path, image):
    os.truncate(path, SIZE - 1)
    with pytest.raises(OSError, match="too short"):
        read(image)


@pytest.mark.usefixtures("_stays_mapped")
def test_a_deleted_file_is_mapped_again_once_its_parts_are_gone(path, image):
    path.unlink()
    for _ in range(2):
        parts = read(image)
        assert is_mapped(path) and are_intact(parts)
        del parts
        assert not is_mapped(path)


@pytest.mark.usefixtures("_stays_mapped")
def test_the_end_of_one_mapping_leaves_the_next_alone(path, image, monkeypatch):
    threads = []
    monkeypatch.setattr(threading.Thread, "start", lambda thread: threads.append(thread))
    read(image)
    parts = read(image)

    threads[0].run()  # As late as it may be scheduled.

    assert is_mapped(path) and are_intact(parts)


@pytest.mark.usefixtures("_stays_mapped")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_inherits_copies(path, image):
    parts = read(image)
    if (child := os.fork()) == 0:
        os._exit(int(is_mapped(path) or not are_intact(parts)))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.usefixtures("_stays_mapped")
def test_the_lease_and_its_thread_end_with_the_last_part(path, image):
    before = set(threading.enumerate())
    part = image.read(0, 100)
    (thread,) = set(threading.enumerate()) - before

    del part
    thread.join(60)

    assert not thread.is_alive()
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))  # A lease would refuse this.
