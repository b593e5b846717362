"""Control flow, calls, and operators whose meaning lies outside the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from circleopt.nodes.base import Multiple, Node
from circleopt.schema import options as opt

if TYPE_CHECKING:
    from dataclasses import KW_ONLY


class Foreign(Multiple):
    """An operator that passes only carry along: any operands, any number of results."""

    inputs: Sequence[Node | None] = ()
    _: KW_ONLY
    result_count: int = 1

    has_effects = True


class Custom(Foreign, code="CUSTOM"):
    _: KW_ONLY
    custom_code: str
    custom_options: bytes | None = None

    @property
    def stateful(self) -> bool:
        return self.custom_code not in ("Erf", "FlexErf")  # a GELU must be able to leave it dead


class Opaque(Foreign):
    """A builtin operator that is newer than our schemas."""

    _: KW_ONLY
    builtin_code: int

    code = "UNKNOWN"


class Calling(Multiple):
    """Runs subgraphs, and has effects if they do."""

    @property
    def stateful(self) -> bool:
        return super().stateful or any(graph.has_effects for graph in self.subgraphs)


class If(Calling, opt.IfOptions, code="IF"):
    condition: Node
    inputs: Sequence[Node] = ()

    @property
    def result_count(self) -> int:
        return len(self.then_subgraph.outputs)


class While(Calling, opt.WhileOptions, code="WHILE"):
    inputs: Sequence[Node]

    @property
    def result_count(self) -> int:
        return len(self.inputs)


class StablehloComposite(Calling, opt.StableHLOCompositeOptions, code="STABLEHLO_COMPOSITE"):
    """A named call: a delegate may run it whole, and any other runtime runs its subgraph."""

    inputs: Sequence[Node] = ()

    @property
    def result_count(self) -> int:
        return len(self.decomposition_subgraph.outputs)


class CallOnce(Multiple, opt.CallOnceOptions, code="CALL_ONCE"):
    has_effects = True
    result_count = 0


class Call(Foreign, opt.CallOptions, code="CALL"): ...


class Delegate(Foreign, code="DELEGATE"): ...


class Lstm(Foreign, opt.LSTMOptions, code="LSTM"): ...


class BidirectionalSequenceLstm(
    Foreign, opt.BidirectionalSequenceLSTMOptions, code="BIDIRECTIONAL_SEQUENCE_LSTM"
): ...


class BidirectionalSequenceRnn(
    Foreign, opt.BidirectionalSequenceRNNOptions, code="BIDIRECTIONAL_SEQUENCE_RNN"
): ...


class ConcatEmbeddings(Foreign, opt.ConcatEmbeddingsOptions, code="CONCAT_EMBEDDINGS"): ...


class EmbeddingLookupSparse(
    Foreign, opt.EmbeddingLookupSparseOptions, code="EMBEDDING_LOOKUP_SPARSE"
): ...


class HashtableLookup(Foreign, code="HASHTABLE_LOOKUP"): ...


class LshProjection(Foreign, opt.LSHProjectionOptions, code="LSH_PROJECTION"): ...


class ReduceWindow(Foreign, opt.ReduceWindowOptions, code="REDUCE_WINDOW"): ...


class SkipGram(Foreign, opt.SkipGramOptions, code="SKIP_GRAM"): ...


class Attention(Foreign, code="ATTENTION", table="AttentionOptions"):
    circle_only = True


class RunModel(Foreign, opt.RunModelOptions, code="RUN_MODEL"):
    circle_only = True


class BcqFullyConnected(Node, opt.BCQFullyConnectedOptions, code="BCQ_FULLY_CONNECTED"):
    x: Node
    scales: Node
    binary: Node
    bias: Node | None = None
    clusters: Node | None = None

    circle_only = True


class BcqGather(Node, opt.BCQGatherOptions, code="BCQ_GATHER"):
    scales: Node
    binary: Node
    indices: Node
    clusters: Node

    circle_only = True


class Gru(Node, opt.GRUOptions, code="GRU"):
    x: Node
    hidden_hidden: Node
    hidden_hidden_bias: Node | None = None
    hidden_input: Node | None = None
    hidden_input_bias: Node | None = None
    state: Node | None = None

    circle_only = True
    has_effects = True
