import pandas as pd
import pytest

from dmc_dask.errors import DataError
from dmc_dask.io.reading import Reading
from dmc_dask.io.tables import read_text_table


def test_cells_stay_as_typed(write, tmp_path):
    table = pd.DataFrame({"a": ["01", None, "-9"], "ID ": ["007", "NA", "1.0"], "b": [1, 2, None]})
    table.assign(note="x").to_parquet(tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", write("a,ID ,b,note\n01,007,1,x\n,NA,2,x\n-9,1.0,NA,x")):
        found = read_text_table(path, Reading(id="id", ignore="note", missing="-9")).to_pydict()
        assert found == {"id": ["007", "NA", "1.0"], "a": ["01", None, None], "b": ["1", "2", None]}


def test_labelings_of_words_or_integers(write):
    assert read_text_table(write("one,two\na,x\na,y\n"), Reading()).num_rows == 2
    for text in ("a,x\na,y\nb,y\n", "0,1\n1,1\n"):
        with pytest.raises(DataError, match="--names"):
            read_text_table(write(text), Reading())


def test_an_object_that_nobody_labelled_keeps_its_place(write):
    found = read_text_table(write("p,q\n0,0\n,\n1,1\n,\n\n"), Reading())
    assert found["p"].to_pylist() == ["0", None, "1", None]
