import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dmc_dask import Mixed


@pytest.mark.parametrize(
    "kinds", [["int8", "int32", "float64"], ["float32"], ["float32", "int64", "bool", "float16"]]
)
def test_numbers_with_gaps_in_many_batches(kinds, tmp_path, read):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 2, (40_000, len(kinds))).astype(float)
    gaps = rng.random(values.shape) < 0.1
    columns = {
        kind: pa.array(values[:, j].astype(kind), mask=gaps[:, j]) for j, kind in enumerate(kinds)
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=25_001)
    np.testing.assert_array_equal(
        read(tmp_path / "a.parquet").values, np.where(gaps, np.nan, values)
    )


def test_other_types(tmp_path, read, refusal):
    table = pa.table(
        {
            "day": [datetime.date(2024, 1, 31), datetime.date(2024, 2, 1), None],
            "price": [Decimal("-99.90"), Decimal("0.10"), None],
            "a.b": pa.array(["1.5", None, "NA"], pa.large_string()),
            "kind": pa.array(pd.Categorical(["x", None, "x"], ["unused", "x"])),
            "vector": [[4242], [2], [3]],
        }
    )
    pq.write_table(table, path := tmp_path / "a.parquet")
    family = Mixed(categorical=["kind"])
    block = read(path, family, id="day", ignore="vector", missing="-99.9")
    assert block.ids.tolist() == ["2024-01-31", "2024-02-01", ""]
    np.testing.assert_array_equal(block.values, [[np.nan, 1.5], [0.1, np.nan], [np.nan, np.nan]])
    assert block.schema.levels == {"kind": ("x",)} and block.codes[:, 0].tolist() == [0, -1, 0]
    assert "holds a list" in refusal(path, family, id="day")
