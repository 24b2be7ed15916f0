"""Integer expressions, for tensor sizes and for indices alike.

An expression is a polynomial over atoms, in one canonical form. A remainder is stored as
`x - d * (x // d)`, so that splitting an index and joining it again cancels by plain arithmetic;
`with_remainders` brings `%` back for printing and for range analysis.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any, cast

import numpy as np

from jitnn.ir.terms import Term, substitute, term_class, walk

Monomial = tuple["Atom", ...]
Polynomial = dict[Monomial, int]
_CACHED = 1 << 14


class Expr(Term):
    """`==` compares structure. Orderings and conversions ask `jitnn.ir.sizes`, and so guard."""

    polynomial: Polynomial

    def __le__(self, other: Index) -> bool:
        return bool(_sizes().at_most(self, other)) if isinstance(other, Index) else NotImplemented

    def __lt__(self, other: Index) -> bool:
        return bool(_sizes().less(self, other)) if isinstance(other, Index) else NotImplemented

    def __ge__(self, other: Index) -> bool:
        return bool(_sizes().at_most(other, self)) if isinstance(other, Index) else NotImplemented

    def __gt__(self, other: Index) -> bool:
        return bool(_sizes().less(other, self)) if isinstance(other, Index) else NotImplemented

    def __index__(self) -> int:
        return int(_sizes().fixed(self))

    def __truediv__(self, divisor: Any) -> Any:
        return int(self) / divisor if isinstance(divisor, Expr | Real) else NotImplemented

    def __rtruediv__(self, dividend: Any) -> Any:
        return dividend / int(self)

    def __pow__(self, exponent: Any) -> Any:
        return int(self) ** exponent if isinstance(exponent, Real) else NotImplemented

    def __add__(self, other: Index) -> Index:
        if isinstance(other, Index | np.integer):
            return _add(self, other if isinstance(other, Expr) else int(other))
        return int(self) + other if isinstance(other, float | np.floating) else NotImplemented

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, Index | np.integer):
            return _multiply(self, other if isinstance(other, Expr) else int(other))
        return int(self) * other if isinstance(other, float | np.floating) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, divisor: Index) -> Index:
        return _divide(self, divisor)

    def __rfloordiv__(self, dividend: Index) -> Index:
        return _divide(dividend, self)

    def __mod__(self, divisor: Index) -> Index:
        return self - divisor * (self // divisor)

    def __rmod__(self, dividend: Index) -> Index:
        return dividend - self * (dividend // self)


def _sizes() -> Any:
    """That module builds on this one."""
    return importlib.import_module("jitnn.ir.sizes")


Index = int | Expr
Size = Index
"""An index expression with no loop variables."""


class Atom(Expr):
    @cached_property
    def polynomial(self) -> Polynomial:  # type: ignore[override]
        return {(self,): 1}

    @cached_property
    def rank(self) -> str:
        """Orders atoms, the same way in every process."""
        return repr(self)


@term_class
class Symbol(Atom):
    """A dynamic size of an input. It is at least 1: empty inputs get static plans."""

    number: int

    def __repr__(self) -> str:
        return f"s{self.number}"


@term_class
class Extent(Atom):
    """A compound size known to be at least 1, kept opaque so that strides stay monomials."""

    size: Expr

    def __repr__(self) -> str:
        return f"({self.size})"

    def rebuilt(self, *fields: Any) -> Index:
        return Extent(*fields) if isinstance(fields[0], Expr) else cast(int, fields[0])


@term_class
class Var(Atom):
    """A loop variable in [0, extent)."""

    name: str
    extent: Size

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def rank(self) -> str:
        return f"{self.name}<{self.extent}"

    def _free_variables(self) -> frozenset[Any]:
        return frozenset({self})


@term_class
class Lookup(Atom):
    """An index in [0, extent) that an int64 scalar computes, such as a gathered position."""

    scalar: Any
    extent: Size

    def __repr__(self) -> str:
        return f"lookup_{self.digest[:12]}"


@term_class
class FloorDiv(Atom):
    """Rounds down, by a positive divisor. Truncation is the same if `never_negative(dividend)`."""

    dividend: Index
    divisor: Size

    def __repr__(self) -> str:
        return f"({_operand(self.dividend)} // {_operand(self.divisor)})"

    def rebuilt(self, *fields: Index) -> Index:
        return fields[0] // fields[1]


@term_class
class Mod(Atom):
    """In [0, divisor), whatever the dividend's sign. Only `with_remainders` makes these."""

    dividend: Index
    divisor: Size

    def __repr__(self) -> str:
        return f"({_operand(self.dividend)} % {_operand(self.divisor)})"

    def rebuilt(self, *fields: Index) -> Index:
        return fields[0] % fields[1]


@term_class
class Sum(Expr):
    """Coefficients by monomial; the constant's monomial is empty, and comes last."""

    items: tuple[tuple[Monomial, int], ...]

    @cached_property
    def polynomial(self) -> Polynomial:  # type: ignore[override]
        return dict(self.items)

    def __repr__(self) -> str:
        products = (
            "*".join(map(str, atoms if factor == 1 and atoms else (factor, *atoms)))
            for atoms, factor in self.items
        )
        return " + ".join(products).replace("+ -", "- ")

    def rebuilt(self, *fields: Any) -> Index:
        return sum(math.prod(atoms, start=factor) for atoms, factor in fields[0])


def _operand(x: Index) -> str:
    return f"({x})" if isinstance(x, Sum) else str(x)


# Arithmetic


def polynomial(x: Index) -> Polynomial:
    if isinstance(x, Expr):
        return x.polynomial
    return {(): x} if x else {}


def _canonical(terms: Polynomial) -> Index:
    items = [item for item in terms.items() if item[1]]
    if not items:
        return 0
    if len(items) == 1:
        atoms, factor = items[0]
        if not atoms:
            return factor
        if factor == 1 and len(atoms) == 1:
            return atoms[0]
    items.sort(key=lambda item: (not item[0], [atom.rank for atom in item[0]]))
    return Sum(tuple(items))


@lru_cache(_CACHED)
def _add(a: Expr, b: Index) -> Index:
    terms = dict(a.polynomial)
    for atoms, factor in polynomial(b).items():
        terms[atoms] = terms.get(atoms, 0) + factor
    return _canonical(terms)


@lru_cache(_CACHED)
def _multiply(a: Expr, b: Index) -> Index:
    terms: Polynomial = {}
    for left, left_factor in a.polynomial.items():
        for right, right_factor in polynomial(b).items():
            atoms = tuple(sorted(left + right, key=lambda atom: atom.rank))
            terms[atoms] = terms.get(atoms, 0) + left_factor * right_factor
    return _canonical(terms)


def _without(atoms: Monomial, removed: Monomial) -> Monomial | None:
    remaining = list(atoms)
    for atom in removed:
        if atom not in remaining:
            return None
        remaining.remove(atom)
    return tuple(remaining)


def _split_multiples(x: Index, divisor: Index) -> tuple[Index, Index]:
    """`(q, r)` with `x == q * divisor + r`, where q takes the terms that divide exactly."""
    if len(polynomial(divisor)) != 1:
        return (1, 0) if x == divisor else (0, x)
    ((divisor_atoms, divisor_factor),) = polynomial(divisor).items()
    quotient: Polynomial = {}
    rest: Polynomial = {}
    for atoms, factor in polynomial(x).items():
        remaining = _without(atoms, divisor_atoms)
        if remaining is not None and factor % divisor_factor == 0:
            quotient[remaining] = factor // divisor_factor
        else:
            rest[atoms] = factor
    return _canonical(quotient), _canonical(rest)


def exact_quotient(x: Index, divisor: Size) -> Index | None:
    """`x / divisor` if the form of x shows it to be a multiple."""
    quotient, rest = _split_multiples(x, divisor)
    return quotient if rest == 0 else None


def _common_factors(x: Index, divisor: Size) -> list[Size]:
    """The proper factors that the divisor shares with single terms of x."""
    if len(polynomial(divisor)) != 1:
        return []
    ((divisor_atoms, divisor_factor),) = polynomial(divisor).items()
    factors: dict[Size, None] = {}
    for atoms, factor in polynomial(x).items():
        shared = [a for i, a in enumerate(atoms) if atoms[:i].count(a) < divisor_atoms.count(a)]
        factors[_canonical({tuple(shared): math.gcd(factor, divisor_factor)})] = None
    return [factor for factor in factors if factor not in (1, divisor)]


def _atoms(x: Index) -> set[Atom]:
    return {atom for atoms in polynomial(x) for atom in atoms}


@lru_cache(_CACHED)
def _divide(x: Index, divisor: Size) -> Index:
    if isinstance(x, int) and isinstance(divisor, int):
        return x // divisor
    assert not isinstance(divisor, int) or divisor > 0, f"{x} divided by {divisor}"
    quotient, rest = _split_multiples(x, divisor)
    if quotient != 0:
        return quotient + rest // divisor
    if never_negative(x) and never_negative(divisor - 1 - x):
        return 0
    if never_negative(-1 - x) and never_negative(x + divisor):
        return -1
    if isinstance(x, FloorDiv):
        return x.dividend // (x.divisor * divisor)
    for factor in _common_factors(x, divisor):
        partly = x // factor
        if _atoms(partly) <= _atoms(x):
            return partly // (divisor // factor)
    return FloorDiv(x, divisor)


def ceil_div(x: Index, divisor: Size) -> Index:
    return (x + divisor - 1) // divisor


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


@lru_cache(_CACHED)
def expanded(x: Index) -> Index:
    """x with each `Extent` opened, which is the form to compare sizes in."""
    extents = [term for term in walk([x], lambda t: not isinstance(t, Var)) if type(term) is Extent]
    return substitute(x, {extent: expanded(extent.size) for extent in extents}) if extents else x


# Ranges


def _fold_one_remainder(x: Index) -> Index | None:
    """Rewrite one `q*y - q*d*(y // d)` in x as `q * (y % d)`."""
    terms = polynomial(x)
    quotients = [atom for atoms in terms for atom in atoms if isinstance(atom, FloorDiv)]
    for quotient in quotients:
        if not any(quotient in atoms and factor < 0 for atoms, factor in terms.items()):
            continue
        # x // 64 is also (x // 8) // 8, and then stands for a remainder of x // 8.
        readings: list[tuple[Index, Index | None]] = [
            (finer, exact_quotient(quotient.divisor, finer.divisor))
            for finer in quotients
            if finer.dividend == quotient.dividend and finer is not quotient
        ]
        for dividend, divisor in [*readings, (quotient.dividend, quotient.divisor)]:
            if divisor is None or not isinstance(dividend, Expr):
                continue
            leading = _canonical(dict([next(iter(dividend.polynomial.items()))]))
            for atoms, factor in polynomial(_split_multiples(x, leading)[0]).items():
                if factor < 0 or any(atom.free or type(atom) is FloorDiv for atom in atoms):
                    continue
                scale = _canonical({atoms: factor})
                folded = x + scale * (Mod(dividend, divisor) - dividend + divisor * quotient)
                if len(polynomial(folded)) <= len(terms):
                    return folded
    return None


@lru_cache(_CACHED)
def with_remainders(x: Index) -> Index:
    """The same value, written with `Mod` where its outermost sum holds a remainder."""
    for _ in range(len(polynomial(x))):
        folded = _fold_one_remainder(x)
        if folded is None:
            break
        x = folded
    return x


def _atom_bounds(atom: Atom) -> tuple[Size, Size] | None:
    if isinstance(atom, Var | Lookup):
        return 0, atom.extent - 1
    if isinstance(atom, Mod):
        return 0, atom.divisor - 1
    if isinstance(atom, FloorDiv) and atom.free:
        inner = bounds(atom.dividend)
        return inner and (inner[0] // atom.divisor, inner[1] // atom.divisor)
    return atom, atom


@lru_cache(_CACHED)
def bounds(x: Index) -> tuple[Size, Size] | None:
    """Sizes that x stays between, inclusive, as its variables run through their ranges."""
    least: Size = 0
    most: Size = 0
    for atoms, factor in polynomial(with_remainders(x)).items():
        low: Size = factor
        high: Size = factor
        for atom in atoms:
            limits = _atom_bounds(atom)
            if limits is None or (len(atoms) > 1 and not _size_never_negative(limits[0])):
                return None
            low, high = low * limits[0], high * limits[1]
        least, most = (least + low, most + high) if factor > 0 else (least + high, most + low)
    return least, most


def _size_never_negative(size: Size) -> bool:
    """With each positive atom written as 1 + t, no coefficient may be negative."""
    if isinstance(size, int):
        return size >= 0
    shifted: Size = 0
    for atoms, factor in size.polynomial.items():
        for atom in atoms:
            if isinstance(atom, FloorDiv) and not never_negative(atom.dividend):
                return False
        shifted += factor * product(a + 1 if isinstance(a, Symbol | Extent) else a for a in atoms)
    return all(factor >= 0 for factor in polynomial(shifted).values())


@lru_cache(_CACHED)
def never_negative(x: Index) -> bool:
    """True only if x >= 0 is proved, for all sizes and all values of its variables."""
    limits = bounds(x)
    if limits is None:
        return False
    return _size_never_negative(limits[0]) or _size_never_negative(expanded(limits[0]))


# Indices into tensors


def free_variables(indices: Iterable[Any]) -> frozenset[Var]:
    return frozenset().union(*[x.free for x in indices if isinstance(x, Term)])


def flatten(index: Sequence[Index], shape: Sequence[Size]) -> Index:
    """The row-major position of `index`."""
    position: Index = 0
    for coordinate, size in zip(index, shape, strict=True):
        position = position * size + coordinate
    return position


def unflatten(position: Index, shape: Sequence[Size]) -> tuple[Index, ...]:
    """The index at a row-major position."""
    index: list[Index] = []
    for size in reversed(shape[1:]):
        index.append(position % size)
        position = position // size
    return (0 if shape[0] == 1 else position, *reversed(index)) if shape else ()


def stride(x: Index, var: Var) -> Index | None:
    """How much x grows with each step of `var`, or None if that is not one amount."""
    step, rest = _split_multiples(x, var)
    return None if var in free_variables([step, rest]) else step


def vector_access(x: Index, var: Var, width: int) -> tuple[Index | None, bool]:
    """How x behaves while `var` runs through `width` steps from a multiple of `width`.

    Gives the stride within such a run (None if irregular), and whether x is a multiple of `width`
    at the start of every run. `n // 32 * 4096 + n % 32` has `(1, True)` for widths up to 32.
    """
    runs, lane = Var("run", ceil_div(var.extent, width)), Var("lane", width)
    inside = substitute(x, {var: runs * width + lane})
    step = stride(inside, lane)
    return step, step is not None and exact_quotient(inside - step * lane, width) is not None
