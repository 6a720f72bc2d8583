"""Scoring Dask collections, and the forms in which sequences are passed."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client

from dmc_dask import CategoricalHMM, Mixture
from dmc_dask.errors import DmcWarning

METHODS = ("predict", "predict_proba", "score_samples")


def test_only_the_results_of_a_collection_come_to_the_client(monkeypatch):
    values = np.random.default_rng(0).normal(size=(3000, 40)) + np.arange(3000)[:, None] % 2 * 5
    frame = pd.DataFrame(values).add_prefix("v")
    fitted, fetched = Mixture(2).fit(frame), []
    parts = dd.from_pandas(frame, npartitions=6).loc[lambda table: table.index >= 1000]
    gather = Client.gather

    def watched(*args, **options):
        fetched.append(found := gather(*args, **options))
        return found

    monkeypatch.setattr(Client, "gather", watched)
    with Client(
        processes=False, n_workers=2, protocol="inproc://", dashboard_address="127.0.0.1:0"
    ):
        for method in METHODS:
            expected = getattr(fitted, method)(values)
            found = getattr(fitted, method)(da.from_array(values, (700, 7)))
            np.testing.assert_allclose(found, expected)
            np.testing.assert_allclose(getattr(fitted, method)(parts), expected[1000:])
        assert max(len(pickle.dumps(each)) for each in fetched) < values.nbytes / 10
        with pytest.warns(DmcWarning, match="lack 'v0'") as caught:
            fitted.predict(parts.drop(columns="v0"))
    assert len(caught) == 1


def test_sequences_by_lengths_or_by_row():
    rows = np.random.default_rng(0).integers(3, size=(40, 12))
    expected = Mixture(2, CategoricalHMM(2)).fit(list(rows)).score_samples(list(rows))
    stacked = Mixture(2, CategoricalHMM(2)).fit(rows.reshape(-1, 1), [12] * 40)
    np.testing.assert_allclose(stacked.score_samples((rows.reshape(-1, 1), [12] * 40)), expected)
    wide = pd.DataFrame(rows).add_prefix("month")
    np.testing.assert_allclose(
        Mixture(2, CategoricalHMM(2)).fit(wide).score_samples(wide), expected
    )
