"""A sentence encoder and a language model, beside onnxruntime and ai-edge-quantizer."""

from functools import partial
from pydoc_data.topics import topics

import numpy as np

import circleopt
from tools.benchmark import table
from tools.onnx_benchmark import OnLiteRT, lowest_times, on_onnxruntime
from tools.onnx_models import MODELS, cached_tokens, hub, tokens
from tools.quantization_support import as_tflite, by_peer, by_us, chosen, in_float

SUBJECTS = ("The old ferry", "My neighbour's cat", "A junior lawyer", "Our quarterly report")
PREDICATES = (
    "arrived two hours late because of the storm.",
    "was nowhere to be found on Monday morning, and nobody knew why.",
    "caused quite a stir.",
    "is mentioned in chapter 7 of the city's history, next to a photograph from 1962.",
    "needs more attention than we can spare right now!",
    "turned out to be cheaper than expected, so we kept it.",
)
PASSAGES, PASSAGE_TOKENS = 12, 192


def tokenizer(repository):
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(str(hub(repository, "tokenizer.json")()))
    loaded.no_padding()
    return lambda text: np.int64([loaded.encode(text).ids])


def minilm(options, scratch):
    """all-MiniLM-L6-v2 for litert-cpu: the cosine of its embeddings, and time over onnxruntime's"""
    encode, source = tokenizer("Xenova/all-MiniLM-L6-v2"), MODELS["minilm"].path()
    sentences = [f"{subject} {rest}" for rest in PREDICATES for subject in SUBJECTS]
    sentences += [topics[name] for name in sorted(topics)[:40]]
    feeds = [{**tokens(*ids.shape), "input_ids": ids} for ids in map(encode, sentences)]
    calibration, test = feeds[::2], feeds[1::2]
    module, reference, timed = as_tflite(source), on_onnxruntime(source), tokens(1, 128)

    def embeddings(run):
        pooled = np.concatenate([run(feed)[0].mean(axis=1) for feed in test])
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    def peer(recipe):
        circleopt.optimize(plain := module.copy(), skip=["fuse_affine_forward"])
        return by_peer(options.peer, in_float(plain, scratch / "float.tflite"), recipe)

    ours = partial(by_us, module, scratch / "ours.tflite", target="litert-cpu")
    makers = {
        "dynamic-int8": partial(ours, "dynamic-int8"),
        "weights-int4": partial(ours, "weights-int4"),
        "int16x8": partial(ours, "int16x8", data=calibration),
        "int8": partial(ours, "int8", data=calibration),
        "int8, --max-error 0.1": partial(ours, "int8", data=calibration, max_error=0.1),
        "the peer's dynamic_wi8_afp32": partial(peer, "dynamic_wi8_afp32"),
        "the peer's dynamic_wi4b32_afp32": partial(peer, "dynamic_wi4b32_afp32"),
    }
    expected = embeddings(reference)

    def row(name):
        run = OnLiteRT(path := makers[name]())
        cosines = (embeddings(run) * expected).sum(axis=1)
        own, theirs = lowest_times([partial(run, timed), partial(reference, timed)])
        cells = f"{cosines.mean():.4f}", f"{cosines.min():.4f}", f"{own / theirs:.2f}"
        return name, f"{path.stat().st_size / 1e6:.1f}", *cells

    table(("Mode", "MB", "Mean cosine", "Lowest", "Time"), map(row, chosen(options, makers)))


def perplexity(run, feeds):
    losses = []
    for feed in feeds:
        logits, following = run(feed)[0][0, :-1], feed["input_ids"][0, 1:]
        logits = logits - logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[range(len(logits)), following])
    return np.exp(np.mean(losses))


def smollm2(options, scratch):
    """SmolLM2-135M-Instruct: perplexity on passages of Python's language reference"""
    encode = tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    texts = [encode(" ".join(topics[name].split())) for name in sorted(topics)]
    passages = [ids[:, -PASSAGE_TOKENS:] for ids in texts if ids.size > PASSAGE_TOKENS][::2]
    feeds = [{**cached_tokens(1, PASSAGE_TOKENS, 0), "input_ids": ids} for ids in passages]
    test, calibration = feeds[:PASSAGES], feeds[PASSAGES:]
    module = as_tflite(MODELS["smollm2"].path())
    # The peer does best on weights that no norm's gain was folded into.
    circleopt.optimize(plain := module.copy(), skip=["fuse_affine_forward"])
    source = in_float(plain, scratch / "float.tflite")
    ours = partial(by_us, module, scratch / "ours.tflite", target="litert-cpu")
    makers = {
        "float": lambda: source,
        "the peer's dynamic_wi4b32_afp32": partial(
            by_peer, options.peer, source, "dynamic_wi4b32_afp32"
        ),
        "weights-int4": partial(ours, "weights-int4"),
        "weights-int4, with data": partial(ours, "weights-int4", data=calibration),
        "dynamic-int8": partial(ours, "dynamic-int8"),
    }

    def row(name):
        run = OnLiteRT(path := makers[name]())
        return name, f"{path.stat().st_size / 1e6:.1f}", f"{perplexity(run, test):.2f}"

    table(("Mode", "MB", "Perplexity"), map(row, chosen(options, makers)))
