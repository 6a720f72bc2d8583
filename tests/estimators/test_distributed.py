import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from sklearn.mixture import GaussianMixture

from dmc_dask import DistributedMixture, DmcError, Gaussian, Mixture, Privacy, Reading, Site
from dmc_dask.errors import DmcWarning
from tests.makers import make_case, split


@pytest.fixture(scope="module")
def case():
    return make_case("gaussian-full", n=1500)


def test_every_format_gives_the_same_model_and_labels_in_row_order(case, tmp_path):
    frames = [pd.DataFrame(part, columns=["x0", "x1", "x2", "x3"]) for part in split(case, 4)]
    frames[0].to_csv(tmp_path / "a.csv", index=False)
    frames[1].to_parquet(tmp_path / "b.parquet")
    np.save(tmp_path / "c.npy", frames[2].to_numpy())
    zarr.save_array(tmp_path / "d.zarr", frames[3].to_numpy())
    files = sorted(tmp_path.iterdir())
    fitted = DistributedMixture(3).fit(files)
    in_memory = DistributedMixture(3).fit(
        [Site(*pair) for pair in zip("abcd", frames, strict=True)]
    )
    np.testing.assert_array_equal(fitted.means_, in_memory.means_)

    stores = fitted.label(files, tmp_path / "labels")
    for name, frame in zip("abcd", frames, strict=True):
        np.testing.assert_array_equal(
            zarr.open_group(stores[name])["labels"][:], fitted.predict(frame)
        )
    with pytest.raises(DmcError, match="already exists"):
        fitted.label(files, tmp_path / "labels")
    DistributedMixture(1).fit(files).label(files, tmp_path / "labels", replace=True)
    assert not zarr.open_group(stores["a"])["labels"][:].any()
    with pytest.raises(DmcError):
        fitted.label(files, tmp_path, replace=True)  # where d.zarr holds records
    assert zarr.open_array(files[3]).shape == frames[3].shape


def test_the_order_of_sites_and_columns_does_not_matter(case):
    a, b = (pd.DataFrame(part, columns=list("pqrs")) for part in split(case, 2))
    first = DistributedMixture(3).fit([Site("a", a), Site("b", b)])
    second = DistributedMixture(3).fit(
        [Site("b", b[list("srqp")].rename(columns=str.upper)), Site("a", a)]
    )
    np.testing.assert_allclose(first.score_samples(a), second.score_samples(a), rtol=1e-9)


def test_sites_may_hold_different_clusters_and_differ_in_k(case):
    sites = [case.data[case.labels == 0], case.data[case.labels > 0]]
    fitted = DistributedMixture(3, local_components=[1, 4]).fit(sites)
    assert [release.model.n_components for release in fitted.releases_] == [1, 4]
    assert adjusted_rand_score(case.labels, fitted.predict(case.data)) == 1
    shares = fitted.summary_["sites"]["site0"]["cluster_shares"]
    assert shares[fitted.predict(sites[0][:1])[0]] > 0.99


@pytest.mark.filterwarnings("ignore:The model rests on the releases alone")
def test_sites_count_by_size_or_by_importance(blobs):
    near, far = blobs[0][:100], blobs[0][100:125]
    by_size = DistributedMixture(2, rounds=0).fit([near, far])
    np.testing.assert_allclose(by_size.weights_, [0.8, 0.2], atol=0.02)
    # In the rounds, each count has noise of a few people.
    summed = [DistributedMixture(2, random_state=s).fit([near + s, far + s]) for s in range(8)]
    assert np.mean([fitted.weights_[0] for fitted in summed]) == pytest.approx(0.8, abs=0.03)
    for rounds in 0, 2:
        given = DistributedMixture(2, rounds=rounds).fit([Site("a", near, 1), Site("b", far, 9)])
        np.testing.assert_allclose(given.weights_, [0.9, 0.1], atol=0.05)
        assert given.means_[0, 0] > 6


def test_the_mean_model_of_many_sites_is_their_weighted_mean():
    rng = np.random.default_rng(0)
    sites = [rng.normal(i, size=(30 + i, 2)) for i in range(20)]
    fitted, points = DistributedMixture(2, n_init=1).fit(sites), rng.uniform(0, 20, (9, 1)) * [1, 1]
    densities = [np.exp(release.model.score_samples(points)) for release in fitted.releases_]
    expected = np.average(densities, axis=0, weights=[len(site) for site in sites])
    np.testing.assert_allclose(np.exp(fitted.mean_model_.score_samples(points)), expected)


def test_the_closed_form_merge_keeps_the_pooled_moments(case):
    fitted = DistributedMixture(1, local_components=4, n_virtual=0, privacy=Privacy.off())
    fitted.fit(split(case, 3))
    np.testing.assert_allclose(fitted.means_[0], case.data.mean(axis=0), atol=1e-9)
    np.testing.assert_allclose(fitted.covariances_[0], np.cov(case.data.T, bias=True), atol=1e-8)


def test_the_papers_plain_algorithm_is_reachable(case):
    fitted = DistributedMixture(
        3, local_components=3, n_virtual=1500, init="sample", privacy=Privacy.off()
    ).fit(split(case, 3))
    assert (fitted.mean_model_.n_components, fitted.summary_["n_virtual"]) == (9, 1500)
    assert fitted.score(case.data) > Mixture(3).fit(case.data).score(case.data) - 0.05


@pytest.mark.parametrize(("local", "family"), [("diag", "full"), ("full", "spherical")])
def test_the_local_family_may_differ(case, local, family):
    fitted = DistributedMixture(3, Gaussian(family), local_family=Gaussian(local)).fit(
        split(case, 2)
    )
    assert fitted.releases_[0].model.family == Gaussian(local)
    assert adjusted_rand_score(case.labels, fitted.predict(case.data)) == 1


def test_a_scikit_learn_mixture_serves_as_a_local_model_and_passes_the_gate(case):
    own, other = split(case, 2)
    own = pd.DataFrame(np.vstack([own, [[500, 500, 500, 500]]]), columns=list("dcba"))
    theirs = GaussianMixture(4, random_state=0).fit(own)
    fitted = DistributedMixture(3).fit([Site("own", own, model=theirs), other])
    released = fitted.releases_[0].model.components.means
    assert len(released) == 3 and np.abs(released).max() < 20
    distances = np.linalg.norm(released[:, None] - theirs.means_, axis=2).min(axis=1)
    assert ((distances > 1e-3) & (distances < 0.5)).all()


def test_a_site_too_small_to_release_is_left_out_and_named(blobs):
    sites = [Site("large", blobs[0]), Site("tiny", blobs[0][:10])]
    with pytest.warns(DmcWarning, match="'tiny' is left out"):
        fitted = DistributedMixture(2).fit(sites)
    assert [release.site for release in fitted.releases_] == ["large"]
    with pytest.raises(DmcError, match="No site has anything to release"):
        DistributedMixture(2).fit(sites[1:])


def test_sites_draw_their_own_noise(blobs):
    first, second = DistributedMixture(2).fit([blobs[0], blobs[0]]).releases_
    assert not np.isin(first.model.components.means, second.model.components.means).any()


def test_predict_reads_records_as_fit_did(blobs, tmp_path):
    frame = pd.DataFrame(blobs[0], columns=["a", "b"])
    frame.iloc[-10:, 0] = frame.iloc[50] = np.nan
    coded = frame.fillna(-999)
    coded.to_csv(tmp_path / "coded.csv", index=False)
    fitted = DistributedMixture(2, reading=Reading(missing=-999)).fit([coded])
    for records in coded, coded.to_numpy(), tmp_path / "coded.csv":
        np.testing.assert_allclose(
            fitted.score_samples(records), fitted.model_.score_samples(frame)
        )


def test_mistakes_are_named(blobs):
    frame = pd.DataFrame(blobs[0], columns=["a", "b"])
    with pytest.raises(DmcError, match="do not match"):
        DistributedMixture(2).fit([frame, frame.set_axis(["c", "d"], axis=1)])
    with pytest.raises(DmcError, match="Two sites are named"):
        DistributedMixture(2).fit([Site("a", frame), Site("A", frame)])
    with pytest.raises(DmcError, match="one entry per site"):
        DistributedMixture(2).fit(frame)
    with pytest.raises(DmcError, match=r"Site\(name, data\)"):
        DistributedMixture(2).fit({"north": frame})
    with pytest.raises(DmcError, match="must be a Reading"):
        DistributedMixture(2, reading={"ignore": "a"}).fit([frame])
    with pytest.raises(DmcError, match="lable"):
        DistributedMixture(2, reading=Reading(ignore="lable")).fit([frame, frame])
    with pytest.raises(DmcError, match="cannot name a site"):
        Site("../elsewhere")


def separated_sites(k, rng, d=5, per_cluster=150):
    """Sites that each hold at most a third of k separated clusters."""
    centres = np.empty((0, d))
    while len(centres) < k:
        centre = rng.uniform(-15, 15, d)
        if (np.linalg.norm(centres - centre, axis=1) > 9).all():
            centres = np.vstack([centres, centre])
    held = max(1, k // 3)
    holdings = [np.arange(first, first + held) % k for first in range(0, k, max(1, held // 2))]
    labels = [holding.repeat(per_cluster) for holding in holdings]
    return [centres[own] + rng.normal(size=(len(own), d)) for own in labels]


@pytest.mark.parametrize("n_virtual", ["auto", 3000, 0])
def test_k_is_chosen_whatever_the_virtual_sample(n_virtual):
    fitted = DistributedMixture("auto", n_virtual=n_virtual, n_init=2)
    fitted.fit(separated_sites(4, np.random.default_rng(0)))
    assert fitted.n_components_ == 4
    assert min(fitted.summary_["criterion"], key=lambda point: point["value"])["k"] == 4


@pytest.mark.slow
def test_k_is_chosen_from_2_to_20():
    found = {
        k: DistributedMixture("auto")
        .fit(separated_sites(k, np.random.default_rng(k)))
        .n_components_
        for k in range(2, 21, 2)
    }
    assert sum(k == chosen for k, chosen in found.items()) >= 9, found


@pytest.mark.slow
def test_many_separate_clusters_are_not_taken_for_ever_finer_kinds():
    counts = 12, 13, 14, 15, 17
    sites = (separated_sites(k, np.random.default_rng(1)) for k in counts)
    found = [DistributedMixture("auto").fit(each).n_components_ for each in sites]
    assert (np.array(found) == counts).sum() >= 4, found


@pytest.mark.slow
def test_one_round_on_the_cytometry_matches_pooling(data):
    files = sorted((data / "hipc_cytometry").glob("*.csv"))
    pooled = pd.concat(map(pd.read_csv, files))
    truth = pooled.pop("label")
    fitted = DistributedMixture(10, reading=Reading(ignore="label")).fit(files)
    assert (
        fitted.score(pooled) > GaussianMixture(10, random_state=0).fit(pooled).score(pooled) - 0.02
    )
    assert normalized_mutual_info_score(truth, fitted.predict(pooled)) >= 0.68


def test_penguins_by_island(data):
    frame = pd.read_csv(data / "penguins" / "penguins.csv").dropna(subset="body_mass_g")
    sites = [Site(name, part.iloc[:, :4]) for name, part in frame.groupby("site")]
    fits = (DistributedMixture(3, random_state=seed).fit(sites) for seed in range(10))
    agreement = [adjusted_rand_score(frame["label"], fit.predict(frame)) for fit in fits]
    assert np.mean(agreement) >= 0.94 and min(agreement) >= 0.9


@pytest.mark.parametrize("weight", [None, 50])
def test_cluster_sizes_count_records_whatever_the_sites_weigh(weight):
    rng, sizes = np.random.default_rng(0), []
    for _ in range(8):
        sites = [
            Site("large", rng.normal(size=(3000, 2)), weight=weight),
            Site("small", rng.normal(20, size=(1000, 2)), weight=weight and 2 * weight),
        ]
        clusters = DistributedMixture(2, rounds=2).fit(sites).summary_["clusters"]
        sizes.append(sorted(cluster["records"] for cluster in clusters))
    assert np.mean(sizes, axis=0) == pytest.approx([1000, 3000], 0.01)
