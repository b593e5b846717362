"""RoiAlign, DeformConv, MaxUnpool, Unique and TensorScatter."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import circleopt
from tests.formats.onnx.support import assert_matches, floats, load, model_of
from tests.support import assert_same_values, run


@pytest.mark.parametrize(
    "attributes",
    [
        "sampling_ratio=2, spatial_scale=0.5",
        'coordinate_transformation_mode="output_half_pixel"',
        'mode="max"',
    ],
)
def test_roi_align_with_regions_that_are_empty_or_stick_out(attributes):
    model = model_of(f"""(float[N,3,H,9] x, float[R,4] rois, int64[R] images) => (float[] y) {{
        y = RoiAlign<output_height=2, output_width=3, {attributes}>(x, rois, images)
    }}""")
    rois = np.float32([[0.3, 1, 7.7, 5.2], [-4, -3, 3.1, 2], [5, 4, 25, 14], [2, 2, 2, 2]])
    images = np.int64([1, 0, 1, 0])
    assert_matches(
        model, [floats(2, 3, 7, 9), rois, images], [floats(2, 3, 11, 9), rois[:1], images[:1]]
    )


def test_deformable_convolution_with_groups():
    model = model_of(
        """(float[N,4,H,7] x, float[N,24,h,3] offset, float[N,12,h,3] mask) => (float[] y) {
            y = DeformConv<group=2, offset_group=2, strides=[1,2], dilations=[2,1],
                           pads=[1,0,1,1]>(x, w, offset, bias, mask)
        }""",
        w=floats(6, 2, 2, 3),
        bias=floats(6),
    )
    assert_matches(model, {"N": 1, "H": 5, "h": 5}, {"N": 2, "H": 3, "h": 3})


def test_unpooling_overlapping_windows_to_the_size_of_the_input():
    window = "<kernel_shape=[3,3], strides=[2,2]>"
    model = model_of(f"""(float[N,2,H,8] x) => (float[] y) {{
        p, i = MaxPool{window}(x) s = Shape(x) y = MaxUnpool{window}(p, i, s)
    }}""")
    assert_matches(model, {"N": 1, "H": 7}, {"N": 2, "H": 6})


@pytest.mark.parametrize("attributes", ["sorted=1", "sorted=0", "axis=0", "axis=1, sorted=0"])
def test_unique(attributes):
    outputs = "int64[] y, int64[] first, int64[] inverse, int64[] counts"
    body = f"y, first, inverse, counts = Unique<{attributes}>(x)"
    x = np.random.default_rng(0).integers(-1, 2, (20, 2))[:, [0, 1, 0]] << 40
    assert_matches(model_of(f"(int64[20,3] x) => ({outputs}) {{ {body} }}"), [x])


@pytest.mark.parametrize(
    ("mode", "starts"), [("linear", [2]), ("linear", [0, 3]), ("circular", [4, 7])]
)
def test_tensor_scatter(mode, starts):
    n = len(starts)
    model = model_of(
        f"""(float[{n},2,5,3] cache, float[{n},2,S,3] new, int64[{n}] at) => (float[] y) {{
            y = TensorScatter<mode="{mode}">(cache, new, at)
        }}""",
        24,
    )
    feeds = {"cache": floats(n, 2, 5, 3), "new": floats(n, 2, 2, 3), "at": np.int64(starts)}
    module = load(model)
    circleopt.optimize(module)
    assert_same_values(
        run(module, list(feeds.values())), ReferenceEvaluator(model).run(None, feeds)
    )
