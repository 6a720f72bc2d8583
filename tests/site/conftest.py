import pytest

from tests.site.parties import Parties


@pytest.fixture
def parties(tmp_path):
    return Parties(tmp_path)
