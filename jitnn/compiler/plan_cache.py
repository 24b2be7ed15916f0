"""Keeps an engine's plans in the disk cache, so that another process need not build them."""

from __future__ import annotations

import atexit
import pickle
import threading
from collections.abc import Hashable
from contextlib import suppress

from jitnn.compiler import plan_format
from jitnn.frontends.base import Provenance
from jitnn.ir.calls import Call, Signature
from jitnn.ir.locks import Lock
from jitnn.ir.plan import Choice, Prepare, Role, Stage
from jitnn.ir.sizes import Guard, SizeValues
from jitnn.support.cache import DiskCache, cache_key

_MOST_FIRST_STAGES = 64
_DELAY_SECONDS = 1
"""Storing waits this long, so that it slows no first call, and takes a burst of stages at once."""


class DerivedProvenance(Provenance):
    """Of a model that wraps another, in the way that `derivation` spells out."""

    def __init__(self, inner: Provenance, derivation: str) -> None:
        self._inner, self._derivation = inner, derivation
        super().__init__(self._extended(inner.identity))

    def _extended(self, identity: str | None) -> str | None:
        return identity and f"{self._derivation} of {identity}"

    def store(self) -> str | None:
        self.identity = self._extended(self._inner.store())
        return self.identity


class PlanCache:
    def __init__(self, cache: DiskCache, provenance: Provenance, settings: str) -> None:
        """`settings` spells out all that decides the plans, besides the model."""
        self._cache, self._provenance, self._settings = cache, provenance, settings
        self._pending: dict[Stage, tuple[Signature, Choice]] = {}
        self._validated: set[Signature] = set()
        self._sound_weights: set[Hashable] = set()
        self._timer: threading.Timer | None = None
        self._writing = Lock()

    def _key(self, what: str, signature: Signature) -> str:
        return cache_key(f"{what} {signature} {self._settings} of {self._provenance.identity}")

    def _read(self, what: str, signature: Signature) -> bytes | None:
        is_known = self._provenance.identity is not None
        return self._cache.read(self._key(what, signature)) if is_known else None

    def _index(self, signature: Signature) -> list[list[Guard]]:
        """The guards of each first stage that is stored."""
        stored = self._read("index", signature)
        return [] if stored is None else list(pickle.loads(stored))

    def restore(self, call: Call, entry: Choice, prepare: Prepare) -> Stage | None:
        """Adds a stored first stage that serves the call to `entry`, with all that follows it."""
        size_of = SizeValues(call.symbols)
        guards = next(filter(size_of.satisfy, self._index(call.signature)), None)
        if guards is None or (data := self._read(f"plan {guards}", call.signature)) is None:
            return None
        try:
            first = plan_format.load(data, entry, self._cache)
            for stage in Choice(0, stages=[first]).reachable():
                prepare(stage, stage is first)
                for slot in stage.slots[Role.WEIGHT]:
                    if slot.key not in self._sound_weights:
                        plan_format.verify(slot)
                        self._sound_weights.add(slot.key)
        except plan_format.DamagedEntry:
            return None
        entry.stages.append(first)
        return first

    def is_validated(self, call: Call) -> bool:
        return self._read("validated", call.signature) is not None

    def note_validated(self, call: Call) -> None:
        """It is stored along with the first plan."""
        self._validated.add(call.signature)

    def store_soon(self, call: Call, entry: Choice, first: Stage) -> None:
        self._pending[first] = call.signature, entry
        if self._timer is None:
            self._timer = timer = threading.Timer(_DELAY_SECONDS, self.store)
            timer.daemon = True
            atexit.register(self.store)
            with suppress(RuntimeError):  # No thread starts while the interpreter shuts down.
                timer.start()

    def store(self) -> None:
        """Writes what is pending. As with kernels, a failure only costs a later process time."""
        with self._writing:
            timer, self._timer = self._timer, None
            if timer is not None:
                timer.cancel()
            while self._pending:
                first, (signature, entry) = self._pending.popitem()
                # A plan that grows meanwhile gives a RuntimeError.
                with suppress(OSError, MemoryError, RuntimeError, plan_format.DamagedEntry):
                    self._write(signature, entry, first)
            if self._timer is None:
                atexit.unregister(self.store)

    def _write(self, signature: Signature, entry: Choice, first: Stage) -> None:
        index = self._index(signature)
        if first.guards not in index and len(index) >= _MOST_FIRST_STAGES:
            return
        if (identity := self._provenance.store()) is None:
            return
        data = plan_format.dump(first, entry, self._cache, f"{self._settings} {identity}")
        self._cache.write(self._key(f"plan {first.guards}", signature), data)
        if first.guards not in (index := self._index(signature)):
            self._cache.write(self._key("index", signature), pickle.dumps([*index, first.guards]))
        while self._validated:
            self._cache.write(self._key("validated", self._validated.pop()), b"")
