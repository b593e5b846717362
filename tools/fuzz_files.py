"""Mutate flatbuffers, then check, load, optimize and save each: a model or a clear error.

Usage: python -m tools.fuzz_files [--count 100000] [--first 0] [--keep FOLDER] [MODEL ...]

Case N is the same on every run with the same models. Without MODELs they are our own, and those
under 10 KB in ../shared/models if that is there.
"""

from __future__ import annotations

import argparse
import os
import random
import resource
import signal
import struct
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

import circleopt
from circleopt import Graph, Module, Quantization, Signature, Type
from circleopt import nodes as op
from circleopt.driver.check import check
from circleopt.errors import CircleOptError, InternalError
from circleopt.files import serialize
from circleopt.formats.flatbuffer.decode import Decoder
from circleopt.formats.flatbuffer.dialect import dialect, identify
from circleopt.formats.flatbuffer.encode import encode
from circleopt.module import Metadata
from circleopt.nodes import Const, i32
from circleopt.types import Blob

SHARED = Path(__file__).resolve().parents[2] / "shared" / "models"
CPU_SECONDS = 2
MEMORY_BYTES = 2 << 30
EDGES = (0, 1, -1, 2, 3, 4, 5, -2, 8, 64, 127, 255, 1 << 16, (1 << 31) - 1, -(1 << 31))


def own_models() -> list[bytes]:
    """Small models that between them use most tables, and most families of operators."""
    modules = [_convolutional(), _quantized(), _attention(), _control_flow()]
    return [b"".join(serialize(m, format)) for m in modules for format in ("circle", "tflite")]


def _input(name: str, dtype: str, *shape: Any, scale: float | None = None) -> op.Input:
    return op.Input(name=name, type=Type(dtype, shape, scale and Quantization(scale, 3)))


def _ramp(*shape: int, type: Type | None = None) -> Const:
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) - 2
    return Const(values, type=type or Type("f32"))


def _convolutional() -> Module:
    x = _input("x", "f32", 1, 2, 4, 4)
    y = op.Pad(op.Transpose(x, i32([0, 2, 3, 1])), i32([[0, 0], [1, 1], [1, 1], [0, 0]]))
    y = op.Conv2D(y, _ramp(2, 3, 3, 2), _ramp(2), padding=op.Padding.VALID)
    y = op.Relu(op.Mul(op.Transpose(y, i32([0, 3, 1, 2])), _ramp(2, 1, 1)))
    y = op.Transpose(op.Concatenation([y, x], axis=1), i32([0, 2, 3, 1]))
    y = op.MaxPool2D(op.InstanceNorm(y, _ramp(4), _ramp(4)), filter_height=2, filter_width=2)
    y = op.FullyConnected(op.Mean(y, i32([1, 2])), _ramp(2, 4), name="y")
    graph = Graph([x], [y])
    signature = Signature("run", graph, {"in": x}, {"out": graph.outputs[0]})
    table = Metadata("ONE_op_table", Blob(struct.pack("<4I", 1, 2, 1, 7)))
    return Module(graph, signatures=[signature], metadata=[table])


def _quantized() -> Module:
    x = _input("x", "f32", 1, 2, 3, 3)
    coarse = Type("i8", None, Quantization(0.5, -3))
    y = op.Transpose(op.Quantize(x, type=coarse), i32([0, 2, 3, 1]))
    filter = _ramp(1, 2, 2, 2, type=Type("i8", None, Quantization([0.1, 0.2], axis=3)))
    bias = _ramp(2, type=Type("i32", None, Quantization([0.05, 0.1])))
    y = op.Transpose(op.DepthwiseConv2D(y, filter, bias), i32([0, 3, 1, 2]))
    y = op.Dequantize(op.Relu6(op.Add(y, _ramp(2, 1, 1, type=coarse))))
    return Module(Graph([x], [op.Sub(y, op.Dequantize(_ramp(3, type=coarse)), name="y")]))


def _attention() -> Module:
    ids = _input("ids", "i32", "N", 3)
    x = op.RmsNorm(op.Gather(_ramp(4, 4), ids), _ramp(4))
    batch = op.StridedSlice(op.Shape(x), i32([0]), i32([1]), i32([1]), shrink_axis_mask=1)
    heads = op.Reshape(x, op.Pack([batch, i32(3), i32(4)]))
    q, k = op.Split(i32(2), heads, num_splits=2).results
    scores = op.Div(op.BatchMatMul(q, op.Transpose(k, i32([0, 2, 1]))), Const(2.0))
    mask = op.Tile(op.Slice(_ramp(2, 2), i32([0, 1]), i32([1, 1])), i32([3, 3]))
    y = op.Softmax(op.Add(scores, op.Mul(mask, op.Fill(i32([3]), Const(0.5)))))
    return Module(Graph([ids], [op.ArgMax(y, i32(-1), name="y")]))


def _control_flow() -> Module:
    a, b, x = (_input(name, "f32", 1) for name in "abx")
    cond = Graph([a], [op.Less(a, Const([9.0]))], name="cond")
    body = Graph([b], [op.Add(op.Neg(op.Neg(b)), Const([1.0]))], name="body")
    (y,) = op.While([x], cond_subgraph=cond, body_subgraph=body).results
    store = op.AssignVariable(op.VarHandle(shared_name="v"), y)
    custom = op.Custom([y, Const(np.array([b"text"]))], custom_code="Mine", custom_options=b"12")
    z = op.Out(custom, 0, name="z", type=Type("f32", [1]))
    return Module(Graph([x], [z], keep=[store]))


def mutated(content: bytes, rng: random.Random) -> bytes:
    """Half of the cases change bytes, which tries the decoder; half change fields, for the rest."""
    if rng.random() < 0.5:
        try:
            return _with_changed_fields(content, rng)
        except CircleOptError:  # a value that its field cannot hold
            pass
    data = bytearray(content)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        place, kind = rng.randrange(len(data) - 4), rng.random()
        if kind < 0.4:
            data[place] ^= 1 << rng.randrange(8)
        elif kind < 0.55:
            data[place] = rng.randrange(256)
        elif kind < 0.85:
            struct.pack_into("<i", data, place & ~3, rng.choice(EDGES))
        elif kind < 0.97:
            source = rng.randrange(len(data) - 4) & ~3
            data[place & ~3 : (place & ~3) + 4] = data[source : source + 4]
        else:
            return bytes(data[:place])
    return bytes(data)


def _with_changed_fields(content: bytes, rng: random.Random) -> bytes:
    schema = dialect(identify(memoryview(content)) or "circle")
    model = Decoder(memoryview(content), schema, False).model()
    places = list(_places(model, "Model", schema))
    for record, field in rng.choices(places, k=rng.choice((1, 1, 2, 3))):
        value = record.get(field.name, field.default)
        if field.enum and field.kind != "union":
            value = rng.choice(list(schema.members(field.enum).values()))
        elif field.default is not None:
            value = _changed_number(value, rng)
        elif isinstance(value, memoryview) and len(value) % 4 == 0:
            words = _changed_list(np.frombuffer(value, np.int32).tolist(), rng)
            value = np.array(words, np.int64).astype(np.int32).tobytes()
        else:
            value = _changed_list(list(value), rng) if isinstance(value, tuple) else None
        record[field.name] = value
    return encode(model, schema)


def _places(record: dict[str, Any], table: str, schema: Any) -> Iterator[tuple[Any, Any]]:
    for field in schema.fields(table).values():
        value = record.get(field.name)
        if value is not None or (field.default is not None and table.endswith("Options")):
            yield from [(record, field)] * (1 if field.kind == "string" else 3)
        elif field.name in ("type", "is_variable"):
            yield record, field
        for child in value if isinstance(value, tuple) else [value]:
            if isinstance(child, dict):
                yield from _places(child, child.get("table", field.kind), schema)


def _changed_number(value: Any, rng: random.Random) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return rng.choice((0.0, -1.0, 1e-38, 1e38, float("inf"), float("nan")))
    return rng.choice((*EDGES, *[value + 1, value - 1, rng.randrange(32), rng.randrange(160)] * 3))


def _changed_list(items: list[Any], rng: random.Random) -> list[Any]:
    if not items:
        return items
    place, kind = rng.randrange(len(items)), rng.random()
    if kind < 0.7 and not isinstance(items[place], dict | Enum):
        items[place] = _changed_number(items[place], rng)
    elif kind < 0.8:
        items.insert(rng.randrange(len(items)), items.pop(place))
    else:
        items[place : place + 1] = [items[place]] * rng.choice((0, 2))
    return items


def outcome(content: bytes, format: Any) -> str:
    """Whatever this raises is a bug."""
    try:
        sound = not any(check(content))
        module = circleopt.load(content)
        circleopt.optimize(module)
        result = b"".join(serialize(module, format))
    except InternalError:
        raise
    except CircleOptError:
        return "refused"
    assert len(result) < 32 << 20, f"the result has {len(result)} bytes"
    problems = check(result).problems
    assert not (sound and problems), f"a sound model became faulty: {problems[0]}"
    return "optimized"


def case(models: Sequence[bytes], number: int) -> bytes:
    rng = random.Random(number)
    return mutated(rng.choice(models), rng)


def fuzz(models: Sequence[bytes], numbers: Iterable[int]) -> tuple[Counter[str], list[Any]]:
    """How the cases ended, and the number and the error of each that showed a bug."""
    tally: Counter[str] = Counter()
    failures = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", circleopt.CircleOptWarning)
        warnings.simplefilter("error", RuntimeWarning)
        for number in numbers:
            try:
                tally[outcome(case(models, number), ("circle", "tflite")[number % 2])] += 1
            except (Exception, _Hang) as error:
                failures.append((number, error))
    return tally, failures


class _Hang(BaseException):
    pass


def _timed(numbers: Iterable[int]) -> Iterator[int]:
    def give_up(*_: object) -> None:
        raise _Hang(f"over {CPU_SECONDS} s")

    signal.signal(signal.SIGPROF, give_up)
    for number in numbers:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        yield number
    signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="write the files that show a bug here")
    arguments = parser.parse_args()
    models = [path.read_bytes() for path in arguments.models]
    if not models:
        shared = [p for p in sorted(SHARED.glob("wild/*.[tc]*e")) if p.stat().st_size < 10_000]
        models = own_models() * 4 + [path.read_bytes() for path in shared]
    pages = int(Path("/proc/self/statm").read_text().split()[0]) if sys.platform == "linux" else 0
    if pages:
        resource.setrlimit(
            resource.RLIMIT_AS, (pages * os.sysconf("SC_PAGE_SIZE") + MEMORY_BYTES, -1)
        )
    numbers = range(arguments.first, arguments.first + arguments.count)
    tally, failures = fuzz(models, _timed(numbers))
    kinds: dict[str, list[Any]] = {}
    for number, error in failures:
        frame = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
        kinds.setdefault(f"{frame.filename}:{frame.lineno} {str(error)[:24]}", []).append(
            (number, error)
        )
    for place, ((number, error), *others) in kinds.items():
        print(f"case {number} and {len(others)} more: {place}\n  {error!r:.300}")
        if arguments.keep:
            (arguments.keep / f"{number}.bin").write_bytes(case(models, number))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{dict(tally)}, {len(failures)} bugs; {time.process_time():.0f} s, {peak} MiB at most")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
