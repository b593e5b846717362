"""Parsing values, types, constants and the meta table, none of which uses variables."""

from __future__ import annotations

import binascii
import math
import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from circleopt.errors import CircleOptError, UsageError, suggestion
from circleopt.formats.text import numbers, storage
from circleopt.formats.text.tokens import MAX_DEPTH, Tokens
from circleopt.nodes import Const
from circleopt.schema import options
from circleopt.types import Blob, Dim, DType, Quantization, StoredTensor, Type, dim
from circleopt.types.dtype import Array
from circleopt.types.limits import MAX_RANK

DTYPES = {name: dtype for dtype in DType for name in (dtype.name.lower(), dtype.value)}
ENUMS = {
    name: kind
    for name, kind in vars(options).items()
    if isinstance(kind, type) and issubclass(kind, IntEnum) and kind is not IntEnum
}
_MAX_AXIS_TOKENS = 2000


class Declared(NamedTuple):
    """A type as written. One that is not `shaped`, such as `f32`, leaves the shape open."""

    type: Type
    shaped: bool
    token: int

    def or_scalar(self) -> Type:
        """The type, with an omitted shape read as a scalar's."""
        return self.type if self.shaped else self.type.with_shape(())


class Literals:
    def __init__(self, tokens: Tokens, constants: Mapping[str, Any]) -> None:
        self.tokens = tokens
        self.table: dict[str, Any] = {}
        self.in_table = False
        for key, array in constants.items():
            try:
                self.table[key] = Const(np.array(array) if hasattr(array, "shape") else array)
            except (ValueError, TypeError, OverflowError, CircleOptError) as error:
                raise UsageError(f"constant {key!r} is no tensor: {error}") from None

    def table_entry(self) -> None:
        """`meta[key] = value`."""
        tokens, start = self.tokens, self.tokens.at
        if (key := self._meta_key()) in self.table:
            raise tokens.error(f"meta[{key}] is defined twice", start)
        tokens.expect("=")
        self.in_table = True
        self.table[key] = self.constant() if tokens.peek() in DTYPES else self.value()
        self.in_table = False

    def _meta_key(self) -> str:
        tokens = self.tokens
        tokens.expect("meta")
        tokens.expect("[")
        key = self.key()
        tokens.expect("]")
        return key

    def meta(self) -> Any:
        tokens, start = self.tokens, self.tokens.at
        if (key := self._meta_key()) not in self.table:
            hint = "" if key.isdigit() else suggestion(key, self.table)
            raise tokens.error(f"there is no entry meta[{key}]{hint}", start)
        entry = self.table[key]
        # If entries could nest, each line of the table could double the size of the last.
        if self.in_table and not isinstance(entry, Blob):
            raise tokens.error("an entry of the table can refer only to base64 data", start)
        if not isinstance(entry, Blob | Const):
            tokens.charge(storage.estimated_bytes(entry), start)
        return entry

    def key(self) -> str:
        tokens = self.tokens
        if tokens.kind not in ("word", "string", "number"):
            raise tokens.expected("a name")
        tokens.at += 1
        return tokens.unquoted(tokens.at - 1)

    def number(self) -> tuple[int | float, DType | None] | None:
        """Consume a number or boolean, if one is next, and give the dtype of its suffix too."""
        tokens, found = self.tokens, None
        if tokens.kind == "number":
            try:
                found = numbers.read_number(tokens.peek())
            except ValueError as error:
                raise tokens.error(str(error)) from None
        elif tokens.kind == "word" and tokens.peek().lower() in numbers.WORDS:
            found = numbers.WORDS[tokens.peek().lower()], None
        tokens.at += found is not None
        return found

    def signs(self) -> int:
        """Consume leading signs, and count the minus signs."""
        count = 0
        while self.tokens.peek() in ("-", "+"):
            count += self.tokens.peek() == "-"
            self.tokens.at += 1
        return count

    def value(self) -> Any:
        """Parse any literal that an option, attribute or annotation can hold."""
        tokens, start = self.tokens, self.tokens.at
        minuses = self.signs()
        if found := self.number():
            return numbers.negated(found[0]) if minuses % 2 else found[0]
        if tokens.at > start:
            raise tokens.expected("a number")
        kind, text = tokens.kind, tokens.peek()
        if text == "meta":
            return self.meta()
        if kind == "end":
            raise tokens.expected("a value")
        tokens.at += 1
        match kind, text:
            case "string", _:
                return tokens.unquoted(start)
            case "bytes", _:
                return tokens.unquoted(start).encode("utf-8", "surrogateescape")
            case "base64", _:
                return self._base64(start)
            case _, "[" | "(":
                return tuple([self.value() for _ in tokens.items("]" if text == "[" else ")")])
            case _, "{":
                return self.record("}")
            case _, "none" | "None":
                return None
            case _, "tensor":
                return self._stored_tensor()
            case _ if text in DTYPES:
                return DTYPES[text]
            case _ if text in ENUMS and tokens.accept("."):
                return self.member(ENUMS[text])
        tokens.at = start
        raise tokens.expected("a value")

    def record(self, closing: str) -> dict[str, Any]:
        """`key = value, ...`; a key alone is true."""
        tokens = self.tokens
        record: dict[str, Any] = {}
        for _ in tokens.items(closing):
            if (key := self.key()) in record:
                raise tokens.error(f"{key!r} is given twice", tokens.at - 1)
            record[key] = self.value() if tokens.accept("=") or tokens.accept(":") else True
        return record

    def plain(self, value: Any, token: int) -> Any:
        """A value as JSON has it, which is what attributes and flexbuffers can hold."""
        match value:
            case None | bool():
                return value
            case tuple():
                return [self.plain(item, token) for item in value]
            case dict():
                return {key: self.plain(item, token) for key, item in value.items()}
        for kind in (str, int, float):
            if isinstance(value, kind):
                return kind(value)
        raise self.tokens.error("only numbers, strings, lists and records fit here", token)

    def flexbuffer(self, record: dict[str, Any], token: int) -> bytes:
        from flatbuffers import flexbuffers

        try:
            return bytes(flexbuffers.Dumps(self.plain(record, token)))
        except (ValueError, TypeError, RuntimeError, OverflowError, struct.error):
            message = "a flexbuffer needs ASCII keys, UTF-8 strings and integers of 64 bits"
            raise self.tokens.error(message, token) from None

    def member(self, enum: type[IntEnum]) -> IntEnum:
        members = {member.name.upper(): member for member in enum}
        if (name := self.key().upper()) not in members:
            message = f"{name} is no {enum.__name__}: use {', '.join(m.name for m in enum)}"
            raise self.tokens.error(message, self.tokens.at - 1)
        return members[name]

    def _base64(self, token: int) -> Blob:
        digits = self.tokens.texts[token][len('base64"') : -1].encode().translate(None, b" \t\n")
        try:
            return Blob(binascii.a2b_base64(digits, strict_mode=True))
        except ValueError as error:
            raise self.tokens.error(f"this is not base64: {error}", token) from None

    def _stored_tensor(self) -> StoredTensor:
        """`tensor(type, name = ..., data = ..., ...)`."""
        tokens, start = self.tokens, self.tokens.at
        tokens.expect("(")
        tokens.enter()
        type = self.type().or_scalar()
        tokens.accept(",")
        extras = self.checked(self.record(")"), storage.NODE, start)
        tokens.depth -= 1
        return StoredTensor(extras.pop("name", ""), type, extras.pop("data", None), extras)

    def annotation(self, kinds: Mapping[str, Any] = storage.NODE) -> dict[str, Any]:
        """Parse `#[key = value, ...]`, if that is next."""
        start = self.tokens.at
        return self.checked(self.record("]"), kinds, start) if self.tokens.accept("#[") else {}

    def checked(self, record: dict[str, Any], kinds: Mapping[str, Any], at: int) -> dict[str, Any]:
        for key, value in record.items():
            if not storage.conforms(value, kinds.get(key, storage.anything)):
                raise self.tokens.error(f"{key} cannot be {value!r:.60}", at)
        return record

    # Types

    def type(self) -> Declared:
        tokens, start = self.tokens, self.tokens.at
        if (name := tokens.take("word", "a type")) not in DTYPES:
            raise tokens.error(f"unknown type {name!r}{suggestion(name, DTYPES)}", start)
        shape = None
        if (shaped := tokens.accept("[")) and tokens.accept("*"):
            tokens.expect("]")
        elif shaped:
            shape = [self._size() for _ in tokens.items("]")]
            if len(shape) > MAX_RANK:
                raise tokens.error(f"rank {len(shape)} is past the limit of {MAX_RANK}", start)
        quantization = self._quantization() if tokens.accept("<") else None
        return Declared(Type(DTYPES[name], shape, quantization), shaped, start)

    def _size(self) -> Dim:
        tokens, start, depth = self.tokens, self.tokens.at, self.tokens.depth
        while tokens.peek() not in (",", "]", "") and tokens.at - start < _MAX_AXIS_TOKENS:
            depth += (tokens.peek() == "(") - (tokens.peek() == ")")
            if depth > MAX_DEPTH:
                raise tokens.error(f"nesting is too deep: the limit is {MAX_DEPTH}")
            tokens.at += 1
        text = " ".join(tokens.texts[start : tokens.at])
        try:
            size = int(text) if text.isdecimal() else dim.parse(text)
        except (UsageError, ValueError):
            message = "expected an axis size: a whole number, '?', or names with + - * /"
            raise tokens.error(message, start) from None
        if isinstance(size, int) and not -1 <= size < 1 << 63:
            raise tokens.error("an axis cannot have this size", start)
        return None if size == -1 else size

    def _quantization(self) -> Quantization:
        tokens, start = self.tokens, self.tokens.at
        fields = self.checked(self.record(">"), storage.QUANTIZATION, start)
        if unknown := fields.keys() - storage.QUANTIZATION.keys():
            hint = suggestion(min(unknown), storage.QUANTIZATION)
            raise tokens.error(f"a quantization has no {min(unknown)!r}{hint}", start)
        scales, points = fields.get("scale", ()), fields.get("zero_point", 0)
        if scales == () and "details" not in fields:
            raise tokens.error("a quantization needs a scale", start)
        return Quantization(
            self.array(
                scales if isinstance(scales, tuple) else [scales], DType.FLOAT32, start
            ).tolist(),
            points,
            fields.get("axis", 0),
            fields.get("details"),
        )

    # Constants

    def array(self, values: Sequence[Any], dtype: DType, token: int) -> Array:
        try:
            return numbers.to_array(values, dtype)
        except ValueError as error:
            raise self.tokens.error(str(error), token) from None

    def constant(self) -> Const:
        """A type, then `{elements}` or `meta[key]`."""
        tokens, declared = self.tokens, self.type()
        type, start = declared.or_scalar(), tokens.at
        if type.static_shape is None:
            raise tokens.error("a constant needs a shape of numbers", declared.token)
        if tokens.peek() == "meta":
            return self._stored(type, self.meta(), start)
        tokens.expect("{")
        if tokens.peek() == "...":
            raise tokens.error("this constant is elided; `circleopt -O0 IN OUT.ctxt` keeps all")
        return self.filled(type, self._elements(), start)

    def _elements(self) -> list[Any]:
        tokens = self.tokens
        return [self._elements() if tokens.accept("{") else self.value() for _ in tokens.items("}")]

    def filled(self, type: Type, elements: list[Any], token: int) -> Const:
        """A constant of `elements`: flat, nested as the shape is, or one for all places."""
        shape, (nesting, flat) = type.static_shape, self.flattened(elements, token)
        assert shape is not None
        count = math.prod(shape)
        if nesting not in (shape, (count,), (1,)):
            given = " by ".join(map(str, nesting))
            raise self.tokens.error(f"type mismatch: {given} elements are given for {type}", token)
        array = self.array(flat, type.dtype, token)
        if len(flat) != count:
            each = len(array[0]) + 64 if type.dtype is DType.STRING else array.itemsize
            self.tokens.charge(count * each, token)
            array = np.broadcast_to(array, count)
        if math.prod(filter(None, shape)) >> 48:  # numpy refuses huge sizes, even beside a 0
            raise self.tokens.error(f"{type} is too large", token)
        return Const(Blob(type.dtype.pack(array)), type=type)

    def flattened(self, elements: list[Any], token: int) -> tuple[tuple[int, ...], list[Any]]:
        shape = [len(elements)]
        while any(isinstance(element, list) for element in elements):
            lengths = {len(row) if isinstance(row, list) else -1 for row in elements}
            if len(lengths) > 1:
                raise self.tokens.error("the rows of this constant differ in length", token)
            shape += lengths
            elements = [element for row in elements for element in row]
        return tuple(shape), elements

    def _stored(self, type: Type, entry: Any, token: int) -> Const:
        if isinstance(entry, Const):
            if not entry.type.fits(type):
                raise self.tokens.error(f"type mismatch: this is {entry.type}, not {type}", token)
            entry = entry.data
        if not isinstance(entry, Blob):
            raise self.tokens.error("this entry is neither base64 data nor a constant", token)
        try:
            constant = Const(entry, type=type)
            if type.dtype is DType.STRING:
                type.dtype.unpack(entry.view(), math.prod(constant.shape))
        except CircleOptError as error:
            raise self.tokens.error(str(error), token) from None
        return constant
