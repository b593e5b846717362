"""Changing sizes that a model has fixed.

A file does not say which of its constants depend on which size. So each changed axis is traced
through the graph, and an operator is refused unless it is clear what it should do now.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes
from circleopt.analysis.shapes import reshape_target
from circleopt.builder.movement import reshape, reshape_sizes
from circleopt.edit.factors import (
    Axis,
    Factor,
    changes,
    fixed,
    has_samples,
    new_size,
    old_size,
    regroup,
)
from circleopt.edit.freezing import with_callees
from circleopt.edit.ports import shape_extras, stand_ins
from circleopt.edit.routes import FIXED, MIXED, Route, routes
from circleopt.edit.size_operands import Known, repeated, resized_fields
from circleopt.errors import ShapeError
from circleopt.graph import Graph
from circleopt.nodes import Const, Node
from circleopt.passes.symbolic_axes import unknown_axes_named
from circleopt.shape_infer import has_rule, infer, inferred_types, typed
from circleopt.shape_infer.contents import content_of
from circleopt.types import Dim, DType, Shape, dim
from circleopt.types.tensor import shape_text

_BROADCAST = (op.Binary, op.SelectV2, op.BatchMatMul)
_UNNAMED = "?new"  # a prefix that no user's axis name can have


def resize(graph: Graph, shapes: Mapping[Node, Shape]) -> None:
    """Give inputs `shapes` that differ from theirs in fixed sizes only."""
    numbers = {node: stand_ins(node) for node in shapes}
    with unknown_axes_named(graph):
        tracer = _Tracer(graph)
        tracer.run({node: _input_axes(node, shape) for node, shape in shapes.items()}, True)
        for output in graph.outputs:
            if any(has_samples(axis[1:]) and not axis[0].samples for axis in tracer.axes(output.x)):
                raise ShapeError.of(graph.problem(output, "the samples would be interleaved in it"))
    for node in graph.nodes:
        if shape := node.type.shape:
            public = [None if _UNNAMED in str(size) else size for size in shape]
            graph.set_type(node, node.type.with_shape(public))
        if node in tracer.traced:
            graph.describe(node, extras=shape_extras(node, node.type, numbers.get(node)))


def _input_axes(node: Node, shape: Shape) -> list[Axis]:
    axes: list[Axis] = []
    for index, (old, new) in enumerate(zip(node.type.shape or (), shape, strict=True)):
        if isinstance(old, int) and old != new:
            axes.append((Factor(old, new or dim.symbol(f"{_UNNAMED}{index}x{old}"), old == 1),))
        else:
            axes.append(fixed(old))
    return axes


class _Tracer:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.operators = graph, graph.operators()
        self.traced: dict[Node, Sequence[Axis]] = {}
        self.measured: set[Node] = set()  # tensors computed from the sizes that change
        self.known = Known(self.axes, {})
        self.routes: dict[Node, Sequence[Route | None]] = {}
        for node in self.operators:  # while the operands still have their old shapes
            infer(node)
            if rule := routes.find(type(node)):
                self.routes[node] = rule(node)

    def axes(self, node: Node) -> Sequence[Axis]:
        return self.traced.get(node) or [fixed(size) for size in node.type.shape or ()]

    def run(self, inputs: Mapping[Node, Sequence[Axis]], outermost: bool = False) -> None:
        for port in self.graph.inputs:
            self._set_axes(port, inputs.get(port, self.axes(port)))
            self._note_image(self.axes(port)[1:3], self.axes(port)[2:4])
        for node in self.operators:
            affected = any(x in self.traced or x in self.measured for x in node.operands)
            try:
                if affected or isinstance(node, op.Resize):
                    node = self._follow(node)
                    for result in node.results:
                        self._unmerge_samples(result, list(result.uses))
            except ShapeError as error:
                if error.problems[0].op is not None:
                    raise
                raise ShapeError.of(self.graph.problem(node, str(error))) from None
            if isinstance(node, op.Conv2D | op.DepthwiseConv2D | op.TransposeConv | op.Pool):
                self._note_image(self.axes(node)[1:3])
        for output in self.graph.outputs:
            if outermost and output.x in self.traced:
                self._unmerge_samples(output.x, [(output, 0)], transposing=True)
            if output.x in self.traced and output.type.dtype is not DType.NONE:
                self._set_axes(output, self.traced[output.x])

    def _unmerge_samples(
        self, x: Node, uses: Sequence[tuple[Node, int]], transposing: bool = False
    ) -> None:
        """Give the samples the leading axis again, once a tensor has one of size 1.

        Dropping that axis merged them into another, and they would otherwise stay there.
        """
        axes = self.axes(x)
        place = next((i for i, axis in enumerate(axes) if axis[0].samples and axis[1:]), 0)
        if not place or list(axes[0]) != list(fixed(1)) or not uses:
            return
        samples, before = axes[place][:1], [new_size(axis) for axis in axes[:place]]
        lifted = [samples, *axes[1:place], axes[place][1:], *axes[place + 1 :]]
        moved: Node | None = x
        if dim.mul(*before) != 1:
            if not transposing:
                return
            after = dim.mul(*map(new_size, lifted[place:]))
            split = reshape(x, [dim.mul(*before), new_size(samples), after])
            moved = split and typed(op.Transpose(split, op.i32([1, 0, 2])))
        if moved is None or (new := reshape(moved, list(map(new_size, lifted)))) is None:
            raise ShapeError("no constant shape can give the samples their axis back")
        self.graph.add(new, position=x.position, stem=x.name or "samples")
        self._set_axes(new, lifted)
        for user, index in uses:
            self.graph.set_operand(user, index, new)

    def _note_image(self, *planes: Sequence[Axis]) -> None:
        for plane in planes:
            sizes = self.known.image_sizes.setdefault(tuple(map(old_size, plane)), set())
            sizes.add(tuple(map(new_size, plane)))

    def _set_axes(self, node: Node, axes: Sequence[Axis]) -> None:
        type = node.type
        if any(map(changes, axes)):
            samples = [factor for axis in axes for factor in axis if factor.samples]
            if len(set(samples)) < len(samples):
                raise ShapeError("it would pair each sample with every other")
            scales = type.quantization
            if scales and (
                scales.details or (scales.per_axis and any(map(changes, axes[scales.axis :][:1])))
            ):
                raise ShapeError("its quantization is made for the old size")
            self.traced[node] = axes
            type = type.with_shape(map(new_size, axes))
        self.graph.set_type(node, type, content_of(node, type))

    def _follow(self, node: Node) -> Node:
        """Adapt an operator to its operands; returns it or its replacement."""
        if not has_rule(type(node)) or isinstance(node, op.While):
            raise ShapeError("it is not known what this operator does at another size")
        if any(result.type.shape is None for result in node.results):
            raise ShapeError("the rank of its result is not known")
        measures = isinstance(node, op.Shape) or not self.measured.isdisjoint(node.operands)
        kept: dict[int, Axis] = {}
        match node:
            case op.If() | op.StablehloComposite():
                return self._call(node)
            case op.Shape() | op.Rank():
                pass
            case op.Reshape() | op.Squeeze() if node.x in self.traced:
                node, kept = self._reshape(node)
            case op.FullyConnected(keep_num_dims=False) if node.x in self.traced:
                kept = self._rows(node)
            case op.Reduce() if self._sample_axes(node.x, named_axes(node) or ()):
                node, kept = self._reduce_each(node)
            case op.GatherNd() if self._sample_axes(node.x, [0]):
                node, kept = self._gather_each(node)
            case _:
                kept = self._routed(node)
                if rule := resized_fields.find(type(node)):
                    node = self._changed(node, **rule(node, self.known))
        self._infer(node, kept)
        if measures and all(result not in self.traced for result in node.results):
            self.measured.update(node.results)
        return node

    def _infer(self, node: Node, kept: Mapping[int, Axis]) -> None:
        for result, inferred in zip(node.results, inferred_types(node) or (), strict=True):
            old, new = result.type.shape or (), inferred.shape
            if new is None or len(new) != len(old):
                raise ShapeError(f"it gave {result.type}, and would give {inferred}")
            axes: list[Axis] = []
            for index, (was, now) in enumerate(zip(old, new, strict=True)):
                if index in kept and now in (None, new_size(kept[index])):
                    axes.append(kept[index])
                elif index in kept or now == 0 != was or (now is None and isinstance(was, int)):
                    raise ShapeError(f"it gave {result.type}, and would give {inferred}")
                else:
                    axes.append((Factor(was, now),))
            self._set_axes(result, axes)

    def _changed(self, node: Node, **fields: Any) -> Node:
        new = node.with_fields(**{k: v for k, v in fields.items() if not _same(node, k, v)})
        return node if new is node else self._replaced(node, new)

    def _replaced(self, node: Node, new: Node) -> Node:
        vars(new)["type"] = node.type
        self.graph.replace(node, new)
        return new

    def _routed(self, node: Node) -> dict[int, Axis]:
        """The result's axes that are changed axes of the operands."""
        meeting: dict[int, list[tuple[int, int, Axis]]] = {}
        known = self.routes.get(node, ())
        for index, x in enumerate(node.operands):
            route = known[index] if index < len(known) else None
            if x and route and (widened := self._widened(node, x)):
                self.graph.set_operand(node, index, widened)
                x, route = widened, [*range(len(self.axes(widened)) - len(route)), *route]
            for place, axis in enumerate(self.axes(x) if x else ()):
                end = route[place] if route and place < len(route) else FIXED
                if isinstance(end, int):
                    meeting.setdefault(end, []).append((index, place, axis))
                elif end is FIXED and changes(axis):
                    raise ShapeError(f"it is made for one size: {_operand(index, place, axis)}")
                elif end is MIXED and has_samples(axis):
                    raise ShapeError(f"it would mix samples: {_operand(index, place, axis)}")
        kept = {}
        for end, arrivals in meeting.items():
            if moving := [axis for _, _, axis in arrivals if changes(axis)]:
                kept[end] = max(moving, key=has_samples)
                for arrival in arrivals:
                    self._match(node, *arrival, kept[end], (node.results[0].type.shape or ())[end])
        return kept

    def _widened(self, node: Node, x: Node) -> Node | None:
        """Reshape a broadcast operand to full rank, so that its samples are on the first axis."""
        axes, shape = self.axes(x), node.type.shape or ()
        if not (isinstance(node, _BROADCAST) and 0 < len(axes) < len(shape) and shape[0] == 1):
            return None
        if not axes[0][0].samples:
            return None
        added = [axes[0][:1], *[fixed(1)] * (len(shape) - len(axes) - 1)]
        wide = [*added, axes[0][1:] or fixed(1), *axes[1:]]
        if (widened := reshape(x, list(map(new_size, wide)))) is not None:
            self.graph.add(widened, position=node.position, stem=x.name or "widened")
            self.traced[widened] = wide
        return widened

    def _match(self, node: Node, index: int, place: int, axis: Axis, lead: Axis, size: Dim) -> None:
        """Make an operand's axis change as `lead` does; the result's axis had the size `size`."""
        if changes(axis):
            aligned = axis == lead or not has_samples(axis)
            if old_size(axis) != size or new_size(axis) != new_size(lead) or not aligned:
                reason = _operand(index, place, axis)
                raise ShapeError(f"{reason}, and no longer matches the result's size {size}")
        elif old_size(axis) != 1 or not isinstance(node, _BROADCAST):
            x = node.operands[index]
            assert x is not None
            if (grown := repeated(x, place, lead)) is None:
                raise ShapeError(
                    f"operand {index} is {x.type}, and does not follow "
                    f"the others from {old_size(lead)} to {new_size(lead)} on axis {place}"
                )
            self.graph.add(grown, position=node.position, stem=x.name or "repeated")
            self.graph.set_operand(node, index, grown)
            self.graph.erase_dead([x])

    def _reshape(self, n: op.Reshape | op.Squeeze) -> tuple[Node, dict[int, Axis]]:
        target = (reshape_target(n) or ()) if isinstance(n, op.Reshape) else ()
        stretch = target.index(-1) if -1 in target else None
        try:
            columns = any(isinstance(user, op.BatchMatMul) and user.y is n for user in n.users)
            axes = regroup(self.axes(n.x), n.type.shape or (), stretch, features_last=not columns)
        except ShapeError:
            computed = isinstance(n, op.Reshape) and n.shape in self.measured
            if computed and not any(map(has_samples, self.axes(n.x))):
                return n, {}
            raise
        return self._reshaped(n, n.x, axes)

    def _reshaped(self, n: Node, x: Node, axes: Sequence[Axis]) -> tuple[Node, dict[int, Axis]]:
        shape = tuple(map(new_size, axes))
        kept = {index: axis for index, axis in enumerate(axes) if changes(axis)}
        if (sizes := reshape_sizes(shape)) is not None:
            return self._replaced(n, op.Reshape(x, op.i32(sizes))), kept
        if isinstance(n, op.Squeeze) or (isinstance(n, op.Reshape) and n.shape in self.measured):
            return n, kept
        raise ShapeError(f"no constant target can say {shape_text(shape)}")

    def _rows(self, n: op.FullyConnected) -> dict[int, Axis]:
        """Without keep_num_dims the kernel reshapes its operand, however many rows that makes."""
        if any(x in self.traced for x in n.operands[1:]):
            raise ShapeError("its weights would change size")
        shape = [(n.type.shape or ())[0], (n.weights.type.shape or [None])[-1]]
        rows, depth = regroup(self.axes(n.x), shape, None)
        if changes(depth):
            raise ShapeError(f"its weights take {old_size(depth)} features, not {new_size(depth)}")
        return {0: rows}

    def _sample_axes(self, x: Node, among: Sequence[int]) -> list[int]:
        """Those of these axes that hold samples and nothing else."""
        axes = self.axes(x)
        return [
            a for a in among if a < len(axes) and has_samples(axes[a]) and old_size(axes[a]) == 1
        ]

    def _reduce_each(self, n: op.Reduce) -> tuple[Node, dict[int, Axis]]:
        """Converters fold a Squeeze into a reduction; each sample must get its own result."""
        before, gone = self.axes(n.x), named_axes(n) or []
        gone = [axis for axis in gone if axis not in self._sample_axes(n.x, gone)]
        if any(has_samples(before[axis]) for axis in gone):
            raise ShapeError("it would mix samples")
        after = [fixed(1) if index in gone else axis for index, axis in enumerate(before)]
        each = typed(n.with_fields(axes=op.i32(gone), keep_dims=True)) if gone else n.x
        if not gone and n.type.quantization != n.x.type.quantization:
            raise ShapeError("it would mix samples")
        axes = after if n.keep_dims else regroup(after, n.type.shape or (), None)
        return self._reshaped(n, each, axes)

    def _gather_each(self, n: op.GatherNd) -> tuple[Node, dict[int, Axis]]:
        """Constant indices into the one sample become indices into each."""
        (samples, *rest), indices = self.axes(n.x), n.indices
        each = repeated(indices, 0, samples) if (indices.type.rank or 0) > 1 else None
        if not isinstance(each, Const) or any(map(changes, rest)):
            raise ShapeError("its indices are made for one sample")
        array = each.array.copy()
        array[..., 0] = np.indices(array.shape[:-1])[0]
        return self._changed(n, indices=Const(array)), {0: samples}

    def _call(self, n: op.If | op.StablehloComposite) -> Node:
        passed = [self.axes(x) for x in n.inputs]
        moving = [factor for axes in passed for axis in axes for factor in axis if factor.changes]
        if isinstance(n, op.If) and n.condition in self.traced:
            raise ShapeError("its condition would change size")
        if isinstance(n, op.StablehloComposite) and not all(f.samples for f in moving):
            raise ShapeError("its attributes may spell out the old sizes")
        callees, returned = [callee.copy() for callee in n.subgraphs], []
        for callee in callees:
            declared = [node.type.shape for node in callee.inputs]
            if callee.protected or declared != [tuple(map(old_size, axes)) for axes in passed]:
                raise ShapeError(f"the function {callee.name!r} that it calls cannot be resized")
            tracer = _Tracer(callee)
            tracer.measured.update(
                node for node, x in zip(callee.inputs, n.inputs, strict=True) if x in self.measured
            )
            tracer.run(dict(zip(callee.inputs, passed, strict=True)))
            returned.append([list(tracer.axes(output.x)) for output in callee.outputs])
        if returned[0] != returned[-1]:
            raise ShapeError("its branches would give different sizes")
        call = with_callees(n, callees)
        for result, axes in zip(call.results, returned[0], strict=True):
            self._set_axes(result, axes)
        return call


def _same(node: Node, field: str, value: Any) -> bool:
    old = getattr(node, field)
    return isinstance(old, Const) and old.type == value.type and old.data.same_bytes(value.data)


def _operand(index: int, place: int, axis: Axis) -> str:
    return f"axis {place} of operand {index} becomes {new_size(axis)} in place of {old_size(axis)}"
