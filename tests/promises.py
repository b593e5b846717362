"""What the default pipeline promises, as checks on any module."""

# These describe the operators or the file's layout, so they follow a change.
_REMAPPED = {
    "circleopt", "ONE_op_table", "ONE_execution_plan_table", "OfflineMemoryAllocation",
    "model_control_dependencies", "min_runtime_version", "buffer_location",
}  # fmt: skip


def interface(module):
    """All that a caller can see of a module, by part."""

    def ports(graph):
        types = (*graph.type.inputs, *graph.type.outputs)
        return list(zip([n.name for n in graph.inputs + graph.outputs], types, strict=True))

    def positions(named, among):
        return [(name, among.index(node)) for name, node in named.items()]

    return {
        "inputs and outputs": ports(module.main),
        "signatures": [
            (key, ports(graph), positions(inputs, graph.inputs), positions(outputs, graph.outputs))
            for key, graph, inputs, outputs in module.signatures
        ],
        "metadata": [(m.name, bytes(m.data)) for m in module.metadata if m.name not in _REMAPPED],
        "archive": module.archive and module.archive.size,
    }
