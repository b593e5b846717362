"""Writing ONNX models as text, and holding the imported ones against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper, parser

import circleopt
from circleopt.errors import ModelError
from circleopt.validate import problems
from tests.support import assert_same_values, run


def model_of(text, opset=20, functions="", **constants):
    """`text` is `(inputs) => (outputs) { nodes }`; keywords are initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1, "com.microsoft": 1]>'
    model = parser.parse_model(f"{header} main {text} {functions}")
    for name, value in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def one_node(op_type, shape, opset=20, *constants, **attributes):
    """A float input `x`, followed by constants (None: left out), and an output `y`."""
    names = ["" if value is None else f"c{i}" for i, value in enumerate(constants)]
    given = {name: value for name, value in zip(names, constants, strict=True) if name}
    sizes = ",".join(map(str, shape))
    model = model_of(f"(float[{sizes}] x) => (float[] y) {{}}", opset, **given)
    model.graph.node.append(helper.make_node(op_type, ["x", *names], ["y"], **attributes))
    return model


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def load(model, **options):
    return circleopt.load(model.SerializeToString(), **options)


def feed(model, **sizes):
    """Random floats, small integers of both signs, and bools, for named axes of these sizes."""
    rng, arrays = np.random.default_rng(1), []
    for port in model.graph.input:
        tensor = port.type.tensor_type
        shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(-2, 2, shape)
        arrays.append(np.asarray(values).astype(dtype))
    return arrays


def expected_of(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [port.name for port in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def assert_matches(model, *feeds, compare=assert_same_values):
    """Valid, truly typed and as onnxruntime, before and after the default pipeline.

    A feed is a list of inputs or a dict of axis sizes. Returns the optimized module.
    """
    feeds = [feed(model, **each) if isinstance(each, dict) else each for each in feeds or [{}]]
    answers = [expected_of(model, inputs) for inputs in feeds]
    module = load(model)
    for optimized in (False, True):
        if optimized:
            circleopt.optimize(module)
        assert problems(module) == []
        for inputs, expected in zip(feeds, answers, strict=True):
            compare(run(module, inputs), expected)
            for output, array in zip(module.main.outputs, expected, strict=True):
                assert output.type.fits(output.type.with_shape(array.shape))
    return module


def assert_refused(model, message, **options):
    with pytest.raises(ModelError, match=message):
        load(model, **options)
