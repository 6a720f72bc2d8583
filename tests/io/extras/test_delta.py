import numpy as np
from deltalake import DeltaTable, write_deltalake

from dmc_dask import Mixed


def test_a_delta_table_gives_its_current_rows_in_a_steady_order(frame, tmp_path, read, refusal):
    table = frame.assign(who=[f"p{i}" for i in frame.index], ward=["a", "b"] * 2000)
    for start in range(0, 4000, 500):
        write_deltalake(
            tmp_path / "t", table[start : start + 500], mode="append", partition_by="ward"
        )
    DeltaTable(tmp_path / "t").delete("age > 40")
    first, *others = (read(tmp_path / "t", Mixed(["ward"]), id="who") for _ in range(5))
    assert all(list(block.ids) == list(first.ids) for block in others)
    expected = table[table["age"] <= 40].set_index("who")
    assert sorted(first.ids) == sorted(expected.index)
    np.testing.assert_array_equal(first.values, expected.loc[first.ids].iloc[:, :3])
    assert list(first.to_data()["ward"]) == list(expected.loc[first.ids, "ward"])
    assert "Delta table within" in refusal(tmp_path)
