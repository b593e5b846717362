"""Inputs for a model: at its own sizes and at others, and with NaN and infinity among them."""

from typing import NamedTuple

import numpy as np

from circleopt.types import dim

DECLARED, DYNAMIC = "at the declared sizes", "with longer dynamic axes"
BATCH, RESIZED, NOT_FINITE = "at another batch", "with another axis resized", "on NaN and infinity"


class Feed(NamedTuple):
    name: str
    inputs: list


def feeds_for(module, seed=0):
    random, ports = np.random.default_rng(seed), module.main.inputs

    def feed(name, shapes):
        return Feed(name, [_values(x.type, s, random) for x, s in zip(ports, shapes, strict=True)])

    stored, usual = [_stored_shape(x) for x in ports], [_longer_shape(x) for x in ports]
    found = [feed(DECLARED, stored), *([feed(DYNAMIC, usual)] if usual != stored else [])]
    if first := next(filter(None, usual), None):
        found.append(feed(BATCH, _resized(usual, first[0], first[0] + 2, slice(1))))
        if sizes := first[1:]:
            size = sizes[random.integers(len(sizes))]
            other = max(size + random.choice([-1, 1, 1, 2, size]), 2 * (size == 1))
            found.append(feed(RESIZED, _resized(usual, size, int(other), slice(1, None))))
    spoiled = feed(NOT_FINITE, stored)
    floats = [x.reshape(-1) for x in spoiled.inputs if x.dtype == np.float32 and x.size]
    for flat in floats:
        specials = random.permutation([np.nan, np.nan, np.inf, -np.inf, 0])[: random.integers(1, 5)]
        flat[random.integers(flat.size, size=len(specials))] = specials
    return found + [spoiled] * bool(floats)


def _stored_shape(port):
    stored = port.extras.get("stored_shape", {}).get("shape")
    return list(stored or (size if isinstance(size, int) else 1 for size in port.type.shape or ()))


def _longer_shape(port):
    def longer(size):
        lengths = {name: {"M": 5, "K": 7}.get(name, 3) for name in dim.symbols(size)}
        return 3 if size is None else dim.substitute(size, lengths)

    return [longer(size) for size in port.type.shape or ()]


def _resized(shapes, old, new, axes):
    """Axes of one size may have to stay equal, so all of them change."""
    shapes = [list(shape) for shape in shapes]
    for shape in shapes:
        shape[axes] = [new if size == old else size for size in shape[axes]]
    return shapes


def _values(type, shape, random):
    if type.dtype.is_float:
        values = 3 * random.standard_normal(shape)
    elif type.quantization:
        limits = np.iinfo(type.dtype.numpy)
        values = random.integers(limits.min, limits.max, shape, endpoint=True)
    else:
        values = random.integers(0, 2, shape)
    return np.array(values).astype(type.dtype.numpy)
