import pytest

from circleopt import nodes as op
from circleopt.nodes import Act
from circleopt.types import Type
from tests.support import assert_declines, assert_rewrites, model, op_counts, tensor, weights


def lstm(x, batch, peephole=None, **options):
    def gates(*shape):
        return [weights(*shape, seed=seed) for seed in range(4)]

    states = [op.Variable(name=name, type=Type("f32", (batch, 5))) for name in "hc"]
    extras = [peephole and weights(5, seed=seed) for seed in (7, 8, 9)]
    parameters = [*gates(5, 4), *gates(5, 5), *extras, *gates(5), None, None, *states]
    return op.UnidirectionalSequenceLstm(
        x, parameters, fused_activation_function=Act.TANH, **options
    )


@pytest.mark.parametrize("time_major", [False, True])
def test_unrolled_lstm(time_major):
    x = tensor(2, 3, 4)
    y = lstm(x, 3 if time_major else 2, time_major=time_major, cell_clip=0.8)
    module = assert_rewrites(model(x, y), "unroll_unidirseqlstm")
    assert "UnidirectionalSequenceLstm" not in op_counts(module)


def test_lstm_with_peepholes_NEG():
    x = tensor(2, 3, 4)
    assert_declines(model(x, lstm(x, 2, peephole=True)), "unroll_unidirseqlstm")
