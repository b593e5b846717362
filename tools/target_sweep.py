"""Hold `--target` and `--partition` to their promises, on models or on random graphs.

    python -m tools.target_sweep MODEL... [--target T]
    python -m tools.target_sweep [--count 1000] [--first SEED] [--target T]

The first failure of each kind on a random graph is printed as a minimal graph.
"""

import argparse
import sys
import warnings
from collections import Counter
from random import Random

import circleopt
from circleopt.targets.target import BUILT_IN
from tests.fuzzing.graphs import random_module
from tests.fuzzing.promises import Subject, stage
from tests.fuzzing.shrinking import shrunk
from tests.targets.promises import breach
from tools.fuzz_graphs import kind_of


def minimal(module, found):
    def same_breach(candidate):
        subject = Subject(candidate)
        again = subject.runs and breach(subject, found.selection)
        return again and again.promise == found.promise

    return circleopt.to_text(shrunk(module, same_breach))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--target", action="append", choices=BUILT_IN)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", circleopt.CircleOptWarning)
    failures = Counter()
    sources = arguments.models or range(arguments.first, arguments.first + arguments.count)
    for source in sources:
        module = circleopt.load(source) if arguments.models else random_module(Random(source))
        subject = Subject(module)
        for name in (arguments.target or BUILT_IN) if subject.runs or arguments.models else ():
            if found := breach(subject, name):
                failures[kind := kind_of(found)] += 1
                if arguments.models or failures[kind] == 1:
                    print(f"// {source}: {found}", flush=True)
                if not arguments.models and failures[kind] == 1:
                    print(minimal(module, found), flush=True)
        stage.discard(subject.reference.model)
    print(f"{len(sources)} models, {failures.total()} failures")
    for kind, count in failures.most_common():
        print(f"  {count} x {': '.join(filter(None, kind))}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
