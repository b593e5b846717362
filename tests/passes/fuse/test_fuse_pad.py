from functools import partial
from itertools import product

import numpy as np

import circleopt
from circleopt import nodes as op
from circleopt.nodes import Padding, i32
from tests.passes.fuse.layers import image
from tests.support import model, run, weights


def column_filter(x, taps, **options):
    return op.Conv2D(x, weights(4, taps, 1, 4), weights(4), **options)


def test_pad_goes_exactly_where_same_padding_gives_the_same():
    for size, taps, stride, before, after in product((5, 6), (2, 3), (1, 2), (0, 1), (0, 1, 2)):
        x, y = image(1, size, 1, 4), image(1, size, 1, 4)
        layer = partial(column_filter, taps=taps, stride_h=stride)
        margins = i32([[0, 0], [before, after], [0, 0], [0, 0]])
        padded = model(x, layer(op.Pad(x, margins), padding=Padding.VALID))
        feed = [weights(1, size, 1, 4).array]
        (want,), (same,) = run(padded, feed), run(model(y, layer(y)), feed)
        equal = want.shape == same.shape and np.allclose(want, same, atol=1e-4)
        assert circleopt.optimize(padded, ["fuse_pad"]).changed == equal
