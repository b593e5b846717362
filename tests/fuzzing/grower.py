"""Growing a random graph, one move at a time. A move takes a tensor and builds on it."""

from functools import cache

import numpy as np

from circleopt.errors import ShapeError
from circleopt.nodes import Act, Const, Dequantize, Input, Multiple, Transpose, i32
from circleopt.nodes.base import unattached
from circleopt.shape_infer import typed
from circleopt.types import DType, Quantization, Type, dim

MOVES = []
MOST_ELEMENTS = 6000
DEEPEST = 3  # moves within moves
SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 4, 5, 6, 8)

_KINDS = {
    "float": lambda type: type.dtype is DType.FLOAT32,
    "quantized": lambda type: type.quantization is not None,
    "int": lambda type: type.dtype.is_integer and type.quantization is None,
    "bool": lambda type: type.dtype is DType.BOOL,
}


class Unfit(Exception):
    """A move does not suit the tensor that it was given."""


def move(weight=1, kinds="float quantized int bool", ranks=range(7)):
    """Enter a function (grower, tensor, shape) -> tensor among the moves."""

    def suits(type):
        return type.rank in ranks and any(_KINDS[kind](type) for kind in kinds.split())

    def enter(function):
        MOVES.append((function, weight, suits))
        return function

    return enter


@cache
def _moves_for(dtype, quantization, rank):
    type = Type(dtype, [1] * rank, quantization)
    return [(function, weight) for function, weight, suits in MOVES if suits(type)]


def need(condition):
    if not condition:
        raise Unfit


def fixed(*sizes):
    return all(isinstance(size, int) for size in sizes)


def shape_of(node):
    return typed(node).type.shape


class Grower:
    def __init__(self, random, depth=0):
        self.random, self.depth = random, depth
        self.numbers = np.random.default_rng(random.randrange(1 << 16))
        self.tensors = []
        self.constants = []
        self.statements = []
        self.most_elements = MOST_ELEMENTS
        # A graph that favours a few moves repeats them, and so meets their interplay.
        self.favourites = [self.pick(MOVES)[0] for _ in range(random.randrange(4))]

    # Choices

    def chance(self, probability):
        return self.random.random() > 1 - probability

    def pick(self, options):
        options = list(options)
        need(options)
        return options[self.random.randrange(len(options))]

    def between(self, low, high):
        return self.pick(range(low, high + 1))

    def near(self, value, *misses):
        """`value`, or now and then a near miss."""
        return self.pick(misses or (value * 1.01, -value)) if self.chance(0.08) else value

    def some(self, options, probability=0.5):
        return [option for option in options if self.chance(probability)]

    def shuffled(self, options):
        left = list(options)
        return [left.pop(self.random.randrange(len(left))) for _ in range(len(left))]

    def perm(self, rank):
        if rank > 2 and self.chance(0.5):
            inner = list(range(2, rank))
            first, last = [0, *inner, 1], [0, rank - 1, *range(1, rank - 1)]
            return self.pick([first, last, [*range(rank - 2), rank - 1, rank - 2]])
        return self.shuffled(range(rank))

    def spelled(self, axis, rank):
        return axis - rank if self.chance(0.3) else axis

    def activation(self, probability=0.2):
        clamps = [Act.RELU, Act.RELU, Act.RELU6, Act.RELU_N1_TO_1]
        return {"fused_activation_function": self.pick(clamps)} if self.chance(probability) else {}

    # Tensors

    def quantization(self, dtype):
        if dtype is DType.INT16:
            return Quantization(self.pick([2**-12, 0.0003]))
        middle = 128 * (dtype is DType.UINT8)
        return Quantization(
            self.pick([0.05, 0.05, 0.1, 0.02]), middle + self.pick([0, 0, -5, -128])
        )

    def rescaled(self, x, probability=0.6):
        """The keyword that gives a result of `x`'s kind a quantization of its own."""
        type = typed(x).type
        if type.quantization and self.chance(probability):
            return {"type": Type(type.dtype, None, self.quantization(type.dtype))}
        return {}

    def input(self, type):
        return Input(type=type)

    def constant(self, like, shape, positive=False):
        """A constant that can meet a tensor of type `like`; sometimes one that is in use."""
        type = like.with_shape(shape)
        known = [c for c in self.constants if c.type == type and (c.array > 0).all() >= positive]
        if known and self.chance(0.3):
            same = self.pick(known)
            return same if self.chance(0.7) else Const(same.array, type=type)
        if like.dtype is DType.BOOL:
            values = self.numbers.random(shape) < 0.5
        elif like.quantization:
            limits = np.iinfo(like.dtype.numpy)
            values = self.numbers.integers(limits.min, limits.max, shape, endpoint=True)
        elif self.chance(0.25):
            values = np.full(shape, self.pick([1, 2, 6] if positive else [0, 0, 1, 1, -1, 2, 6]))
        elif like.dtype.is_integer:
            values = self.numbers.integers(1 if positive else -5, 6, shape)
        else:
            values = self.numbers.uniform(0.3, 2, shape)
            if not positive and self.chance(0.7):
                values = values * self.numbers.choice([-1, 1], shape)
        self.constants.append(Const(values, type=type))
        return self.constants[-1]

    def compressed(self, constant, axis=0):
        """A float constant, now and then as float16 or int8 behind a Dequantize."""
        if constant.type.dtype is not DType.FLOAT32 or not self.chance(0.12):
            return constant
        if self.chance(0.5) or not constant.shape:
            return Dequantize(Const(constant.array.astype(np.float16)))
        values = constant.array
        return Dequantize(self.symmetric(values, axis if self.chance(0.6) else None))

    def symmetric(self, values, axis):
        others = tuple(each for each in range(values.ndim) if each != axis)
        scales = np.abs(values).max(others, keepdims=True, initial=0.1) / 127
        quantization = Quantization(scales.reshape(-1), 0, axis or 0)
        return Const(np.round(values / scales), type=Type("i8", None, quantization))

    def broadcastable(self, shape):
        """A shape for an operand beside one of `shape`, most often one along a single axis."""
        sizes = [size if fixed(size) else 1 for size in shape]
        style = self.pick(["last", "last", "one", "one", "scalar", "some", "full", "wider"])
        if style == "wider":
            grown = [self.pick([1, 2]) if size == 1 else 1 for size in shape]
            return [self.pick([1, 1, 2])] * (len(shape) < 4) + grown
        axes = range(len(shape))
        kept = {"last": axes[-1:], "scalar": (), "full": axes}.get(style)
        if kept is None:
            kept = self.some(axes) if style == "some" or not shape else [self.pick(axes)]
        sizes = [size if axis in kept else 1 for axis, size in enumerate(sizes)]
        while sizes and sizes[0] == 1 and self.chance(0.7):
            del sizes[0]
        return sizes

    def partner(self, x, shape=None):
        """Another run-time tensor of the kind of `x`, and of its shape or this one."""
        type = typed(x).type if shape is None else typed(x).type.with_shape(shape)
        alike = [t for t in self.tensors if t.type == type]
        if alike and self.chance(0.6):
            return self.pick(alike)
        if type.rank > 1 and self.chance(0.6):
            same = isinstance(x, Transpose) and len(x.perm.ints) == type.rank and self.chance(0.8)
            perm = [axis % type.rank for axis in x.perm.ints] if same else self.perm(type.rank)
            return self.transposed(self.input(type.permuted(np.argsort(perm).tolist())), perm)
        return self.input(type)

    def operand(self, x):
        """A second operand for an elementwise operator on `x`."""
        type = typed(x).type
        if self.chance(0.6):
            return self.compressed(self.constant(type, self.broadcastable(type.shape)))
        return self.partner(x, self.broadcastable(type.shape) if self.chance(0.3) else None)

    def either_way(self, operator, a, b, **options):
        return operator(*((b, a) if self.chance(0.4) else (a, b)), **options)

    def transposed(self, x, perm):
        negative = self.chance(0.03)
        return typed(Transpose(x, i32(axis - len(perm) * negative for axis in perm)))

    # Growth

    def step(self, x):
        """One move on `x`; `x` itself if none that was tried suits it."""
        type = typed(x).type
        if self.depth == DEEPEST:
            return x
        moves = []
        for function, weight in _moves_for(type.dtype, type.quantization, type.rank):
            moves += [function] * (weight * (12 if function in self.favourites else 1))
        for _ in range(4):
            self.depth += 1
            try:
                return self._accepted(self.pick(moves)(self, x, x.type.shape))
            except (Unfit, ShapeError):
                continue
            finally:
                self.depth -= 1
        return x

    def _accepted(self, result):
        made = [n for n in unattached([typed(result)]) if not isinstance(n, Multiple)]
        for node in made:
            shape = node.type.shape
            need(shape is not None and None not in shape and 0 not in shape and len(shape) <= 6)
            count = dim.substitute(node.type.element_count, {"N": 3, "M": 5, "K": 7})
            need(0 < count <= self.most_elements)
        self.tensors += [n for n in made if _varies(n) and n not in self.tensors]
        return result

    def grow(self, start, steps):
        """Returns the tensors at the ends of the paths, and a few on the way."""
        self.tensors.append(current := start)
        ends = []
        for _ in range(steps):
            if self.chance(0.15):
                ends.append(current)
                current = self.pick(self.tensors)
            current = self.step(current)
        needed = set(unattached([current]))
        ends = [end for end in ends if end not in needed and self.chance(0.9)]
        return [*ends, *(self.pick(self.tensors) for _ in range(2) if self.chance(0.12)), current]


def _varies(node):
    """Whether a tensor is data, rather than a constant or a size."""
    return any(isinstance(n, Input) for n in unattached([node])) and node.content is None
