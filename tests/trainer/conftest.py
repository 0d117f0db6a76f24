"""Fixtures of the trainer's tests."""

import os
from pathlib import Path

import pytest


@pytest.fixture
def real_data() -> Path:
    folder = os.environ.get("HASHBAG_DATA")
    if not folder:
        pytest.skip("HASHBAG_DATA does not name a folder of real data")
    return Path(folder)
