import math
import random

import numpy as np
import pytest

import circleopt
from circleopt import CircleOptError, CircleOptWarning, edit
from circleopt import nodes as op
from circleopt.module import Metadata
from circleopt.nodes import Const, Padding, i32
from circleopt.shape_infer import typed
from circleopt.types import Blob
from tests.edit.support import assert_refused, described, shapes
from tests.support import (
    assert_same_values,
    model,
    random_inputs,
    run,
    shared_models,
    tensor,
    to_bytes,
    weights,
)

SAME = {"padding": Padding.SAME, "stride_h": 1, "stride_w": 1}
HALVING = {"padding": Padding.SAME, "stride_h": 2, "stride_w": 2}


def reshape(x, *sizes):
    return op.Reshape(x, i32(sizes))


def sliced(x, begin, end, strides=(1, 1, 1, 1), **masks):
    return op.StridedSlice(x, i32(begin), i32(end), i32(strides), **masks)


def halved(x):
    return op.MaxPool2D(x, filter_height=2, filter_width=2, **HALVING)


def built(make, shape):
    x = tensor(*shape)
    return model(x, make(x, *shape))


# Each is a program for any size, as a user has it in the training framework.
PROGRAMS = {
    "detection head": lambda x, n, h, w, c: reshape(x, n, h * w * 2, c // 2),
    "flatten and back": lambda x, n, h, w, c: reshape(op.Neg(reshape(x, n * h * w, c)), n, h, w, c),
    "split with -1": lambda x, n, h, w, c: reshape(x, n, h, -1, 2 * c),
    "channel shuffle": lambda x, n, h, w, c: reshape(
        op.Transpose(reshape(x, n, h, w, 2, c // 2), i32([0, 1, 2, 4, 3])), n, h, w, c
    ),
    "pooled classifier": lambda x, n, h, w, c: op.FullyConnected(
        op.Squeeze(op.Mean(x, i32([1, 2]), keep_dims=True), squeeze_dims=[1, 2]), weights(3, c)
    ),
    "mean as a sum": lambda x, n, h, w, c: op.Mul(op.Sum(x, i32([1, 2])), Const(1 / (h * w))),
    "global pool": lambda x, n, h, w, c: op.AveragePool2D(
        x, filter_height=h, filter_width=w, padding=Padding.VALID, stride_h=2, stride_w=2
    ),
    "upsampling": lambda x, n, h, w, c: op.Add(op.ResizeBilinear(halved(x), i32([h, w])), x),
    "scaling": lambda x, n, h, w, c: op.ResizeNearestNeighbor(x, i32([3 * h, 3 * w])),
    "image pooling": lambda x, n, h, w, c: op.ResizeBilinear(
        op.Mean(x, i32([1, 2]), keep_dims=True), i32([h, w])
    ),
    "deconvolution": lambda x, n, h, w, c: op.TransposeConv(
        i32([n, 2 * h, 2 * w, 3]), weights(3, 3, 3, c), x, **HALVING
    ),
    "every other row": lambda x, n, h, w, c: sliced(x, [0, 1, 0, 0], [n, h, w, 2], [1, 2, 1, 1]),
    "last row": lambda x, n, h, w, c: op.Slice(x, i32([0, h - 1, 0, 0]), i32([n, 1, w, -1])),
    "shrunk row": lambda x, n, h, w, c: sliced(
        x, [0, h - 1, 0, 0], [n, h, w, c], shrink_axis_mask=2
    ),
    "ellipsis": lambda x, n, h, w, c: sliced(x, [0, 0, 0], [0, w, 2], [1, 1, 1], ellipsis_mask=1),
    "class token": lambda x, n, h, w, c: op.Concatenation(
        [Const(np.tile(weights(c).array, (n, 1, 1))), reshape(x, n, h * w, c)], axis=1
    ),
    "broadcast": lambda x, n, h, w, c: op.BroadcastTo(
        reshape(x, n, h, w, c, 1), i32([n, h, w, c, 2])
    ),
    "attention": lambda x, n, h, w, c: op.Softmax(
        op.BatchMatMul(reshape(x, n * h, w, c), reshape(x, n * h, w, c), adj_y=True), beta=1.0
    ),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::circleopt.CircleOptWarning")
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    ("old", "new"),
    [((1, 8, 8, 4), (3, 8, 8, 4)), ((1, 8, 8, 4), (2, 12, 6, 4)), ((2, 6, 8, 4), (1, 8, 10, 4))],
    ids=["batch", "both", "fewer"],
)
def test_the_result_is_the_program_at_the_new_size(name, old, new):
    module, expected = built(PROGRAMS[name], old), built(PROGRAMS[name], new)
    edit.set_input_shapes(module, {"x": new})
    assert module.main.type == expected.main.type
    inputs = random_inputs(expected)
    assert_same_values(run(module, inputs), run(expected, inputs))


@pytest.mark.parametrize("name", ["detection head", "channel shuffle", "last row", "shrunk row"])
@pytest.mark.parametrize("batch", ["n", None])
def test_a_fixed_batch_can_become_dynamic(name, batch):
    module = built(PROGRAMS[name], (1, 8, 8, 4))
    edit.set_input_shapes(module, {"x": [batch, 8, 8, 4]})
    assert shapes(module.main.outputs)[0].startswith(f"{batch or '?'}, ")
    expected = built(PROGRAMS[name], (5, 8, 8, 4))
    inputs = random_inputs(expected)
    assert_same_values(run(module, inputs), run(expected, inputs))


LARGER, BATCHED = (1, 16, 16, 4), (2, 8, 8, 4)


@pytest.mark.parametrize(
    ("make", "new", "message"),
    [
        (lambda x: reshape(x, 1, 2, 4, 8, 4), LARGER, r"operator 0 \(RESHAPE.*does not tell"),
        (lambda x: reshape(x, 2, 4, -1), LARGER, "RESHAPE.*does not tell"),
        (lambda x: op.FullyConnected(x, weights(3, 256)), LARGER, "256 features, not 1024"),
        (lambda x: op.FullyConnected(reshape(x, -1, 256), weights(3, 256)), LARGER, "features"),
        (lambda x: op.Add(x, weights(8, 8, 4)), LARGER, "ADD.*does not follow"),
        (lambda x: op.Add(x, weights(8, 8, 4)), (1, 1, 1, 4), "ADD.*does not follow"),
        (lambda x: sliced(x, [0, 0, 0, 0], [1, 4, 8, 4]), LARGER, "cut an axis of 8 at 4"),
        (lambda x: op.Gather(x, i32([7, 6]), axis=1), LARGER, "GATHER.*made for one size"),
        (lambda x: op.ResizeBilinear(x, i32([12, 12])), LARGER, "RESIZE_BILINEAR.*does not tell"),
        (lambda x: op.Conv2D(x, weights(2, 1, 1, 4), **SAME), (1, 8, 8, 8), "made for one size"),
        (lambda x: op.Conv2D(x, weights(2, 8, 8, 4), **{**SAME, "padding": Padding.VALID}),
         (1, 7, 7, 4), "CONV_2D.*would give"),
        (lambda x: op.Concatenation([x, x], axis=0), BATCHED, "CONCATENATION.*mix samples"),
        (lambda x: op.Softmax(reshape(x, 256), beta=1.0), BATCHED, "SOFTMAX.*mix samples"),
        (lambda x: reshape(op.Transpose(x, i32([1, 0, 2, 3])), 64, 4), BATCHED, "interleaved"),
        (lambda x: op.Out(op.Custom([x], custom_code="Mystery"), 0, type=x.type), BATCHED,
         "CUSTOM.*not known"),
    ],
)  # fmt: skip
def test_what_is_unclear_is_refused_by_name(make, new, message):
    x = tensor(1, 8, 8, 4)
    assert_refused(message, edit.set_input_shapes, model(x, make(x)), {"x": new})


def test_a_pooled_image_of_one_pixel_is_not_taken_for_a_batch():
    x = tensor(1, 2, 2, 4)
    module = model(x, op.FullyConnected(halved(x), weights(3, 4)))
    assert_refused("FULLY_CONNECTED", edit.set_input_shapes, module, {"x": [1, 4, 4, 4]})


def test_inputs_that_meet_must_change_together():
    a, b = tensor(2, 3, name="a"), tensor(2, 3, name="b")
    module = model([a, b], op.Add(a, b))
    assert_refused("ADD.*operand 1", edit.set_input_shapes, module, {"a": [1, 3]})
    edit.set_input_shapes(module, {"a": [4, 3], "b": [4, 3]})
    assert shapes(module.main.outputs) == ["4, 3"]


def test_a_shared_target_changes_only_for_the_reshape_that_needs_it():
    a, b, target = tensor(1, 6, name="a"), tensor(1, 6, name="b"), i32([1, 2, 3])
    module = model([a, b], [op.Reshape(a, target), op.Reshape(b, target)])
    edit.set_input_shapes(module, {"a": [4, 6]})
    assert [y.shape for y in run(module, random_inputs(module))] == [(4, 2, 3), (1, 2, 3)]


@pytest.mark.parametrize("name", ["global pool", "scaling"])
def test_a_guess_is_announced(name):
    with pytest.warns(CircleOptWarning, match="now"):
        edit.set_input_shapes(built(PROGRAMS[name], (1, 8, 8, 4)), {"x": LARGER})


def test_metadata_on_the_old_sizes():
    module = described(built(PROGRAMS["detection head"], (1, 8, 8, 4)))
    with pytest.warns(CircleOptWarning, match="TFLITE_METADATA is kept, but no longer true"):
        edit.set_input_shapes(module, {"x": LARGER})


def test_a_memory_plan_does_not_outlive_its_sizes():
    x = tensor(1, 4)
    module = model(x, op.Relu(x))
    module = circleopt.load(to_bytes(module))
    module.metadata = [Metadata("OfflineMemoryAllocation", Blob(i32([1, 1, 2, 0, 16]).data.view()))]
    for index, node in enumerate(module.main.operators()):
        module.main.describe(node, extras={**node.extras, "operator_slot": index})
    module.main.extras["slots"] = (1, 2)
    module = circleopt.load(to_bytes(module))
    assert len(module.metadata) == 1
    edit.set_input_shapes(module, {"x": [8, 4]})
    with pytest.warns(CircleOptWarning, match="OfflineMemoryAllocation.*dropped"):
        assert circleopt.load(to_bytes(module)).metadata == []


def assert_batches(module, batch=3):
    """The module with a larger batch gives what it gave for each sample."""
    batched = module.copy()
    edit.set_input_shapes(batched, {x.name: [batch, *x.type.shape[1:]] for x in module.main.inputs})
    inputs = random_inputs(batched)
    outputs = run(batched, inputs)
    assert [y.shape for y in outputs] == [type.shape for type in batched.main.type.outputs]
    each = [run(module, [x[i : i + 1] for x in inputs]) for i in range(batch)]
    expected = []
    for y, parts in zip(outputs, zip(*each, strict=True), strict=True):
        axis = [a != b for a, b in zip(y.shape, parts[0].shape, strict=True)].index(True)
        expected.append(np.concatenate(parts, axis))
    assert_same_values(outputs, expected)


def test_a_batch_passes_through_calls():
    inner = tensor(1, 6)
    callee = model(inner, reshape(inner, 1, 2, 3)).main
    x = tensor(1, 6)
    call = op.If(Const([True]), [x], then_subgraph=callee, else_subgraph=callee)
    assert_batches(model(x, call.results[0]))


def random_step(rng, x, earlier):
    shape = x.type.shape
    axis, count = rng.randrange(len(shape)), math.prod(shape)
    sizes = []
    for _ in range(rng.randrange(4)):
        sizes.append(rng.choice([d for d in (1, 1, 2, 3, 4) if count % d == 0]))
        count //= sizes[-1]
    sizes = rng.sample([*sizes, rng.choice([count, count, -1])], len(sizes) + 1)
    partner = rng.choice(earlier)
    begin = [rng.randrange(size) * (index == axis) for index, size in enumerate(shape)]
    return rng.choice(
        [
            *[lambda: reshape(x, *sizes)] * 3,
            lambda: op.Transpose(x, i32(rng.sample(range(len(shape)), len(shape)))),
            lambda: op.Softmax(x, beta=1.0),
            lambda: op.Mean(x, i32([axis]), keep_dims=len(shape) == 1 or rng.random() < 0.5),
            lambda: op.Cumsum(x, i32(axis)),
            lambda: op.Sub(x, partner),
            lambda: op.Mul(x, weights(*shape[axis:])),
            lambda: op.Concatenation([weights(*shape), x], axis=axis),
            lambda: op.Slice(x, i32(begin), i32(np.subtract(shape, begin))),
            lambda: op.BatchMatMul(x, partner, adj_y=True),
            lambda: op.FullyConnected(x, weights(2, shape[-1])),
        ]
    )()


def test_random_programs_batch_rightly_or_not_at_all():
    refused = 0
    for seed in range(150):
        rng = random.Random(seed)
        tensors = [tensor(1, *rng.choice([(4, 3), (2, 2, 2), (1, 4), (6,)]))]
        while len(tensors) < 5:
            try:
                tensors.append(typed(random_step(rng, tensors[-1], tensors)))
            except CircleOptError:
                continue
        try:
            assert_batches(model(tensors[0], tensors[-1]))
        except circleopt.errors.UsageError:
            refused += 1
    assert 0 < refused < 75


@pytest.mark.parametrize(
    "path",
    shared_models(
        *(f"zoo/{name}.circle" for name in ("bert", "llama", "swin", "unet", "yolov8")),
        *("zoo/vit.*l*e", "quantized/shufflenet*", "wild/yunet*", "wild/aeq__toy*"),
    ),
)
def test_real_models_take_a_batch(path):
    assert_batches(circleopt.load(path), batch=2)


@pytest.mark.parametrize(
    "path", shared_models("zoo/unet.circle", "zoo/densenet.circle", "zoo/srresnet_x4.circle")
)
def test_real_models_agree_with_their_source_on_another_image_size(path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    module = circleopt.load(path)
    edit.set_input_shapes(module, {module.main.inputs[0].name: [1, 3, 32, 96]})
    circleopt.optimize(module)
    source = onnx.load(path.with_suffix(".onnx"))
    del source.graph.value_info[:]
    for port in (*source.graph.input, *source.graph.output):
        port.type.tensor_type.ClearField("shape")
    session = runtime.InferenceSession(source.SerializeToString())
    inputs = random_inputs(module)
    expected = session.run(None, {session.get_inputs()[0].name: inputs[0]})
    assert_same_values(run(module, inputs), expected)


@pytest.mark.parametrize("path", shared_models("zoo/swin.circle", "zoo/vit.circle"))
def test_real_models_that_are_made_for_one_image_size(path):
    module = circleopt.load(path)
    shape = {module.main.inputs[0].name: [1, 3, 128, 128]}
    assert_refused(r"operator \d+ \((RESHAPE|ADD)", edit.set_input_shapes, module, shape)


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("expand_dims(tanh(squeeze(%x)), i32[] {0})", "3, 4, 3"),
        ("expand_dims(expand_dims(squeeze(%x), i32[] {0}), i32[] {-1})", "3, 4, 3, 1"),
        ("pack(softmax(squeeze(%x)), axis=0)", "3, 4, 3"),
        ("squeeze(%x) + f32[1, 1, 3] {1, 2, 3}", "3, 4, 3"),
        ("mean(expand_dims(squeeze(%x), i32[] {0}), [1])", "3, 3"),
        ("expand_dims(transpose(squeeze(%x), [1, 0]), i32[] {0})", "3, 3, 4"),
        ("expand_dims(squeeze(%x), i32[] {1})", "12, 1, 3"),
    ],
)
@pytest.mark.parametrize("batch", [3, "n"])
def test_samples_get_their_axis_back_where_the_model_restores_it(body, shape, batch):
    module = circleopt.parse(f"def @main(%x: f32[1, 4, 3]) {{ {body} }}")
    assert_batches(module)
    edit.set_input_shapes(module, {"x": [batch, 4, 3]})
    assert list(run(module, random_inputs(module))[0].shape) == list(map(int, shape.split(",")))
