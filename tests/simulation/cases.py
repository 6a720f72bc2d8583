"""A case of every family, of which two run by default."""

import pytest

from tests.makers import MAKERS

CASES = [
    pytest.param(name, marks=() if name in ("gaussian-full", "mixed") else pytest.mark.slow)
    for name in MAKERS
]
