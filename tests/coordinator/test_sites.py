import pytest
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

from dmc_dask import DistributedMixture, DmcError, Ensemble, Reading, Site
from dmc_dask.coordinator import flow
from tests.clusters import write_sites


def test_what_is_the_owners_to_set_is_never_sent():
    with pytest.raises(DmcError, match="takes no model"):
        Site("north", model=GaussianMixture())
    with pytest.raises(DmcError, match="only its owner can choose a clusterer"):
        Ensemble(2, clusterer=KMeans(2)).fit([Site("north")])
    with pytest.raises(DmcError, match="owner alone can set --header"):
        DistributedMixture(2, reading=Reading(header=4)).fit([Site("north")])


def test_a_file_that_is_replaced_during_a_fit_stops_it(tmp_path, monkeypatch):
    def refit_and_replace(*arguments, refit=flow.refit):
        write_sites(tmp_path, ["south"], n=401)
        return refit(*arguments)

    write_sites(tmp_path)
    monkeypatch.setattr(flow, "refit", refit_and_replace)
    with pytest.raises(DmcError, match="Site 'south': Its data changed during the run"):
        files = sorted(tmp_path.iterdir())
        DistributedMixture(3, rounds=1, min_sites=1).fit(files)
