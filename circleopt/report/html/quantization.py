"""The section on what quantizing cost."""

from __future__ import annotations

import math
from collections.abc import Iterator

from circleopt.report.html.markup import Content, note, shortened, table, tag
from circleopt.report.quantization import LayerError, QuantizationCost

_MOST_LAYERS = 400


def quantization_section(cost: QuantizationCost) -> Iterator[Content]:
    yield tag("p", f"Quantized to {cost.headline}.")
    if cost.outputs:
        rows = [
            (each.label, f"{each.error:.4f}", _percent(each.top1_agreement))
            for each in cost.outputs
        ]
        yield table(["Output", "#Error", "#Top-1 agreement"], rows)
    yield note(f"{cost.method[0].upper()}{cost.method[1:]}.")
    if cost.by_layer:
        errors = [layer.error for layer in cost.by_layer if math.isfinite(layer.error)]
        largest = max(errors, default=0) or 1
        layers = (_layer_row(layer, largest) for layer in cost.by_layer)
        yield tag("h3", "Error by layer")
        yield table(["Layer", "Precision", "#Error", ""], layers, _MOST_LAYERS)
        yield note("Each error includes that of the layers before. Look for where the bars jump.")


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _layer_row(layer: LayerError, largest: float) -> list[Content]:
    bar = tag("i", class_="after", style=f"width:{100 * min(layer.error / largest, 1):.1f}%")
    name = tag("span", shortened(layer.name, 40), title=layer.name)
    return [name, layer.precision, f"{layer.error:.4f}", tag("div", bar, class_="bars")]
