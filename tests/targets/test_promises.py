"""A few of the random graphs that tools/target_sweep.py runs by the thousand."""

from random import Random

import pytest

from circleopt.targets.target import BUILT_IN
from tests.fuzzing.graphs import random_module
from tests.fuzzing.promises import Subject
from tests.targets.promises import breach


@pytest.mark.filterwarnings("ignore::circleopt.CircleOptWarning")
@pytest.mark.parametrize("seed", range(12))
def test_random_graph_on_every_target(seed):
    subject = Subject(random_module(Random(seed)))
    assert [str(found) for name in BUILT_IN if (found := breach(subject, name))] == []
