import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dmc_dask import Mixed, Mixture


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
    assert read(path, family, id="day").to_data()["vector_0"].tolist() == [4242, 2, 3]


@pytest.mark.parametrize("kind", [pa.list_(pa.float32()), pa.list_(pa.float64(), 3)])
def test_a_column_of_vectors(kind, tmp_path, read, refusal):
    values = np.random.default_rng(0).normal(size=(3000, 3)).astype(np.float32)
    table = pa.table({"doc": [f"d{i}" for i in range(3000)], "v": pa.array(list(values), kind)})
    pq.write_table(table, path := tmp_path / "a.parquet")
    for data in (path, table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype)):
        block = read(data, id="doc")
        assert block.schema.columns == ("v_0", "v_1", "v_2") and block.ids[-1] == "d2999"
        np.testing.assert_array_equal(block.values, values)
    frame = table.to_pandas()[["v"]]
    fitted = Mixture(1).fit(frame)
    np.testing.assert_allclose(fitted.score_samples(frame), fitted.score_samples(values))
    pq.write_table(pa.table({"v": [None, [1, 2], [4242]]}), path)
    assert "'v', row 3 holds no vector of 2" in refusal(path)


def test_a_partitioned_folder_reads_as_in_pandas(frame, tmp_path, read):
    table = frame.assign(grade=frame["age"] % 3, ward=np.where(frame["age"] > 50, "a/b c", "d"))
    table.to_parquet(folder := tmp_path / "year=2024", partition_cols=["grade", "ward"])
    (folder / "grade=0/part-9.parquet").touch()
    for part in folder.glob("grade=1/*/*"):
        part.rename(part.with_name("000000_0"))
    (folder / "_SUCCESS").write_text("done")
    expected = table.sort_values(["grade", "ward"], kind="stable")
    for data in (folder, folder / "grade=*/*/*"):
        found = read(data, Mixed(["ward"])).to_data()
        assert list(found) == list(table) and list(found["ward"]) == list(expected["ward"])
        np.testing.assert_array_equal(found.iloc[:, :4], expected.iloc[:, :4])


def test_an_index_that_counts_is_an_id(frame, tmp_path, read):
    frame.set_axis(pd.RangeIndex(5, 8005, 2, name="patient")).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", id="patient").ids[[0, -1]].tolist() == ["5", "8003"]
    np.testing.assert_array_equal(read(tmp_path / "a.parquet").values, frame)
