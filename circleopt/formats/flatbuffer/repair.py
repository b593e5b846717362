"""Faults that runtimes overlook, repaired in the decoded records before they become a graph.

`check` reads a file without these repairs, and so still lists the faults.
"""

from __future__ import annotations

from collections.abc import Iterator

from circleopt import nodes as op
from circleopt.formats.flatbuffer.dialect import Dialect, Record
from circleopt.formats.flatbuffer.validator import operator_class, stored_options


def repairs(model: Record, dialect: Dialect, file_size: int) -> Iterator[str]:
    """Make each repair, and say what it was."""
    classes = [operator_class(code, dialect) for code in model.get("operator_codes", ())]
    yield from _stray_metadata(model)
    yield from _unused_storage(model, file_size)
    called = _callees(model, classes)
    for number, graph in enumerate(model.get("subgraphs", ())):
        found = [
            *(() if number in called else _omitted_ports(graph)),
            *_shared_zero_points(graph),
            *_operators(graph, classes, model, number),
        ]
        if found:
            more = f" (and {len(found) - 1} more such repairs)" * (len(found) > 1)
            yield f"subgraph {number}: {found[0]}{more}"
    yield from _signatures(model)


def unreachable_subgraphs(model: Record, dialect: Dialect) -> set[int]:
    """Those that no run can get to, and that runtimes therefore never look at."""
    classes = [operator_class(code, dialect) for code in model.get("operator_codes", ())]
    graphs = model.get("subgraphs", ())
    unreached = set(range(len(graphs)))
    pending = [0, *(s.get("subgraph_index", 0) for s in model.get("signature_defs", ()))]
    while pending:
        if (number := pending.pop()) in unreached:
            unreached.remove(number)
            pending += _called_by(graphs[number], classes)
    return unreached


def _callees(model: Record, classes: list[type[op.Node]]) -> set[int]:
    return {n for graph in model.get("subgraphs", ()) for n in _called_by(graph, classes)}


def _called_by(graph: Record, classes: list[type[op.Node]]) -> Iterator[int]:
    calling = {code: cls for code, cls in enumerate(classes) if cls.subgraph_options}
    for operator in graph.get("operators", ()) if calling else ():
        if cls := calling.get(operator.get("opcode_index", 0)):
            for name in cls.subgraph_options:
                callees = stored_options(operator).get(name, 0)
                yield from callees if isinstance(callees, tuple) else [callees]


def _stray_metadata(model: Record) -> Iterator[str]:
    count, entries = len(model.get("buffers", ())), model.get("metadata", ())
    if stray := [entry.get("name", "") for entry in entries if entry.get("buffer", 0) >= count]:
        model["metadata"] = [entry for entry in entries if entry.get("buffer", 0) < count]
        yield f"the buffer of metadata {stray[0]!r} is gone, so the entry is dropped"
    if not all(0 <= index < count for index in model.get("metadata_buffer", ())):
        model["metadata_buffer"] = tuple(i for i in model["metadata_buffer"] if 0 <= i < count)
        yield "metadata_buffer lists a buffer that is gone, which is dropped from it"


def _unused_storage(model: Record, file_size: int) -> Iterator[str]:
    buffers = model.get("buffers", ())
    outside = {
        index
        for index, buffer in enumerate(buffers)
        if buffer.get("offset", 0) > 1 and buffer["offset"] + buffer.get("size", 0) > file_size
    }
    if not outside and not model.get("external_buffer_groups") and "external_buffers" not in model:
        return
    tensors = [t for graph in model.get("subgraphs", ()) for t in graph.get("tensors", ())]
    used = {record.get("buffer", 0) for record in (*tensors, *model.get("metadata", ()))}
    for index in sorted(outside - used - set(model.get("metadata_buffer", ()))):
        buffers[index].clear()
        yield f"buffer {index} lies past the end of the file, but nothing uses it"
    if not any(tensor.get("external_buffer") for tensor in tensors):
        model.update(external_buffers=(), external_buffer_groups=())


def _omitted_ports(graph: Record) -> Iterator[str]:
    for side in ("inputs", "outputs"):
        if -1 in graph.get(side, ()):
            graph[side] = tuple(index for index in graph[side] if index != -1)
            yield f"one of its {side} is marked as omitted, and is dropped"


def _shared_zero_points(graph: Record) -> Iterator[str]:
    """tflite-micro reads one zero point for all channels, and files for it save space that way."""
    for tensor in graph.get("tensors", ()):
        q = tensor.get("quantization")
        if q and len(q.get("zero_point", ())) == 1 < len(q.get("scale", ())):
            q["zero_point"] *= len(q["scale"])
            yield f"tensor {tensor.get('name', '')!r} gets its one zero point for each scale"


def _operators(
    graph: Record, classes: list[type[op.Node]], model: Record, number: int
) -> Iterator[str]:
    tensors = graph["tensors"] = list(graph.get("tensors", ()))
    count = len(tensors)
    written = set(graph.get("inputs", ()))
    latest: dict[int, int] = {}  # for a tensor that is written again, the copy with its value
    for index, operator in enumerate(graph.get("operators", ())):
        if (code := operator.get("opcode_index", 0)) >= len(classes):
            continue
        cls, outputs = classes[code], operator.get("outputs", ())
        if latest:
            operator["inputs"] = tuple(latest.get(i, i) for i in operator.get("inputs", ()))
        for result in written.intersection(outputs):
            if 0 <= result < count and not tensors[result].get("is_variable"):
                latest[result] = len(tensors)
                tensors.append(dict(tensors[result]))
                operator["outputs"] = tuple(latest[i] if i == result else i for i in outputs)
                yield f"operator {index} overwrites tensor {result}, and gets one of its own"
        written.update(outputs)
        unread = () if cls.has_effects else operator.get("intermediates", ())  # cells read them
        if unread and not all(0 <= i < count for i in unread):
            del operator["intermediates"]
            yield f"operator {index} lists intermediate tensors that are gone"
    if latest:
        graph["outputs"] = tuple(latest.get(i, i) for i in graph.get("outputs", ()))
        for signature in model.get("signature_defs", ()):
            if signature.get("subgraph_index", 0) == number:
                for port in signature.get("outputs", ()):
                    tensor = port.get("tensor_index", 0)
                    port["tensor_index"] = latest.get(tensor, tensor)


def _signatures(model: Record) -> Iterator[str]:
    """Tools that edit a graph often renumber its tensors and leave the signatures as they were."""
    graphs, kept = model.get("subgraphs", ()), []
    for signature in model.get("signature_defs", ()):
        what = f"signature {signature.get('signature_key', '')!r}"
        if (number := signature.get("subgraph_index", 0)) >= len(graphs):
            yield f"{what} is dropped: its subgraph is gone"
            continue
        sides = {side: _ports(signature, graphs[number], side) for side in ("inputs", "outputs")}
        if None in sides.values():
            yield f"{what} is dropped: it points at tensors that are no inputs or outputs"
            continue
        if any(_pairs(sides[side] or ()) != _pairs(signature.get(side, ())) for side in sides):
            signature.update(sides)
            names = {side: [port.get("name") for port in sides[side] or ()] for side in sides}
            yield (
                f"{what} pointed at tensors that are no inputs or outputs, and is repaired: "
                f"it takes {names['inputs']} and gives {names['outputs']}"
            )
        kept.append(signature)
    model["signature_defs"] = kept


def _pairs(ports: tuple[Record, ...] | list[Record]) -> list[tuple[str, int]]:
    return [(port.get("name", ""), port.get("tensor_index", 0)) for port in ports]


def _ports(signature: Record, graph: Record, side: str) -> list[Record] | None:
    """One side of a signature with every name on a port; None if that would take a guess."""
    tensors, pairs = graph.get("tensors", ()), _pairs(signature.get(side, ()))
    names = {i: tensors[i].get("name", "") for i in graph.get(side, ()) if 0 <= i < len(tensors)}
    given = dict(pairs)  # of a name that is listed twice, LiteRT takes the last
    if all(index in names for index in given.values()):
        found = given
    else:
        # One stale index shows that the others may be right only by chance, so names come first.
        key = signature.get("signature_key", "")
        found = {}
        for name in given:
            spellings = (name, f"{name}:0", f"{key}_{name}:0", f"{key}_{name}")
            if len(named := [i for i in names if names[i] in spellings]) == 1:
                found[name] = named[0]
        free = names.keys() - found.values()
        found |= {name: i for name, i in given.items() if name not in found and i in free}
        lost, free = given.keys() - found.keys(), names.keys() - found.values()
        if len(lost) == len(free) == 1:
            found[lost.pop()] = free.pop()
        elif lost and free:
            return None
    if len(set(pairs)) == len(given) and found == given:
        return list(signature.get(side, ()))
    return [{"name": name, "tensor_index": found[name]} for name in given if name in found]
