import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import Client
from threadpoolctl import threadpool_limits

from dmc_dask.consensus.settings import METHODS, Settings
from dmc_dask.coordinator import consensus
from dmc_dask.dataflow.runs import run_consensus
from dmc_dask.errors import DmcError
from dmc_dask.io.labels import open_labels
from tests.consensus.samples import noisy, ragged, reference_anmi, reference_nmi


@pytest.fixture
def chunked(monkeypatch):
    def to(cells):
        monkeypatch.setattr(consensus, "CHUNK_CELLS", cells)
        monkeypatch.setattr(consensus, "LAZY_CELLS", cells)

    return to


def assert_same(a, b):
    np.testing.assert_array_equal(a.labelled.labels[:], b.labelled.labels[:])
    np.testing.assert_array_equal(a.labelled.confidence[:], b.labelled.confidence[:])
    assert a.summary["candidates"] == b.summary["candidates"]


@pytest.mark.parametrize("method", METHODS)
def test_a_tie_has_one_answer(method, chunked):
    tie, settings = np.array([[0, 0, 1, 1], [0, 1, 0, 1]]).T, Settings(2, method)
    before = np.random.get_state()[1:3]  # noqa: NPY002
    whole = run_consensus(tie, settings)
    chunked(1)
    for rows in (1, 2, 4):
        assert_same(run_consensus(da.from_array(tie, (rows, 2)), settings), whole)
    assert_same(run_consensus(tie[:, ::-1], settings), whole)
    np.testing.assert_equal(np.random.get_state()[1:3], before)  # noqa: NPY002


@pytest.mark.parametrize(("method", "n"), [("auto", 25_000), ("mcla", 25_000), ("supra", 150)])
def test_chunks_threads_and_order_do_not_matter(method, n, chunked):
    labelings, settings = ragged(n), Settings(5, method)
    labelings[[n // 3, n - 2], 1] = 99  # too rare for the sample
    weights, order = np.array([1, 2, 1, 1, 0.7, 1]), [4, 2, 0, 5, 1, 3]
    whole = run_consensus(labelings, settings, weights)
    assert whole.summary["anmi"] == pytest.approx(
        reference_anmi(labelings, whole.labelled.labels, weights)
    )
    chunked(n // 4)
    with threadpool_limits(3):
        assert_same(run_consensus(labelings[:, order], settings, weights[order]), whole)


def test_objects_beyond_the_sample_are_labelled_as_well_and_never_split():
    labelings, truth = noisy(15_000)
    labels = run_consensus(np.tile(labelings, (3, 1)), Settings(10, "hbgf")).labelled.labels
    assert (labels.reshape(3, -1) == labels[:15_000]).all()
    assert reference_nmi(labels[:15_000], truth) > 0.999


def test_lazy_text_whose_chunks_see_different_labels(chunked):
    codes = ragged(300)
    codes = codes[np.argsort(codes[:, 1])]
    frame = pd.DataFrame(np.array([*"abcdefg", None])[codes], columns=list("uvwxyz"))
    chunked(1)
    lazy = run_consensus(dd.from_pandas(frame, npartitions=4), Settings(4))
    assert_same(lazy, run_consensus(codes, Settings(4)))
    assert [each["name"] for each in lazy.summary["inputs"]] == list("uvwxyz")


def test_a_cluster_gives_the_same_store(tmp_path, chunked):
    labelings, settings = ragged(1000), Settings(4)
    expected = run_consensus(labelings, settings)
    stored = zarr.create_array(tmp_path / "in.zarr", data=labelings, chunks=(130, 2))
    uneven = da.from_array(labelings, ((1, 333, 400, 266), 4))
    chunked(1500)
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, protocol="inproc://", **options):
        for i, source in enumerate([labelings, stored, uneven, uneven.persist()]):
            found = run_consensus(source, settings, output=tmp_path / f"{i}.zarr")
            assert_same(found, expected)
            assert open_labels(tmp_path / f"{i}.zarr").attrs["consensus"] == expected.summary
        assert_same(run_consensus(stored, settings), expected)


def test_a_failed_write_leaves_nothing_and_harms_nothing(tmp_path, monkeypatch, chunked):
    labelings, target = ragged(100), tmp_path / "out.zarr"
    first = run_consensus(labelings, Settings(2), output=target).labelled.labels[:]
    with pytest.raises(DmcError, match="already exists"):
        run_consensus(labelings, Settings(3), output=target)

    def fill_the_disk(path, start, part, write=consensus.write_chunk):
        if start:
            raise OSError(28, "No space left on device")
        write(path, start, part)

    chunked(120)
    monkeypatch.setattr(consensus, "write_chunk", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        run_consensus(labelings, Settings(3), output=target, replace=True)
    np.testing.assert_array_equal(open_labels(target)["labels"][:], first)
    assert list(tmp_path.iterdir()) == [target]


def test_the_order_of_more_objects_than_the_sample_does_not_matter(tmp_path):
    rng = np.random.default_rng(0)
    truth, order = rng.integers(6, size=(30_000, 1)), rng.permutation(30_000)
    table = np.where(rng.random((30_000, 6)) < 0.7, rng.integers(6, size=(30_000, 6)), truth)
    summary, (first, *_) = run_consensus(table, Settings(6))
    assert (np.diff(np.unique(first, return_index=True)[1]) > 0).all()
    assert summary["sizes"] == np.bincount(first).tolist()
    again = run_consensus(table[order], Settings(6), None, tmp_path / "a.zarr").labelled.labels[:]
    assert len(set(zip(first[order], again, strict=True))) == len(set(first)) == len(set(again))
