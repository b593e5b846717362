"""Quantize with ai-edge-quantizer: `python quantization_peer.py IN OUT RECIPE [SAMPLES.npy]`.

It pins another LiteRT than ours, so this runs in an environment of its own, without circleopt.
"""

import sys

import numpy as np


def main(source, destination, recipe_name, samples=None):
    from ai_edge_litert.interpreter import Interpreter
    from ai_edge_quantizer import quantizer, recipe

    peer = quantizer.Quantizer(source, getattr(recipe, recipe_name)())
    [(key, signature)] = Interpreter(source).get_signature_list().items()
    data = samples and {key: [{signature["inputs"][0]: x} for x in np.load(samples)]}
    result = peer.quantize(data and peer.calibrate(data, num_threads=1))
    result.export_model(destination, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
