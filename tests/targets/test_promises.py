"""A few of the random graphs that tools/fuzz_graphs.py runs by the thousand."""

from random import Random

import pytest

from circleopt.targets.target import BUILT_IN
from tests.fuzzing.graphs import random_module
from tests.fuzzing.promises import Subject
from tests.targets.promises import breach


@pytest.mark.filterwarnings("ignore::circleopt.CircleOptWarning")
@pytest.mark.parametrize("target", BUILT_IN)
def test_random_graphs(target):
    own = 12 + 3 * list(BUILT_IN).index(target)
    subjects = (Subject(random_module(Random(seed)), seed) for seed in (4, *range(own, own + 3)))
    assert [str(found) for each in subjects if (found := breach(each, target))] == []
