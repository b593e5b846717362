from pathlib import Path

import numpy as np
import pytest

import circleopt
from tests.passes import notation
from tests.passes.test_cases import read_cases
from tests.support import assert_same_values, op_counts, run

CASES = read_cases(Path(__file__).with_name("fuse_space_to_depth.ctxt"))


@pytest.mark.parametrize("xnnpack", [False, True])
@pytest.mark.parametrize("shape", [(1, 4, 4, 3), (1, 9, 12, 3), (2, 6, 8, 3)])
def test_a_resized_image_is_cropped_as_before(shape, xnnpack):
    [case] = [case for case in CASES.values() if "crop a larger image" in case.title]
    original = notation.read(case.source)
    circleopt.optimize(module := original.copy(), target="litert-cpu")
    assert op_counts(module)["SpaceToDepth"] == 1
    image = [np.random.default_rng(0).standard_normal(shape, np.float32)]
    assert_same_values(run(module, image, xnnpack), run(original, image, xnnpack))
