import numpy as np
import pandas as pd
import pytest

from dmc_dask import CategoricalHMM, GaussianHMM
from dmc_dask.errors import DataError

LONG = {"sequence": "who", "step": "t"}


def spelled(block):
    return ["|".join(symbols) for symbols in block.to_data()]


def test_scattered_rows_in_any_order(tmp_path, read):
    table = pd.DataFrame(
        {"who": ["07", "7", "07", "07"], "t": [10, 1, 9, -2], "s": ["a", "d", "b", "c"]}
    )
    table.to_csv(tmp_path / "a.csv", index=False)
    dated = table.assign(t=pd.to_datetime(table["t"], unit="D"))
    dated.to_parquet(tmp_path / "a.parquet")
    for data in (table, dated, *tmp_path.iterdir()):
        block = read(data, CategoricalHMM(), **LONG)
        assert list(block.ids) == ["07", "7"]
        assert spelled(block) == ["c|b|a", "d"]
    assert spelled(read(table, CategoricalHMM(), sequence="who", ignore="t")) == ["a|b|c", "d"]


def test_channels_across_files(write, read, tmp_path):
    write("who,t,x,y\nb,2,1,2\na,1,3,4\n", "1.csv")
    write("Y,X,T,WHO\n6,5,1,b\n", "2.csv")
    block = read(tmp_path, GaussianHMM(), **LONG)
    assert [part.tolist() for part in block.to_data()] == [[[5, 6], [1, 2]], [[3, 4]]]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("secret,4242,a\nb,1,a\nsecret,4242.0,b", "rows 1 and 3"),
        ("b,1,a\n,2,secret", "'who', row 2 is empty"),
        ("b,1,a\nb,2,a\nb,secret,a", "'t', row 3"),
    ],
)
def test_broken_long_tables(rows, expected, write, refusal):
    assert expected in refusal(write(f"who,t,s\n{rows}\n"), CategoricalHMM(), **LONG)


def test_forgotten_options(read):
    table = pd.DataFrame({"who": np.arange(40) // 20, "t": np.arange(40) % 20, "x": 0.5})
    with pytest.raises(DataError, match="--sequence"):
        read(table, GaussianHMM())
    with pytest.raises(DataError, match="--step"):
        read(table, GaussianHMM(), sequence="who")
    with pytest.raises(DataError, match="--family"):
        read(table, **LONG)


def test_one_row_per_sequence(write, read, refusal):
    genes = write(f"who,s\na,{'ACGT' * 10}\nb,{'TG' * 20}A\n")
    assert read(genes, CategoricalHMM(), sequence="who").lengths.tolist() == [40, 41]
    words = write("who,s\na,work-home\nb,secret\n")
    assert "--split" in refusal(words, CategoricalHMM(), id="who")
    assert spelled(read(words, CategoricalHMM(), id="who", split="-")) == ["work|home", "secret"]
    assert read(words, CategoricalHMM(), ignore="who", split="chars").lengths.tolist() == [9, 6]


def test_an_array_of_equal_sequences(tmp_path, read):
    values = np.arange(24.0).reshape(2, 4, 3)
    np.save(tmp_path / "a.npy", values)
    np.testing.assert_array_equal(read(tmp_path / "a.npy", GaussianHMM()).to_data(), values)


def test_a_state_that_r_wrote_as_na_is_missing(write, read):
    path = write('"who","t","s"\n1,1,"a"\n1,2,NA\n1,3,"b"\n')
    assert read(path, CategoricalHMM(), **LONG).to_data()[0].tolist() == ["a", None, "b"]
    kept = read(path, CategoricalHMM(), keep="s", **LONG)
    assert spelled(kept) == spelled(read(path, CategoricalHMM(), kept.schema, **LONG)) == ["a|NA|b"]


def test_a_row_per_person_and_a_column_per_month(write, read, refusal):
    path = write("who,sex,Jul.93,Aug.93,Sep.93\np,f,school,NA,work\nq,m,work,work,\n")
    options = {"id": "who", "ignore": "sex"}
    block = read(path, CategoricalHMM(), **options)
    assert [list(s) for s in block.to_data()] == [["school", None, "work"], ["work", "work"]]
    assert list(block.ids) == ["p", "q"]
    long = read(write("who,s\np,work\np,school\n", "long.csv"), CategoricalHMM(), id="who")
    for schema in (block.schema, long.schema):
        assert read(path, CategoricalHMM(), schema, **options).lengths.tolist() == [3, 2]
    assert read(path, CategoricalHMM(), ignore=["who", "sex"]).lengths.tolist() == [3, 2]
    assert "'sex' does not look like" in refusal(path, CategoricalHMM(), id="who")
    numbers = read(write("who,w1,w2,w3\np,1,2,3\nq,4,5,\n"), GaussianHMM(), id="who")
    assert [s.ravel().tolist() for s in numbers.to_data()] == [[1, 2, 3], [4, 5]]


def test_a_long_table_does_not_pass_for_a_wide_one(write, refusal):
    assert "--sequence" in refusal(write("who,t,s\n0,0,1\n0,1,0\n1,0,0\n1,1,1\n"), CategoricalHMM())


def test_steps_and_lengths_as_in_hmmlearn(read):
    steps = np.arange(60).reshape(60, 1) % 3
    for family in (CategoricalHMM(), GaussianHMM()):
        assert read((steps, [10, 20, 30]), family).lengths.tolist() == [10, 20, 30]
        with pytest.raises(DataError, match="add up to 60"):
            read((steps, [10, 20]), family)
        with pytest.raises(DataError, match="one step"):
            read(steps, family)
