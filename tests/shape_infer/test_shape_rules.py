"""Each shape rule against what LiteRT's kernel gives."""

from random import Random

import numpy as np
import pytest
from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st

import circleopt
from circleopt import DType, Graph, Module, Quantization, Type
from circleopt import nodes as op
from circleopt.errors import ShapeError
from circleopt.nodes import Const, Padding, i32
from circleopt.nodes.base import OPERATORS, unattached
from circleopt.shape_infer import has_rule, inferred_types, typed
from circleopt.types import dim
from circleopt.verification.child import RunError
from circleopt.verification.staging import Entry, Model
from circleopt.verification.trials import make_trials
from tests.fuzzing.graphs import random_module
from tests.fuzzing.promises import stage
from tests.support import run, shared_models, tensor, weights

KEEP_THEIR_DECLARED_TYPE = """
    ATTENTION BCQ_FULLY_CONNECTED BCQ_GATHER GRU RUN_MODEL
    BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN LSTM
    CALL CUSTOM DELEGATE READ_VARIABLE
    CONCAT_EMBEDDINGS EMBEDDING_LOOKUP_SPARSE HASHTABLE_LOOKUP LSH_PROJECTION SKIP_GRAM
"""


def of(cls):
    return [each for each in OPERATORS.values() if issubclass(each, cls)]


def i64(values):
    return Const(np.array(values, np.int64))


def operand_type(cls):
    if cls.__name__.startswith("Logical") or cls in (op.ReduceAll, op.ReduceAny):
        return "bool"
    return "i32" if cls in (op.BitwiseXor, op.RightShift) else "f32"


def elementwise_cases():
    special = {
        op.Quantize: op.Quantize(tensor("N", 2), type=Type("i8", None, Quantization(0.5))),
        op.Dequantize: op.Dequantize(tensor("N", 2, dtype="i8", scale=0.5)),
        op.Cast: op.Cast(tensor("N", 2), out_data_type=DType.INT64),
        op.Bucketize: op.Bucketize(tensor("N", 2), boundaries=[0.0, 1.0]),
        op.FakeQuant: op.FakeQuant(tensor("N", 2), min=-1.0, max=1.0, num_bits=8),
        op.PRelu: op.PRelu(tensor("N", 2, 3), weights(2, 1)),
        op.Atan2: op.Atan2(tensor("N", 2), tensor("N", 2)),
    }
    yield from special.values()
    for cls in (op.ComplexAbs, op.Imag, op.Real):
        special[cls] = cls(op.Rfft2d(tensor("N", 4, 8), i32([4, 8])))
        yield special[cls]
    for cls in (each for each in (*of(op.Unary), *of(op.Binary)) if each not in special):
        x, y = (tensor(*shape, dtype=operand_type(cls)) for shape in (("N", 1, 3), (2, 1)))
        yield cls(x) if issubclass(cls, op.Unary) else cls(x, y)
    yield op.AddN([tensor("N", 2), tensor("N", 2)])
    yield op.SelectV2(tensor(2, 1, 1, dtype="bool"), tensor("N", 1), tensor(3))
    yield op.Select(tensor("N", dtype="bool"), tensor("N", 2), tensor("N", 2))


def movement_cases():
    def x():
        return tensor("N", 4, 6, 8)

    def sliced(begin, end, strides, **masks):
        return op.StridedSlice(x(), i32(begin), i32(end), i32(strides), **masks)

    yield from (op.Reshape(x(), i32([-1, 24])), op.Reshape(x(), new_shape=[8, -1]))
    yield from (op.Reshape(tensor(1, 1), i32([])), op.Reshape(x(), op.Shape(tensor(8, 24, "N"))))
    yield from (op.Squeeze(tensor(1, 2, 1)), op.Squeeze(tensor(1, "N", 1), squeeze_dims=[-1]))
    yield from (op.ExpandDims(x(), i32(-2)), op.Transpose(x(), i32([2, 0, -1, 1])))
    yield op.BroadcastTo(tensor(1, 3), i32([4, 2, 3]))
    yield from (op.Tile(x(), i64([2, 1, 1, 3])), op.ReverseV2(x(), i32([1])))
    yield op.ReverseSequence(tensor(2, "N"), i32([1, 2]), seq_dim=1)
    yield op.Slice(x(), i32([1, 0, 2, 0]), i32([-1, 2, -1, 1]))
    yield sliced([0, -1], [0, 0], [2, -2], begin_mask=1, end_mask=1)
    yield sliced([0, 0, 1], [0, 0, 99], [1, 1, 3], ellipsis_mask=1, new_axis_mask=2)
    yield sliced([0, 3, 5], [1, 1, 2], [1, 1, 1], shrink_axis_mask=1)
    yield sliced([0, 1, 1, 2], [1, 2, 3, 4], [1, 1, 1, 1], shrink_axis_mask=1, offset=True)
    yield op.Gather(x(), tensor(2, "N", dtype="i32"), axis=-2)
    yield op.Gather(x(), tensor("N", 2, dtype="i32"), axis=2, batch_dims=1)
    yield op.GatherNd(x(), tensor(5, 2, dtype="i32"))
    yield op.EmbeddingLookup(tensor("N", dtype="i32"), weights(5, 2, 3))
    for cls in of(op.Padded):
        yield cls(x(), i32([[1, 0], [0, 0], [2, 3], [0, 1]]))
    yield from (op.DepthToSpace(x(), block_size=2), op.SpaceToDepth(x(), block_size=2))
    yield op.SpaceToBatchNd(x(), i32([2, 4]), i32([[0, 0], [1, 1]]))
    yield op.BatchToSpaceNd(tensor(4, "N", 2), i32([2]), i32([[0, 1]]))
    yield op.DynamicUpdateSlice(tensor("N", 4), tensor(1, 2), i32([0, 1]))
    yield from (op.Concatenation([x(), x()], axis=-4), op.Pack([x(), x()], axis=-2))
    yield from (op.Unpack(x(), num=4, axis=-3), op.Split(i32(-1), x(), num_splits=2))
    yield op.SplitV(x(), i32([1, -1]), i32(0), num_splits=2)


def neural_cases():
    def x():
        return tensor(2, "N + 6", 7, 4)

    for padding in Padding:
        window = {"padding": padding, "stride_h": 2, "stride_w": 3}
        yield op.Conv2D(x(), weights(6, 3, 2, 2), weights(6), dilation_h_factor=2, **window)
        yield op.DepthwiseConv2D(x(), weights(1, 2, 3, 8), weights(8), depth_multiplier=2, **window)
        yield op.Conv3D(tensor(1, "N", 5, 6, 2), weights(2, 3, 1, 2, 4), stride_d=2, **window)
        for cls in of(op.Pool):
            yield cls(x(), filter_height=3, filter_width=2, **window)
    yield op.TransposeConv(i32([1, 4, 3, 5]), weights(5, 3, 3, 2), tensor(1, 2, 3, 2), stride_h=2)
    yield op.Conv3DTranspose(i32([1, 2, 3, 4, 5]), weights(1, 1, 1, 5, 2), tensor(1, 2, 3, 4, 2))
    yield op.FullyConnected(tensor("N", 2, 6), weights(5, 4))
    yield op.FullyConnected(tensor("N", 2, 6), weights(5, 6), keep_num_dims=True)
    yield op.BatchMatMul(tensor(2, 1, 4, "N"), tensor(3, 5, 4), adj_x=True, adj_y=True)
    for cls in of(op.Resize):
        yield cls(x(), i32([3, 9]))
    for cls in (op.Softmax, op.LogSoftmax, op.L2Normalization, op.LocalResponseNormalization):
        yield cls(x())
    yield from (op.RmsNorm(x(), weights(4)), op.InstanceNorm(x(), weights(4), weights(4)))
    yield from (op.RoPE(x(), weights(7, 4), weights(7, 4)), op.Cumsum(x(), i32(1)))
    for index, cls in enumerate(of(op.Reduce)):
        data = tensor(2, "N", 4, dtype=operand_type(cls))
        yield cls(data, i32([-1, 0, 2]), keep_dims=index % 2 == 0)
    yield from (op.ArgMax(x(), i32(-2)), op.ArgMin(x(), i32([0]), output_type=DType.INT32))


def recurrent_cases():
    def state(*shape):
        return op.Variable(type=Type("f32", shape))

    cell = weights(3, 4), weights(3, 3), weights(3)
    yield op.Rnn(tensor(2, 4), *cell, state(2, 3))
    cell = weights(3, 4), weights(3, 3), weights(3)
    yield op.UnidirectionalSequenceRnn(tensor(2, "N", 4), *cell, state(2, 3))
    yield op.Svdf(tensor(2, 4), weights(6, 4), weights(6, 5), weights(3), state(2, 30), rank=2)
    gates = [weights(3, 4)] * 4 + [weights(3, 3)] * 4 + [None] * 3 + [weights(3)] * 4 + [None] * 2
    yield op.UnidirectionalSequenceLstm(tensor(2, "N", 4), [*gates, state(2, 3), state(2, 3)])


def array_cases():
    yield from (op.Shape(tensor("N", 2), out_type=DType.INT64), op.Rank(tensor("N", 2)))
    yield op.BroadcastArgs(op.Shape(tensor("N", 1)), i32([2, 1, 4]))
    yield op.Fill(op.Shape(tensor("N", 2)), Const(1.0))
    yield op.Range(i32(1), op.Gather(op.Shape(tensor("N", 2)), i32(0)), i32(2))
    yield op.Range(Const(1.0), Const(-0.3), Const(-0.1))
    yield op.OneHot(tensor("N", 2, dtype="i32"), i32(4), Const(1.0), Const(0.0), axis=1)
    yield op.Where(tensor("N", 2, dtype="bool"))
    yield op.ScatterNd(i32([[0], [2]]), tensor(2, 4), i32([3, 4]))
    yield op.SparseToDense(i32([[0, 1]]), i32([2, 3]), tensor(1), Const(0.0))
    yield from (op.Bitcast(tensor("N"), type=Type("u8")), op.MatrixDiag(tensor(2, "N")))
    yield op.Bitcast(tensor("N", 2, dtype="i16"), type=Type("u32"))
    yield op.Dilate(tensor("N", 3), i32([2, 3]), Const(0.0))
    yield op.MatrixSetDiag(tensor("N", 2, 3), tensor("N", 2))
    yield from (
        op.Rfft2d(tensor("N", 5, 6), i32([4, 8])),
        op.SegmentSum(tensor(3, 2), i32([0, 0, 1])),
    )
    for cls in of(op.UnsortedSegment):
        yield cls(tensor(3, "N"), i32([1, 0, 1]), i32(4))
    yield from (op.TopKV2(tensor("N", 5), i32(2)), op.Unique(tensor("N")))
    limits = i32(3), Const(0.5), Const(0.1)
    yield op.NonMaxSuppressionV4(tensor(5, 4), tensor(5), *limits)
    limits = i32(3), Const(0.5), Const(0.1), Const(0.0)
    yield op.NonMaxSuppressionV5(tensor(5, 4), tensor(5), *limits)
    yield from (op.RandomUniform(i32([2, 3])), op.RandomStandardNormal(op.Shape(tensor("N"))))
    yield op.Multinomial(tensor("N", 4), i32(6))


def call_cases():
    def graph(body, *inputs):
        made = Graph(inputs, body(*inputs), name="callee")
        circleopt.passes.infer_shapes.run(made)
        return made

    then = graph(lambda x: [op.Neg(x), op.Tile(x, i32([2]))], tensor(3))
    otherwise = graph(lambda x: [op.Abs(x), op.Tanh(x)], tensor(3))
    yield op.If(tensor(1, dtype="bool"), [tensor(3)], then_subgraph=then, else_subgraph=otherwise)
    cond = graph(lambda i, x: [op.Less(i, i32(2))], tensor(dtype="i32"), tensor(None, 2, name="y"))
    body = graph(
        lambda i, x: [op.Add(i, i32(1)), op.Concatenation([x, x])],
        *(tensor(dtype="i32"), tensor(None, 2, name="y")),
    )
    yield op.While([i32(0), tensor(1, 2)], cond_subgraph=cond, body_subgraph=body)
    whole = graph(lambda x: [op.Sum(x, i32([0]))], tensor(2, 3))
    named = {"composite_name": "sum", "composite_attributes": b"\0\0\1\0\0$\1"}  # an empty map
    yield op.StablehloComposite([tensor(2, 3)], decomposition_subgraph=whole, **named)
    for cls in (op.StablehloAdd, op.StablehloMultiply, op.StablehloMaximum):
        yield cls([tensor("N", 2), tensor("N", 2)])
    types = {"key_dtype": DType.INT64, "value_dtype": DType.STRING}
    yield op.HashtableSize(op.Hashtable(table_id=1, **types))


CASES = [
    node
    for cases in (
        elementwise_cases,
        movement_cases,
        neural_cases,
        recurrent_cases,
        array_cases,
        call_cases,
    )
    for node in cases()
]


def assert_types_hold(module, feed, sizes):
    """What LiteRT gives has the inferred dtype, and every size that inference claims to know."""
    for port, array in zip(module.main.outputs, run(module, feed), strict=True):
        type = port.x.type
        assert DType.of(array.dtype) is type.dtype, port.x
        claimed = [dim.substitute(size, sizes) for size in type.shape]
        found = [None if size is None else n for size, n in zip(claimed, array.shape, strict=True)]
        assert found == claimed, port.x
        if port.x.content:
            content = [dim.substitute(value, sizes) for value in port.x.content]
            assert all(a in (None, b) for a, b in zip(content, array.flat, strict=True)), port.x


@pytest.mark.parametrize("node", CASES, ids=lambda node: node.code)
def test_rule_agrees_with_the_kernel(node):
    inputs = [each for each in unattached([typed(node)]) if isinstance(each, op.Input)]
    module = Module(Graph(inputs, node.results))
    data_decides = isinstance(node, op.Where | op.Unique | op.If | op.While)
    assert data_decides or not any(None in result.type.shape for result in node.results)
    for n in (3, 4):
        rng = np.random.default_rng(n)
        shapes = [[dim.substitute(size, {"N": n}) for size in x.type.shape] for x in inputs]
        feed = [
            np.asarray(rng.uniform(0.5, 2, s), x.type.dtype.numpy)
            for x, s in zip(inputs, shapes, strict=True)
        ]
        assert_types_hold(module, feed, {"N": n})


def test_every_operator_has_a_case_or_is_listed():
    ruleless = {code for code, cls in OPERATORS.items() if not has_rule(cls)}
    # LiteRT runs few of StableHLO's operators, and converters declare their types in full.
    ruleless -= {
        code for code in ruleless if code.startswith("STABLEHLO") or code == "REDUCE_WINDOW"
    }
    assert ruleless == set(KEEP_THEIR_DECLARED_TYPE.split())
    covered = {each.code for node in CASES for each in (node, *filter(None, node.operands))}
    ruled = {code for code, cls in OPERATORS.items() if has_rule(cls)}
    elsewhere = {cls.code for cls in (*of(op.Statement), *of(op.StablehloElementwise))}
    assert ruled - covered - elsewhere == {"CALL_ONCE", "DENSIFY", "HASHTABLE_FIND", "VAR_HANDLE"}


@settings(phases=[Phase.generate])
@given(st.integers(0, 10**6))
def test_every_tensor_of_a_random_graph_has_its_inferred_type(seed):
    module = random_module(Random(seed))
    graph = module.main
    circleopt.passes.infer_shapes.run(graph)
    tensors = [x for node in graph.operators() for x in node.results if x.type.dtype.has_arrays]
    module.signatures.clear()
    graph.set_interface(graph.inputs, [op.Output(x, name=x.name) for x in tensors])
    entry = Entry.main(module)
    try:
        *_, trial = make_trials(stage, Model(module), entry, graph.type.inputs)
    except RunError:
        reject()
    assert_types_hold(module, trial.inputs[0], trial.sizes)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (op.Add(tensor(2, 3), tensor(2)), "do not broadcast"),
        (op.Reshape(tensor(2, 3), i32([4, -1])), "cannot be reshaped"),
        (op.Transpose(tensor(2, 3), i32([0, 0])), "does not reorder"),
        (op.Concatenation([tensor(2, 3), tensor(2, 4)]), "axis 1 differ"),
        (op.Slice(tensor(4), i32([3]), i32([2])), "leave"),
        (op.Conv2D(tensor(1, 4, 4, 3), weights(2, 1, 1, 2), weights(2)), "does not suit"),
        (op.BatchMatMul(tensor(2, 3), tensor(4, 2)), "inner sizes"),
        (op.Split(i32(0), tensor(5), num_splits=2), "does not divide"),
        (op.Mean(tensor(2), i32([1])), "out of range"),
        (op.Fill(i32([3]), tensor(3)), "with a scalar"),
        (op.Dilate(tensor(4), i32([-2]), weights()), "such a size"),
        (op.Dilate(tensor(4), Const(np.array([1 << 62])), weights()), "such a size"),
        (op.Reshape(tensor(4, 4), typed(op.Shape(tensor("N", 3)))), "cannot be reshaped"),
    ],
    ids=lambda value: getattr(value, "code", ""),
)
def test_contradiction_is_an_error(node, message):
    with pytest.raises(ShapeError, match=message):
        inferred_types(node)


@pytest.mark.parametrize("path", shared_models("*/*.circle", "*/*.tflite"))
def test_inference_agrees_with_what_converters_declared(path):
    for graph in circleopt.load(path).graphs:
        for node in graph.operators():
            for result, type in zip(node.results, inferred_types(node) or (), strict=False):
                assert type.fits(result.type), f"{result} is inferred as {type}"
