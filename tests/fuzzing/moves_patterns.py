"""Operators as exporters spell them out, each with its near misses; shuffles; calls and state."""

import math

import numpy as np

from circleopt import Graph
from circleopt import nodes as op
from circleopt.nodes import Act, Const, Input, i32
from circleopt.nodes.base import unattached
from circleopt.shape_infer import typed
from circleopt.types import Type, dim
from tests.fuzzing.grower import Grower, fixed, move, need, shape_of
from tests.fuzzing.moves_elementwise import positive
from tests.fuzzing.moves_movement import reshaped
from tests.fuzzing.moves_neural import NUMERIC, TO_NCHW, TO_NHWC, convolve, dense


class Spelling:
    """Arithmetic on `x` that now and then slips: in a number, an activation or an operand."""

    def __init__(self, g, x):
        self.g, self.source = g, x

    @property
    def x(self):
        return self.g.partner(self.source) if self.g.chance(0.03) else self.source

    def number(self, value):
        ones = [1] * (self.g.between(0, min(self.source.type.rank + 1, 4)) * self.g.chance(0.2))
        return Const(np.full(ones, self.g.near(value), np.float32))

    def _binary(self, operator, a, b):
        a, b = (self.number(v) if isinstance(v, int | float) else v for v in (a, b))
        options = self.g.activation(0.03) if operator.option_defaults else {}
        commutes = operator not in (op.Sub, op.Div) or self.g.chance(0.02)
        return (
            self.g.either_way(operator, a, b, **options) if commutes else operator(a, b, **options)
        )

    def add(self, a, b):
        return self._binary(op.Add, a, b)

    def sub(self, a, b):
        return self._binary(op.Sub, a, b)

    def mul(self, *factors):
        product, *rest = self.g.shuffled(factors)
        for factor in rest:
            product = self._binary(op.Mul, product, factor)
        return product

    def div(self, a, b):
        if isinstance(b, int | float) and self.g.chance(0.5):
            return self.mul(a, 1 / b)
        return op.Div(a, self.number(b) if isinstance(b, int | float) else b)

    def max(self, a, b):
        return op.Relu(a) if b == 0 and self.g.chance(0.5) else self._binary(op.Maximum, a, b)

    def min(self, a, b):
        return self._binary(op.Minimum, a, b)

    def clip(self, a, low, high):
        if (low, high) == (0, 6) and self.g.chance(0.4):
            return op.Relu6(a)
        if self.g.chance(0.5):
            return self.max(self.min(a, high), low)
        return self.min(self.max(a, low), high)

    def square(self, a):
        return self.g.pick([op.Square(a), op.Mul(a, a), op.Pow(a, Const(2.0))])

    def over_root(self, a, b):
        """a / sqrt(b)"""
        if self.g.chance(0.4):
            return op.Div(a, op.Sqrt(b))
        return self.mul(
            a, op.Rsqrt(b) if self.g.chance(0.6) else self.div(self.number(1), op.Sqrt(b))
        )

    def epsilon(self, a):
        return op.Add(a, Const(self.g.pick([1e-5, 1e-3, 0.1])))

    def axes(self, *usual):
        rank = self.source.type.rank
        chosen = self.g.near(usual, (0,), (rank - 1,), tuple(range(rank)))
        return i32(self.g.spelled(axis % rank, rank) for axis in chosen)

    def along(self, axis):
        """A constant that varies along one axis."""
        shape = self.source.type.shape
        axis = self.g.near(axis, 0, -1) % len(shape)
        need(fixed(shape[axis]))
        return self.g.constant(Type("f32"), [shape[axis]] + [1] * (len(shape) - 1 - axis))


@move(8, "float")
def activation(g, x, shape):
    s = Spelling(g, x)
    slope = (
        g.pick([0.1, 0.2, 1.5, -0.3]) if g.chance(0.5) or not shape else s.along(g.pick([1, -1]))
    )
    match g.pick(["clip", "clip", "swish", "swish", "leaky", "prelu", "select", "gelu", "other"]):
        case "clip":
            return s.clip(x, *g.pick([(0, 6), (0, 6), (-1, 1), (0, 1), (-2, 3), (6, 0)]))
        case "swish":
            gate = g.pick(
                [
                    s.clip(s.add(s.x, 3), 0, 6),
                    op.Add(s.x, s.number(3), fused_activation_function=Act.RELU6),
                ]
            )
            hard_sigmoid = s.clip(s.add(s.div(s.x, 6), 0.5), 0, 1)
            return g.pick([s.div(s.mul(x, gate), 6), s.mul(x, gate, 1 / 6), s.mul(x, hard_sigmoid)])
        case "leaky":
            return s.max(x, s.mul(s.x, slope))
        case "prelu":
            below = g.pick(
                [s.min(s.x, 0), s.mul(s.sub(s.x, op.Abs(s.x)), 0.5), op.Neg(op.Relu(op.Neg(x)))]
            )
            return s.add(s.max(x, 0), s.mul(below, slope))
        case "select":
            comparison = g.pick([op.Greater, op.GreaterEqual, op.Less])
            sides = [x, s.mul(s.x, slope)][:: g.near(-1 if comparison is op.Less else 1, 1, -1)]
            return op.SelectV2(comparison(s.x, Const(g.near(0.0, 0.5))), *sides)
        case "gelu":
            cube = g.pick([op.Pow(s.x, Const(3.0)), s.mul(s.x, s.x, s.x)])
            inner = s.mul(s.add(s.x, s.mul(cube, 0.044715)), math.sqrt(2 / math.pi))
            return s.mul(x, 0.5, s.add(op.Tanh(inner), 1))
    logistic = s.div(s.number(1), op.Add(op.Exp(op.Neg(op.Tanh(x))), Const(1.0)))
    return g.pick([logistic, s.mul(x, op.Logistic(s.x)), s.over_root(s.x, positive(g, x))])


@move(7, "float", range(1, 5))
def normalization(g, x, shape):
    s, keep = Spelling(g, x), {"keep_dims": g.near(True, False)}
    style = g.pick(["softmax", "l2", "rms", "layer", "instance", "instance"])
    if style == "softmax":
        axes = s.axes(g.pick([-1, -1, 1]))
        shifted = op.Sub(x, op.ReduceMax(x, g.near(axes, s.axes(0)), **keep))
        powers = op.Exp(shifted if g.chance(0.8) else op.Tanh(x))
        total = op.Sum(powers, axes, **keep)
        return s.div(powers, total) if g.chance(0.8) else s.sub(shifted, op.Log(total))
    if style == "l2":
        total = op.Sum(s.square(s.x), s.axes(g.pick([-1, -1, 1])), **keep)
        floor = Const(g.pick([1e-12, 1e-12, 1e-6, 0.5]))
        if g.chance(0.4):
            return op.Div(x, op.Maximum(op.Sqrt(total), floor))
        return s.over_root(x, g.pick([op.Maximum, op.Add])(total, floor))
    if style == "rms":
        y = s.over_root(x, s.epsilon(op.Mean(s.square(s.x), s.axes(-1), **keep)))
        return s.mul(y, s.along(-1)) if g.chance(0.7) else y
    channel, space = -1, [-1]
    if style == "instance":
        need(len(shape) >= 3)
        channel = g.pick([1, len(shape) - 1])
        space = [axis for axis in range(1, len(shape)) if axis != channel]
    mean = op.Mean(s.x, s.axes(*space), **keep)
    centred = s.sub(x, mean)
    squares = s.square(centred) if g.chance(0.6) else op.SquaredDifference(s.x, mean)
    variance = s.epsilon(op.Mean(squares, s.axes(*space), **keep))
    if g.chance(0.3):
        scale = s.mul(op.Rsqrt(variance), s.along(channel))
        return s.add(s.mul(s.x, scale), s.sub(s.along(channel), s.mul(mean, scale)))
    y = s.over_root(centred, variance)
    y = s.mul(y, s.along(channel)) if g.chance(0.8) else y
    return s.add(y, s.along(channel)) if g.chance(0.8) else y


@move(2, "float", [3, 4])
def rotary_embedding(g, x, shape):
    s, depth, rank = Spelling(g, x), shape[-1], len(shape)
    need(fixed(*shape[-2:]) and depth % 2 == 0)
    low, high = op.Split(i32(-1), s.x, num_splits=2).results
    if g.chance(0.6):
        size = i32([-1] * (rank - 1) + [depth // 2])
        low, high = (op.Slice(s.x, i32([0] * (rank - 1) + [at]), size) for at in (0, depth // 2))
    halves = g.near([op.Neg(high), low], [high, op.Neg(low)], [op.Neg(low), high])
    table = g.pick([[1] * (rank - 2) + [*shape[-2:]], [1] * (rank - 1) + [depth], shape[-2:]])
    sin, cos = (g.constant(x.type, table) if g.chance(0.7) else g.partner(x, table) for _ in "sc")
    return s.add(s.mul(x, cos), s.mul(op.Concatenation(halves, axis=-1), sin))


def _nchw_convolution(g, x, channels=None):
    image = g.transposed(x, TO_NHWC)
    y = typed(convolve(g, image))
    need(channels is None or y.type.shape[-1] % channels == 0)
    return g.transposed(y, TO_NCHW)


@move(10, NUMERIC, [4])
def shuffle(g, x, shape):
    """Channel shuffle and pixel shuffle, between convolutions or not."""
    style = g.pick(["channels", "pixels", "unshuffle"])
    if g.chance(0.6):
        x = _nchw_convolution(g, x, {"channels": 2, "pixels": 4}.get(style))
    batch, channels, height, width = shape_of(x)
    need(fixed(channels))
    if style == "channels":
        if g.chance(0.4):
            x = typed(op.Concatenation([x, g.partner(x)], axis=1))
            channels *= 2
        groups = g.pick(n for n in (2, 3) if channels % n == 0)
        apart, perm = [batch, groups, channels // groups, height, width], [0, 2, 1, 3, 4]
        joined = [batch, channels, height, width]
    elif style == "pixels":
        need(channels % 4 == 0)
        apart, perm = g.pick(
            [
                ([batch, channels // 4, 2, 2, height, width], [0, 1, 4, 2, 5, 3]),
                ([batch, 2, 2, channels // 4, height, width], [0, 3, 4, 1, 5, 2]),
            ]
        )
        joined = [batch, channels // 4, dim.mul(height, 2), dim.mul(width, 2)]
    else:
        need(fixed(height, width) and height % 2 == width % 2 == 0)
        apart, perm = [batch, channels, height // 2, 2, width // 2, 2], [0, 1, 3, 5, 2, 4]
        joined = [batch, channels * 4, height // 2, width // 2]
    perm = g.near(perm, g.shuffled(perm), [*perm[:-2], perm[-1], perm[-2]])
    y = reshaped(g, g.transposed(reshaped(g, x, apart), perm), joined)
    if style == "channels" and channels % 2 == 0 and g.chance(0.4):
        kept, worked = map(typed, op.Split(i32(1), y, num_splits=2).results)
        g.tensors.append(kept)
        return _nchw_convolution(g, worked)
    return _nchw_convolution(g, y) if g.chance(0.6) else y


@move(4, "float", [3])
def attention(g, x, shape):
    batch, length, depth = shape
    need(fixed(depth))
    heads, width = g.between(1, 3), g.between(1, 3)

    def projection(count):
        weights = g.constant(x.type, [count * heads * width, depth])
        bias = g.constant(x.type, weights.shape[:1]) if g.chance(0.7) else None
        return op.FullyConnected(x, weights, bias, keep_num_dims=g.chance(0.7))

    if g.chance(0.4):
        packed = reshaped(g, projection(3), [batch, length, 3, heads, width])
        q, k, v = op.Unpack(g.transposed(packed, [2, 0, 3, 1, 4]), num=3).results
    else:
        split = (reshaped(g, projection(1), [batch, length, heads, width]) for _ in "qkv")
        q, k, v = (g.transposed(part, [0, 2, 1, 3]) for part in split)
    scores = op.Mul(op.BatchMatMul(q, g.transposed(k, [0, 1, 3, 2])), Const(0.1))
    mixed = g.transposed(op.BatchMatMul(op.Softmax(scores), v), [0, 2, 1, 3])
    return dense(g, reshaped(g, mixed, [batch, length, heads * width]))


def _body(g, type, name):
    """A graph from one tensor of this type to another."""
    start, inner = Input(name=f"{name}_in", type=type), Grower(g.random, g.depth)
    end = inner.grow(start, g.between(0, 2))[-1]
    need(end.type == type and not inner.statements)
    need([n for n in unattached([end]) if isinstance(n, Input)] == [start])
    return start, end


@move(1, "float")
def control_flow(g, x, shape):
    if g.chance(0.6):
        bodies = [_body(g, x.type, name) for name in ("then", "else")]
        then, otherwise = (Graph([a], [b], name=a.name[:-3]) for a, b in bodies)
        condition = (
            Const(np.array([g.chance(0.5)])) if g.chance(0.6) else Input(type=Type("bool", [1]))
        )
        return op.If(condition, [x], then_subgraph=then, else_subgraph=otherwise).results[0]
    start, end = _body(g, x.type, "body")
    turn, seen = (Input(name="turn", type=Type("i32", [])) for _ in range(2))
    body = Graph([turn, start], [op.Add(turn, i32(1)), end], name="body")
    cond = Graph([seen, Input(type=x.type)], [op.Less(seen, i32(g.between(0, 2)))], name="cond")
    return op.While([i32(0), x], cond_subgraph=cond, body_subgraph=body).results[1]


@move(1, "float")
def variable(g, x, shape):
    """Reads on either side of an assignment."""
    need(fixed(*shape) and not g.statements)
    handle = typed(op.VarHandle(container="", shared_name="v"))
    before, after = (op.ReadVariable(handle, type=x.type) for _ in range(2))
    g.statements += [op.AssignVariable(handle, x), before]
    g.statements += [op.AssignVariable(handle, typed(op.Tanh(x))), after]
    return op.Sub(before, after)


@move(3, "float", [4])
def group_norm(g, x, shape):
    """It reads an input of its own, for the other moves keep their images small."""
    batch, groups, size = g.pick([1, 2, dim.symbol("N")]), g.between(1, 3), g.between(1, 3)
    image = [batch, groups * size, g.between(4, 5), g.between(4, 6)]
    x = g.input(x.type.with_shape(image))
    row = [size, image[2] * image[3]] if g.chance(0.3) else [size * image[2] * image[3]]
    rows = [batch, groups] if g.chance(0.5) else [dim.mul(batch, groups)]
    flat = reshaped(g, x, [*rows, *row])
    s, axes = Spelling(g, flat), list(range(len(rows), len(rows) + len(row)))

    def mean(y):
        return op.Mean(y, i32(g.near(axes, axes[-1:], [0])), keep_dims=True)

    centred = s.sub(s.x, mean(flat))
    scale = op.Rsqrt(s.add(mean(s.mul(centred, centred)), 1e-3))
    return reshaped(g, typed(s.mul(centred, scale)), image)
