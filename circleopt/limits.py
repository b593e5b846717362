"""Sizes past which input is refused before it can take the machine, far above real models."""

MAX_RANK = 64
MAX_TENSOR_BYTES = 1 << 48
MAX_NESTING = 100  # of parentheses in an axis expression
MAX_EXPRESSION_SIZE = 200  # symbols in one axis; a longer expression counts as unknown

# A flatbuffer may point at one table any number of times, so a small file can decode to an
# endless one. Decoding may read this many times the file's size, plus the allowance.
MAX_SHARING = 8
SHARING_ALLOWANCE = 1 << 20
