import pytest

import circleopt
from circleopt import Quantization, Type
from circleopt import nodes as op
from tests.edit.support import names, shapes
from tests.support import cli, model, tensor


@pytest.fixture
def edited(tmp_path):
    x = tensor("s0", 3, "s1", 4, name="serving:0")
    stored = op.Quantize(x, type=Type("i8", None, Quantization(0.25, -7)), name="stored")
    source, result = tmp_path / "in.circle", tmp_path / "out.circle"
    circleopt.save(model(x, op.Dequantize(op.Relu(stored, name="positive"), name="y")), source)

    def edit(*options):
        status, out, err = cli(source, result, *options)
        assert result.exists() == (status == 0)
        graph = result.exists() and circleopt.load(result).main
        return (graph.inputs + graph.outputs, out) if graph else (status, err)

    return edit


def test_every_option_speaks_of_the_model_as_it_was_read(edited):
    ports, out = edited(
        *("--rename", "serving:0=image", "--io-layout", "NHWC", "--rename-axis", "s1=height"),
        *("--dim", "s0=2", "--input-shape", "serving:0=2,3,s1,5", "--strip-io-quantization"),
    )
    assert (names(ports), shapes(ports)) == (["image", "y"], ["2, height, 5, 3"] * 2)
    assert "input image is now i8[2, height, 5, 3]<scale=0.25, zero_point=-7>\n" in out
    assert "output y is now i8" in out


def test_a_new_input_can_be_shaped(edited):
    ports, _ = edited("--input", "stored", "--input-shape", "stored=[1, 3, ?, 4]", "--verify")
    assert (names(ports), shapes(ports)) == (["stored", "y"], ["1, 3, ?, 4"] * 2)


def test_circle2circle_flags(edited):
    flags = "--dynamic_batch_to_single_batch", "--nchw_to_nhwc_input_shape"
    ports, _ = edited("--change_outputs", "positive,stored", *flags)
    assert names(ports) == ["serving:0", "positive", "stored"]
    assert shapes(ports) == ["1, s1, 4, 3", "1, 3, s1, 4", "1, 3, s1, 4"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dim", "s0"], "'s0' is not of the form AXIS=4"),
        (["--dim", "s0=two"], "'two' is not a whole number"),
        (["--dim", "s0=1", "--dim", "s0=2"], "given both"),
        (["--input-shape", "serving:0=1x3x4x4"], "not an axis size"),
        (["--input-shape", "serving:0=1,3,,4"], "not an axis size"),
        (["--input-shape", "serving=1,3,4,4"], "did you mean 'serving:0'"),
        (["--output", "postive"], "did you mean 'positive'"),
    ],
)
def test_bad_usage_writes_nothing(edited, options, message):
    status, err = edited(*options)
    assert status == 2
    assert message in err
