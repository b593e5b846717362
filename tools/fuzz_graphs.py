"""Hold the default pipeline, the targets and each exact pass to their promises on random graphs.

    python -m tools.fuzz_graphs [--count 10000] [--first SEED] [--only NAME] [--gpu] [--seconds S]

Each seed is one graph. It goes through the default pipeline, and every other one through a
target, in rotation. Every `--thorough`th graph also gets second runs, partitioning, and one pass
alone. The first failure of each kind is printed as a minimal graph.
"""

import argparse
import gc
import re
import sys
import time
import warnings
from collections import Counter
from itertools import count
from random import Random

import circleopt
from circleopt.targets.target import BUILT_IN, rejections
from tests.fuzzing.feeds import DECLARED
from tests.fuzzing.graphs import random_module
from tests.fuzzing.promises import DEFAULT, Subject, exact_passes, optimize
from tests.fuzzing.runs import BUILTIN, GPU, MICRO, ON_CPU, ONERT
from tests.fuzzing.shrinking import shrunk
from tests.targets.promises import first_breach


def report(seed, subject, found):
    def same_breach(candidate):
        thorough = found.promise == "a fixpoint" or subject.thorough
        smaller = Subject(candidate, seed, runtimes=subject.runtimes, thorough=thorough)
        again = smaller.runs and first_breach(smaller, found.selection)
        return again if again and again.promise == found.promise else None

    small = shrunk(subject.module, same_breach)
    heading = f"seed {seed}: {same_breach(small) or found}"
    print("", *(f"// {line}" for line in heading.splitlines()), sep="\n")
    print(circleopt.to_text(small, elide=True), end="", flush=True)
    if found.promise != "no crash":
        if found.selection in BUILT_IN:
            summary = circleopt.optimize(small, target=found.selection)
        else:
            summary = optimize(small, found.selection)
        print(f"// after {summary.passes}:\n{circleopt.to_text(small, elide=True)}", flush=True)


def kind_of(found):
    """What tells one fault from another, as far as can be known before shrinking."""
    gist = found.detail.split(": output")[0]
    return found.selection, found.promise, re.sub(r'\[.*\]|".*"|\d+', "", gist)[:110]


def luck_of_input(subject, found):
    """Why the runtime is not to be trusted with the input, though it got these numbers right."""
    for runtime, name in {MICRO: "tflite-micro", ONERT: "onert", GPU: "litert-gpu"}.items():
        if found.detail.startswith(runtime):
            problems = rejections(subject.module, name)
            return problems and f"{name}, {problems[0].op}: {problems[0].reasons[0]}"
    return None


def coverage(subject):
    """The runs of the input that a result was held to."""
    witness = subject.witness
    for feed in witness.feeds if DEFAULT in subject.changed_by else ():
        runtimes = subject.runtimes if feed.name == DECLARED else [BUILTIN]
        yield from (f"{each}, {feed.name}" for each in runtimes if witness.is_right(each, feed))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--seed", type=int, action="append", help="only this graph")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--steps", type=int, default=4, help="the most moves in one graph")
    parser.add_argument("--only", action="append", help="a pass, a target or 'default'")
    parser.add_argument("--thorough", type=int, default=20, metavar="N")
    parser.add_argument("--gpu", action="store_true", help="also on LiteRT's GPU accelerator")
    parser.add_argument("--reports", type=int, default=1, help="how many to print of each kind")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    only = [DEFAULT if name == "default" else name for name in arguments.only or ()]
    warnings.simplefilter("ignore", circleopt.CircleOptWarning)
    gc.set_threshold(100_000)
    end, targets = time.monotonic() + arguments.seconds, list(BUILT_IN)
    ran = refused = 0
    changes, covered, lucky, failures = Counter(), Counter(), Counter(), {}
    for seed in arguments.seed or count(arguments.first):
        if ran == arguments.count or time.monotonic() > end:
            break
        module = random_module(Random(seed), arguments.steps)
        if arguments.gpu:
            circleopt.convert(module, "tflite")
        options = {
            "runtimes": (*ON_CPU, *[GPU] * arguments.gpu),
            "thorough": seed % arguments.thorough == 0,
        }
        subject = Subject(module, seed, **options)
        ran, refused = ran + subject.runs, refused + (not subject.runs)
        chosen = only or [DEFAULT, *[targets[seed // 2 % len(targets)]] * (seed % 2 == 0)]
        if subject.thorough and not only:  # the pass that has had the least to do so far
            chosen += sorted(exact_passes(subject.module), key=changes.__getitem__)[:1]
        for selection in chosen if subject.runs else ():
            # One model can spoil the heap for the next, so a breach has to show again in isolation.
            found = first_breach(subject, selection) and first_breach(
                Subject(module, seed, isolated=True, **options), selection
            )
            if found and (reason := luck_of_input(subject, found)):
                lucky[reason] += 1
                print(f"// seed {seed}, by luck of {reason}: {found}", flush=True)
            elif found:
                seeds = failures.setdefault(kind_of(found), [])
                seeds.append(seed)
                if len(seeds) <= arguments.reports:
                    report(seed, subject, found)
                else:
                    print(f"// seed {seed}: {found}", flush=True)
                break
        changes.update(subject.changed_by)
        covered.update(coverage(subject))
    print(f"\n{ran} graphs, and {refused} that LiteRT refused; the next seed is {seed}")
    print(f"changed by the pipeline: {changes.pop(DEFAULT, 0)}; by one pass: {changes.total()}")
    print(*(f"  {n} compared on {where}" for where, n in covered.most_common()), sep="\n")
    print(f"worse on a runtime whose description rejects the input: {lucky.total()}")
    print(*(f"  {n} x {reason}" for reason, n in lucky.most_common()), sep="\n")
    print(f"failures: {sum(map(len, failures.values()))}")
    for kind, seeds in sorted(failures.items(), key=lambda item: -len(item[1])):
        print(f"  {len(seeds)} x {': '.join(filter(None, kind))} (seeds {seeds[:6]})")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
