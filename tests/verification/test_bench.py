import json

import numpy as np

import circleopt
from circleopt import nodes as op
from circleopt.verification import engines
from circleopt.verification.bench import Benchmark, Spread, Timing
from tests.support import cli, model, tensor


def saved(function, path):
    x = tensor(None, 64)
    circleopt.save(model(x, function(x)), path)
    return path


def test_command_gives_ratios_for_both_sets_of_kernels(tmp_path):
    a, b = saved(op.Tanh, tmp_path / "a.circle"), saved(op.Relu, tmp_path / "b.tflite")
    status, out, _ = cli("bench", a, b, "--seconds", "0.01", "--json")
    assert status == 0
    for timing in map(json.loads(out).get, ("builtin", "xnnpack")):
        assert timing["rounds"] >= 15
        for spread in map(timing.get, ("a_ms", "b_ms", "speedup")):
            assert 0 < spread["low"] <= spread["median"] <= spread["high"]


def test_models_take_turns_and_keep_their_own_times(tmp_path, monkeypatch):
    path, order = str(saved(op.Relu, tmp_path / "a.tflite")), []
    names = iter([1, 2])
    monkeypatch.setattr(engines, "_repeater", lambda *_: (lambda name: lambda: name)(next(names)))
    monkeypatch.setattr(engines, "_cpu_time", lambda run, _: order.append(run()) or run())
    job = path, engines.Call([np.zeros((1, 64), np.float32)])
    assert engines.time_litert([job, job], False, 0) == [[1] * 5, [2] * 5]
    assert order[-10:-4] == [1, 2, 2, 1, 1, 2]


def test_text():
    pair = Timing(Spread(3, 2.9, 3.1), Spread(2, 1.9, 2.1), Spread(1.5, 1.45, 1.6), 20)
    assert str(Benchmark(pair, None, "no memory")).splitlines() == [
        "built-in kernels  A 3 ms  B 2 ms  speedup 1.500x (1.450 to 1.600)",
        "XNNPACK           did not run: no memory",
    ]
    assert "  3 ms (2.9 to 3.1)\n" in str(Benchmark(Timing(pair.a_ms, None, None, 20), None))


def test_what_cannot_be_timed_is_an_error(tmp_path):
    def custom(x):
        return op.Out(op.Custom([x], custom_code="Mine"), 0, type=x.type)

    path = saved(custom, tmp_path / "a.tflite")
    for options, words in (([], "LiteRT cannot run A"), (["--signature", "go"], "no signature")):
        status, _, err = cli("bench", path, *options)
        assert (status, words in err) == (2, True)
