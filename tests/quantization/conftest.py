from contextlib import nullcontext

import pytest

from circleopt.verification.staging import Stage


@pytest.fixture(scope="package")
def stage():
    with Stage() as shared:
        yield shared


@pytest.fixture(autouse=True)
def one_child(stage, monkeypatch):
    """Starting a child takes longer than any of these tests."""
    monkeypatch.setattr("circleopt.driver.quantize.Stage", lambda: nullcontext(stage))
