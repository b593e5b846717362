"""The text form as pass cases use it: short names for weights, and a writer of inline expressions.

    W[2, 3]         random f32 values
    P[2, 3]         random f32 values of 0.1 or more
    H[2, 3]         random f16 values
    Q[2, 3]         random i8 values with the scale 0.01, or with their own: Q[2, 3]<scale=0.5>
    i32[4] {...}    random values of any type

The nth of these in a module always has the seed n. In an expectation, each of them stands for any
constant of its type.
"""

import re
import textwrap
from contextlib import suppress
from enum import IntEnum
from itertools import count

import numpy as np

import circleopt
from circleopt import DType, Graph, Type
from circleopt import nodes as op
from circleopt.errors import ShapeError
from circleopt.formats.text import operators
from circleopt.formats.text.formatting import ValueFormatter, identifier
from circleopt.nodes import Const, Input, Multiple, Out, Output

_RANDOM = re.compile(
    r"\b(?:(?P<letter>[WPHQ])|(?P<dtype>[a-z]+\d*))\[(?P<shape>[\d, ]*)\]"
    r"(?P<quantization><scale[^>]*>)?(?(dtype)\s\{\.\.\.\})"
)
_LETTERS = {"W": "f32", "P": "f32", "H": "f16", "Q": "i8"}


def read(text):
    """The module that a case's text describes."""
    return _parse(text)[0]


def _parse(text):
    arrays = []

    def constant(found):
        dtype = DType(found["dtype"] or _LETTERS[found["letter"]])
        shape = [int(size) for size in re.findall(r"\d+", found["shape"])]
        values = np.random.default_rng(len(arrays)).standard_normal(shape)
        if found["letter"] == "P":
            values = np.abs(values) + 0.1
        elif not dtype.is_float:
            values = (values * 40).clip(-127, 127).astype(int)
        arrays.append(np.asarray(values).astype(dtype.numpy))
        quantization = found["quantization"] or "<scale=0.01>" * (found["letter"] == "Q")
        return f"{dtype}{shape}{quantization} meta[{len(arrays) - 1}]"

    module = circleopt.parse(_RANDOM.sub(constant, text), constants=arrays)
    return module, {array.tobytes() for array in arrays}


def matches(module, expectation):
    """Structural equality, except that a random constant matches any constant of its type."""
    expected, placeholders = _parse(expectation)
    pairs, seen = list(zip(module.main.outputs, expected.main.outputs, strict=False)), set()
    while pairs:
        got, want = pairs.pop()
        if want is None or want in seen or type(got) is not type(want):
            continue
        seen.add(want)
        if not isinstance(want, Const):
            pairs += zip(got.operands, want.operands, strict=False)
            for callee, other in zip(got.subgraphs, want.subgraphs, strict=False):
                pairs += zip(callee.outputs, other.outputs, strict=False)
        elif bytes(want.data) in placeholders and got.data.size == want.data.size:
            want.graph.replace(want, Const(got.data, type=want.type))
    return circleopt.structural_equal(module, expected)


def write(module):
    """A module as an expectation, with types only where they cannot be inferred."""
    labels = {
        graph: f"@{identifier(graph.name or f'f{i}')}" for i, graph in enumerate(module.graphs)
    }
    labels[module.main] = "@main"
    text = "".join(FunctionWriter(graph, labels).text() for graph in module.graphs)
    with suppress(circleopt.CircleOptError):
        if matches(module, text):
            return text
    return circleopt.to_text(module.main)  # it holds something that only the full form can say


_WIDTH = 100
_INFIX = {
    op.Equal: ("==", 1), op.NotEqual: ("!=", 1),
    op.Less: ("<", 2), op.Greater: (">", 2), op.LessEqual: ("<=", 2), op.GreaterEqual: (">=", 2),
    op.Add: ("+", 3), op.Sub: ("-", 3), op.Mul: ("*", 4), op.Div: ("/", 4),
}  # fmt: skip
_TIGHTEST = 5
_formatter = ValueFormatter(elide=False)


class FunctionWriter:
    """A result gets a variable if it is read twice, or if its reader's line would be too long."""

    def __init__(self, graph, labels):
        self.graph, self.labels = graph, labels
        taken = {node.name for node in graph.inputs}
        names = (f"{letter}{i or ''}" for i in count() for letter in "abcdefghjkmnpqrstuvw")
        self.names = (f"%{name}" for name in names if name not in taken)
        self.lines = []
        # For each value, its text and the precedence of its outermost operator.
        self.values = {node: (f"%{identifier(node.name)}", _TIGHTEST) for node in graph.inputs}

    def text(self):
        for node in self.graph.ordered():
            if not isinstance(node, Input | Output | Out):
                self.add(node)
        results = [output.x for output in self.graph.outputs]
        if len(results) == 1:
            last = self.values[results[0]][0]
        else:
            last = self.fitted(lambda: f"return {self.listed(results)}".rstrip(), results)
        parameters = [f"{self.values[x][0]}: {_type(x.type)}" for x in self.graph.inputs]
        parameters += [_formatter.fields({k: v}) for k, v in self.graph.attributes.items()]
        return function(self.labels[self.graph], ", ".join(parameters), [*self.lines, last])

    def add(self, node):
        if isinstance(node, Const):
            self.values[node] = self.constant(node), _TIGHTEST
            return
        types = _declarations(node)
        if len(node.results) != 1:
            call = self.fitted(lambda: self.call(node, ""), node.operands)
            self.values |= {result: (next(self.names), _TIGHTEST) for result in node.results}
            targets = [
                self.values[result][0] + (type and f": {type}")
                for result, type in zip(node.results, types, strict=True)
            ]
            self.lines.append(f"{', '.join(targets)} = {call}" if targets else call)
            return
        [result], [type] = node.results, types
        if node.__class__ in _INFIX and not type and not self.options(node):
            text = self.fitted(lambda: self.infix(node), node.operands)
            self.values[result] = text, _INFIX[node.__class__][1]
        else:
            text = self.fitted(lambda: self.call(node, type), node.operands)
            self.values[result] = text, _TIGHTEST
        if len(result.uses) != 1 or node.stateful:
            self.bind(result)

    def listed(self, values):
        return ", ".join(self.values[x][0] for x in values)

    def bind(self, value):
        name = next(self.names)
        self.lines.append(f"{name} = {self.values[value][0]}")
        self.values[value] = name, _TIGHTEST

    def fitted(self, spell, operands):
        """`spell()`, after binding its longest operands to variables until it fits on a line."""
        inline = [x for x in operands if x and not isinstance(x, Const)]
        for x in sorted(inline, key=lambda x: -len(self.values[x][0])):
            if len(spell()) > _WIDTH - len("  %a = ") and len(self.values[x][0]) > 12:
                self.bind(x)
        return spell()

    def infix(self, node):
        symbol, precedence = _INFIX[type(node)]
        sides = []
        for x, other, least in ((node.x, node.y, precedence), (node.y, node.x, precedence + 1)):
            text, own = self.values[x]
            if re.fullmatch(r"-?[1-9]\d*\.0|0\.0", text) and not isinstance(other, Const):
                text = text.removesuffix(".0")
            sides.append(text if own >= least else f"({text})")
        return f" {symbol} ".join(sides)

    def call(self, node, declared):
        operands = list(node.operands)
        while operands and operands[-1] is None and not node.variadic:
            operands.pop()
        arguments = ["none" if x is None else self.values[x][0] for x in operands]
        arguments += self.options(node) + [f"type={declared}"] * bool(declared)
        return f"{operators.name_of(type(node))}({', '.join(arguments)})"

    def options(self, node):
        return [
            f"{key}={self.option(value)}"
            for key, value in node.options.items()
            if value != node.option_defaults[key] and key != "result_count"
        ]

    def option(self, value):
        if isinstance(value, Graph):
            return self.labels[value]
        if isinstance(value, IntEnum):
            return value.name
        return _formatter.value(np.float32(value) if isinstance(value, float) else value, False)

    def constant(self, node):
        array, type = node.array, node.type
        uniform = array.size > 1 and (array == array.flat[0]).all()
        if not (uniform or self.is_readable(array)):
            letter = {"f32": "W", "f16": "H", "i8": "Q" * bool(type.quantization)}.get(type.dtype)
            if not letter:
                return f"{_type(type)} {{...}}"
            return letter + _type(type).removeprefix(str(type.dtype)).removesuffix("<scale=0.01>")
        bare = type.dtype in (DType.FLOAT32, DType.INT32, DType.BOOL) and not type.quantization
        is_float = type.dtype.is_float
        if bare and array.size and array.ndim <= 2 - is_float and not (uniform and array.size > 8):
            return _nested(array)
        return f"{_type(type)} {{{', '.join(map(_nested, array.flat[: 1 if uniform else None]))}}}"

    def is_readable(self, array):
        """Whether a constant is a scalar or a few round numbers, as opposed to weights."""
        if array.dtype.kind != "f":
            return array.size <= (8 if array.itemsize == 1 else 16)
        is_round = all(array.dtype.type(f"{x:.3g}") == x for x in array.flat[:8])
        return array.ndim == 0 or (array.size <= 8 and is_round)


def function(label, parameters, statements):
    """A definition: on one line if it fits, else with long statements wrapped after a comma."""
    header = f"def {label}({parameters}) {{"
    if len(statements) == 1 and len(line := f"{header} {statements[0]} }}") <= _WIDTH:
        return line + "\n"
    lines = [header]
    for statement in statements:
        # Protect the spaces in short brackets, and all that follow no comma.
        glued = re.sub(r"\[[^\[\]]{0,60}\]|<scale[^>]{0,60}>|[^,] ", _glue, statement)
        lines += textwrap.wrap(
            glued, _WIDTH, initial_indent="  ", subsequent_indent="    ", break_long_words=False
        )
    return "\n".join([*lines, "}\n"]).replace("\0", " ")


def _glue(found):
    return found[0].replace(" ", "\0")


def _type(type):
    return _formatter.type(type, False)


def _nested(array):
    if np.ndim(array):
        return f"[{', '.join(map(_nested, array))}]"
    return _formatter.value(array[()])


def _declarations(node):
    """The least that each result must declare: nothing, a dtype and quantization, or its type."""
    actual = [result.type for result in node.results]
    choices = [[Type(DType.NONE)] * len(actual), [t.with_shape(None) for t in actual]]
    for declared in choices[isinstance(node, op.Cast) :]:  # a Cast reads better with its dtype
        clone = type(node).from_operands(node.operands, **node.options, type=Type(DType.NONE))
        if isinstance(clone, Multiple) and len(clone.results) != len(actual):
            break
        for result, each in zip(clone.results, declared, strict=True):
            vars(result)["type"] = each
        try:
            operators.infer_results(clone, [False] * len(actual))
        except ShapeError:
            continue
        if [result.type for result in clone.results] == actual:
            return ["" if t.dtype is DType.NONE else _type(t).replace("[*]", "") for t in declared]
    return list(map(_type, actual))
