import fcntl
import os

import numpy as np
import pytest

from bench.feeds import input_specs, random_feed
from bench.reference import reference_session, run_session


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Gives the folder of a model that `variants.export` names, as `bench.check` reads it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def folder_of(name):
        folder = root / "models" / name.replace(" ", "_")
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "expected_1.npz").exists():
                _build(name, folder)
        return folder

    return folder_of


def _build(name, folder):
    from tests.models.variants import export

    path = folder / "model.onnx"
    first, second = export(name, path)
    session = reference_session(path)
    for number, sizes in enumerate([first, second]):
        feed = random_feed(input_specs(path), sizes, padded=True)
        np.savez(folder / f"inputs_{number}.npz", **feed)
        np.savez(folder / f"expected_{number}.npz", **run_session(session, feed))
