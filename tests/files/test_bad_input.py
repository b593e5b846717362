"""Bad input exits 2 with one line that names the file and the cause, and harms nothing."""

import contextlib
import errno
import gzip
import io
import os
import stat
import struct
import tarfile
import tracemalloc
import zipfile

import pytest

import circleopt
from circleopt import files
from circleopt.formats.flatbuffer import writer
from tests.formats.flatbuffer.bindings import Draft, small
from tests.formats.flatbuffer.test_round_trip import with_labels, with_tail
from tests.support import cli, to_bytes
from tests.validate.test_check import bad_perm, change, operator, short_buffer, stale_shape
from tools import fuzz_files

GOOD = bytes(small())


def spoiled(spoil):
    draft = small()
    spoil(draft)
    return bytes(draft)


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("model.tflite"), GOOD)
    return file.getvalue()


def cut_offset_buffer():
    draft = small()
    change(buffer := draft.model.buffers[2], data=None, size=12)
    return with_tail(draft, bytes(11), lambda at: change(buffer, offset=at))


class Stored:
    """A table that is packed once, however often it is listed."""

    def __init__(self, table):
        self.table, self.offset = table, None

    def Pack(self, builder):
        self.offset = self.offset or self.table.Pack(builder)
        return self.offset


def shared_tables():
    """Under 2 KB that decode to ten million tables."""
    draft = Draft()
    level = Stored(draft.make("DimensionMetadata", denseSize=1))
    sparsity = draft.make("SparsityParameters", dimMetadata=[level] * 100)
    draft.graph.tensors = [Stored(draft.make("Tensor", sparsity=sparsity))] * 316
    draft.model.subgraphs = [Stored(draft.graph)] * 316
    return bytes(draft)


def one_table_a_million_times():
    count = 1_000_000
    model = struct.pack("<I4s5H2xiI", 20, b"TFL3", 10, 8, 0, 0, 4, 12, 4)
    graph = struct.pack("<2HiI", 4, 4, 4, 0)[:8]
    steps = range(4 * count + 4, 4, -4)
    return model + struct.pack(f"<{count + 1}I", count, *steps) + graph


def shared_vector():
    draft = Draft()
    scales = Stored(draft.make("QuantizationParameters", scale=[1.0] * 5000))
    draft.graph.tensors = [draft.make("Tensor", quantization=scales) for _ in range(500)]
    return bytes(draft)


def external(draft, path):
    draft["c"].buffer, draft["c"].externalBuffer = 0, 1
    draft.model.externalBufferGroups = [draft.make("ExternalBufferGroup", name=path)]
    draft.model.externalBuffers = [draft.make("ExternalBuffer", id=1, length=12)]


def nested_calls():
    draft = Draft()
    for depth in range(1, 103):
        draft.op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=depth)
        draft.subgraph(f"level {depth}")
    return bytes(draft)


NO_MODELS = {
    "empty": ("empty", lambda: b""),
    "five bytes": ("truncated|not a Circle", lambda: GOOD[:5]),
    "header alone": ("truncated", lambda: GOOD[:8]),
    "half": ("truncated", lambda: GOOD[: len(GOOD) // 2]),
    "cut weights": ("truncated", lambda: to_bytes(circleopt.load(GOOD))[:-1]),
    "cut offset buffer": ("truncated", cut_offset_buffer),
    "cut labels": (
        "truncated",
        lambda: with_labels(spoiled(lambda d: d.metadata("TFLITE_METADATA", b"about")))[:-40],
    ),
    "lfs": ("Git LFS pointer", lambda: b"version https://git-lfs.github.com/spec/v1\nsize 9\n"),
    "html": ("HTML", lambda: b"\n\n<!DOCTYPE html>\n<html><title>Sign in</title></html>"),
    "gzip": ("gzip", lambda: gzip.compress(GOOD, mtime=0)),
    "zip": ("ZIP", zipped),
    "task": ("ZIP", lambda: b"\0\0" + zipped()),
    "tar": ("archive", lambda: tarfile.TarInfo("model.tflite").tobuf() + GOOD),
    "noise": ("not a Circle", lambda: bytes(range(200, 0, -1))),
    "no graph": ("no subgraph", lambda: spoiled(lambda d: change(d.model, subgraphs=[]))),
    "shared tables": ("same tables", shared_tables),
    "a million tables": ("past the limit", one_table_a_million_times),
    "shared vector": ("same vectors", shared_vector),
}
FAULTY_MODELS = {
    "index": ("99 is out of range", lambda: spoiled(lambda d: operator(d, 1, inputs=[2, 99]))),
    "cycle": ("cycle", lambda: spoiled(lambda d: operator(d, 1, inputs=[2, 5]))),
    "short buffer": ("too short", lambda: spoiled(short_buffer)),
    "perm": ("does not reorder", lambda: spoiled(bad_perm)),
    "huge": ("past the limit", lambda: spoiled(lambda d: d.input("huge", [1 << 20] * 3))),
    "huge constant": ("too short", lambda: spoiled(lambda d: change(d["c"], shape=[1 << 30, 8]))),
    "rank": ("rank 65 is past the limit", lambda: spoiled(lambda d: d.input("deep", [1] * 65))),
    "nesting": ("nest 102 deep", nested_calls),
    "path up": ("outside the model's folder", lambda: spoiled(lambda d: external(d, "a/../../w"))),
    "path from root": ("outside the model's folder", lambda: spoiled(lambda d: external(d, "/w"))),
}


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "in.tflite").write_bytes(GOOD)
    return path


@pytest.fixture
def result(tmp_path):
    """An OUT that exists; the test must leave it, and nothing beside it, behind."""
    (folder := tmp_path / "results").mkdir()
    (path := folder / "out.tflite").write_bytes(b"precious")
    yield path
    assert [(file, file.read_bytes()) for file in folder.iterdir()] == [(path, b"precious")]


def assert_refused(arguments, path, cause):
    status, out, err = cli(*arguments)
    (line,) = err.splitlines()
    assert (status, out) == (2, "")
    prefix = f"error: {path}: "
    assert line.startswith(prefix)
    assert any(word in line.removeprefix(prefix) for word in cause.split("|"))


@pytest.mark.parametrize("case", NO_MODELS)
def test_file_that_is_no_model(case, source, result):
    cause, content = NO_MODELS[case]
    source.write_bytes(content())
    assert_refused([source, result], source, cause)
    assert_refused(["check", source], source, cause)


@pytest.mark.parametrize("case", FAULTY_MODELS)
def test_faulty_model(case, source, result):
    cause, content = FAULTY_MODELS[case]
    source.write_bytes(content())
    assert_refused([source, result], source, cause)
    status, out, _ = cli("check", source)
    assert status == 1 and cause in out


def test_missing_file_and_directory(tmp_path, result):
    assert_refused([tmp_path / "nothing", result], tmp_path / "nothing", "No such file")
    assert_refused([tmp_path, result], tmp_path, "directory")
    assert_refused([os.devnull, result], os.devnull, "a device")
    assert_refused(["check", tmp_path], tmp_path, "directory")


def test_constant_that_would_fold_to_gigabytes_stays_an_operator(source, tmp_path):
    draft = Draft()
    operands = [draft.const("shape", [1 << 16, 1 << 16], "i32"), draft.const("one", 1.0)]
    draft.op("FILL", operands, [full := draft.tensor("full", [1 << 16, 1 << 16])])
    draft.op("NEG", [full], [draft.output("y", [1 << 16, 1 << 16])])
    source.write_bytes(bytes(draft))
    tracemalloc.start()
    try:
        assert cli(source, source)[0] == 0
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert source.stat().st_size < 2000


def test_no_stand_in_size_is_stored_past_the_limit():
    module = circleopt.parse(
        "def @main(%x: f32[?, ?]) { pad(%x, [[16000000, 0], [16000000, 0]]) * 2.0 * 2.0 }"
    )
    circleopt.optimize(module)
    assert not circleopt.check(to_bytes(module)).problems


def test_out_that_cannot_be_written(source, tmp_path):
    for path, cause in [
        (tmp_path / "no folder" / "out.tflite", "No such file"),
        (source / "out.tflite", "Not a directory"),
        (tmp_path, "directory"),
        (tmp_path / "out.ONNX", "not written"),
    ]:
        assert_refused([source, path], path, cause)
    assert list(tmp_path.iterdir()) == [source]


def test_read_only_out(source, result, monkeypatch):
    result.chmod(0o444)
    if os.access(result, os.W_OK):  # root may write anything
        monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert_refused([source, result], result, "Permission denied")


def fail_half_way(monkeypatch, error):
    def write(module):
        yield b"half a model"
        raise error

    monkeypatch.setattr(writer, "write", write)


def test_full_disk(source, result, monkeypatch):
    fail_half_way(monkeypatch, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    assert_refused([source, result], result, "No space left")


def test_file_size_limit_of_the_system(source, result):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        assert_refused([source, result], result, "too large")


def test_ctrl_c_leaves_no_partial_file(source, result, monkeypatch):
    fail_half_way(monkeypatch, KeyboardInterrupt())
    status, _, err = cli(source, result)
    assert status == 130 and "Traceback" not in err


@pytest.mark.parametrize("spoil", [short_buffer, bad_perm, stale_shape])
def test_control_characters_print_escaped(spoil, tmp_path):
    draft = small()
    spoil(draft)
    for tensor in draft.graph.tensors:
        tensor.name += "\x1b[2J\n\u202e"
    (source := tmp_path / "in\a.tflite").write_bytes(bytes(draft))
    for arguments in (["check", source], [source, tmp_path / "out.tflite"]):
        text = "".join(cli(*arguments)[1:])
        assert r"\x1b[2J\n\u202e" in text
        assert not {"\x1b", "\a", "\u202e"} & set(text)


def test_content_tells_the_input_and_the_extension_the_output(tmp_path):
    (source := tmp_path / "MODEL.CIRCLE").write_bytes(GOOD)
    for name, identifier in [("a.Circle", b"CIR0"), ("a.TFLITE", b"TFL3"), ("a.bin", b"TFL3")]:
        assert cli(source, tmp_path / name)[0] == 0
        assert (tmp_path / name).read_bytes()[4:8] == identifier


def test_saving_keeps_a_file_s_mode_and_a_link_to_it(source, tmp_path):
    source.chmod(0o640)
    (link := tmp_path / "link.circle").symlink_to(source)
    files.save(files.load(link), link)
    assert link.is_symlink() and stat.S_IMODE(source.stat().st_mode) == 0o640
    assert source.read_bytes()[4:8] == b"CIR0"


def test_mapped_input_may_be_its_own_output(source):
    draft = small()
    draft.metadata("large", bytes(range(64)) * (33 << 14))
    source.write_bytes(bytes(draft))
    expected = to_bytes(files.load(bytes(draft)))
    files.save(files.load(source), source)
    assert source.read_bytes() == expected


def test_mutated_files_give_a_model_or_an_error():
    tally, failures = fuzz_files.fuzz(fuzz_files.own_models(), range(600))
    assert failures == []
    assert min(tally["optimized"], tally["refused"]) > 100


def test_text_that_starts_wrongly_is_shown_where(tmp_path):
    (path := tmp_path / "model.CTXT").write_text("# mine\ndef @main(%x: f32[2]) { %x }")
    assert "model.CTXT:1:1: unexpected character '#'" in cli("check", path)[2]


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_commands_that_run_models_refuse_the_same_files(command, source, tmp_path):
    (cut := tmp_path / "cut.onnx").write_bytes(b"\x08\x08\x3a\x7f")
    assert_refused([command, source, cut], cut, "truncated")
    assert_refused([command, source, os.devnull], os.devnull, "a device")
