"""Operators that work on each element alone, broadcasting their operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from circleopt.nodes.base import Node
from circleopt.nodes.traits import Commutative, Decides, FusesActivation, Rounds
from circleopt.schema import options as opt


class Elementwise(Node):
    """Each element of the result depends on that element of each operand only."""


class Unary(Elementwise):
    x: Node


class Binary(Elementwise):
    x: Node
    y: Node


class Comparison(Binary, Decides):
    """A binary operator with a bool result."""


class Abs(Unary, code="ABS", table="AbsOptions"): ...


class Ceil(Unary, Rounds, code="CEIL"): ...


class Cos(Unary, code="COS", table="CosOptions"): ...


class Elu(Unary, code="ELU"): ...


class Exp(Unary, code="EXP", table="ExpOptions"): ...


class FakeQuant(Unary, Rounds, opt.FakeQuantOptions, code="FAKE_QUANT"): ...


class Floor(Unary, Rounds, code="FLOOR"): ...


class Gelu(Unary, opt.GeluOptions, code="GELU"): ...


class HardSwish(Unary, code="HARD_SWISH", table="HardSwishOptions"): ...


class LeakyRelu(Unary, opt.LeakyReluOptions, code="LEAKY_RELU"): ...


class Log(Unary, code="LOG"): ...


class LogicalNot(Unary, code="LOGICAL_NOT", table="LogicalNotOptions"): ...


class Logistic(Unary, code="LOGISTIC"): ...


class Neg(Unary, code="NEG", table="NegOptions"): ...


class Relu(Unary, code="RELU"): ...


class Relu0To1(Unary, code="RELU_0_TO_1"): ...


class Relu6(Unary, code="RELU6"): ...


class ReluN1To1(Unary, code="RELU_N1_TO_1"): ...


class Round(Unary, Rounds, code="ROUND"): ...


class Rsqrt(Unary, code="RSQRT"): ...


class Sign(Unary, Decides, code="SIGN", table="SignOptions"): ...


class Sin(Unary, code="SIN"): ...


class Sqrt(Unary, code="SQRT"): ...


class Square(Unary, code="SQUARE", table="SquareOptions"): ...


class Tanh(Unary, code="TANH"): ...


class ZerosLike(Unary, code="ZEROS_LIKE", table="ZerosLikeOptions"): ...


class Bucketize(Unary, Decides, opt.BucketizeOptions, code="BUCKETIZE"): ...


class ComplexAbs(Unary, code="COMPLEX_ABS"): ...


class Imag(Unary, code="IMAG"): ...


class Real(Unary, code="REAL"): ...


class Quantize(Unary, Rounds, code="QUANTIZE", table="QuantizeOptions"):
    """The node's `type` says what to quantize to."""


class Dequantize(Unary, code="DEQUANTIZE", table="DequantizeOptions"):
    """To float32, from a quantized type or from float16."""


class Cast(Unary, opt.CastOptions, code="CAST"):
    """Converts to the dtype of the node's `type`, or without one to `out_data_type`."""

    def stored_options(self) -> dict[str, Any]:
        return {"in_data_type": self.x.type.dtype, "out_data_type": self.type.dtype}


class Add(Binary, FusesActivation, Commutative, opt.AddOptions, code="ADD"): ...


class Atan2(Binary, code="ATAN2", table="ATan2Options"): ...


class BitwiseXor(Binary, code="BITWISE_XOR", table="BitwiseXorOptions"): ...


class Div(Binary, FusesActivation, opt.DivOptions, code="DIV"): ...


class FloorDiv(Binary, Rounds, code="FLOOR_DIV", table="FloorDivOptions"): ...


class FloorMod(Binary, Rounds, code="FLOOR_MOD", table="FloorModOptions"): ...


class LogicalAnd(Binary, Commutative, code="LOGICAL_AND", table="LogicalAndOptions"): ...


class LogicalOr(Binary, Commutative, code="LOGICAL_OR", table="LogicalOrOptions"): ...


class Maximum(Binary, code="MAXIMUM", table="MaximumMinimumOptions"): ...


class Minimum(Binary, code="MINIMUM", table="MaximumMinimumOptions"): ...


class Mul(Binary, FusesActivation, Commutative, opt.MulOptions, code="MUL"): ...


class Pow(Binary, code="POW", table="PowOptions"): ...


class PRelu(Binary, code="PRELU"):
    """`y` is the slope for negative `x`."""


class RightShift(Binary, code="RIGHT_SHIFT", table="RightShiftOptions"): ...


class SquaredDifference(Binary, code="SQUARED_DIFFERENCE", table="SquaredDifferenceOptions"): ...


class Sub(Binary, FusesActivation, opt.SubOptions, code="SUB"): ...


class Equal(Comparison, Commutative, code="EQUAL", table="EqualOptions"): ...


class Greater(Comparison, code="GREATER", table="GreaterOptions"): ...


class GreaterEqual(Comparison, code="GREATER_EQUAL", table="GreaterEqualOptions"): ...


class Less(Comparison, code="LESS", table="LessOptions"): ...


class LessEqual(Comparison, code="LESS_EQUAL", table="LessEqualOptions"): ...


class NotEqual(Comparison, Commutative, code="NOT_EQUAL", table="NotEqualOptions"): ...


class AddN(Elementwise, code="ADD_N", table="AddNOptions"):
    """All operands have one shape."""

    xs: Sequence[Node]


class SelectV2(Elementwise, code="SELECT_V2", table="SelectV2Options"):
    condition: Node
    x: Node
    y: Node


class Select(Node, code="SELECT", table="SelectOptions"):
    """Does not broadcast, except that a condition of rank 1 picks along the first axis."""

    condition: Node
    x: Node
    y: Node
