import io
import zipfile

import numpy as np
import pytest
import tflite

import circleopt
from circleopt import Signature
from circleopt import nodes as op
from circleopt.module import Metadata
from circleopt.passes.pipeline import LOSSY
from circleopt.passes.registry import PASSES
from circleopt.types import Blob
from tests.fuzzing.graphs import reloaded
from tests.fuzzing.hazards import TRAPS, case, conv, image, t
from tests.fuzzing.promises import DEFAULT, Subject, exact_passes, interface
from tests.support import op_counts, run, tensor, to_bytes

pytestmark = pytest.mark.filterwarnings("ignore::circleopt.CircleOptWarning")

CASES = [
    pytest.param(each, id=f"{name}-{index}")
    for name, cases in TRAPS.items()
    for index, each in enumerate(cases())
]


@pytest.mark.parametrize("trap", CASES)
def test_trap(trap):
    module = reloaded(trap.module)
    subject, acting = Subject(module, exact=True), exact_passes(module)
    assert subject.runs
    assert list(map(str, subject.breaches([DEFAULT, *acting]))) == []
    if trap.gives:
        (port,) = module.main.inputs
        given = np.array(trap.given, port.type.dtype.numpy).reshape(port.type.shape)
        for result in subject.results.values():
            answer = run(result.tflite, [given])[-1].reshape(-1).tolist()
            assert answer == (
                pytest.approx(trap.gives) if isinstance(answer[0], float) else trap.gives
            )
    declining = [name for name, each in PASSES.items() if not (each in LOSSY or name in acting)]
    circleopt.optimize(module, ["infer_shapes"])
    before = to_bytes(module)
    circleopt.optimize(module, declining)
    assert to_bytes(module) == before, "a pass that declined left a trace"


def test_convolution_with_two_readers_runs_once():
    for module, *_ in TRAPS["second_consumer"]():
        before = op_counts(module).get("Conv2D")
        circleopt.optimize(module)
        assert op_counts(module).get("Conv2D") == before


def test_the_file_is_the_interface():
    nchw = t(conv(image()), 0, 3, 1, 2)
    custom = op.Custom([tensor(2, name="side")], custom_code="Mine", custom_options=b"\x01\x02")
    module = case(
        op.Out(custom, 0, type=custom.inputs[0].type), t(op.Relu(nchw), 0, 2, 3, 1)
    ).module
    graph, labels = module.main, io.BytesIO()
    module.signatures = [Signature("go", graph, {"b": graph.inputs[1]}, {"z": graph.outputs[1]})]
    module.metadata = [Metadata("TFLITE_METADATA", Blob(b"about"))]
    with zipfile.ZipFile(labels, "w") as archive:
        archive.writestr(zipfile.ZipInfo("labels.txt"), "cat")
    module = circleopt.load(to_bytes(module) + labels.getvalue())
    before = interface(module)

    assert circleopt.optimize(module).changed
    content = to_bytes(module)
    assert interface(circleopt.load(content)) == before
    assert zipfile.ZipFile(io.BytesIO(content)).read("labels.txt") == b"cat"
    stored = tflite.Model.GetRootAs(content)
    operators = map(stored.Subgraphs(0).Operators, range(stored.Subgraphs(0).OperatorsLength()))
    options = [bytes(n.CustomOptionsAsNumpy()) for n in operators if n.CustomOptionsLength()]
    assert options == [b"\x01\x02"]
    start = np.frombuffer(content, np.uint8).ctypes.data
    buffers = [b for b in map(stored.Buffers, range(stored.BuffersLength())) if b.DataLength()]
    assert {(buffer.DataAsNumpy().ctypes.data - start) % 16 for buffer in buffers} == {0}
