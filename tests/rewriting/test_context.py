"""A run's state is its own."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import circleopt
from circleopt import nodes as op
from tests.support import op_counts

SPELLED_OUT = "def @main(%x: f32[1, 8]) { return %x * relu6(%x + 3.0) / 6.0 }"


def test_a_rewrite_that_asks_gets_the_target():
    seen = []

    @circleopt.rewrite(op.Relu6)
    def look(n, context):
        seen.append(context.target.reasons(n))

    picky = circleopt.Target("picky", {op.Binary: []})
    circleopt.optimize(circleopt.parse(SPELLED_OUT), [look], target=picky)
    assert seen[0] == ("the target has no RELU6 operator",)


def test_two_threads_with_two_targets_do_not_disturb_each_other():
    both_running = Barrier(2, timeout=60)

    def optimized(operators):
        class Rendezvous(circleopt.PhaseListener):
            met = False

            def begin_pass(self, current, graph):
                if current.name == "fuse_hardswish" and not self.met:
                    self.met = both_running.wait() >= 0

        module = circleopt.parse(SPELLED_OUT)
        target = circleopt.Target("device", {operators: []})
        circleopt.optimize(module, target=target, listeners=[Rendezvous()])
        return op_counts(module)

    with ThreadPoolExecutor(2) as pool:
        fused, spelled = pool.map(optimized, [op.Elementwise, (op.Binary, op.Relu6)])
    assert fused == {"HardSwish": 1}
    assert spelled == {"Add": 1, "Mul": 2}
