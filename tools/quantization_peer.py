"""Quantize with ai-edge-quantizer: `python quantization_peer.py IN OUT RECIPE [SAMPLES.npy]`.

It pins another LiteRT than ours, so this runs in an environment of its own, without circleopt.
"""

import re
import sys

import numpy as np


def layers_without_blocks(model):
    """The peer stops at a layer whose rows are not whole blocks of 32, unless told to leave it."""
    tensors = {tensor["index"]: tensor for tensor in model.get_tensor_details()}
    for n in model._get_ops_details():
        if n["op_name"] == "FULLY_CONNECTED" and tensors[n["inputs"][1]]["shape"][1] % 32:
            yield tensors[n["outputs"][0]]["name"]


def main(source, destination, recipe_name, samples=None):
    from ai_edge_litert.interpreter import Interpreter
    from ai_edge_quantizer import quantizer, recipe

    peer, model = quantizer.Quantizer(source, getattr(recipe, recipe_name)()), Interpreter(source)
    for name in layers_without_blocks(model) if "b32" in recipe_name else ():
        peer.update_quantization_recipe(re.escape(name), "*", algorithm_key="no_quantize")
    [(key, signature)] = model.get_signature_list().items()
    data = samples and {key: [{signature["inputs"][0]: x} for x in np.load(samples)]}
    result = peer.quantize(data and peer.calibrate(data, num_threads=1))
    result.export_model(destination, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
