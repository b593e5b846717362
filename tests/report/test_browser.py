"""The page as Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import circleopt
from tests.report.support import HOSTILE, hostile_model, page_of
from tests.support import TINY, shared_models

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

MEASURE = """
const boxes = [...document.querySelectorAll('.graph a')];
const [label, frame] = ['text', 'rect'].map(tag => box => box.querySelector(tag));
const width = element => element.getBoundingClientRect().width;
const light = colour => colour.match(/\\d+/g).slice(0, 3).reduce((a, b) => a + +b, 0) / 765;
const style = getComputedStyle(document.body);
document.title = JSON.stringify({
  boxes: boxes.length,
  spilling: boxes.filter(box => width(label(box)) > width(frame(box))).length,
  smallestLabel: Math.min(...boxes.map(box => label(box).getBoundingClientRect().height)),
  fills: new Set(boxes.map(box => getComputedStyle(frame(box)).fill)).size,
  scrollsSideways: document.documentElement.scrollWidth > innerWidth,
  requests: performance.getEntriesByType('resource').length,
  injected: document.querySelectorAll('#injected, img').length,
  paper: light(style.backgroundColor),
  ink: light(style.color),
});
"""


def measured(page, folder, *flags):
    """What MEASURE finds; it can only run once the page's ban on scripts is lifted."""
    allowed = page.replace("default-src 'none';", "default-src 'none'; script-src 'unsafe-inline';")
    path = folder / "page.html"
    path.write_text(f"{allowed}<script>{MEASURE}</script>", "utf-8")
    command = [
        CHROMIUM, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run",
        "--disable-background-networking", "--disable-component-update", "--disable-sync",
        f"--user-data-dir={folder / 'profile'}", "--dump-dom", *flags,
    ]  # fmt: skip
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    done = subprocess.run([*command, path.as_uri()], capture_output=True, timeout=120, check=True)
    found = json.loads(html.unescape(re.search("<title>(.*?)</title>", done.stdout.decode())[1]))
    assert (found["requests"], found["injected"], found["spilling"]) == (0, 0, 0)
    assert found["smallestLabel"] >= 10
    assert not found["scrollsSideways"]
    return found


def test_light(tmp_path):
    found = measured(page_of(circleopt.load(TINY)), tmp_path, "--window-size=1280,900")
    assert (found["boxes"], found["fills"]) == (25 + 9, 4)
    assert found["paper"] > 0.9 > 0.2 > found["ink"]


def test_dark_and_narrow_with_hostile_names(tmp_path):
    flags = "--window-size=500,900", "--blink-settings=preferredColorScheme=0"
    found = measured(page_of(hostile_model(), title=HOSTILE), tmp_path, *flags)
    assert found["ink"] > 0.8 > 0.2 > found["paper"]


@pytest.mark.parametrize("path", shared_models("wild/yolox*float16*"))
def test_yolox_is_readable(path, tmp_path):
    found = measured(page_of(circleopt.load(path)), tmp_path, "--window-size=1280,900")
    assert found["boxes"] > 800
