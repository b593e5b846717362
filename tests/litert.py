"""Runs in the child process. It shares no code with the product, whose answers it judges."""

import ml_dtypes  # noqa: F401  (without it, LiteRT cannot hand out bfloat16)
import numpy as np


def run_on_litert(content, inputs, xnnpack):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(
        model_content=content, experimental_op_resolver_type=kernels, num_threads=1
    )
    ports = [detail["index"] for detail in interpreter.get_input_details()]
    for index, array in zip(ports, inputs, strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in zip(ports, inputs, strict=True):
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    return [  # get_tensor refuses an empty tensor
        np.empty(d["shape"], d["dtype"]) if 0 in d["shape"] else interpreter.get_tensor(d["index"])
        for d in interpreter.get_output_details()
    ]


def run_all_on_litert(jobs):
    return [run_on_litert(*job) for job in jobs]
