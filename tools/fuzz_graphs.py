"""Hold the default pipeline and each exact pass to their promises on random graphs.

    python -m tools.fuzz_graphs [--count 10000] [--first SEED] [--pass NAME] [--seconds S]

Each seed is one graph. The first failure of each kind is printed as a minimal graph.
"""

import argparse
import re
import sys
import time
import warnings
from collections import Counter
from random import Random

from circleopt import CircleOptWarning
from circleopt.driver.bisection import first_breaking_change
from circleopt.formats.text import to_text
from circleopt.passes.pipeline import LOSSY
from circleopt.passes.registry import PASSES
from tests.fuzzing.graphs import random_module
from tests.fuzzing.promises import DEFAULT, Subject, exact_passes, optimize
from tests.fuzzing.shrinking import shrunk


def report(seed, module, breach):
    def same_breach(candidate):
        subject = Subject(candidate)
        found = subject.breaches([breach.selection]) if subject.runs else ()
        return next((each for each in found if each.promise == breach.promise), None)

    small = shrunk(module, same_breach)
    heading = f"seed {seed}: {same_breach(small) or breach}"
    print("", *(f"// {line}" for line in heading.splitlines()), sep="\n")
    if breach.promise == "no crash":
        print(to_text(small), flush=True)
        return

    def run(copy, listeners):
        return optimize(copy, breach.selection, listeners)

    if breach.promise == "the same answers" and breach.selection == DEFAULT:
        print(f"// {first_breaking_change(small, run)}")
    result = small.copy()
    passes = run(result, ()).passes
    print(f"{to_text(small)}// after {passes}:\n{to_text(result)}", flush=True)


def kind_of(breach):
    """What tells one fault from another, as far as can be known before shrinking."""
    gist = "" if breach.promise == "the same answers" else breach.detail
    gist = re.sub(r'\[.*\]|".*"|\d+', "", gist)[:90]
    return breach.selection, breach.promise, gist


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--steps", type=int, default=6, help="the most moves in one graph")
    parser.add_argument("--pass", dest="passes", action="append", help="a pass, or 'default'")
    parser.add_argument("--alone", type=int, default=1, help="passes to run alone on each graph")
    parser.add_argument("--reports", type=int, default=1, help="how many to print of each kind")
    arguments = parser.parse_args()
    selections = [DEFAULT if name == "default" else name for name in arguments.passes or ()]
    warnings.simplefilter("ignore", CircleOptWarning)
    end = time.monotonic() + arguments.seconds
    ran, refused, changes, failures = 0, 0, Counter(), Counter()
    seed = arguments.first
    while ran < arguments.count and time.monotonic() < end:
        subject = Subject(random_module(Random(seed), arguments.steps))
        ran, refused = ran + subject.runs, refused + (not subject.runs)
        # The passes that have had the least to do so far go first.
        alone = () if selections else sorted(exact_passes(subject.module), key=changes.__getitem__)
        chosen = selections or [DEFAULT, *alone[: arguments.alone]]
        breaches = list(subject.breaches(chosen)) if subject.runs else []
        changes.update(subject.changed_by)
        # What one pass does wrong alone explains the pipeline's failure, and its parts' too.
        for breach in [each for each in breaches if each.selection != DEFAULT][:1] or breaches:
            kind = kind_of(breach)
            failures[kind] += 1
            if failures[kind] <= arguments.reports:
                report(seed, subject.module, breach)
        seed += 1
    print(f"\n{ran} graphs, and {refused} that LiteRT refused; the next seed is {seed}")
    print(f"changed by the pipeline: {changes.pop(DEFAULT, 0)}; by one pass: {changes.total()}")
    idle = [name for name, each in PASSES.items() if each not in LOSSY and not changes[name]]
    if not selections:
        print(f"changed nothing alone: {', '.join(idle)}")
    print(f"failures: {failures.total()}")
    for kind, count in failures.most_common():
        print(f"  {count} x {': '.join(filter(None, kind))}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
