"""Files that people take for models, and what to tell them."""

from __future__ import annotations

import re

_CAUSES = {
    rb"\Z": "the file is empty",
    rb"version https://git-lfs": "a Git LFS pointer, not the model; fetch that with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--|\?xml)": (
        "an HTML or XML page, not a model; download the raw file"
    ),
    rb"\x1f\x8b": "a gzip archive, not a model; unpack it first",
    rb"(?s)BZh[1-9]1AY|\xfd7zXZ\0|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar[\0 ]": (
        "an archive, not a model; unpack it first"
    ),
    # MediaPipe's .task bundles start with two zero bytes.
    rb"\0{0,4}PK(\x03\x04|\x05\x06)": "a ZIP archive, not a model; unpack the model from it first",
    rb"\x89HDF\r\n": "an HDF5 (Keras) file; convert it to TFLite first",
    rb"GGUF[\x01-\x09]\0": "a GGUF file, which holds weights but no graph",
    rb"LITERTLM": "a LiteRT-LM bundle; unpack the models from it first",
}


def unmask(data: memoryview) -> str | None:
    """What the file is, if it is one of those."""
    start = bytes(data[:512])
    return next((cause for pattern, cause in _CAUSES.items() if re.match(pattern, start)), None)
