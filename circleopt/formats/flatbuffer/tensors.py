"""A Tensor table to and from a Type, with extras for all that a Type leaves out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from circleopt.analysis.shapes import at_placeholders
from circleopt.formats.flatbuffer.decode import detached
from circleopt.formats.flatbuffer.dialect import Record
from circleopt.types import DType, Quantization, StoredTensor, Type

TENSOR_REFERENCES = ("scales", "zero_points")
_VERBATIM = ("is_variable", "sparsity", "compression_type", "variant_tensors")
_QUANT = ("min", "max", "zero_point", "quantized_dimension")
TENSOR_EXTRAS = frozenset((*_VERBATIM, *_QUANT, "stored_shape", "has_rank", "quantization_table"))
"""The extras that `tensor_record` reads."""
_PLAIN_FIELDS = frozenset(
    ("name", "buffer", "type", "shape", "shape_signature", "has_rank", "quantization")
)

# Optional fields that each converter writes its own way. The module's "habits" extra lists those
# that most of its tensors have; a tensor's extras record where it differs.
_HABITS: dict[str, Callable[[Record], bool]] = {
    "has_rank": lambda tensor: tensor.get("has_rank", False),
    "quantization_table": lambda tensor: "quantization" in tensor,
    "static_signature": lambda tensor: "shape_signature" in tensor,
}


def habits_of(model: Record) -> tuple[str, ...]:
    tensors = [tensor for graph in model["subgraphs"] for tensor in graph.get("tensors", ())]
    plain = [t for t in tensors if -1 not in t.get("shape_signature", ())]
    return tuple(name for name, has in _HABITS.items() if 2 * sum(map(has, plain)) > len(plain))


def plain_key(tensor: Record) -> tuple[object, ...] | None:
    """A cache key, equal for tensors of the same type and extras; None for unusual tensors."""
    get = tensor.get
    if not tensor.keys() <= _PLAIN_FIELDS or get("quantization") or not get("name"):
        return None
    shapes = get("shape"), get("shape_signature")
    return shapes, get("type"), get("has_rank"), "quantization" in tensor


def read_type(
    tensor: Record,
    constant: bool,
    ranked: bool,
    stored_tensor: Callable[[int], StoredTensor] | None,
) -> Type:
    """A tensor's type. Unless `ranked` or has_rank is set, an empty shape is an unknown rank."""
    shape, signature = tensor.get("shape"), tensor.get("shape_signature")
    if constant:
        shape = shape or ()
    elif not shape:
        shape = () if tensor.get("has_rank") or (ranked and shape is not None) else None
    elif signature and len(signature) == len(shape):
        shape = [None if free < 0 else size for size, free in zip(shape, signature, strict=True)]
    if shape and any(size is not None and size < 0 for size in shape):
        shape = [None if size is None or size < 0 else size for size in shape]
    quantization = None
    table = tensor.get("quantization", {})
    if (details := table.get("details") if stored_tensor else None) and stored_tensor:
        details = detached(details)
        if details["table"] in ("BlockwiseQuantization", "MultiAxisQuantization"):
            for key in TENSOR_REFERENCES:
                details[key] = (
                    None if details.get(key, 0) < 0 else stored_tensor(details.get(key, 0))
                )
    if details or table.get("scale"):
        scales, points = table.get("scale", ()), table.get("zero_point", ())
        quantization = Quantization(scales, points, table.get("quantized_dimension", 0), details)
    return Type(tensor.get("type", DType.FLOAT32), shape, quantization)


def tensor_extras(tensor: Record, type: Type, habits: Sequence[str]) -> Record:
    extras = {key: detached(tensor[key]) for key in _VERBATIM if tensor.get(key)}
    table = tensor.get("quantization", {})
    if table:
        kept = ("min", "max") if type.quantization else _QUANT
        extras.update({key: table[key] for key in kept if table.get(key)})
    if not tensor.get("name"):
        extras["unnamed"] = True
    usual = _shape_fields(type, {}, habits, {})
    stored = {"shape": tensor.get("shape"), "shape_signature": tensor.get("shape_signature")}
    if stored != usual:
        extras["stored_shape"] = stored
    if tensor.get("has_rank", False) != ("has_rank" in habits and type.shape is not None):
        extras["has_rank"] = tensor.get("has_rank", False)
    if not type.quantization and ("quantization" in tensor) != ("quantization_table" in habits):
        extras["quantization_table"] = "quantization" in tensor
    return extras


def tensor_record(
    type: Type,
    extras: Mapping[str, Any],
    habits: Sequence[str],
    axis_sizes: Mapping[str, int],
) -> Record:
    """Everything but the tensor's name, and its references to buffers and to other tensors."""
    record = {key: extras[key] for key in _VERBATIM if key in extras}
    record.update(_shape_fields(type, extras, habits, axis_sizes), type=type.dtype)
    record["has_rank"] = extras.get("has_rank", "has_rank" in habits and type.shape is not None)
    table = {key: extras[key] for key in _QUANT if key in extras}
    if quantization := type.quantization:
        table["scale"] = quantization.scales or None
        table["zero_point"] = quantization.zero_points or None
        table["quantized_dimension"] = quantization.axis
        table["details"] = quantization.details and dict(quantization.details)
    if table or extras.get("quantization_table", "quantization_table" in habits):
        record["quantization"] = table
    return record


def _shape_fields(
    type: Type, extras: Mapping[str, Any], habits: Sequence[str], axis_sizes: Mapping[str, int]
) -> Record:
    """`shape` has a placeholder for each dynamic size, and `shape_signature` a -1."""
    stored: Record | None = extras.get("stored_shape")
    if type.shape is None:
        return (
            stored if stored and not stored["shape"] else {"shape": None, "shape_signature": None}
        )
    signature = tuple([size if isinstance(size, int) else -1 for size in type.shape])
    if stored and _describes(stored, signature):
        return stored
    if -1 not in signature:
        return {
            "shape": signature,
            "shape_signature": signature if "static_signature" in habits else None,
        }
    return {"shape": at_placeholders(type.shape, axis_sizes), "shape_signature": signature}


def _describes(stored: Record, signature: tuple[int, ...]) -> bool:
    """Whether the stored shape fields still agree with the tensor's present `signature`."""
    shape = stored["shape"] or ()
    free = stored["shape_signature"] or shape
    free = free if len(free) == len(shape) else shape
    return signature == tuple(-1 if min(f, s) < 0 else s for s, f in zip(shape, free, strict=True))
