"""Loop kernels as short pseudocode: what a kernel computes, with no tiles, vectors or threads.

It is Python. Buffers are flat, `grid(a, b)` runs through every pair of indices, and 16-bit floats
widen to float32 as they are loaded.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from jitnn.ir import kernel as k
from jitnn.ir import scalar as sc
from jitnn.ir.dtypes import BOOL, F32, F64, INTEGERS, DType, compute_type
from jitnn.ir.functions import FUNCTIONS
from jitnn.ir.index import (
    Expr,
    Extent,
    FloorDiv,
    Index,
    Lookup,
    Mod,
    Sum,
    Symbol,
    Var,
    polynomial,
    product,
    with_remainders,
)
from jitnn.ir.names import Identifiers, Names, buffer_name
from jitnn.ir.terms import Term, post_order, term_class, terms_in

_INDENT = "    "
_LONG, _SHORT = 68, 24
"""In a longer expression than the first, each operand over the second gets a line of its own."""
_WIDTH = 100
_WORDS = "grid range sum prod softmax checked bitcast fmod quotient inf nan acc"


class _Binding(IntEnum):
    CHOICE, OR, AND, NOT, COMPARISON, BITS, SUM, PRODUCT, SIGN, ATOM = range(10)


class _Text(NamedTuple):
    code: str
    binding: _Binding = _Binding.ATOM

    def within(self, binding: int) -> str:
        return self.code if self.binding >= binding else f"({self.code})"


_OPERATORS = {
    **{name: (sign, _Binding.SUM) for name, sign in (("add", "+"), ("sub", "-"))},
    **{name: (sign, _Binding.PRODUCT) for name, sign in (("mul", "*"), ("div", "/"))},
    **{name: (sign, _Binding.BITS) for name, sign in (("shl", "<<"), ("shr", ">>"))},
    **{name: (sign, _Binding.BITS) for name, sign in (("and", "&"), ("or", "|"), ("xor", "^"))},
    **{name: (sign, _Binding.COMPARISON) for name, sign in (("eq", "=="), ("ne", "!="))},
    **{name: (sign, _Binding.COMPARISON) for name, sign in (("lt", "<"), ("le", "<="))},
}
_LOGIC = {"and": ("and", _Binding.AND), "or": ("or", _Binding.OR)}
_REDUCTIONS = {
    "add": ("sum", "total", "{0} += {1}"),
    "mul": ("prod", "product", "{0} *= {1}"),
    "min": ("min", "least", "{0} = min({0}, {1})"),
    "max": ("max", "peak", "{0} = max({0}, {1})"),
}
"""The function, the name for its result, and one step of it."""


@term_class
class _Element(sc.Scalar):
    """Of an array that is shown by its axes: one that stays on the chip, or a packed weight."""

    array: str
    point: tuple[Index, ...]
    dtype: DType


def pseudocode(kernel: k.Kernel, names: Names | None = None) -> str:
    """Without names, buffers and sizes are numbered as in generated code."""
    printer = _Printer(kernel, names or Names())
    printer.kernel(kernel)
    return "".join(f"{line}\n" for line in printer.lines)


def _point(*loops: Var) -> tuple[Index, ...]:
    return tuple(0 if var.extent == 1 else var for var in loops)


def _product(left: sc.Scalar, right: sc.Scalar, depth: Var, dtype: DType) -> sc.Reduce:
    element = sc.cast(left, dtype) * sc.cast(right, dtype)
    return sc.Reduce("add", (depth,), element)


def _shown(term: Index | Term) -> Index | Term:
    return with_remainders(term) if isinstance(term, Sum) else term


def _comparisons(conditions: sc.Conditions) -> list[tuple[Index, ...]]:
    """Each is `low <= x`, or `low <= x < high`."""
    found: list[tuple[Index, ...]] = []
    for x, limit in sc.as_ranges(conditions):
        if limit is not None:
            found.append((0, x, limit))
            continue
        terms = polynomial(with_remainders(x)).items()
        negative = sum(-factor * product(atoms) for atoms, factor in terms if factor < 0)
        found.append((negative, with_remainders(x) + negative))
    return found


def _operands(term: Term) -> list[Term]:
    """Those that its text is made from. A reduction's are left to its own loop."""
    parts: list[Index | Term]
    match term:
        case sc.Load(offset=offset, when=when):
            parts = [offset, sc.Holds(when)] if when else [offset]
        case sc.Holds(conditions):
            parts = [*itertools.chain(*_comparisons(conditions))]
        case sc.Checked(position=position, extent=extent):
            parts = [position, extent]
        case sc.Narrowed(operand=operand) | Lookup(scalar=operand):
            parts = [operand]
        case sc.Reduce() | Var():
            parts = []
        case _:
            parts = [*term.children]
    return list(terms_in(map(_shown, parts)))


def _is_trivial(term: Term) -> bool:
    """Whether it is clearer repeated than named."""
    while isinstance(term, sc.Cast | sc.IndexValue):
        term = term.children[0]
    return isinstance(term, Var | Symbol | Extent | Sum | sc.Const | sc.Hole | _Element)


def _literal(constant: sc.Const) -> _Text:
    value = constant.value
    is_short = isinstance(value, float) and constant.dtype != F64
    code = str(np.float32(value)) if is_short else repr(value)
    return _Text(code, _Binding.SIGN if code.startswith("-") else _Binding.ATOM)


def _infix(left: _Text, sign: str, right: _Text, binding: _Binding) -> _Text:
    chains = binding not in (_Binding.COMPARISON, _Binding.BITS)
    return _Text(
        f"{left.within(binding + (not chains))} {sign} {right.within(binding + 1)}", binding
    )


def _applied(function: str, *arguments: _Text) -> _Text:
    return _Text(f"{function}({', '.join(x.code for x in arguments)})")


def _chosen(condition: _Text, if_true: _Text, if_false: _Text) -> _Text:
    parts = (x.within(_Binding.OR) for x in (if_true, condition, if_false))
    return _Text("{} if {} else {}".format(*parts), _Binding.CHOICE)


def _call(term: sc.Call, operands: Sequence[_Text]) -> _Text:
    function, dtype = term.function, term.operands[0].dtype
    if function == "not" and dtype == BOOL:
        return _Text(f"not {operands[0].within(_Binding.NOT)}", _Binding.NOT)
    if function in ("neg", "not"):
        sign = "-" if function == "neg" else "~"
        return _Text(sign + operands[0].within(_Binding.ATOM), _Binding.SIGN)
    if function == "div" and dtype in INTEGERS:  # It rounds towards zero.
        return _applied("quotient", *operands)
    if operator := (dtype == BOOL and _LOGIC.get(function)) or _OPERATORS.get(function):
        return _infix(operands[0], operator[0], operands[1], operator[1])
    return _applied("fmod" if function == "rem" else function, *operands)


class _Printer:
    def __init__(self, kernel: k.Kernel, names: Names) -> None:
        self.lines: list[str] = []
        loops = {x.name for x in kernel.terms if isinstance(x, Var) and x.extent != 1}
        types = {term.dtype.name for term in kernel.terms if isinstance(term, sc.Scalar)}
        self._names = Identifiers([*_WORDS.split(), *FUNCTIONS, *loops, *types])
        self._buffers: dict[sc.Buffer, str] = {}
        given, sizes = dict(enumerate(names.buffers)), dict(enumerate(names.sizes))
        for buffer in kernel.buffers:
            name = given.get(buffer.position) or buffer_name(kernel, buffer)
            self._buffers[buffer] = self._names.fresh(name)
        self._known: dict[Term, _Text] = {
            x: _Text(self._names.fresh(sizes.get(x.number) or str(x))) for x in kernel.symbols
        }
        """What has a value at this point."""
        self._bound: frozenset[Var] = frozenset()
        self._depth = 0

    # The kinds of kernel

    def kernel(self, kernel: k.Kernel) -> None:
        match kernel:
            case k.MapKernel():
                with self._loops(kernel.axes):
                    self._store(kernel.stores)
            case k.RowKernel():
                with self._loops(kernel.outer):
                    self._hoist([*kernel.row_stores, *kernel.stores], kernel.inner, sums_only=True)
                    self._store(kernel.row_stores)
                    if kernel.stores:
                        with self._loops(kernel.inner):
                            self._store(kernel.stores)
            case k.SerialKernel():
                with self._loops(kernel.lanes), self._loops(kernel.steps, "in order"):
                    self._store(kernel.stores, at_once=True)
            case k.SuppressionKernel():
                self._suppression(kernel)
            case k.SortKernel():
                self._sort(kernel)
            case k.MatmulKernel():
                with self._loops([kernel.batch, kernel.row]):
                    self._columns(kernel)
            case k.ChainKernel():
                self._chain(kernel)
            case k.ProjectedAttentionKernel():
                self.kernel(kernel.projection)
                self.kernel(kernel.attention)
            case _:
                assert isinstance(kernel, k.AttentionKernel)
                self._attention(kernel)

    def _keys(self, kernel: k.SortKernel, condition: sc.Scalar | None = None) -> str:
        """Fills a dictionary by place, and gives the expression for its places in order."""
        keys = self._names.fresh("keys")
        self._line(f"{keys} = {{}}")
        with self._loops([kernel.place]):
            key, *tests = self._texts([kernel.key, *([] if condition is None else [condition])])
            for test in tests:
                self._line(f"if {test.code}:")
            self._line(f"{_INDENT * len(tests)}{keys}[{_point(kernel.place)[0]}] = {key.code}")
        return f"sorted({keys}, key={keys}.get)"

    def _sort(self, kernel: k.SortKernel) -> None:
        order = self._names.fresh("order")
        with self._loops([kernel.row]):
            self._line(f"{order} = {self._keys(kernel)}")
            with self._loops([kernel.rank]):
                self._known[k.POSITION] = _Text(f"{order}[{_point(kernel.rank)[0]}]")
                self._store(kernel.stores)

    def _suppression(self, kernel: k.SuppressionKernel) -> None:
        kept, place = self._names.fresh("kept"), kernel.place.name
        others = {x: _Text(self._names.fresh(x.name)) for x in kernel.kept_features}
        with self._loops([kernel.row]):
            order = self._keys(kernel, kernel.candidate)
            self._line(f"{kept} = {{}}")
            with self._block(f"for {place} in {order}:", kernel.place):
                own = self._texts(kernel.features)
                own = [self._name(*pair) for pair in zip(kernel.features, own, strict=True)]
                names = ", ".join(x.code for x in others.values())
                with self._block(f"for {names} in {kept}.values():"):
                    self._known.update(others.items())
                    with self._block(f"if {self._texts([kernel.clashes])[0].code}:"):
                        self._line("break")
                with self._block("else:"):
                    self._line(f"{kept}[{place}] = {', '.join(x.code for x in own)}")
            with self._loops([kernel.rank]):
                rank = _point(kernel.rank)[0]
                chosen = f"[*{kept}][{rank}] if {rank} < len({kept}) else -1"
                self._known[k.POSITION] = _Text(chosen)
                self._store(kernel.stores)

    def _columns(self, kernel: k.MatmulKernel, passed: tuple[str, sc.Scalar] | None = None) -> None:
        """One row of a matmul. A layer of a chain also passes a value on, in an array."""
        first, *others = map(self._dot_product, kernel.products)
        self._hoist([first.body, *kernel.stores], [kernel.column], sums_only=True)
        with self._loops([kernel.column]):
            self._accumulate(first, kernel.accumulator)
            for other in others:
                self._line(f"acc += {self._texts([other])[0].code}")
            if passed is not None:
                array, value = passed
                element = f"{array}[{_point(kernel.column)[0]}]"
                self._line(f"{element} = {self._texts([value])[0].code}")
                self._known[value] = _Text(element)
            self._store(kernel.stores)

    def _dot_product(self, kernel: k.MatmulKernel) -> sc.Reduce:
        right = kernel.right
        if kernel.packed and isinstance(right, sc.Load):
            batch = [kernel.batch] * (kernel.batch.extent != 1)
            point = _point(*batch, kernel.depth, kernel.column)
            right = _Element(self._buffers[right.buffer], point, right.dtype)
        return _product(kernel.left, right, kernel.depth, kernel.accumulator.dtype)

    def _chain(self, kernel: k.ChainKernel) -> None:
        hidden = [self._names.fresh("hidden") for _ in kernel.hidden]
        with self._loops([kernel.layers[0].row]):
            for number, layer in enumerate(kernel.layers):
                if number:
                    left = _Element(hidden[number - 1], _point(layer.depth), layer.left.dtype)
                    layer = layer.changed(left=left)
                is_last = number == len(hidden)
                self._columns(layer, None if is_last else (hidden[number], kernel.hidden[number]))

    def _attention(self, kernel: k.AttentionKernel) -> None:
        scores, weights = map(self._names.fresh, ("scores", "weights"))
        with self._loops([kernel.batch, kernel.row]):
            with self._loops([kernel.key]):
                products = _product(kernel.queries, kernel.keys, kernel.depth, F32)
                self._accumulate(products, k.ACCUMULATOR)
                score = self._texts([kernel.score])[0].code
                self._line(f"{scores}[{_point(kernel.key)[0]}] = {score}")
            zeroed = "" if kernel.zeroed_rows is k.ZeroedRows.NONE else ", and 0 for a masked row"
            self._line(f"{weights} = softmax({scores})  # never stored{zeroed}")
            weight = _Element(weights, _point(kernel.key), F32)
            with self._loops([kernel.channel]):
                self._accumulate(_product(weight, kernel.values, kernel.key, F32), k.ACCUMULATOR)
                self._store(kernel.stores)

    # Statements

    def _line(self, text: str) -> None:
        self.lines.append(_INDENT * self._depth + text)

    def _head(self, loops: Sequence[Var]) -> str:
        extents = self._texts([var.extent for var in loops])
        over = _applied("range" if len(loops) == 1 else "grid", *extents).code
        return f"for {', '.join(var.name for var in loops)} in {over}"

    def _loops(self, loops: Sequence[Var], comment: str = "") -> AbstractContextManager[None]:
        shown = [var for var in loops if var.extent != 1]
        head = f"{self._head(shown)}:" + f"  # {comment}" * bool(comment) if shown else ""
        return self._block(head, *loops)

    @contextmanager
    def _block(self, head: str, *loops: Var) -> Iterator[None]:
        """What becomes known inside is forgotten afterwards."""
        outside = self._known, self._bound, self._depth
        if head:
            self._line(head)
        self._known = {x: text for x, text in self._known.items() if x.free.isdisjoint(loops)}
        self._bound, self._depth = self._bound.union(loops), self._depth + bool(head)
        yield
        self._known, self._bound, self._depth = outside

    def _store(self, stores: Sequence[k.Store], at_once: bool = False) -> None:
        """`at_once` says that no store may change what another one loads."""
        guards = [sc.Holds(x.when) for x in stores if isinstance(x, k.GuardedStore)]
        roots = [*(x.offset for x in stores), *(x.value for x in stores), *guards]
        texts = dict(zip(roots, self._texts(roots), strict=True))
        places = [f"{self._buffers[x.buffer]}[{texts[x.offset].code}]" for x in stores]
        if at_once:
            self._line(f"{', '.join(places)} = {', '.join(texts[x.value].code for x in stores)}")
            return
        for store, place in zip(stores, places, strict=True):
            value = texts[store.value].code
            if isinstance(store, k.ChunkStore):
                self._line(f"{place} += {value}  # from 0, over {k.CHUNK} columns")
            elif isinstance(store, k.GuardedStore):
                self._line(f"if {texts[sc.Holds(store.when)].code}:")
                self._line(f"{_INDENT}{place} = {value}")
            else:
                self._line(f"{place} = {value}")

    def _accumulate(self, total: sc.Reduce, accumulator: sc.Hole) -> None:
        self._known[accumulator] = self._reduce(total, "acc")

    def _reduce(self, term: sc.Reduce, name: str = "") -> _Text:
        function, hint, step = _REDUCTIONS[term.function]
        self._hoist([term.body], term.axes)
        name, start = name or self._names.fresh(hint), len(self.lines)
        axes = [axis for axis in term.axes if axis.extent != 1]
        self._line(f"{name} = {_literal(term.identity).code}")
        with self._loops(axes):
            (element,) = self._texts([term.body])
            self._line(step.format(name, element.code))
        if len(self.lines) - start == 2 + bool(axes):
            whole = f"{function}({element.code} {self._head(axes)})" if axes else element.code
            if len(_INDENT) * self._depth + len(f"{name} = {whole}") <= _WIDTH:
                del self.lines[start:]
                self._line(f"{name} = {whole}")
        return _Text(name)

    def _hoist(self, roots: Sequence[Term], loops: Sequence[Var], sums_only: bool = False) -> None:
        """Names what does not depend on the loops that are about to open."""
        outside, found = self._bound.difference(loops), list[Term]()

        def inner(term: Term) -> Sequence[Term]:
            if term in self._known:
                return ()
            is_worth_it = isinstance(term, sc.Reduce) or (
                not sums_only and isinstance(term, sc.Call | Lookup)
            )
            if is_worth_it and term.free <= outside:
                found.append(term)
                return ()
            return term.children

        post_order(roots, inner)
        for term in found:
            (text,) = self._texts([term])
            if term not in self._known:
                self._name(term, text)

    # Expressions

    def _name(self, term: Term, text: _Text) -> _Text:
        if not text.code.isidentifier():
            hint = "inside" if isinstance(term, sc.Holds) else "t"
            name = self._names.fresh("at" if isinstance(term, Expr) else hint)
            self._line(f"{name} = {text.code}")
            text = _Text(name)
        self._known[term] = text
        return text

    def _texts(self, roots: Sequence[Index | Term]) -> list[_Text]:
        """First it writes a line for each part that is long, or is used more than once."""
        shown = list(terms_in(map(_shown, roots)))
        order = post_order(shown, lambda term: () if term in self._known else _operands(term))
        new = [term for term in order if term not in self._known]
        uses = Counter([*shown, *(x for term in new for x in _operands(term))])
        texts = dict(self._known)

        def text_of(x: Index | Term) -> _Text:
            x = _shown(x)
            return texts[x] if isinstance(x, Term) else _Text(str(x), _Binding.SIGN)

        for term in new:
            if term in self._known:  # A reduction has needed it meanwhile.
                texts[term] = self._known[term]
            elif isinstance(term, sc.Reduce):
                texts[term] = self._known[term] = self._reduce(term)
            else:
                if len(self._expression(term, text_of).code) > _LONG:
                    long = [x for x in _operands(term) if len(texts[x].code) > _SHORT]
                    texts |= {x: self._name(x, texts[x]) for x in long}
                text = texts[term] = self._expression(term, text_of)
                if uses[term] > 1 and (len(text.code) > _SHORT or not _is_trivial(term)):
                    texts[term] = self._name(term, text)
        return [text_of(root) for root in roots]

    def _expression(self, term: Term, of: Callable[[Index | Term], _Text]) -> _Text:
        match term:
            case Var(name=name):
                return _Text("0" if term.extent == 1 else name)
            case Sum():
                return _polynomial(term, of)
            case FloorDiv(dividend, divisor) | Mod(dividend, divisor):
                sign = "//" if isinstance(term, FloorDiv) else "%"
                return _infix(of(dividend), sign, of(divisor), _Binding.PRODUCT)
            case Extent(size=inner) | Lookup(scalar=inner) | sc.IndexValue(index=inner):
                return of(inner)
            case sc.Const():
                return _literal(term)
            case sc.Holds(conditions):
                return _conditions(conditions, of)
            case sc.Load(buffer, offset, when):
                element = _Text(f"{self._buffers[buffer]}[{of(offset).code}]")
                return _chosen(of(sc.Holds(when)), element, _Text("0")) if when else element
            case _Element(array, point):
                return _Text(f"{array}[{', '.join(of(x).code for x in point)}]")
            case sc.Checked(position, extent):
                return _applied("checked", of(position), of(extent))
            case sc.Call(operands=operands):
                return _call(term, [of(x) for x in operands])
            case sc.Cast(operand) | sc.Narrowed(operand):
                is_widened = compute_type(operand.dtype) == term.dtype
                return of(operand) if is_widened else _applied(term.dtype.name, of(operand))
            case sc.Bitcast(operand, dtype):
                return _applied("bitcast", of(operand), _Text(dtype.name))
        assert isinstance(term, sc.Select), f"{term} has no value here"
        return _chosen(of(term.condition), of(term.if_true), of(term.if_false))


def _polynomial(x: Sum, of: Callable[[Index], _Text]) -> _Text:
    """Its largest strides come first."""
    code = ""
    order = sorted(
        x.items, key=lambda item: (item[1] < 0, not item[0], -len(item[0]), -abs(item[1]))
    )
    for atoms, factor in order:
        factors = [str(abs(factor))] * (abs(factor) != 1 or not atoms)
        is_alone = len(atoms) == 1 and factor == 1
        factors += [of(x).within(_Binding.PRODUCT if is_alone else _Binding.ATOM) for x in atoms]
        code += f" {'-' if factor < 0 else '+'} {'*'.join(factors)}"
    code = code[3:] if order[0][1] > 0 else f"-{code[3:]}"
    return _Text(code, _Binding.SUM if len(order) > 1 else _Binding.PRODUCT)


def _conditions(conditions: sc.Conditions, of: Callable[[Index], _Text]) -> _Text:
    tests = [
        " < ".join([f"{of(low).code} <= {of(x).code}", *(of(limit).code for limit in high)])
        for low, x, *high in _comparisons(conditions)
    ]
    return _Text(" and ".join(tests), _Binding.AND if len(tests) > 1 else _Binding.COMPARISON)
