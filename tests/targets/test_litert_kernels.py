"""The table of element types, against LiteRT itself."""

import numpy as np
import pytest

from circleopt import nodes as op
from circleopt.targets.litert_kernels import takes
from circleopt.types import Quantization, Type
from tests.support import model, run
from tests.targets.litert_probes import PLAIN, PROBED, QUANTIZED, type_of, works

TYPES = [type_of(name, False) for name in PLAIN.split()]
TYPES += [type_of(name, True) for name in QUANTIZED.split()]


def test_every_listed_type_gives_right_answers():
    listed = [(cls, type) for cls in PROBED for type in TYPES if takes(cls, type)]
    assert len(listed) > 500
    assert [pair for pair in listed if not works(*pair)] == []


def test_int4_weights_are_dequantized():
    stored = op.Const(np.int8([-8, 7]), type=Type("i4", None, Quantization(0.5)))
    assert takes(op.Dequantize, stored.type)
    assert run(model([], op.Dequantize(stored)), [])[0].tolist() == [-4, 3.5]


# Many of the other unlisted types abort the runtime, which is slow to start again.
@pytest.mark.parametrize(
    ("cls", "name", "quantized"),
    [
        (op.Div, "i64", False),
        (op.Unpack, "i64", False),
        (op.Split, "bool", False),
        (op.ArgMax, "i64", False),
        (op.Relu, "i32", False),
        (op.BatchMatMul, "u8", True),
        (op.HardSwish, "i16", True),
    ],
)
def test_an_unlisted_type_fails(cls, name, quantized):
    assert not takes(cls, type_of(name, quantized))
    assert not works(cls, type_of(name, quantized))
