from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import circleopt
from circleopt import nodes as op
from circleopt.report.html import History, drawing, render
from circleopt.report.html.layers import BOX_COLUMNS, place
from circleopt.verification.verdict import OutputCheck, Verdict
from tests.report.support import HOSTILE, hostile_model, page_of, parsed
from tests.support import TINY, cli, model, tensor, to_bytes


def text_of(element):
    return " ".join(" ".join(element.itertext()).split())


def section(body, name):
    return text_of(body.find(f".//section[@id='{name}']"))


def fates_of(module, **options):
    history = History(module)
    circleopt.optimize(module, listeners=[history], **options)
    return history.fates()


def test_each_operator_is_followed_to_its_end():
    module = circleopt.load(TINY)
    fates = fates_of(module)
    assert Counter((type(node).__name__, fate.outcome) for node, fate in fates.items()) == {
        ("Transpose", "kept"): 1, ("Transpose", "removed"): 5, ("Pad", "fused"): 2,
        ("Mul", "fused"): 3, ("Add", "fused"): 3, ("Relu", "fused"): 3, ("Add", "kept"): 1,
        ("Conv2D", "kept"): 2, ("DepthwiseConv2D", "kept"): 1, ("Mean", "kept"): 1,
        ("FullyConnected", "kept"): 1,
    }  # fmt: skip
    replacements = {node.name: fate.replacement for node, fate in fates.items()}
    stem = module.main.operators()[1]
    assert [replacements[name] for name in ("stem_in", "stem_conv", "stem_scaled", "stem")] == [
        stem
    ] * 4


def test_operators_are_followed_into_a_partition():
    fates = fates_of(circleopt.load(TINY), target="litert-gpu", partition=True)
    assert {type(node) for node, fate in fates.items() if fate.replacement is None} == {
        op.Transpose
    }


def test_watching_changes_nothing():
    watched, alone = circleopt.load(TINY), circleopt.load(TINY)
    page = page_of(watched)
    circleopt.optimize(alone)
    assert to_bytes(watched) == to_bytes(alone)
    assert page == page_of(circleopt.load(TINY))


def test_the_sections():
    body = parsed(page_of(circleopt.load(TINY)))
    assert text_of(body.find(".//dl")).startswith("Operators 7 was 23")
    assert "Transpose 6 1" in section(body, "operators")
    assert "fuse_pad 2 2 Drop a Pad" in section(body, "passes")
    assert "The peak of 49.2 kB" in section(body, "activation-memory")
    assert section(body, "remaining-transposes").endswith("12.3 kB Input image Conv2D stem")
    assert body.find(".//section[@id='verification']") is None
    targets = {element.get("id") for element in body.iter()}
    assert {a.get("href")[1:] for a in body.iter("a") if a.get("href")} <= targets


def test_a_failed_verification_and_a_target():
    module = hostile_model()
    history = History(module)
    summary = circleopt.optimize(module, target="litert-gpu", listeners=[history])
    verdict = Verdict("different", None, (OutputCheck(None, 0, "y", 0.5, 1e-4, "too far"),), 2)
    body = parsed(render(history, summary._replace(verdict=verdict)))
    assert "The models differ (2 calls)" in section(body, "verification")
    assert "y 0.5 0.0001 too far" in section(body, "verification")
    assert "litert-gpu rejects 1 operator" in section(body, "target")


def test_model_text_stays_text():
    page = page_of(hostile_model(), title=HOSTILE).encode().decode()
    assert "<img" not in page
    assert parsed(page).find(".//h1").text.startswith("</title></svg><img src=x")


def test_a_model_without_operators():
    x = tensor(2)
    assert "No pass changed anything." in section(parsed(page_of(model(x, x))), "passes")


def test_a_huge_graph_is_cut_short(monkeypatch):
    monkeypatch.setattr(drawing, "MAX_BOXES", 50)
    y = x = tensor(2)
    for _ in range(198):
        y = op.Tanh(y)
    body = parsed(page_of(model(x, y), passes=[]))
    assert len(body.findall(".//rect")) == 2 * 50
    assert "150 more boxes are left out" in section(body, "graph")


@given(st.lists(st.sets(st.integers(1, 9), max_size=3), min_size=1, max_size=30))
def test_nothing_overlaps_and_edges_run_down(distances):
    sources = [[box - d for d in sorted(back) if d <= box] for box, back in enumerate(distances)]
    layers, columns, lanes, width = place(sources)
    cells = [(y, x + dx) for y, x in zip(layers, columns, strict=True) for dx in range(BOX_COLUMNS)]
    passing = set()
    for box, its_sources in enumerate(sources):
        for source in its_sources:
            assert layers[source] < layers[box]
            passing |= {(source, y) for y in range(layers[source] + 1, layers[box])}
    cells += [(y, lanes[source]) for source, y in passing]
    assert len(set(cells)) == len(cells)
    assert all(y >= 0 and 0 <= x < width for y, x in cells)


@pytest.mark.parametrize("name", ["out.circle", "out.ctxt"])
def test_the_command_writes_the_page_and_the_same_model(tmp_path, name):
    plain, reported, page = tmp_path / name, tmp_path / f"reported_{name}", tmp_path / "run.html"
    assert cli(TINY, plain)[0] == cli(TINY, reported, "--verify", "--report", page)[0] == 0
    assert plain.read_bytes() == reported.read_bytes()
    assert "The answers are the same" in section(parsed(page.read_text("utf-8")), "verification")
