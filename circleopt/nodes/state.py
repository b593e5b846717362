"""Operators with state: resource variables, hash tables, random numbers, recurrent cells."""

from __future__ import annotations

from collections.abc import Sequence

from circleopt.nodes.base import Multiple, Node
from circleopt.schema import options as opt


class Effect(Node):
    """Reads or changes state, so it stays alive and in its turn."""

    has_effects = True


class Statement(Multiple):
    """Has an effect and no result."""

    has_effects = True
    result_count = 0


class VarHandle(Effect, opt.VarHandleOptions, code="VAR_HANDLE"): ...


class ReadVariable(Effect, code="READ_VARIABLE", table="ReadVariableOptions"):
    resource: Node


class AssignVariable(Statement, code="ASSIGN_VARIABLE", table="AssignVariableOptions"):
    resource: Node
    value: Node


class Hashtable(Effect, opt.HashtableOptions, code="HASHTABLE"): ...


class HashtableFind(Effect, code="HASHTABLE_FIND", table="HashtableFindOptions"):
    table: Node
    keys: Node
    default_value: Node


class HashtableImport(Statement, code="HASHTABLE_IMPORT", table="HashtableImportOptions"):
    table: Node
    keys: Node
    values: Node


class HashtableSize(Effect, code="HASHTABLE_SIZE", table="HashtableSizeOptions"):
    table: Node


class RandomStandardNormal(Effect, opt.RandomOptions, code="RANDOM_STANDARD_NORMAL"):
    shape: Node


class RandomUniform(Effect, opt.RandomOptions, code="RANDOM_UNIFORM"):
    shape: Node


class Multinomial(Effect, opt.RandomOptions, code="MULTINOMIAL"):
    logits: Node
    num_samples: Node


class Svdf(Effect, opt.SVDFOptions, code="SVDF"):
    x: Node
    feature_weights: Node
    time_weights: Node
    bias: Node | None = None
    state: Node | None = None

    stored_operands = 5


class Rnn(Effect, opt.RNNOptions, code="RNN"):
    x: Node
    weights: Node
    recurrent_weights: Node
    bias: Node
    state: Node


class UnidirectionalSequenceRnn(Effect, opt.SequenceRNNOptions, code="UNIDIRECTIONAL_SEQUENCE_RNN"):
    x: Node
    weights: Node
    recurrent_weights: Node
    bias: Node
    state: Node


class UnidirectionalSequenceLstm(
    Effect, opt.UnidirectionalSequenceLSTMOptions, code="UNIDIRECTIONAL_SEQUENCE_LSTM"
):
    """`parameters` are the kernel's 19 or 23 weights, biases and states, in its order."""

    x: Node
    parameters: Sequence[Node | None]
