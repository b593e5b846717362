"""Why a model cannot be converted: every reason is collected, and all are reported at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from circleopt.errors import ModelError, Problem, ShapeError, printable
from circleopt.formats.onnx.order import quoted
from circleopt.nodes import Input

_LISTED_FAILURES = 40


class NotKnown(ModelError):
    """A lowering needs a size, rank or value that is known only at run time."""


class Abandoned(Exception):
    """A graph could not be lowered. The reasons are in `Conversion.failures`."""


class StandIn(Input):
    """Takes the place of a tensor that could not be lowered, so that its readers are checked.

    Its type may be a guess.
    """


class Failure(NamedTuple):
    op_type: str
    """Empty for an input or output of the model."""
    error: ModelError
    name: str

    @property
    def is_invalid(self) -> bool:
        """Whether the operands do not suit the operator, so that ONNX cannot run it either."""
        return isinstance(self.error, ShapeError)

    @property
    def depends_on_types(self) -> bool:
        """Whether the guessed type of a StandIn could be the cause."""
        return isinstance(self.error, ShapeError | NotKnown)


def no_lowering(domain: str) -> ModelError:
    advice = {
        "": "replace it in the source model",
        "com.microsoft": "export the model without onnxruntime's fusions",
    }.get(domain, "export it as standard operators, or define it as a function in the model")
    return ModelError(f"there is no lowering for it; {advice}")


def refusal(failures: Sequence[Failure]) -> ModelError:
    ports = [str(failure.error) for failure in failures if not failure.op_type]
    groups: dict[tuple[str, str], Counter[str]] = {}
    for op_type, error, name in failures:
        if op_type:
            groups.setdefault((printable(op_type), str(error)), Counter())[name] += 1
    lines, problems = [], [Problem((reason,)) for reason in ports]
    for (op_type, reason), names in sorted(groups.items(), key=lambda group: -len(group[1])):
        name = next(iter(names))
        nodes = f"{len(names)} nodes, such as" if len(names) > 1 else "1 node,"
        lines.append(f"  {op_type} ({nodes} {quoted(name)}): {reason}")
        problems.append(Problem((reason,), op=op_type, name=name))
    if len(lines) > _LISTED_FAILURES:
        lines[_LISTED_FAILURES:] = [f"  and {len(lines) - _LISTED_FAILURES} more"]
    heading = ["these ONNX operators cannot be converted:"] if lines else []
    return ModelError("\n".join([*ports[:_LISTED_FAILURES], *heading, *lines]), problems)
