"""Devices: what each one runs, how to make a model suit it, and which parts to hand to it."""

from circleopt.targets.target import Target, find_target

__all__ = ["Target", "find_target"]
