"""The trained models of tools/onnx_benchmark.py: where each comes from, and what it is fed.

Published files are downloaded or read from the packages `rapidocr` and `silero-vad`, which can be
installed without their dependencies. Variants are made with onnxruntime's own tools, and the rest
is exported by tools/onnx_export.py, in the Python that CIRCLEOPT_TORCH_PYTHON names or in this one.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

CACHE = Path(os.environ.get("CIRCLEOPT_MODEL_CACHE", Path(tempfile.gettempdir()) / "onnx-models"))
rng = np.random.default_rng


class Model(NamedTuple):
    path: Callable[[], Path]
    feed: Callable[..., dict]
    sizes: tuple[tuple, tuple]
    """Two sets of arguments for `feed`. The first is timed."""
    tolerance: float = 1e-3
    """Of the norm of the difference from onnxruntime, over the output's norm."""
    unquantized: Callable[[], Path] | None = None
    """With this, both are held against it, and the tolerance is for the ratio of their errors."""
    judged: Callable[[list], list] = list
    """What is compared of the outputs."""


def hub(repository, name):
    def fetch():
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, name))

    return fetch


def packaged(package, name):
    def find():
        if (spec := importlib.util.find_spec(package)) is None:
            raise FileNotFoundError(f"install the package {package}")
        return Path(spec.origin).parent / name

    return find


def made(name, make, *sources):
    """`make` is given the paths of the sources, and then the path to write."""

    def cached():
        path = CACHE / name / "model.onnx"
        if not path.with_name("done").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            make(*(source() for source in sources), path)
            path.with_name("done").touch()
        return path

    return cached


def exported(name):
    python = os.environ.get("CIRCLEOPT_TORCH_PYTHON", sys.executable)
    command = [python, Path(__file__).with_name("onnx_export.py"), name]
    return made(name, lambda path: subprocess.run([*command, path], check=True))


def halved(source, path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def four_bits(source, path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def bert_fused(source, path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", 12, 384, opt_level=0).save_model_to_file(str(path))


def static_int8(source, path):
    from onnxruntime import quantization as q

    class Pages(q.CalibrationDataReader):
        feeds = (page(1, 160, 160, seed) for seed in range(4))

        def get_next(self):
            return next(self.feeds, None)

    prepared = path.with_name("prepared.onnx")
    onnx.save(onnx.version_converter.convert_version(onnx.load(source), 13), prepared)
    q.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
    # With 7-bit weights onnxruntime's sums cannot saturate on a processor without VNNI.
    options = {"activation_type": q.QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    q.quantize_static(prepared, path, Pages(), **options)


def tokens(batch, length):
    ids = rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def cached_tokens(batch, new, past):
    feed = {
        "input_ids": rng(0).integers(1000, 20000, (batch, new)),
        "attention_mask": np.ones((batch, past + new), np.int64),
        "position_ids": np.tile(np.arange(past, past + new), (batch, 1)),
    }
    for index in range(60):
        name = f"past_key_values.{index // 2}.{('key', 'value')[index % 2]}"
        feed[name] = rng(index).standard_normal((batch, 3, past, 64), np.float32)
    return feed


def noise(*shape):
    return {"x": rng(0).standard_normal(shape, np.float32)}


def page(batch, height, width, seed=0):
    """Rows of dark strokes on white, which a detector takes for text."""
    strokes = rng(seed).random((batch, 1, height // 4, width // 2)) < 0.45
    ink = strokes.repeat(4, 2).repeat(2, 3) & (np.arange(height)[:, None] % 40 // 8 % 4 > 1)
    ink &= np.arange(width) % 120 > 20
    return {"x": np.where(ink, -1, 1).repeat(3, 1).astype(np.float32)}


def speech(batch, length, rate):
    sound = np.sin(np.arange(length) * 0.1) * rng(0).random((batch, length))
    state = np.zeros((2, batch, 128), np.float32)
    return {"input": sound.astype(np.float32), "state": state, "sr": np.array(rate)}


def phonemes(batch, length):
    """Without noise, so that the answers can be compared."""
    ids = rng(0).integers(14, 60, (batch, length))
    return {"input": ids, "input_lengths": np.full(batch, length), "scales": np.float32([0, 1, 0])}


def styled_phonemes(length):
    style = np.zeros((1, 256), np.float32)
    ids = np.pad(rng(0).integers(43, 69, (1, length)), [(0, 0), (1, 1)])
    return {"input_ids": ids, "style": style, "speed": np.float32([1])}


def spectrum(outputs):
    """Quantization noise moves the phase and length of a waveform, but not how it sounds."""
    sound = outputs[0].reshape(-1)
    frames = sound[: len(sound) // 128 * 128].reshape(-1, 128) * np.hanning(128)
    return [np.abs(np.fft.rfft(frames)).mean(0) ** 0.5]


minilm = hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
detector = packaged("rapidocr", "models/PP-OCRv6_det_small.onnx")
SENTENCES, PAGES = ((1, 128), (3, 17)), ((1, 640, 640), (2, 96, 160))

MODELS = {
    "minilm": Model(minilm, tokens, SENTENCES),
    "minilm-int8": Model(
        hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), tokens, SENTENCES, 1.1, minilm
    ),
    "minilm-fp16": Model(made("minilm-fp16", halved, minilm), tokens, SENTENCES, 0.01),
    "minilm-int4": Model(made("minilm-int4", four_bits, minilm), tokens, SENTENCES, 1.1, minilm),
    "minilm-fused": Model(made("minilm-fused", bert_fused, minilm), tokens, SENTENCES),
    "smollm2": Model(exported("smollm2"), cached_tokens, ((1, 1, 511), (2, 5, 0))),
    "dinov2": Model(exported("dinov2"), noise, ((1, 3, 224, 224), (2, 3, 224, 224))),
    "whisper-encoder": Model(exported("whisper"), noise, ((1, 80, 3000), (2, 80, 3000))),
    "ocr-detector": Model(detector, page, PAGES),
    "ocr-detector-qdq": Model(
        made("ocr-detector-qdq", static_int8, detector), page, PAGES, 1.25, detector
    ),
    "ocr-recognizer": Model(
        packaged("rapidocr", "models/PP-OCRv6_rec_small.onnx"), page, ((1, 48, 320), (2, 48, 168))
    ),
    "silero-vad": Model(
        packaged("silero_vad", "data/silero_vad.onnx"), speech, ((1, 576, 16000), (3, 288, 8000))
    ),
    "piper": Model(
        hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        phonemes,
        ((1, 40), (2, 9)),
    ),
    "kokoro-int8": Model(
        hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"),
        styled_phonemes,
        ((12,), (5,)),
        1.1,
        hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        spectrum,
    ),
}
