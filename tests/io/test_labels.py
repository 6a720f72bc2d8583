import csv
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray
import zarr

from dmc_dask.errors import DmcError
from dmc_dask.io import labels
from dmc_dask.io.labelings import open_labelings, read_labelings, store_summary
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
    return Labelled(*(array[start:stop] for array in WHOLE[:3]))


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


def cut(path):
    path.write_bytes(path.read_bytes()[:-5])


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("harm", [Path.unlink, cut, lambda path: path.write_bytes(b"")])
def test_harm_to_any_file_of_a_store_gets_one_message(old, harm, tmp_path, monkeypatch):
    monkeypatch.setattr(labels, "CHUNK", 4)
    whole = Path(__file__).parents[1] / "stored/1/labels.zarr" if old else tmp_path / "a.zarr"
    if not old:
        write_labels(whole, [WHOLE])
    for i, file in enumerate(path for path in whole.rglob("*") if path.is_file()):
        store = shutil.copytree(whole, tmp_path / f"{i}.zarr")
        harm(store / file.relative_to(whole))
        for read in (read_labels, lambda path: open_labelings([path], Reading())):
            with pytest.raises(DmcError, match=f"{i}.zarr is damaged"):
                read(store)
    assert i >= 6


def test_a_changed_byte_or_a_lost_array_is_noticed(tmp_path):
    write_labels(store := tmp_path / "a.zarr", [WHOLE])
    content = bytearray((store / "labels/c/0").read_bytes())
    content[-6] ^= 1
    (store / "labels/c/0").write_bytes(content)
    with pytest.raises(DmcError, match="damaged"):
        read_labels(store)
    write_labels(store, [WHOLE], replace=True)
    shutil.rmtree(store / "ids")
    with pytest.raises(DmcError, match="damaged"):
        read_labels(store)


def test_a_bare_array_of_labelings_that_is_cut_short(tmp_path):
    zarr.save_array(store := tmp_path / "a.zarr", np.ones((9, 2), int))
    cut(store / "c/0/0")
    with pytest.raises(DmcError, match="damaged"):
        open_labelings([store], Reading())[:9]


def test_stores_open_in_xarray_without_a_warning(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        write_labels(tmp_path / "a.zarr", [WHOLE])
        store_summary(tmp_path / "a.zarr", {"k": 3})
        create_store(tmp_path / "b.zarr", 7, 7, with_ids=True)
        write_chunk(tmp_path / "b.zarr", 0, WHOLE)
        finish_store(tmp_path / "b.zarr")
        for store in tmp_path.iterdir():
            found = xarray.open_zarr(store).load()
            assert found["labels"].values.tolist() == WHOLE.labels.tolist()
            assert found["ids"].values.tolist() == IDS.tolist()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_tables_are_written_without_pandas(suffix, tmp_path):
    code = (
        "import sys; from dmc_dask.io.labels import *;"
        "write_labels(sys.argv[1], [Labelled(np.arange(2), np.ones(2), np.array(['a', 'b']))]);"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / f"a.{suffix}"], check=True)
