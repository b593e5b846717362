"""The last stage of a run: fitting a microcontroller's arena and flash."""

from __future__ import annotations

from typing import TYPE_CHECKING

from circleopt.errors import UsageError
from circleopt.files import convert
from circleopt.module import Module
from circleopt.report.arena import TARGET
from circleopt.targets.selection import Combined
from circleopt.targets.target import Target

if TYPE_CHECKING:
    from circleopt.passes.memory.fitting import Fitted


def target_for(arena: str | int | None, target: Target | str | None) -> Target | str | None:
    """An arena implies tflite-micro."""
    if arena is None:
        return target
    from circleopt.passes.memory.fitting import parse_budget

    parse_budget(arena)
    if target is not None and (name := getattr(target, "name", target)) != TARGET:
        raise UsageError(f"only {TARGET} has an arena to fit, not {name}")
    return target or TARGET


def shrink(module: Module, target: Combined, arena: str | int | None, strip: bool) -> Fitted | None:
    """No pass may run after this: it would undo the order, and void the offline plan."""
    if arena is None and not strip:
        return None
    from circleopt.passes.memory import fitting, stripping

    convert(module, module.format)
    fitted = None if arena is None else fitting.fit_arena(module, fitting.parse_budget(arena))
    if strip:
        stripping.strip(module, micro_only=target.name == TARGET)
    return fitted


def fits_by_plan(module: Module, target: Combined, budget: int) -> bool:
    """Store an offline plan, if that brings the arena within the budget."""
    # Vela leaves a plan that it finds in place of its own, and the result is then wrong.
    if any(each.name.startswith("ethos-u") for each in target.members):
        return False
    from circleopt.passes.memory.offline_plan import store_better_plan
    from circleopt.targets.tflite_micro_arena import arena_bytes

    def planned(each: Module) -> bool:
        convert(each, each.format)
        return store_better_plan(each) and arena_bytes(each) <= budget

    return planned(module.copy()) and planned(module)
