"""Export a model of the hub with PyTorch, as people do: `python tools/onnx_export.py NAME OUT`.

It needs torch, onnx and transformers 4.51 but not circleopt, so it can run in an environment
of its own.
"""

import sys

import torch
import transformers


class Decoder(torch.nn.Module):
    """With its cache as plain inputs and outputs, named as Optimum names them."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        pairs = tuple(zip(past[::2], past[1::2], strict=True))
        cache = transformers.DynamicCache.from_legacy_cache(pairs)
        result = self.model(input_ids, attention_mask, position_ids, cache)
        present = result.past_key_values.to_legacy_cache()
        return result.logits, *(tensor for pair in present for tensor in pair)


def decoder():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, torch_dtype=torch.float32)
    config, tokens = model.config, torch.ones(2, 3, dtype=torch.long)
    caches = [f"{i}.{part}" for i in range(config.num_hidden_layers) for part in ("key", "value")]
    inputs = {
        "input_ids": (tokens, {0: "batch", 1: "new"}),
        "attention_mask": (torch.ones(2, 8, dtype=torch.long), {0: "batch", 1: "total"}),
        "position_ids": (tokens.cumsum(1) + 4, {0: "batch", 1: "new"}),
    }
    for cache in caches:
        example = torch.zeros(2, config.num_key_value_heads, 5, config.head_dim)
        inputs[f"past_key_values.{cache}"] = example, {0: "batch", 2: "past"}
    return Decoder(model), inputs, ["logits", *(f"present.{cache}" for cache in caches)]


class FirstResult(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def vision_transformer():
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return FirstResult(model), {"x": (torch.zeros(2, 3, 224, 224), {0: "batch"})}, ["y"]


def speech_encoder():
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    return FirstResult(model), {"x": (torch.zeros(2, 80, 3000), {0: "batch"})}, ["y"]


def main(name, path):
    makers = {"smollm2": decoder, "dinov2": vision_transformer, "whisper": speech_encoder}
    model, inputs, outputs = makers[name]()
    with torch.no_grad():
        torch.onnx.export(
            model.eval(),
            tuple(example for example, _ in inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={key: axes for key, (_, axes) in inputs.items()},
            opset_version=17,
            dynamo=False,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
