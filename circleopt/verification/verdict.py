"""What verification found."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

from circleopt.errors import CircleOptError, printable

Status: TypeAlias = Literal["same", "different", "unverified"]

CANNOT_RUN_B = "cannot run B"

_HEADLINES = {
    "same": "the answers are the same",
    "different": "the models differ",
    "unverified": "could not be verified",
}


class OutputError(NamedTuple):
    """What quantization did to one output."""

    signature: str | None
    position: int
    name: str
    error: float
    """The norm of the difference over the float output's; for integers, the share that differ."""
    top1_agreement: float | None
    """The share of rows whose largest element is at the same place, for a float output."""

    @property
    def label(self) -> str:
        name = printable(self.name) or f"output {self.position}"
        return name if self.signature is None else f"{printable(self.signature)}/{name}"


class OutputCheck(NamedTuple):
    """One output, in the call that failed, or else in the ordinary call with the largest error."""

    signature: str | None
    position: int
    name: str
    error: float | None
    tolerance: float
    fault: str | None

    @property
    def label(self) -> str:
        name = printable(self.name) or f"output {self.position}"
        return name if self.signature is None else f"{printable(self.signature)}/{name}"

    def __str__(self) -> str:
        figures = f"error {self.error:.3g}, allowed {self.tolerance:.3g}" if self.error else None
        return "; ".join(filter(None, [figures, self.fault])) or "identical"


class Verdict(NamedTuple):
    """True only if both models ran and agreed."""

    status: Status
    reason: str | None = None
    """Why the models could not be run or compared, if so."""
    outputs: tuple[OutputCheck, ...] = ()
    calls: int = 0
    warnings: tuple[str, ...] = ()
    runtimes: tuple[str, ...] = ()
    """Those on which B ran."""

    @property
    def ok(self) -> bool:
        return self.status == "same"

    @property
    def blames_b(self) -> bool:
        """Whether B answers otherwise or does not run, as opposed to there being no telling."""
        return self.status == "different" or CANNOT_RUN_B in (self.reason or "")

    def __bool__(self) -> bool:
        return self.ok

    def as_json(self) -> dict[str, Any]:
        outputs = [{**check._asdict(), "ok": not check.fault} for check in self.outputs]
        lists = {"outputs": outputs, "warnings": [*self.warnings], "runtimes": [*self.runtimes]}
        return {"ok": self.ok, **self._asdict(), **lists}

    def __str__(self) -> str:
        width = min(max((len(check.label) for check in self.outputs), default=0), 40)
        lines = [
            f"{'FAIL' if check.fault else 'ok':<4}  {check.label:<{width}}  {check}"
            for check in self.outputs
        ]
        where = f", on {' and '.join(self.runtimes)}" if self.runtimes else ""
        calls = f" ({self.calls} call{'s' * (self.calls != 1)}{where})"
        ending = f": {self.reason}" if self.reason else calls
        return "\n".join([*lines, _HEADLINES[self.status] + ending])


class VerificationError(CircleOptError):
    """An optimized model gives other answers than the original, or one of them cannot be run."""

    def __init__(self, message: str, verdict: Verdict, pass_name: str | None = None) -> None:
        super().__init__(message)
        self.verdict, self.pass_name = verdict, pass_name
