"""Every pass, under its name: `from circleopt.passes import forward_transpose`."""

from circleopt.rewriting.runner import Pass


def __getattr__(name: str) -> Pass:
    from importlib.util import find_spec

    # `from circleopt.passes import x` asks here first even where x is a module of ours.
    if not name.startswith("_") and find_spec(f"{__name__}.{name}") is None:
        from circleopt.passes.registry import PASSES

        if name in PASSES:
            return PASSES[name]
    raise AttributeError(f"there is no pass {name!r}; `circleopt passes` lists them")
