"""Files as the makers' bindings read and write them, which share no code with ours."""

import io
import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tfl
from circle_schema.v0_10 import circle

DTYPES = {"f32": 0, "f16": 1, "i32": 2, "u8": 3, "i64": 4, "string": 5, "bool": 6, "i8": 9}


def make(table, schema=tfl, **fields):
    """An object of the bindings; circle-schema keeps each class in a module of its name."""
    made = getattr(getattr(schema, table) if schema is not tfl else tfl, table + "T")()
    assert fields.keys() <= vars(made).keys()
    vars(made).update(fields)
    return made


def unpack(content):
    model = circle.Model.ModelT if content[4:8] == b"CIR0" else tfl.ModelT
    return model.InitFromPackedBuf(bytearray(content), 0)


def pack(model, identifier=b"TFL3"):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), identifier)
    return bytes(builder.Output())


class Draft:
    """A file under construction, which may be as wrong as a test likes."""

    def __init__(self, schema=tfl):
        self.schema = schema
        version = 3 * (schema is tfl)
        buffers = [self.make("Buffer")]
        self.model = self.make("Model", version=version, buffers=buffers)
        self.model.operatorCodes, self.model.subgraphs = [], []
        self.subgraph("main")

    def make(self, table, **fields):
        return make(table, self.schema, **fields)

    def subgraph(self, name):
        lists = {key: [] for key in ("tensors", "operators", "inputs", "outputs")}
        self.graph = self.make("SubGraph", name=name, **lists)
        self.model.subgraphs.append(self.graph)
        return len(self.model.subgraphs) - 1

    def buffer(self, content):
        self.model.buffers.append(self.make("Buffer", data=np.frombuffer(content, np.uint8)))
        return len(self.model.buffers) - 1

    def metadata(self, name, content):
        entry = self.make("Metadata", name=name, buffer=self.buffer(content))
        self.model.metadata = [*(self.model.metadata or ()), entry]

    def tensor(self, name, shape, dtype="f32", **fields):
        tensor = self.make("Tensor", name=name, shape=shape, type=DTYPES[dtype], **fields)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *declaration, **fields):
        self.graph.inputs.append(self.tensor(*declaration, **fields))
        return self.graph.inputs[-1]

    def output(self, *declaration, **fields):
        self.graph.outputs.append(self.tensor(*declaration, **fields))
        return self.graph.outputs[-1]

    def const(self, name, values, dtype="f32", **fields):
        kind = {"f": "float", "i": "int", "u": "uint"}[dtype[0]]
        array = np.array(values, kind + dtype[1:])
        return self.tensor(
            name, [*array.shape], dtype, buffer=self.buffer(array.tobytes()), **fields
        )

    def op(self, code, inputs, outputs, table=None, version=1, **options):
        number = getattr(tfl.BuiltinOperator, code) if isinstance(code, str) else code
        opcode = self.make("OperatorCode", builtinCode=number, version=version)
        opcode.deprecatedBuiltinCode = min(number, 127)
        self.model.operatorCodes.append(opcode)
        operator = self.make("Operator", inputs=inputs, outputs=outputs)
        operator.opcodeIndex = len(self.model.operatorCodes) - 1
        if table:
            tags = tfl if self.schema is tfl else self.schema.BuiltinOptions
            operator.builtinOptionsType = getattr(tags.BuiltinOptions, table)
            operator.builtinOptions = self.make(table, **options)
        self.graph.operators.append(operator)
        return operator

    def __getitem__(self, name):
        return next(tensor for tensor in self.graph.tensors if tensor.name == name)

    def __bytes__(self):
        return pack(self.model, b"TFL3" if self.schema is tfl else b"CIR0")


def small(schema=tfl):
    """Tensors x, perm, t, c, sum, y; operators TRANSPOSE, ADD, RELU."""
    draft = Draft(schema)
    x, perm = draft.input("x", [2, 3, 4]), draft.const("perm", [0, 2, 1], "i32")
    t, c = draft.tensor("t", [2, 4, 3]), draft.const("c", [1, -2, 3])
    total, y = draft.tensor("sum", [2, 4, 3]), draft.output("y", [2, 4, 3])
    draft.op("TRANSPOSE", [x, perm], [t], "TransposeOptions")
    draft.op("ADD", [t, c], [total], "AddOptions")
    draft.op("RELU", [total], [y])
    return draft


def plain(value):
    """An object of the bindings as dicts and lists; what is absent or empty is left out."""
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.dtype == np.uint8 else value.tolist()
    if isinstance(value, list):
        return [plain(item) for item in value]
    if not hasattr(value, "__dict__"):
        return value
    fields = {key: plain(item) for key, item in vars(value).items()}
    return {key: item for key, item in fields.items() if item not in (None, [], b"")}


def described(content):
    """All that a file says, with each index replaced by what it points at."""
    model = plain(unpack(content))

    def stored(record, offset, size, inline):
        start, length = record.pop(offset, 0), record.pop(size, 0)
        return (
            ("by offset", content[start : start + length]) if start > 1 else record.pop(inline, b"")
        )

    buffers = [stored(buffer, "offset", "size", "data") for buffer in model.pop("buffers", [{}])]
    opcodes = model.pop("operatorCodes", [])
    for opcode in opcodes:
        byte = opcode.pop("deprecatedBuiltinCode")
        opcode["builtinCode"] = byte if byte < 0 else max(byte, opcode["builtinCode"])
    for entry in model.get("metadata", ()):
        index = entry["buffer"]
        if entry["name"] == b"NPU_BYTE_CODE":  # a position in the file, and a size
            offset, size = map(int, buffers[index][15:].replace(b"\0", b" ").split())
            buffers[index] = content[offset : offset + size]
        entry["buffer"] = buffers[index]
    model["metadataBuffer"] = [buffers[index] for index in model.get("metadataBuffer", ())]
    for graph in model["subgraphs"]:
        tensors = graph.setdefault("tensors", [])
        for tensor in tensors:
            tensor["buffer"] = buffers[tensor["buffer"]] if tensor["buffer"] else b""
        for tensor in tensors:
            details = tensor.get("quantization", {}).get("details", {})
            for key in details.keys() & {"scales", "zeroPoints"}:
                details[key] = tensors[details[key]] if details[key] >= 0 else None
        for record in (graph, *graph.get("operators", ())):
            for key in record.keys() & {"inputs", "outputs", "intermediates"}:
                record[key] = [tensors[index] if index >= 0 else None for index in record[key]]
        for operator in graph.get("operators", ()):
            operator["opcode"] = opcodes[operator.pop("opcodeIndex")]
            large = "largeCustomOptionsOffset", "largeCustomOptionsSize"
            operator["custom"] = stored(operator, *large, "customOptions")
    for signature in model.get("signatureDefs", ()):
        tensors = model["subgraphs"][signature["subgraphIndex"]]["tensors"]
        for port in signature.get("inputs", []) + signature.get("outputs", []):
            port["tensor"] = tensors[port.pop("tensorIndex")]
    for graph in model["subgraphs"]:
        graph["tensors"] = sorted(
            graph["tensors"],
            key=lambda t: (t.get("name", b""), len(t["buffer"]), t.get("shape", []), t["type"]),
        )
    if zipfile.is_zipfile(io.BytesIO(content)):
        archive = zipfile.ZipFile(io.BytesIO(content))
        model["archive"] = {name: archive.read(name) for name in archive.namelist()}
    return model
