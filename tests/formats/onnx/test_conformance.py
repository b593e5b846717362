"""A seeded share of the onnx package's node cases; tools/onnx_conformance.py runs them all."""

import pkgutil
import random

from onnx.backend.test.case import node as node_cases

from tests.support import child
from tools import onnx_conformance as conformance

SLOW_TO_MAKE = ("attention", "averagepool", "lppool", "maxpool", "deformconv", "image_decoder")


def test_no_case_is_wrong_and_nine_in_ten_match():
    rng = random.Random(0)
    modules = sorted(module.name for module in pkgutil.iter_modules(node_cases.__path__))
    quick = [name for name in modules if not name.endswith(SLOW_TO_MAKE)]
    cases = sorted(conformance.cases(quick), key=lambda case: case.name)
    judged = [(case, *conformance.judge(case, child)) for case in rng.sample(cases, 400)]
    assert [(c.name, why) for c, verdict, why in judged if verdict == conformance.WRONG] == []
    promised = [verdict for case, verdict, _ in judged if conformance.is_promised(case)]
    assert promised.count(conformance.MATCHES) >= 0.9 * len(promised) > 100
