"""The base of index and scalar expressions: immutable, and interned so that equal means `is`."""

from __future__ import annotations

import dataclasses
import hashlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, TypeVar, dataclass_transform

from jitnn.ir.locks import Lock

T = TypeVar("T")

_INTERNED: weakref.WeakValueDictionary[tuple[Any, ...], Term] = weakref.WeakValueDictionary()
_INTERNING = Lock()


class _Interning(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        term = _INTERNED.get(key)
        if term is None:
            fresh = super().__call__(*fields)
            fresh._describe(fields)
            with _INTERNING:
                term = _INTERNED.setdefault(key, fresh)
        return term


class Term(metaclass=_Interning):
    """Subclasses are marked with `term_class`, and built with positional arguments."""

    __match_args__: ClassVar[tuple[str, ...]] = ()
    fields: tuple[Any, ...]
    children: tuple[Term, ...]
    free: frozenset[Any]
    """The loop variables that the value depends on."""

    def __init__(self, *fields: Any) -> None:
        for name, field in zip(self.__match_args__, fields, strict=True):
            setattr(self, name, field)
        self.__post_init__()

    def __post_init__(self) -> None:
        pass

    def __repr__(self) -> str:
        named = (f"{name}={getattr(self, name)!r}" for name in self.__match_args__)
        return f"{type(self).__qualname__}({', '.join(named)})"

    def _describe(self, fields: tuple[Any, ...]) -> None:
        self.fields = fields
        self.children = tuple(terms_in(fields))
        self.free = self._free_variables()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields

    def _free_variables(self) -> frozenset[Any]:
        return frozenset().union(*[child.free for child in self.children])

    def rebuilt(self, *fields: Any) -> Any:
        """The same kind of term over other fields, simplified."""
        return type(self)(*fields)

    @cached_property
    def digest(self) -> str:
        """A hash of the structure, equal in every process."""
        fields = map_terms(self.fields, lambda child: child.digest)
        return hashlib.sha1(repr((type(self).__name__, fields)).encode()).hexdigest()


@dataclass_transform(eq_default=False)
def term_class(kind: type[T]) -> type[T]:
    """A dataclass with `Term`'s own methods, since generating them slows every process's start."""
    return dataclasses.dataclass(init=False, repr=False, eq=False)(kind)


def terms_in(fields: Iterable[Any]) -> Iterator[Term]:
    """The terms directly inside nested tuples."""
    for field in fields:
        if isinstance(field, Term):
            yield field
        elif isinstance(field, tuple):
            yield from terms_in(field)


def map_terms(field: Any, change: Callable[[Term], Any]) -> Any:
    if isinstance(field, Term):
        return change(field)
    if isinstance(field, tuple):
        return tuple([map_terms(item, change) for item in field])
    return field


def post_order(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """Each node of an acyclic graph once, after its children. Depth is no limit."""
    order: list[T] = []
    seen: set[T] = set()
    stack: list[tuple[T | None, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        parent, pending = stack[-1]
        for node in pending:
            if node not in seen:
                seen.add(node)
                stack.append((node, iter(children(node))))
                break
        else:
            stack.pop()
            if parent is not None:
                order.append(parent)
    return order


def walk(roots: Iterable[Any], enter: Callable[[Term], bool] = lambda _: True) -> list[Term]:
    """Each term under `roots` once, operands first. Those that fail `enter` count as leaves."""
    return post_order(terms_in(roots), lambda term: term.children if enter(term) else ())


def substitute(root: T, replacements: Mapping[Any, Any], *, bound: bool = False) -> T:
    """`root` (a term, an int or nested tuples of them) with terms replaced, then simplified.

    A reduction that binds a replaced variable must itself be replaced, or depend on none of them.
    With `bound`, reductions change their own variables too.
    """
    variables = frozenset(term for term in replacements if term in term.free)
    only_variables = not bound and len(variables) == len(replacements)

    def may_change(term: Term) -> bool:
        if term in replacements:
            return False
        return not (only_variables and variables.isdisjoint(term.free))

    changed = dict(replacements)
    for term in walk([root], may_change):
        if may_change(term) and any(child in changed for child in term.children):
            changed[term] = term.rebuilt(*map_terms(term.fields, lambda t: changed.get(t, t)))
    result: T = map_terms(root, lambda term: changed.get(term, term))
    return result
