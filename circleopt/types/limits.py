"""Limits on input, far above real models, so that a bad file cannot exhaust the machine."""

MAX_RANK = 64
MAX_TENSOR_BYTES = 1 << 40
MAX_NESTING = 100  # of calls between subgraphs, and of parentheses in an axis expression
MAX_EXPRESSION_SIZE = 200  # symbols in one axis; a longer expression counts as unknown

# Running a model allocates the tensors that it declares, so runs have tighter limits.
MAX_SEEDED_VALUES = 1 << 27
MAX_RUN_TENSOR_BYTES = 1 << 31

# The lengths of a flatbuffer's lists.
MAX_COUNTS = {
    "subgraphs": 100_000,
    "operators": 2_000_000,
    "tensors": 5_000_000,
    "buffers": 5_000_000,
    "operator_codes": 100_000,
    "signature_defs": 100_000,
    "metadata": 100_000,
    "inputs": 100_000,
    "outputs": 100_000,
}

# A flatbuffer may point at one table or vector any number of times, so a small file can decode
# to an endless one.
MAX_SHARED_TABLES = 10_000
MAX_SHARING = 4  # the decoder may reread this many times the file's size, plus the allowance
SHARING_ALLOWANCE = 1 << 20
