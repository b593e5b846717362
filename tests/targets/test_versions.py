import numpy as np
import pytest

import circleopt
from circleopt import nodes as op
from tests.support import model, tensor, to_bytes


@pytest.mark.parametrize(("format", "expected"), [("tflite", [2, 2]), ("circle", [2, 3])])
def test_a_new_operator_takes_the_version_that_an_old_tflite_file_gives_its_like(format, expected):
    x, half = tensor(2), op.Const(np.float16([1, 2]))
    old, new = op.Dequantize(half, extras={"version": 2}), op.Dequantize(half)
    saved = circleopt.load(to_bytes(model(x, op.Add(op.Add(x, old), new), format)))
    dequantizes = [n for n in saved.main.operators() if isinstance(n, op.Dequantize)]
    assert [n.extras["version"] for n in dequantizes] == expected
