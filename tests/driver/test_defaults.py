"""Models that a default run once broke. The first line of each says what must hold."""

from pathlib import Path

import numpy as np
import pytest

import circleopt
from circleopt.targets.target import find_target
from tests.fuzzing.answers import Witness
from tests.fuzzing.feeds import BATCH, DECLARED, RESIZED, Feed, feeds_for
from tests.fuzzing.runs import BUILTIN, GPU, MICRO, ON_CPU, ONERT, XNNPACK, Runnable
from tests.runtimes import agrees, needs_gpu
from tests.support import cli, to_bytes

FOLDER = Path(__file__).with_name("defaults")
FLAGS = {"flag_mean_with_mean": ["fuse_mean_with_mean"]}
FOR_THE_GPU = ["gpu_dense_rank1", "gpu_fixpoint_softmax", "gpu_pad_rank3_batch", "gpu_rank0_input"]
NAMES = sorted({path.stem for path in FOLDER.glob("*.ctxt")} - {"micro_partition", *FOR_THE_GPU})


def converted(text, format):
    return circleopt.load(to_bytes(circleopt.parse(text), format))


def feed_of(module, inputs):
    shapes = [(x.type.shape, a.shape) for x, a in zip(module.main.inputs, inputs, strict=True)]
    if all(declared == given for declared, given in shapes):
        return Feed(DECLARED, inputs)
    return Feed(BATCH if all(a[1:] == b[1:] for a, b in shapes) else RESIZED, inputs)


def case(name, format):
    module = converted((FOLDER / f"{name}.ctxt").read_text(), format)
    if not (npz := FOLDER / f"{name}.npz").exists():
        return module, feeds_for(module)[0]
    with np.load(npz) as arrays:
        return module, feed_of(module, [arrays[f"in_{i}"] for i in range(len(module.main.inputs))])


def optimized(module, *passes, **options):
    circleopt.optimize(module := module.copy(), *passes, **options)
    return Runnable(circleopt.load(to_bytes(module)))


def assert_keeps_promises(module, feed, passes=None, runtimes=ON_CPU, needed=BUILTIN):
    witness = Witness(Runnable(module), [feed], well_conditioned=True)
    assert witness.feeds, witness.model.run(BUILTIN, feed).refusal
    if needed not in runtimes:
        pytest.skip(f"needs {needed}")
    assert witness.is_right(needed, feed)
    assert list(witness.faults(optimized(module, passes), runtimes)) == []


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize("name", NAMES)
def test_default(name, format):
    needed = {"micro": MICRO, "onert": ONERT}.get(name.partition("_")[0], BUILTIN)
    assert_keeps_promises(*case(name, format), FLAGS.get(name), needed=needed)


@needs_gpu
@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("gpu")])
def test_default_on_the_gpu(name):
    assert_keeps_promises(*case(name, "tflite"), runtimes=[BUILTIN, GPU], needed=GPU)


@pytest.mark.parametrize("device", [BUILTIN, pytest.param(GPU, marks=needs_gpu)])
@pytest.mark.parametrize("name", FOR_THE_GPU)
def test_the_gpu_runs_what_its_target_accepts(name, device):
    module, feed = case(name, "tflite")
    result = optimized(module, target="litert-gpu")
    if device == BUILTIN or find_target("litert-gpu").accepts(result.module):
        assert (run := result.run(device, feed)).whole
        # On one of these, LiteRT's own kernels overwrite a value that is still needed.
        assert agrees(run.outputs, Runnable(module).run(XNNPACK, feed).outputs)


def test_a_microcontroller_cannot_be_partitioned(tmp_path):
    source, out = FOLDER / "micro_partition.ctxt", tmp_path / "out.tflite"
    status, _, error = cli(source, out, "--target", "tflite-micro", "--partition")
    assert (status, out.exists()) == (2, False)
    assert "cannot load the calls" in error
