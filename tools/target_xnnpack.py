"""Our verdict on what XNNPACK takes, against LiteRT's: `python -m tools.target_xnnpack FILES`."""

import sys
from collections import Counter

import circleopt
from circleopt.analysis.constants import is_weight
from circleopt.files import serialize
from circleopt.targets import find_target
from circleopt.verification.child import Child, RunError


def delegation(content):
    """Whether each operator of the main graph is delegated, and the number of partitions."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    nodes = interpreter._get_ops_details()
    operators = [node for node in nodes if node["op_name"] != "DELEGATE"]
    producers = {tensor: node for node in operators for tensor in node["outputs"]}
    taken = set()
    for partition in nodes[len(operators) :]:
        pending = [*partition["outputs"]]
        while pending:
            node = producers.get(tensor := pending.pop())
            if node and tensor not in partition["inputs"] and node["index"] not in taken:
                taken.add(node["index"])
                pending += list(node["inputs"])
    return [node["index"] in taken for node in operators], len(nodes) - len(operators)


def verdicts(child, module):
    """Each operator that runs, with whether XNNPACK takes it, and the number of partitions.

    LiteRT does not show what became of the operators that unpack weights or only feed a variable.
    """
    content = b"".join(serialize(module, "tflite"))
    taken, partitions = child.call(delegation, content)
    graph = circleopt.load(content).main
    needed = [output.x for output in graph.outputs]
    for node in needed:
        needed += [x for x in node.operands if x and x not in needed]
    pairs = zip(graph.operators(), taken, strict=True)
    shown = [(n, t) for n, t in pairs if n in needed and not is_weight(n) and "VAR" not in n.code]
    return shown, partitions


def main():

    target, total, wrong = find_target("litert-cpu"), 0, Counter()
    with Child() as child:
        for path in sys.argv[1:]:
            try:
                found, _ = verdicts(child, circleopt.load(path))
            except (RunError, circleopt.CircleOptError):  # LiteRT does not load it
                continue
            total += len(found)
            for node, inside in found:
                if inside == bool(reasons := target.reasons(node)):
                    wrong[path.rpartition("/")[2], node.code, (*reasons, "we accept it")[0]] += 1
    for row, count in wrong.items():
        print(count, *row)
    print(f"{total - wrong.total():,} of {total:,} operators agree.")


if __name__ == "__main__":
    from tools import target_xnnpack  # by this name the child process can import it

    target_xnnpack.main()
