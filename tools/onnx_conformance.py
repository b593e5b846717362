"""Run the node test cases of the onnx package through the importer and LiteRT.

    python -m tools.onnx_conformance             every case; rewrites the table in docs/onnx.md
    python -m tools.onnx_conformance --check     every case; fails if that table is out of date
    python -m tools.onnx_conformance 'conv|pad'  the cases whose names match, with each reason

A case runs as it is, and again with every input but the first bound as a constant, as weights
and axes are in real models; each form before and after the default pipeline. It matches if a
form converts, and is wrong if any run fails or gives other answers than the case's own, at the
tolerance of ONNX's own runner. AT_KERNEL_LIMITS names the cases that are counted apart.
"""

import importlib
import re
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case import node as node_cases

import circleopt
from circleopt.errors import ModelError
from circleopt.files import serialize
from circleopt.verification.child import Child
from tests.litert import run_on_litert

PAGE = Path(__file__).resolve().parents[1] / "docs" / "onnx.md"
TABLE = re.compile(r"(?<=<!-- conformance -->\n).*(?=<!-- /conformance -->)", re.DOTALL)
HEADING = f"With onnx {onnx.__version__}:"  # another release has other cases, so another table
MATCHES, CLOSE, REFUSED, WRONG = "matches", "close", "refused", "wrong"

# These do not match, and are held to the miss that is known: the first two want results of 3e-8
# to three digits from a float32 log(1 + x), as onnxruntime cannot give either; in the third, a
# Sub is fed -inf and LiteRT's kernel gives the lowest float; the last wants 1.9e-7, the rounding
# error of the FFT that made it, where the answer is 0.
AT_KERNEL_LIMITS = re.compile(
    "logsoftmax_small_log_prob|sce_small_loss|logsoftmax_tied_maxima_exp|dft_inverse"
)

# What exporters emit for vision, audio and transformer models.
FAMILIES = {
    "Convolutions": "Conv ConvTranspose",
    "Pools": "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool",
    "Resize": "Resize Upsample",
    "Normalizations": "BatchNormalization GroupNormalization InstanceNormalization LRN "
    "LayerNormalization LpNormalization MeanVarianceNormalization RMSNormalization",
    "Products": "Einsum Gemm MatMul",
    "Softmax": "Hardmax LogSoftmax Softmax",
    "Reductions": "ArgMax ArgMin CumSum ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax "
    "ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare TopK",
    "Gather and Scatter": "Gather GatherElements GatherND Scatter ScatterElements ScatterND",
    "Movement": "Concat DepthToSpace Expand Flatten Identity Pad Reshape Slice SpaceToDepth Split "
    "Squeeze Tile Transpose Trilu Unsqueeze",
    "Shapes": "Constant ConstantOfShape Range Shape Size",
    "Elementwise": "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot "
    "BitwiseOr BitwiseXor Cast CastLike Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Expm1 Floor "
    "Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log "
    "Log1p Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink "
    "Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor",
    "Recurrent": "GRU LSTM RNN",
    "If": "If",
    "Quantization": "DequantizeLinear QuantizeLinear",
}
FAMILY_OF = {op: family for family, ops in FAMILIES.items() for op in ops.split()}
PLAIN_TYPES = {
    number
    for name, number in TensorProto.DataType.items()
    if name in ("FLOAT", "BOOL") or "INT" in name
}


def cases(modules=None):
    """Importing a module of cases makes them, which for all of them takes a while."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if modules is None:
            return node_cases.collect_testcases(None)
        for name in modules:
            importlib.import_module(f"{node_cases.__name__}.{name}")
    return list(node_cases._NodeTestCases)


def operator_of(case):
    """None for a case that is a graph, such as an operator's function body."""
    nodes = case.model.graph.node
    return nodes[0].op_type if len(nodes) == 1 and "_expanded" not in case.name else None


def is_promised(case):
    """Whether it is of one of the FAMILIES, and all float32, integer and bool tensors."""
    ports = [*case.model.graph.input, *case.model.graph.output]
    plain = all(port.type.tensor_type.elem_type in PLAIN_TYPES for port in ports)
    return plain and operator_of(case) in FAMILY_OF


def as_array(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)


def forms(case):
    """(model, inputs) with fewer and fewer inputs left to feed."""
    inputs = [as_array(value) for value in case.data_sets[0][0]]
    yield case.model, inputs
    if len(inputs) > 1 and all(isinstance(value, np.ndarray) for value in inputs):
        yield bound(case.model, inputs, 1)
    if operator_of(case) in ("ConstantOfShape", "Range", "If") and inputs:
        yield bound(case.model, inputs, 0)


def bound(original, inputs, kept):
    model = onnx.ModelProto.FromString(original.SerializeToString())
    for port, value in zip(model.graph.input[kept:], inputs[kept:], strict=True):
        model.graph.initializer.append(numpy_helper.from_array(value, port.name))
    return model, inputs[:kept]


def check(module, inputs, case, child):
    content = b"".join(serialize(module, "tflite"))
    actual = child.call(run_on_litert, content, inputs, False)
    for got, want in zip(actual, map(as_array, case.data_sets[0][1]), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{got.dtype}{got.shape}"
        if want.dtype.kind in "iub":
            np.testing.assert_array_equal(got, want)
        else:
            rtol, atol = max(case.rtol, 2**-6 * (want.dtype.name == "bfloat16")), case.atol
            got, want = got.astype(np.float64), want.astype(np.float64)
            if AT_KERNEL_LIMITS.search(case.name):
                got, want = (np.maximum(side, np.finfo(np.float32).min) for side in (got, want))
                atol = 2e-7
            np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)


def judge(case, child):
    """The verdict, and why."""
    verdict = REFUSED, ""
    for model, inputs in forms(case):
        stage = f"with {len(inputs)} inputs"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", circleopt.errors.CircleOptWarning)
                try:
                    module = circleopt.load(model.SerializeToString())
                except ModelError as error:
                    if verdict[0] == REFUSED:
                        verdict = REFUSED, str(error).splitlines()[-1].strip()
                    continue
            check(module, inputs, case, child)
            stage += ", optimized"
            if circleopt.optimize(module).changed:
                check(module, inputs, case, child)
        except Exception as error:
            return WRONG, f"{stage}: {type(error).__name__}: {' '.join(str(error).split())[:400]}"
        verdict = CLOSE if AT_KERNEL_LIMITS.search(case.name) else MATCHES, ""
    return verdict


def table(verdicts):
    """`verdicts` are pairs of a case and its verdict."""
    rows, misses, others = defaultdict(Counter), defaultdict(Counter), defaultdict(Counter)
    for case, verdict in verdicts:
        op = operator_of(case)
        rows["**Every case**"][verdict] += 1
        if is_promised(case):
            rows[FAMILY_OF[op]][verdict] += 1
            rows["**These families**"][verdict] += 1
            misses[FAMILY_OF[op]][op] += verdict != MATCHES
        elif op and op not in FAMILY_OF:
            others[op][verdict] += 1
    lines = [
        HEADING,
        "",
        "| Family | Cases | Match | Close | Refused | Wrong | Not matching |",
        "|---|--:|--:|--:|--:|--:|---|",
    ]
    for name in (*FAMILIES, "**These families**", "**Every case**"):
        row = rows[name]
        share = f" ({row[MATCHES] / row.total():.1%})" if name not in FAMILIES else ""
        missed = ", ".join(f"{op} {count}" for op, count in sorted((+misses[name]).items()))
        cells = (
            name,
            row.total(),
            f"{row[MATCHES]}{share}",
            row[CLOSE],
            row[REFUSED],
            row[WRONG],
            missed,
        )
        lines.append(f"| {' | '.join(map(str, cells))} |")
    some = [
        f"{op} {row[MATCHES]}/{row.total()}" for op, row in sorted(others.items()) if row[MATCHES]
    ]
    none = [op for op, row in sorted(others.items()) if not row[MATCHES]]
    lines += ["", f"Other operators, matching of all: {', '.join(some)}."]
    lines += ["", f"No case converts of: {', '.join(none)}."]
    return "\n".join(lines) + "\n"


def main(argument=None):
    pattern = None if argument == "--check" else argument
    verdicts = []
    with Child() as child:
        for case in cases():
            if pattern is None or re.search(pattern, case.name):
                verdict, reason = judge(case, child)
                verdicts.append((case, verdict))
                if verdict == WRONG or (pattern and reason):
                    print(f"{verdict}: {case.name}: {reason}", flush=True)
    counts = Counter(verdict for _, verdict in verdicts)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    page = PAGE.read_text()
    if argument is None:
        PAGE.write_text(TABLE.sub(lambda _: table(verdicts), page))
    elif pattern is None and HEADING in page and table(verdicts) not in page:
        print(f"{PAGE.name} is out of date; run python -m tools.onnx_conformance")
        return 1
    return int(WRONG in counts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
