import circleopt
from circleopt import nodes as op
from circleopt.driver.bisection import first_breaking_change
from circleopt.nodes import Const
from circleopt.rewriting.passes import graph_pass
from tests.support import model, tensor, to_bytes


def chain():
    y = x = tensor(8)
    for index in range(5):
        y = op.Neg(op.Sin(y, name=f"sin{index}"), name=f"neg{index}")
    return model(x, y)


def running(*passes):
    return lambda module, listeners: circleopt.optimize(module, passes, listeners=listeners)


@circleopt.rewrite(op.Neg)
def sound(n):
    return op.Mul(n.x, Const(-1.0))


@circleopt.rewrite(op.Sin)
def wrong_from_the_third(n):
    return op.Cos(op.Sub(n.x, Const(1.5707963 if n.name < "sin2" else 1.5)))


@graph_pass
def unrunnable(graph):
    targets = [node for node in graph.nodes if node.name == "sin3" and isinstance(node, op.Sin)]
    for node in targets:
        graph.replace(node, op.Out(op.Custom([node.x], custom_code="Mine"), 0, type=node.type))
    return bool(targets)


def test_first_wrong_rewrite_is_named():
    module = chain()
    before = to_bytes(module)
    culprit = first_breaking_change(module, running(sound, wrong_from_the_third))
    assert str(culprit) == 'pass wrong_from_the_third broke it at subgraph 0, SIN "sin2" (change 8)'
    assert culprit.verdict.status == "different"
    assert to_bytes(module) == before


def test_whole_graph_pass_that_makes_it_unrunnable_is_named():
    culprit = first_breaking_change(chain(), running(sound, unrunnable))
    assert (culprit.pass_name, culprit.place) == ("unrunnable", 'subgraph 0, SIN "sin3"')
    assert culprit.verdict.status == "unverified"


def test_sound_passes_are_not_blamed():
    assert first_breaking_change(chain(), running(sound)) is None


def test_pass_is_named_when_only_an_edge_case_shows_its_fault():
    @circleopt.rewrite(op.Minimum)
    def unclamped(n):
        return n.x

    module = circleopt.parse("def @main(%x: f32[8]) { -minimum(%x, 1e6) }")
    assert first_breaking_change(module, running(sound, unclamped)).pass_name == "unclamped"
