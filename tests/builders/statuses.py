from contextlib import contextmanager

import pytest

import jitnn


@contextmanager
def refused(status, message=None):
    with pytest.raises(jitnn.JitnnError, match=message) as caught:
        yield
    assert caught.value.status == status
