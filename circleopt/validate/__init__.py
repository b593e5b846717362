"""Whether a module is well formed: types, shapes, quantization, calls and signatures.

What only a file can get wrong, such as an index, is found by its reader.
"""

from circleopt.validate.checker import guarding, problems

__all__ = ["guarding", "problems"]
