import csv

import numpy as np
import pandas as pd
import pytest
import zarr

from dmc_dask.errors import DmcError
from dmc_dask.io import labels
from dmc_dask.io.labelings import read_labelings
from dmc_dask.io.labels import (
    Labelled,
    create_store,
    finish_store,
    read_labels,
    write_chunk,
    write_labels,
)
from dmc_dask.records.reading import Reading

IDS = np.array(["007", "=1+1", "-5", "@a", "'=b", 'x,"y"', "é"], object)
WHOLE = Labelled(np.array([0, 2, -1, 2, 0, 0, 0]), np.linspace(0, 1, 7), IDS)


def part(start, stop):
    return Labelled(*(array[start:stop] for array in WHOLE))


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("suffix", ["zarr", "csv", "parquet"])
def test_streamed_labels_read_back(suffix, remote, tmp_path, monkeypatch):
    monkeypatch.setattr(labels, "CHUNK", 3)
    path = f"{'memory:/' * remote}{tmp_path}/out.{suffix}"
    write_labels(path, [part(0, 3)] * 4)
    with pytest.raises(DmcError, match="already exists"):
        write_labels(path, [WHOLE])
    counts = write_labels(path, [part(0, 1), part(1, 7)], replace=True, n_labels=4)
    assert counts.tolist() == [4, 0, 2, 0, 1]
    if suffix == "zarr":
        found = read_labels(path)
        assert (found.labels.dtype, found.confidence.dtype) == (np.int32, np.float32)
    else:
        table = pd.read_csv(path) if suffix == "csv" else pd.read_parquet(path)
        ids = read_labelings([path], Reading(id="id"))[0].ids
        found = Labelled(table["label"], table["confidence"], ids)
    assert list(found.labels) == list(WHOLE.labels) and list(found.ids) == list(IDS)
    np.testing.assert_allclose(found.confidence, WHOLE.confidence, atol=1e-6)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_no_records_leave_only_the_headings(suffix, tmp_path):
    write_labels(path := tmp_path / f"a.{suffix}", [part(0, 0)], id_name="key")
    table = getattr(pd, f"read_{suffix}")(path)
    assert table.empty and list(table) == ["key", "label", "confidence"]


def test_ids_are_no_formulas(tmp_path):
    write_labels(tmp_path / "a.csv", [WHOLE], id_name="=id")
    firsts = [row[0] for row in csv.reader((tmp_path / "a.csv").read_text("utf-8").splitlines())]
    assert firsts[:6] == ["'=id", "007", "'=1+1", "-5", "'@a", "''=b"]


def test_a_failure_leaves_nothing(tmp_path):
    def parts():
        yield WHOLE
        raise OSError

    with pytest.raises(OSError):
        write_labels(tmp_path / "a.zarr", parts())
    with pytest.raises(DmcError, match="must end in"):
        write_labels(tmp_path / "a.txt", [WHOLE])
    assert not list(tmp_path.iterdir())


def test_records_are_never_replaced_by_labels(tmp_path):
    zarr.save_array(path := tmp_path / "a.zarr", np.ones((3, 2)))
    with pytest.raises(DmcError, match="no store of labels"):
        write_labels(path, [WHOLE], replace=True)
    assert zarr.load(path).shape == (3, 2)


def test_a_store_reads_only_once_it_is_whole(tmp_path):
    path = tmp_path / "a.zarr"
    create_store(path, 7, 4, with_ids=True)
    write_chunk(path, 4, part(4, 7))
    with pytest.raises(ValueError, match="whole chunks"):
        write_chunk(path, 0, part(0, 3))
    with pytest.raises(DmcError, match="never written"):
        finish_store(path)
    with pytest.raises(DmcError, match="unfinished"):
        read_labels(path)
    write_chunk(path, 0, part(0, 4))
    finish_store(path)
    assert list(read_labels(path).labels) == list(WHOLE.labels)
    zarr.open_group(path).attrs["version"] = 2
    with pytest.raises(DmcError, match="newer"):
        read_labels(path)
