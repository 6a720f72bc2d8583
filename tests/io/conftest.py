import numpy as np
import pandas as pd
import pytest

from dmc_dask import Gaussian
from dmc_dask.errors import DataError
from dmc_dask.io.records import read_records
from dmc_dask.records.blocks import concatenate
from dmc_dask.records.reading import Reading


@pytest.fixture
def write(tmp_path):
    """Put text or bytes in a file, exactly as given."""

    def write(content, name="site.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def read():
    """All the records as one block."""

    def read(data, family=None, schema=None, threads=1, **options):
        source = read_records(data, family or Gaussian(), Reading(**options), schema, threads)
        return concatenate(list(source.read()))

    return read


@pytest.fixture
def refusal(read, tmp_path):
    """The message with which reading fails, which must be safe to send off the site."""

    def refusal(*args, **options):
        with pytest.raises(DataError) as caught:
            read(*args, **options)
        error = caught.value
        assert error.__cause__ is None and error.__context__ is None
        for private in ("secret", "4242", str(tmp_path)):
            assert private.lower() not in str(error).lower()
        return str(error)

    return refusal


@pytest.fixture
def frame():
    """Enough rows that Arrow reads most of them."""
    rng = np.random.default_rng(0)
    n = 4000
    table = pd.DataFrame({"age": rng.integers(20, 90, n), "bmi": rng.normal(25, 4, n)})
    table["chol"] = np.where(rng.random(n) < 0.1, np.nan, rng.normal(200, 30, n).round(1))
    return table
