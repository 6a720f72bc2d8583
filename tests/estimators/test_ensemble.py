import numpy as np
import pandas as pd
import pytest
from distributed import Client
from sklearn.cluster import DBSCAN, KMeans
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dmc_dask import DmcError, Ensemble, Gaussian, Reading, Site
from dmc_dask.dataflow.dashboard import TOPIC, latest_runs
from dmc_dask.dataflow.runner import ClientRunner
from tests.clusters import until
from tests.consensus.samples import reference_nmi

TRUTH = np.arange(400) % 4
BY_ID = Reading(id="id")


def view(seed, width=4, sees=TRUTH):
    """A shuffled frame with an id column."""
    rng = np.random.default_rng(seed)
    values = 10 * (np.arange(width) % 4 == sees[:, None]) + rng.normal(size=(400, width))
    frame = pd.DataFrame(values).add_prefix("x").assign(id=[f"{i:04}" for i in range(400)])
    return frame.sample(frac=1, random_state=seed)


def quality(fitted):
    return reference_nmi(fitted.labels_, TRUTH[fitted.ids_.astype(int)])


def test_views_that_each_see_half_of_the_structure():
    views = [view(0, sees=TRUTH // 2), view(1, sees=TRUTH % 2)[:350], view(2, sees=TRUTH % 2)]
    fitted = Ensemble(4, local_clusters=2, reading=BY_ID).fit(views)
    assert quality(fitted) == pytest.approx(1)
    assert fitted.ids_.tolist() == views[0]["id"].tolist()


def test_wide_views_with_gaps_in_any_units():
    wide = view(0, width=300)
    wide.iloc[::7, :100] = np.nan
    wide["x0"], wide["x1"] = 0.1, np.random.default_rng(0).normal(size=400) * 1e6
    wide.iloc[5, :300] = np.nan
    with pytest.warns(match="1 of 400"):
        fitted = Ensemble(4, reading=BY_ID).fit([wide])
    assert fitted.labels_[5] == -1
    assert quality(fitted) == pytest.approx(1)


@pytest.mark.parametrize(
    "given",
    [
        {"n_clusters": "auto"},
        {"family": Gaussian("diag")},
        {"clusterer": make_pipeline(StandardScaler(), KMeans(4))},
        {"clusterer": [DBSCAN(eps=2.5), None]},
    ],
)
def test_other_base_clusterers(given):
    estimator = Ensemble(**{"n_clusters": 4} | given, reading=BY_ID)
    assert quality(estimator.fit([view(0), view(1)])) > 0.98


def test_an_old_segmentation_counts_as_much_as_a_view():
    old = pd.DataFrame({"id": [f"{i:04}" for i in range(400)], "region": TRUTH % 2})
    views, estimator = [Site("shop", view(0, sees=TRUTH // 2))], Ensemble(2, reading=BY_ID)
    for weight, agreement in ((1.5, 1), (0.7, 0)):
        fitted = estimator.fit(views, segmentations=[old], weights={"region": weight})
        assert fitted.agreement_[-1] == pytest.approx(agreement, abs=1e-9)


def test_frames_in_different_orders_need_an_id():
    with pytest.raises(DmcError, match="indexes differ"):
        Ensemble(4).fit([view(0).drop(columns="id"), view(1).drop(columns="id")])


def test_a_clusterers_error_quotes_no_record(tmp_path):
    class Quoting(KMeans):
        def fit_predict(self, X):
            raise RuntimeError(f"secret {X}")

    view(0).to_csv(tmp_path / "view.csv", index=False)
    with pytest.raises(DmcError, match="RuntimeError") as caught:
        Ensemble(4, clusterer=Quoting(), reading=BY_ID).fit([tmp_path / "view.csv"])
    error = caught.value
    while error is not None:
        assert "secret" not in repr(error)
        error = error.__context__


def test_a_cluster_shows_the_candidates_and_is_sent_no_labels(monkeypatch):
    stages, submit = set(), ClientRunner.submit

    def noted(self, stage, *call):
        stages.add(stage)
        return submit(self, stage, *call)

    monkeypatch.setattr(ClientRunner, "submit", noted)
    with Client(processes=False, n_workers=1, dashboard_address="127.0.0.1:0") as client:
        fitted = Ensemble(4, reading=BY_ID).fit([view(0), view(1)])

        def finished():
            return [r for r in latest_runs(client.get_events(TOPIC), 0) if r["state"] == "finished"]

        (run,) = until(finished, "the last event")
    assert run["candidates"] == fitted.candidates_
    assert [site["state"] for site in run["sites"]] == ["sent labels"] * 2
    assert stages == {"cluster-view"}


def test_gaps_that_a_clusterer_cannot_take_are_named():
    gappy = view(0).assign(x0=lambda frame: frame["x0"].mask(frame.index == 3))
    with pytest.raises(DmcError, match="DBSCAN takes no missing cells"):
        Ensemble(4, clusterer=DBSCAN(), reading=BY_ID).fit([gappy])
