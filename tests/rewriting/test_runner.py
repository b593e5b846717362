import pytest

import circleopt
from circleopt import CircleOptError, Graph, PhaseListener, PhaseRunner, PhaseStrategy, rewrite
from circleopt import nodes as op
from circleopt.errors import InternalError
from circleopt.nodes import i32
from circleopt.passes import forward_transpose, infer_shapes, remove_redundant_transpose
from tests.support import assert_declines, model, op_counts, tensor
from tools.synthetic import residual_network


class Scripted:
    """A pass that claims a change on its first few runs."""

    def __init__(self, name, changes):
        self.name, self.changes = name, changes

    def run(self, graph):
        self.changes -= 1
        return self.changes >= 0


class Log(PhaseListener):
    def __init__(self):
        self.begun, self.ended = "", ""

    def begin_pass(self, current, graph):
        self.begun += current.name

    def end_pass(self, current, graph, changed):
        self.ended += current.name.upper() if changed else current.name


def small_graph(**fields):
    x = tensor(2, 3)
    return Graph([x], [op.Abs(x)], **fields)


@pytest.mark.parametrize(
    ("strategy", "ended"),
    [(PhaseStrategy.RESTART, "aBaBabc"), (PhaseStrategy.SATURATE, "aBcaBcab")],
)
def test_order_of_passes(strategy, ended):
    log, passes = Log(), [Scripted("a", 0), Scripted("b", 2), Scripted("c", 0)]
    assert PhaseRunner(small_graph(), strategy, [log]).run(passes)
    assert (log.begun, log.ended) == (ended.lower(), ended)


@rewrite(op.Abs)
def to_neg(n):
    return op.Neg(n.x)


@rewrite(op.Neg)
def to_abs(n):
    return op.Abs(n.x)


def test_passes_that_undo_each_other_are_named():
    with pytest.raises(CircleOptError, match="to_(neg|abs), to_(neg|abs) keep undoing each other"):
        PhaseRunner(small_graph()).run([infer_shapes, to_neg, to_abs])


def test_a_failing_pass_is_named_with_its_node():
    @rewrite(op.Abs)
    def broken(n):
        return n.no_such_field

    with pytest.raises(InternalError, match=r"pass broken failed at operator 0 \(ABS"):
        broken.run(small_graph())


def test_a_replacement_of_another_shape_is_refused():
    @rewrite(op.Abs)
    def flatten(n):
        return op.Reshape(n.x, i32([6]))

    with pytest.raises(InternalError, match="cannot stand for"):
        flatten.run(small_graph())


def test_an_activation_that_kernels_ignore_NEG():
    @rewrite(op.Tanh)
    def fuse_tanh(n):
        return n.x.with_fields(fused_activation_function=op.Act.TANH)

    x = tensor(3)
    assert_declines(model(x, op.Tanh(op.Add(x, x))), fuse_tanh)


@pytest.mark.parametrize("attribute", ["compiler", "external_symbol", "skip_optimization"])
def test_protected_graphs_NEG(attribute):
    assert to_neg.run(small_graph())
    assert not to_neg.run(small_graph(attributes={attribute: "yes"}))


def count_visits(monkeypatch, work):
    visits = []
    attempt = circleopt.rewriting.runner._Phase._attempt
    monkeypatch.setattr(
        circleopt.rewriting.runner._Phase,
        "_attempt",
        lambda *all: visits.append(1) or attempt(*all),
    )
    work()
    monkeypatch.undo()
    return len(visits)


def test_sinking_many_transposes_takes_linear_work(monkeypatch):
    def sink(length):
        end = x = tensor(2, 3)
        for _ in range(length):
            end = op.Sin(op.Transpose(end, i32([1, 0])))
        module = model(x, end)
        PhaseRunner(module.main).run([infer_shapes, remove_redundant_transpose, forward_transpose])
        assert op_counts(module) == {"Sin": length}

    short, long = (count_visits(monkeypatch, lambda n=n: sink(n)) for n in (50, 500))
    assert long <= 11 * short


def test_the_default_pipeline_makes_linearly_many_calls():
    """Every Python call counts, so this also covers the passes that work on the whole graph."""
    import cProfile
    import pstats

    def calls(ops):
        module = residual_network(ops)
        with cProfile.Profile() as profile:
            circleopt.optimize(module)
        assert op_counts(module)["Transpose"] == 2
        return pstats.Stats(profile).total_calls

    calls(200)  # fills caches, and imports what loads on demand
    assert calls(2000) <= 11 * calls(200)
