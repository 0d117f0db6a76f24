import pytest

from hashbag.checkpoint import streams


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(streams, "PART_BYTES", 512)
