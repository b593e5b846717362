import circleopt
from circleopt import nodes as op
from circleopt.nodes import Padding, i32
from tests.support import model, op_counts, tensor, weights


def test_long_names_use_up_no_spare_bytes_where_a_rewrite_only_removes():
    y = x = tensor(1, 4, 4, 2)
    for index in range(30):
        padded = op.Pad(y, i32([[0, 0], [1, 1], [1, 1], [0, 0]]))
        filter, bias = weights(2, 3, 3, 2, seed=index), weights(2, seed=index)
        y = op.Conv2D(padded, filter, bias, padding=Padding.VALID, name=f"{index}{'/layer' * 50}")
    circleopt.optimize(module := model(x, y, "tflite"))
    assert op_counts(module) == {"Conv2D": 30}
