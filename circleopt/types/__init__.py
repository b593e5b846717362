"""Element types, axis sizes, quantization and stored bytes."""

from circleopt.types.blob import Blob
from circleopt.types.dim import Dim, Expr
from circleopt.types.dtype import DType
from circleopt.types.tensor import UNTYPED, Quantization, Shape, StoredTensor, Type

__all__ = [
    "UNTYPED",
    "Blob",
    "DType",
    "Dim",
    "Expr",
    "Quantization",
    "Shape",
    "StoredTensor",
    "Type",
]
