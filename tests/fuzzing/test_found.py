"""Graphs on which the random search once saw a promise broken, each with the reason on top."""

import re
from pathlib import Path

import pytest

import circleopt
from tests.fuzzing.promises import DEFAULT, Subject
from tests.fuzzing.runs import GPU, ON_CPU
from tests.runtimes import HAS_GPU
from tests.targets.promises import first_breach

pytestmark = pytest.mark.filterwarnings("ignore::circleopt.CircleOptWarning")

_TEXT = Path(__file__).with_name("found.ctxt").read_text()
_CASES = re.findall(r"^// (\S+): (.*)\n((?:(?!//).*\n)+)", _TEXT, re.MULTILINE)


@pytest.mark.parametrize(
    ("selection", "text"), [pytest.param(s, t, id=why) for s, why, t in _CASES]
)
def test_keeps_its_promises(selection, text):
    runtimes = (*ON_CPU, *[GPU] * HAS_GPU)
    for seed in range(3):  # of the inputs
        subject = Subject(
            circleopt.parse(text), seed, runtimes=runtimes, thorough=seed == 0, isolated=True
        )
        assert subject.runs
        assert first_breach(subject, DEFAULT if selection == "default" else selection) is None
