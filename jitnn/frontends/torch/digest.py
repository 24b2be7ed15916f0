"""A digest of all that exporting a module can read, apart from the values of its weights.

That is the module's attributes, and the libraries' code that they lead to, with the globals and
class attributes that this code names. The user's own code may read anything, such as a file or the
time, so a module that reaches any has no digest.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import math
import os
import re
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from enum import Enum
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch

from jitnn.frontends.python.reach import Reach

_MODEL_LIBRARIES = ("transformers", "timm", "torchvision", "peft")
"""Their models compute from their arguments, attributes and globals alone."""
_TORCH_LAYERS = tuple(f"torch.nn.{x}" for x in ("modules", "functional", "utils", "parameter"))
_NAMESPACES = math, torch, torch.nn, torch.linalg, torch.fft, torch.special
"""Their members count, so that a patch shows."""
_PLUMBING = (
    *("transformers.utils.import_utils", "transformers.utils.logging", "transformers.utils.hub"),
    *("transformers.models.auto", "transformers.dynamic_module_utils"),
)
"""As in the rest of torch, its functions count by their own code, and not by what they call."""
_HELPERS = {"numpy", "huggingface_hub", "kernels", "packaging", "typing_extensions"}
_HELPERS |= sys.stdlib_module_names
_KNOWN = {"torch", "jitnn", *_MODEL_LIBRARIES, *_HELPERS}
_HOLDING_DATA = {"builtins", "collections", "decimal", "fractions", "functools", "numpy"}
_HOLDING_DATA |= {"operator", "packaging", "pathlib", "types"}
_WITHOUT_EFFECT = {"_abc", "_collections", "_thread", "dataclasses", "inspect", "logging", "typing"}
_WITHOUT_EFFECT |= {"typing_extensions"}
"""The packages of objects such as locks, loggers and annotations."""
_BOOKKEEPING = {
    *("__annotations__", "__slotnames__", "__doc__", "__dataclass_fields__", "__orig_bases__"),
    *("__builtins__", "__loader__", "__spec__", "__file__", "__path__", "__cached__"),
    *("___needs_generation_tag_patch", "_CAN_RECORD_REGISTRY"),
    *("_registered_model_output_types", "get_cached_parametrization"),
    *("_torchdynamo_wrapper_id", "_original_object_hash"),
}
"""It depends on what else the process has done, or only repeats what is described anyway."""
_HOOK_TABLES = [name for name in vars(torch.nn.Module()) if "_hooks" in name]
_CONSTRUCTORS = {"__init__", "__post_init__", "__init_subclass__", "__setstate__"}
_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis)}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
_CONTAINERS = (dict, list, tuple, set, frozenset)
_CACHED_FUNCTION = type(functools.cache(abs))
_MOST_ELEMENTS_READ = 1
"""Torch may know the contents of a parameter or a buffer of this size while it traces."""


class Digest(NamedTuple):
    text: str
    readable: list[int]
    """The places of the tensors whose values the export may depend on."""


class _OutOfReach(Exception):
    """The module may read something that no digest covers."""


def module_digest(module: Any, places: Mapping[int, int]) -> Digest | None:
    """`places` numbers its tensors, by their identities."""
    if any(layer.training for layer in module.modules()):
        return None  # Its code may draw Python's random numbers.
    description = _Description(places)
    try:
        description.add(module)
    except (_OutOfReach, RecursionError):
        return None
    text = "\n".join([*description.lines, *map(_version, sorted(description.packages))])
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return Digest(digest, sorted(description.readable))


def reaches_users_code(module: Any) -> bool:
    """As through a method or a function that has been patched into a library."""
    tensors = *module.parameters(), *module.buffers()
    return module_digest(module, {id(x): n for n, x in enumerate(tensors)}) is None


class _Description:
    """Has a line for each object, in which other objects stand as their numbers."""

    def __init__(self, places: Mapping[int, int]) -> None:
        self.lines: list[str] = []
        self.packages, self.readable = {"torch", "sympy"}, set[int]()
        self._places, self._is_users = places, functools.cache(Reach("").is_users)
        self._numbers: dict[int, tuple[str, Any]] = {}
        self._pending: deque[tuple[str, Any]] = deque()
        self._names: set[str] = set()
        """The attributes that the code so far may read."""
        self._unnamed: defaultdict[str, list[tuple[str, Any]]] = defaultdict(list)
        """By name, the other members of classes and Python modules, each with its owner."""
        self._built: set[type] = set()
        """The classes of objects that exist already, so that no export runs their constructors."""

    def add(self, module: Any) -> None:
        for root in (module, torch.Tensor, torch.nn.functional, *_NAMESPACES):
            self._of(root)
        self._name(("forward", "__call__"))
        while self._pending:
            label, x = self._pending.popleft()
            self.lines.append(f"{label} {self._line(label, x)}")
        self._refuse_distant_patches()

    def _of(self, x: Any) -> str:
        kind = type(x)
        if kind in _PLAIN:
            return repr(x)
        if kind is tuple:
            return f"({self._all(x)})"
        if kind.__module__ in ("builtins", "collections") and isinstance(x, _CONTAINERS) and not x:
            return kind.__name__
        if id(x) in self._places:
            self.readable.add(self._places[id(x)])
        return self._number(x)

    def _all(self, items: Iterable[Any]) -> str:
        return ", ".join(map(self._of, items))

    def _number(self, x: Any) -> str:
        if id(x) not in self._numbers:
            self._numbers[id(x)] = f"#{len(self._numbers)}", x
            self._pending.append(self._numbers[id(x)])
        return self._numbers[id(x)][0]

    def _fields(self, fields: Mapping[Any, Any]) -> str:
        kept = (item for item in fields.items() if item[0] not in _BOOKKEEPING)
        return ", ".join([f"{self._of(name)}: {self._of(x)}" for name, x in kept])

    def _name(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._names:
                self._names.add(name)
                for owner, x in self._unnamed.pop(name, ()):
                    self.lines.append(f"{owner}.{name} {self._of(x)}")

    def _package(self, module: Any) -> str:
        package = str(module).partition(".")[0]
        if package not in sys.stdlib_module_names and package != "jitnn":
            if package not in _KNOWN or self._is_users(package):
                raise _OutOfReach(module)
            self.packages.add(package)
        return package

    def _line(self, label: str, x: Any) -> str:
        kind = type(x)
        if kind is FunctionType:
            return self._function(x)
        if issubclass(kind, type):
            return self._class(label, x)
        if issubclass(kind, ModuleType):
            return self._python_module(label, x)
        if issubclass(kind, torch.Tensor):
            return self._tensor(x)
        if kind is BuiltinFunctionType:
            owner = None if isinstance(x.__self__, ModuleType) else x.__self__
            is_data = isinstance(owner, (*_CONTAINERS, torch.Tensor, *_PLAIN))
            return f"{x.__module__}.{x.__qualname__} {self._of(owner if is_data else type(owner))}"
        if issubclass(kind, Enum) and not self._is_users(kind.__module__):
            return f"{kind.__module__} {x!r}"
        if (parts := _parts_of(x)) is not None:
            return f"{kind.__name__} {self._all(parts)}"
        return f"{self._of(kind)} {self._instance(x)}"

    def _instance(self, x: Any) -> str:
        kind = type(x)
        package, own = self._package(kind.__module__), getattr(x, "__dict__", {})
        if isinstance(x, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
            return str(x)
        if package in _WITHOUT_EFFECT:
            return self._fields(own) if isinstance(x, threading.local) else ""
        self._built.update(kind.__mro__)
        if isinstance(x, torch.nn.Module):
            return self._layer(x)
        if isinstance(x, dict):
            factory = x.default_factory if isinstance(x, defaultdict) else None
            return f"{self._fields(dict(dict.items(x)))}; {self._of(factory)} {self._fields(own)}"
        if isinstance(x, _CONTAINERS):
            members = sorted(x, key=_sort_key) if isinstance(x, set | frozenset) else x
            return f"{self._all(members)}; {self._fields(own)}"
        if package in _HELPERS and package not in _HOLDING_DATA:
            raise _OutOfReach(kind)
        if (
            own
            and not any("__slots__" in vars(base) for base in kind.__mro__)
            and package not in _HELPERS
        ):
            return self._fields(own)
        try:
            recipe = x.__reduce_ex__(4)
        except Exception:  # Libraries refuse with errors of all kinds.
            raise _OutOfReach(kind) from None
        if isinstance(recipe, str):
            return recipe
        return self._all([*recipe[:3], *(tuple(items or ()) for items in recipe[3:5])])

    def _layer(self, layer: Any) -> str:
        if not _is_followed(type(layer).__module__):
            raise _OutOfReach(type(layer))
        own = dict(vars(layer))
        weights = [
            f"{name}: {self._number(x) if torch.is_tensor(x) else self._of(x)}"
            for table in ("_parameters", "_buffers")
            for name, x in (*own.pop(table).items(), (table, None))
        ]
        # Torch numbers the hooks of the whole process, so only their order may count.
        order: dict[int, int] = {}
        for table in filter(own.get, _HOOK_TABLES):
            own[table] = tuple((order.setdefault(n, len(order)), x) for n, x in own[table].items())
        return f"{weights} {self._fields(own)}"

    def _tensor(self, x: Any) -> str:
        if id(x) not in self._places:
            raise _OutOfReach(type(x))
        place = self._places[id(x)]
        if x.numel() <= _MOST_ELEMENTS_READ:
            self.readable.add(place)
        facts = type(x).__name__, place, x.dtype, x.shape, x.stride(), x.device, x.requires_grad
        return f"{facts} {self._fields(vars(x))}"

    def _function(self, function: FunctionType) -> str:
        home = function.__globals__.get("__name__")
        if home != f"namedtuple_{function.__qualname__.partition('.')[0]}":
            self._package(home)
        code = _read(function.__code__)
        named = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        cells = [_contents(cell) for name, cell in named if name not in _BOOKKEEPING]
        held = function.__defaults__, function.__kwdefaults__, vars(function)
        text = f"{home} {code.digest} {self._all(cells)} {self._all(held)}"
        if not _is_followed(home):
            return text
        self._name(code.attributes)
        namespace = function.__globals__
        read = (name for name in code.names if name in namespace and name not in _BOOKKEEPING)
        return f"{text} {[f'{name}: {self._global(namespace, name)}' for name in read]}"

    def _global(self, namespace: Mapping[str, Any], name: str) -> str:
        """What a model's library imports from another counts by its name and its version."""
        is_module = isinstance(x := namespace[name], ModuleType)
        if is_module or type(x) is FunctionType or isinstance(x, type):
            home = vars(x).get("__name__") if is_module else _home_of(x)
            package = str(home).partition(".")[0]
            if not (package in _KNOWN or self._is_users(package)):
                if not re.search(
                    rf"(from|import) {package}\b", Path(namespace["__file__"]).read_text("utf-8")
                ):
                    raise _OutOfReach(home)  # It is a patch.
                self.packages.add(package)
                return f"{home} {x.__name__}"
        return self._of(x)

    def _class(self, label: str, kind: type) -> str:
        self._package(kind.__module__)
        name = f"{kind.__module__}.{kind.__qualname__}"
        if not (_is_followed(kind.__module__) or kind is torch.Tensor) or issubclass(kind, Enum):
            return name
        if issubclass(kind, torch.nn.Module) and kind.__module__.startswith("torch."):
            self._built.add(kind)
        if kind in self._built:
            self._built.update(kind.__mro__)
        skipped = _BOOKKEEPING | _CONSTRUCTORS if kind in self._built else _BOOKKEEPING
        members = {name: x for name, x in vars(kind).items() if name not in skipped}
        for x in members.values():
            self._refuse_users(x)
        # Code may work out the name of a setting, and Python calls special methods by itself.
        always = {n for n, x in members.items() if type(x) in _PLAIN or n.startswith("__")}
        return f"{name} {self._all(kind.__bases__)} {self._members(label, members, always)}"

    def _python_module(self, label: str, module: ModuleType) -> str:
        namespace = vars(module)
        self._package(name := namespace.get("__name__"))
        if not (_is_followed(name) or module in _NAMESPACES):
            return str(name)
        # Which of its submodules a package has depends on what else has been imported.
        members = {
            own: x
            for own, x in namespace.items()
            if own not in _BOOKKEEPING and not issubclass(type(x), ModuleType)
        }
        return f"{name} {self._members(label, members, set())}"

    def _members(self, owner: str, members: Mapping[str, Any], always: set[str]) -> str:
        named = {}
        for name, x in members.items():
            if name in self._names or name in always:
                named[name] = x
            else:
                self._unnamed[name].append((owner, x))
        return self._fields(dict(sorted(named.items())))

    def _refuse_distant_patches(self) -> None:
        """In modules that a function imports as it runs, and that only versions stand for."""
        for name, module in sys.modules.copy().items():
            if _is_followed(name) and name.partition(".")[0] in self.packages:
                namespace = getattr(module, "__dict__", {})
                for named in self._names.intersection(namespace):
                    self._refuse_users(namespace[named])

    def _refuse_users(self, x: Any) -> None:
        for part in _parts_of(x) or [x]:
            if callable(part) and not isinstance(part, BuiltinFunctionType):
                homes = _home_of(part), getattr(part, "__module__", None) or "builtins"
                if any(
                    (self._is_users(x) and not str(x).startswith("namedtuple_"))
                    or x == "unittest.mock"
                    for x in homes
                ):
                    raise _OutOfReach(part)


def _home_of(x: Any) -> Any:
    """Where it was written, whatever a decorator has made it claim."""
    if type(x) is FunctionType:
        return x.__globals__.get("__name__")
    return (x if isinstance(x, type) else type(x)).__module__


def _is_followed(module: Any) -> bool:
    name = f"{module}."
    is_models = name.partition(".")[0] in _MODEL_LIBRARIES and not name.startswith(_PLUMBING)
    return is_models or name.startswith(_TORCH_LAYERS)


def _parts_of(x: Any) -> list[Any] | None:
    """For the built-in holders of functions and data that `pickle` refuses, or stores by name."""
    kind = type(x)
    if kind in (classmethod, staticmethod, _CACHED_FUNCTION):
        return [x.__wrapped__]
    if kind is MethodType:
        return [x.__func__, x.__self__]
    if kind is property:
        return [x.fget, x.fset]
    if kind is functools.cached_property:
        return [x.func]
    if kind is weakref.ref:
        return [x()]
    if kind is re.Pattern:
        return [x.pattern, x.flags]
    if kind is ContextVar:
        return [x.get(None)]
    if kind is MappingProxyType:
        return [dict(x)]
    if kind.__module__ in ("builtins", "collections") and hasattr(kind, "__get__"):
        return [repr(x)]  # A native method or field.
    return [] if kind is object or kind.__name__ == "PyCapsule" else None


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return Ellipsis


def _sort_key(x: Any) -> str:
    return str(getattr(x, "__qualname__", None) or repr(x))


class _Code(NamedTuple):
    digest: str
    names: tuple[str, ...]
    attributes: tuple[str, ...]
    """Those and its strings, which it may give to `getattr`."""


@functools.lru_cache(4096)
def _read(code: CodeType) -> _Code:
    names, strings, constants = [*code.co_names], list[str](), []
    pending = [*code.co_consts]
    for x in pending:
        if type(x) is CodeType:
            constants.append((inner := _read(x)).digest)
            names += inner.names
            strings += inner.attributes
        elif type(x) in (tuple, frozenset):
            constants.append(f"{type(x)} of {len(x)}")
            pending += x if type(x) is tuple else sorted(x, key=repr)
        else:
            constants.append(repr(x))
            strings += [x] if type(x) is str and x.isidentifier() else []
    signature = code.co_varnames, code.co_freevars, code.co_argcount, code.co_kwonlyargcount
    text = repr((code.co_qualname, code.co_flags, signature, code.co_names, constants))
    digest = hashlib.sha256(text.encode() + code.co_code + code.co_exceptiontable).hexdigest()
    return _Code(digest, tuple(dict.fromkeys(names)), tuple(dict.fromkeys(names + strings)))


def _version(package: str) -> str:
    """Builds from a repository share a version number, and reproducible images a file's time."""
    spec = importlib.util.find_spec(package)
    # Only an export imports sympy.
    number = package != "sympy" and vars(sys.modules.get(package, math)).get("__version__")
    return f"{package} {number} {spec and spec.origin and os.stat(spec.origin).st_mtime_ns}"
