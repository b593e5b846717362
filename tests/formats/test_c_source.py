"""model.cc and model.h, compiled and run.

Set TFLITE_MICRO_INCLUDES to include directories, separated as in PATH, to compile against
tflite-micro's own resolver: a checkout of it, and the FlatBuffers and gemmlowp that it downloads.
"""

import os
import shutil
import subprocess

import pytest

import circleopt
from circleopt import nodes as op
from circleopt.errors import ModelError, UsageError
from circleopt.targets.target import rejections
from circleopt.targets.tflite_micro_arena import arena
from tests.support import model, tensor, to_bytes
from tests.targets.samples import samples

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
AWKWARD = 'a"; */ \\\n#error é??/\x007'

MAIN = """
#include <cstdint>
#include <cstdio>
#include "int.h"
#include "int.h"
struct Resolver {
  int AddAbs() { return std::fputs("Abs ", stdout) < 0; }
  int AddPrelu() { return std::fputs("Prelu ", stdout) < 0; }
};
int main() {
  Resolver resolver;
  if (!int_register_ops(resolver) || reinterpret_cast<std::uintptr_t>(int_data) % 16) return 1;
  std::printf("%u %zu %s|%s|", int_op_count, int_arena_size, int_input_names[0], int_custom_ops[0]);
  std::fwrite(int_data, 1, int_data_size, stdout);
}
"""


def build(folder, *arguments):
    flags = ["-Wall", "-Wextra", "-Werror", "-trigraphs"]
    subprocess.run(["g++", *flags, *arguments], cwd=folder, check=True)


@needs_compiler
def test_the_program_holds_the_model_its_kernels_and_its_names_as_text(tmp_path):
    x = tensor(2, 3, name=AWKWARD)
    custom = op.Custom([op.PRelu(op.Abs(op.Abs(x)), x)], custom_code=AWKWARD)
    module = model(x, op.Out(custom, 0, type=x.type))
    circleopt.save(module, tmp_path / "int.cc")
    (tmp_path / "main.cc").write_text(MAIN)
    build(tmp_path, "-std=c++11", "main.cc", "int.cc", "-o", "main")
    printed = subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout
    name = AWKWARD.partition("\0")[0]
    head = f"Abs Prelu 3 {arena(module).required} {name}|{name}|".encode()
    assert printed == head + to_bytes(module, "tflite")


@needs_compiler
@pytest.mark.skipif("TFLITE_MICRO_INCLUDES" not in os.environ, reason="needs tflite-micro's source")
def test_the_real_resolver_has_every_method(tmp_path):
    x, nodes = samples("f32")
    module = model(x, [result for node in nodes.values() for result in node.results], "tflite")
    refused = {problem.op for problem in rejections(module, "tflite-micro")}
    kept = [op.Output(r) for n in nodes.values() if n.code not in refused for r in n.results]
    module.main.set_interface([x], kept)
    circleopt.save(module, tmp_path / "model.cc")
    (tmp_path / "main.cc").write_text(
        '#include "model.h"\n#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"\n'
        "using namespace tflite;\n"
        "bool run(MicroMutableOpResolver<model_op_count>& r) { return model_register_ops(r); }\n"
    )
    folders = os.environ["TFLITE_MICRO_INCLUDES"].split(os.pathsep)
    build(tmp_path, "-std=c++17", "-fsyntax-only", *(f"-isystem{f}" for f in folders), "main.cc")


@pytest.mark.parametrize(("stem", "name"), [("2 my-net", "model_2_my_net"), ("é", "model")])
def test_any_file_name_makes_an_identifier(tmp_path, stem, name):
    x = tensor(2)
    circleopt.save(model(x, op.Abs(x)), tmp_path / f"{stem}.cpp")
    assert f"char {name}_data[];" in (tmp_path / f"{stem}.h").read_text()


def test_nothing_is_written_that_could_not_be_built(tmp_path):
    x, y = tensor(2), tensor(2)
    with pytest.raises(ModelError, match="no kernel"):
        circleopt.save(model(x, op.Gelu(x)), tmp_path / "model.cc")
    with pytest.raises(UsageError, match="quotes"):
        circleopt.save(model(y, op.Abs(y)), tmp_path / "a'b.cc")
    assert not list(tmp_path.iterdir())
