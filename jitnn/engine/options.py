"""The options of `jitnn.compile`, validated."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jitnn.ir.errors import OptionError
from jitnn.ir.target import gpu_target
from jitnn.passes.settings import OPTIONAL_PASSES
from jitnn.support.cache import default_folder

PRECISIONS = (None, "tf32", "float16", "bfloat16")
WEIGHTS = (None, "int8", "int4")


class SavedFeatures(tuple[str, ...]):
    """The `gpu_features` of a saved engine: each is used unless the card lacks it or failed it."""


def _are_names(given: object) -> bool:
    return isinstance(given, list | tuple | set | frozenset) and all(type(x) is str for x in given)


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    precision: str | None = None
    fuse: bool = True
    target: str | None = None
    emitter: str = "cuda"
    shapes: Mapping[str, Any] | None = None
    threads: int | None = None
    memory_limit: int | None = None
    loop_timeout: float | None = 60
    keep_wide: Collection[str] = ()
    gpu_features: Collection[str] | None = None
    """Left out, all that the target has and that passed the self-test on this card."""
    cache: str | os.PathLike[str] | bool | None = None
    preprocess: Any = None
    autotune: bool | float = False
    tuning: str | os.PathLike[str] | None = None
    weights: str | None = None
    without: Collection[str] = ()
    split_at: Collection[str] = ()

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any]) -> Options:
        names = [field.name for field in dataclasses.fields(cls)]
        for name in given.keys() - names:
            raise OptionError(f"there is no option {name!r}; the options are {', '.join(names)}")
        return cls(**given)

    def __post_init__(self) -> None:
        devices = r"auto|cpu|emulator|cuda(:\d+)?"
        self._require(
            "device",
            isinstance(self.device, str) and bool(re.fullmatch(devices, self.device)),
            "'auto', 'cuda', 'cuda:N', 'cpu' or 'emulator'",
        )
        self._require("precision", self.precision in PRECISIONS, f"one of {PRECISIONS}")
        self._require("weights", self.weights in WEIGHTS, f"one of {WEIGHTS}")
        self._require("fuse", isinstance(self.fuse, bool), "True or False")
        self._require("emitter", self.emitter in ("cuda", "numba"), "'cuda' or 'numba'")
        self._require("shapes", isinstance(self.shapes, Mapping | None), "a dict")
        for name in ("threads", "memory_limit"):
            count = getattr(self, name)
            positive = type(count) is int and count >= 1
            self._require(name, count is None or positive, "a positive integer")
        for name in ("keep_wide", "without", "split_at"):
            self._require(name, _are_names(getattr(self, name)), "a list of names")
        passes = f"a list of passes from {', '.join(OPTIONAL_PASSES)}"
        self._require("without", set(self.without) <= OPTIONAL_PASSES.keys(), passes)
        features = self.gpu_features
        self._require("gpu_features", features is None or _are_names(features), "a list of names")
        is_time = isinstance(self.loop_timeout, int | float) and self.loop_timeout >= 0
        self._require("loop_timeout", self.loop_timeout is None or is_time, "seconds, or None")
        is_folder = isinstance(self.cache, str | os.PathLike | bool | None)
        self._require("cache", is_folder, "a folder or False")
        is_budget = isinstance(self.autotune, int | float) and 0 <= self.autotune < 1e9
        self._require("autotune", is_budget, "True, False or a number of seconds")
        is_path = isinstance(self.tuning, str | os.PathLike) and "\0" not in str(self.tuning)
        self._require("tuning", self.tuning is None or is_path, "the path of a file")
        if self.target is not None:
            gpu_target(str(self.target))
            self._require("target", self.device != "cpu", "left out for device 'cpu'")
        # An engine reads these for as long as it lives, and the caller may change its own.
        for name in ("keep_wide", "gpu_features"):
            object.__setattr__(self, name, copy.copy(getattr(self, name)))
        if isinstance(self.cache, str | os.PathLike):
            object.__setattr__(self, "cache", str(Path(self.cache).expanduser().absolute()))
        for name in ("without", "split_at"):
            object.__setattr__(self, name, tuple(sorted(set(getattr(self, name)))))
        object.__setattr__(self, "shapes", self.shapes and copy.deepcopy(dict(self.shapes)))

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise OptionError(f"option {name} must be {rule}, not {getattr(self, name)!r}")

    @property
    def cache_folder(self) -> Path | None:
        if self.cache is None or isinstance(self.cache, bool):
            return None if self.cache is False else default_folder()
        return Path(self.cache)
