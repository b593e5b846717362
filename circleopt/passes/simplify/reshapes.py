"""Getting rid of Reshapes by letting the operators between them work on another shape.

A value needs one Reshape for each shape that is read of it and that its producer does not give.
From each Reshape, its other shape spreads through the operators that can take it, and the search
keeps as much of that as leaves the fewest Reshapes.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from typing import Any, TypeGuard

from circleopt import nodes as op
from circleopt.analysis.constants import stored_constant
from circleopt.analysis.quantization import has_one_scale, reinterprets
from circleopt.analysis.shapes import known_shape
from circleopt.builder.movement import reshape, reshape_sizes
from circleopt.nodes import Const, Node
from circleopt.passes.simplify.regrouping import Form, regrouped
from circleopt.rewriting.context import Context
from circleopt.rewriting.passes import local_pass, rewrite
from circleopt.rewriting.replace import suits_users, try_replace
from circleopt.shape_infer import typed
from circleopt.types import Shape

_LARGEST_REGION = 64
_MOST_READERS = 256
_SLOWER = 2  # times the cost, as when a Pad gets short rows

Offer = tuple[Node, Node, Shape]
"""An operator, one of its operands or itself, and a new shape for that."""


def _is_view(n: Node) -> TypeGuard[op.Reshape]:
    return (
        isinstance(n, op.Reshape)
        and isinstance(n.shape, Const | None)
        and not isinstance(n.x, op.Reshape)
        and known_shape(n) is not None
        and known_shape(n.x) is not None
        and not reinterprets(n)
    )


def _source(n: Node) -> Node:
    return n.x if _is_view(n) else n


def _form(n: Node, given: Node, new: Shape) -> Form | None:
    rule = regrouped.find(type(n))
    if rule is None or stored_constant(n):
        return None
    if any(known_shape(x) is None for x in (n, *n.operands) if x):
        return None
    form = rule(n, given, new)
    if form is None or reinterprets(n) or n.stateful or _output_count(n) > 1:
        return None
    tensors: Any = (n, *n.operands)
    for x, shape in zip(tensors, (form.result, *form.operands), strict=False):
        stored = stored_constant(x) or _source(x)
        if "is_variable" in stored.extras or len(stored.uses) > _MOST_READERS:
            return None
        if shape != x.type.shape and not (
            len(shape) <= max(4, x.type.rank)
            and has_one_scale(stored)
            and None not in (reshape_sizes(shape), reshape_sizes(x.type.shape))
            and not (isinstance(x, op.Dequantize) and stored is x.x and len(x.uses) > 1)
        ):
            return None
    return form


def _output_count(n: Node) -> int:
    """How many outputs `n` or its Reshapes give. Each needs a tensor of its own."""
    tensors = [n, *filter(_is_view, n.users)]
    return sum(isinstance(user, op.Output) for x in tensors for user, _ in x.uses)


class _Region:
    """Operators that take a new form, and how many Reshapes that adds."""

    def __init__(self) -> None:
        self.forms: dict[Node, Form] = {}
        self.cost = 0
        self._wanted: dict[Node, Counter[Any]] = {}

    def add(self, n: Node, form: Form) -> None:
        reads = [
            (x, shape)
            for x, shape in zip(n.operands, form.operands, strict=False)
            if x and not stored_constant(x)
        ]
        touched = {n, *(_source(x) for x, _ in reads)}
        self.cost -= sum(map(self._reshape_count, touched))
        self.forms[n] = form
        for x, shape in reads:
            self._wanted[_source(x)][x.type.shape] -= 1
            self._wanted[_source(x)][shape] += 1
        self.cost += sum(map(self._reshape_count, touched))

    def _reshape_count(self, value: Node) -> int:
        if value not in self._wanted:
            wanted = self._wanted[value] = Counter()
            for user, index in value.uses:
                if index == 0 and _is_view(user):
                    wanted[user.type.shape] += len(user.uses)
                else:
                    wanted[value.type.shape] += 1
        given = self.forms[value].result if value in self.forms else value.type.shape
        return sum(count > 0 and shape != given for shape, count in self._wanted[value].items())


def _best_forms(seeds: Iterable[Offer]) -> dict[Node, Form]:
    region, offers = _Region(), deque(seeds)
    lowest = size = 0
    while offers and len(region.forms) < _LARGEST_REGION:
        n, given, new = offers.popleft()
        if n in region.forms or (form := _form(n, given, new)) is None:
            continue
        region.add(n, form)
        if region.cost < lowest:
            lowest, size = region.cost, len(region.forms)
        for x, shape in zip((n, *n.operands), (form.result, *form.operands), strict=False):
            if x and shape != x.type.shape and not stored_constant(x):
                offers += [(neighbour, x, shape) for neighbour in (x, *x.users)]
    return dict(list(region.forms.items())[:size])


def _view(value: Node, shape: Shape) -> Node:
    if value.type.shape == shape or stored_constant(value):
        return reshape(value, shape) or value
    existing = (x for x in value.users if _is_view(x) and x.x is value and x.type.shape == shape)
    view = next(existing, None) or reshape(value, shape)
    assert view is not None
    return view


def _in_form(n: Node, form: Form) -> Node:
    operands: list[Any] = list(n.operands)
    views: dict[tuple[Node, Shape], Node] = {}
    for index, shape in enumerate(form.operands):
        key = _source(operands[index]), shape
        operands[index] = views.setdefault(key, _view(*key))
    return typed(n.with_operands(operands, **form.fields))


def _is_allowed(n: Node, form: Form, context: Context) -> bool:
    replacement = _in_form(n, form)
    made = [
        x
        for x in (replacement, *replacement.operands, _view(replacement, n.type.shape or ()))
        if x and not x.graph
    ]
    fits = replacement.type.shape == form.result
    bypassed = [x for x in n.users if _is_view(x) and x.type.shape == form.result]
    slower = context.target.cost(replacement) > _SLOWER * context.target.cost(n)
    worthwhile = fits and not slower and context.is_worthwhile([n], [replacement])
    return (
        worthwhile
        and context.permits(n, map(typed, made))
        and all(suits_users(view, [replacement], context) for view in bypassed)
    )


def _take_form(n: Node, form: Form, context: Context) -> bool:
    replacement = _in_form(n, form)
    readers = [user for user in n.users if _is_view(user) and user.x is n]

    def replace(old: Node) -> bool:
        """The region has been judged as a whole; a single step may look like a loss."""
        return try_replace(old, _view(replacement, old.type.shape or ()), context, legalizing=True)

    if replacement is n or not replace(n):
        return False
    for reader in readers:
        replace(reader)
    return True


@local_pass(op.Reshape)
def remove_reshape_pairs(n: op.Reshape, context: Context) -> bool:
    """Let operators work on another shape, where that leaves fewer Reshapes around them."""
    if not _is_view(n) or len(n.uses) > _MOST_READERS:
        return False
    before, after = n.x.type.shape or (), n.type.shape or ()
    if before == after:
        return False
    for seeds in ([(user, n, before) for user in n.users], [(n.x, n.x, after)]):
        forms = _best_forms(seeds)
        if forms and all(_is_allowed(*each, context) for each in forms.items()):
            return sum(_take_form(*each, context) for each in forms.items()) > 0
    return False


@rewrite(op.Unary, op.Mul, op.Div, op.Mean)
def forward_reshape_to_unaryop(n: Node) -> Node | None:
    """Move a Reshape below a unary operator, a Mul or Div by a scalar, or a Mean."""
    match n:
        case op.Binary(op.Reshape() as view, Const() as scalar) | op.Binary(
            Const() as scalar, op.Reshape() as view
        ) if scalar.type.element_count == 1:
            pass
        case op.Unary(op.Reshape() as view) | op.Mean(op.Reshape() as view, keep_dims=True):
            pass
        case _:
            return None
    if not _is_view(view) or len(view.uses) > 1:
        return None
    form = _form(n, view, view.x.type.shape or ())
    return form and _view(_in_form(n, form), n.type.shape or ())
