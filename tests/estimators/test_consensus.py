import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from dmc_dask import Consensus, DmcError
from dmc_dask.consensus.settings import METHODS
from dmc_dask.errors import DmcWarning
from tests.consensus.samples import EVEN, UNEVEN, noisy, ragged, reference_anmi, reference_nmi

every_method = pytest.mark.parametrize("method", METHODS)


def combine(labelings, k, method="auto", **given):
    """Each inner list is one labeling."""
    rows = list(zip(*labelings, strict=True))
    return Consensus(k, method=method).fit(rows, **given).labels_.tolist()


@every_method
def test_the_usual_small_example(method):
    labelings = [
        [1, 1, 1, 2, 2, 3, 3],
        [2, 2, 2, 3, 3, 1, 1],
        [1, 1, 2, 2, 3, 3, 3],
        [1, 2, -1, 1, 2, -1, -1],
    ]
    assert combine(labelings, 3, method) == [0, 0, 0, 1, 1, 2, 2]


@every_method
def test_balance_is_not_forced_on_a_clear_answer(method):
    clear = [0] * 8 + [1] * 2
    assert combine([clear] * 3, 2, method) == clear
    gappy = [[-1 if i % 3 == q else label for i, label in enumerate(clear)] for q in range(3)]
    assert combine(gappy, 2, method) == clear


@every_method
@pytest.mark.parametrize("missing", [np.nan, None, -1, "", pd.NA])
def test_an_object_that_nobody_labelled(method, missing):
    with pytest.warns(DmcWarning, match="1 of 5 objects"):
        fitted = Consensus(2, method=method).fit([[label] * 3 for label in (0, 0, 1, 1, missing)])
    assert fitted.labels_.tolist() == [0, 0, 1, 1, -1]
    assert fitted.confidence_.tolist() == [1, 1, 1, 1, 0]
    assert fitted.n_unlabelled_ == 1


@pytest.mark.parametrize(
    "spell",
    [
        lambda codes: np.where(codes < 0, np.nan, codes),
        lambda codes: np.where(codes < 0, np.nan, codes / 3),
        lambda codes: np.where(codes < 0, -1, 10**12 - codes),
        lambda codes: np.array([*"gfedcba", ""])[codes],
        lambda codes: np.asfortranarray(codes, np.int8),
        lambda codes: np.ma.masked_array(codes + 1, codes < 0),
        lambda codes: pd.DataFrame(codes).astype("Int64").mask(codes < 0),
        lambda codes: pd.DataFrame(np.array([*"abcdefg", None])[codes]).astype("category"),
    ],
)
def test_labels_of_any_type_give_one_answer(spell):
    codes = ragged(200)
    expected = Consensus(4).fit(codes).labels_
    np.testing.assert_array_equal(Consensus(4).fit(spell(codes)).labels_, expected)


def test_text_labels():
    assert combine([list("aabb"), list("xxyy")], 2) == [0, 0, 1, 1]


@every_method
def test_too_many_clusters_never_split_identical_objects(method):
    with pytest.warns(DmcWarning, match="only 2 of the 12"):
        assert combine([[0, 0, 1, 1], [5, 5, 7, 7]], 12, method) == [0, 0, 1, 1]


@every_method
def test_scores_are_scikit_learns(method, capfd):
    labelings, weights = ragged(150), np.array([1, 2, 1, 0.5, 1, 3])
    fitted = Consensus(4, method=method).fit(labelings, weights=weights)
    assert fitted.anmi_ == pytest.approx(reference_anmi(labelings, fitted.labels_, weights))
    assert fitted.anmi_ == fitted.candidates_[fitted.method_]
    expected = [reference_nmi(column, fitted.labels_) for column in labelings.T]
    np.testing.assert_allclose(fitted.agreement_, expected)
    assert fitted.summary_["sizes"] == np.bincount(fitted.labels_).tolist()
    assert json.loads(json.dumps(fitted.summary_, allow_nan=False)) == fitted.summary_
    assert capfd.readouterr() == ("", "")


def test_confidence_is_the_share_of_companions_with_the_same_label():
    labelings = ragged(100)
    fitted = Consensus(3).fit(labelings)
    labels = fitted.labels_
    expected = [
        np.mean([np.mean(labels[c == c[i]] == labels[i]) for c in labelings.T if c[i] >= 0])
        for i in range(100)
    ]
    np.testing.assert_allclose(fitted.confidence_, expected, rtol=1e-6)


def test_supra_keeps_the_best_of_the_three():
    labelings = ragged(150)
    alone = {m: Consensus(4, method=m).fit(labelings).anmi_ for m in ("cspa", "hgpa", "mcla")}
    supra = Consensus(4, method="supra").fit(labelings)
    assert supra.candidates_ == alone
    assert supra.anmi_ == max(alone.values())


def test_refinement_raises_agreement():
    fitted = Consensus(4, method="lwea", refine=True).fit(ragged(400))
    assert fitted.anmi_ == fitted.candidates_["lwea+refine"] > fitted.candidates_["lwea"]


@pytest.mark.parametrize("method", ["auto", "cspa", "hgpa", "hbgf", "lwea", "mcla"])
def test_weights_settle_a_tie(method):
    tie = [[0, 0, 1, 1], [0, 1, 0, 1]]
    assert combine(tie, 2, method, weights=[3, 1]) == tie[0]
    assert combine(tie, 2, method, weights={1: 3}) == tie[1]


def test_empty_and_weightless_labelings_play_no_part():
    labelings = ragged(200)
    padded = np.column_stack([np.full(200, -1), labelings, np.arange(200) % 9])
    fitted = Consensus(4).fit(padded, weights=[1] * 7 + [0])
    np.testing.assert_array_equal(fitted.labels_, Consensus(4).fit(labelings).labels_)
    assert np.isnan(fitted.agreement_).tolist() == [True] + [False] * 6 + [True]


@pytest.mark.parametrize("shares", [EVEN, UNEVEN])
@pytest.mark.parametrize("blocks", [False, True])
def test_noise_is_voted_out(shares, blocks):
    labelings, truth = noisy(3000, shares)
    if blocks:
        for q in range(20):
            labelings[(150 * q + np.arange(900)) % 3000, q] = -1
    assert reference_nmi(Consensus(10).fit(labelings).labels_, truth) >= 0.99


def test_the_search_runs_only_where_cheap_candidates_differ():
    labelings, truth = noisy(3000)
    clear = Consensus(10).fit(labelings)
    assert set(clear.candidates_) == {"hbgf", "hbgf+refine", "hbgf+refine+vote", "small-lwea"}
    assert reference_nmi(clear.labels_, truth) > 0.999
    assert "greedy" in Consensus(12).fit(labelings).candidates_


def test_the_search_is_skipped_for_labelings_that_subdivide_the_groups():
    X, truth = make_blobs(600, centers=12 * np.eye(4), random_state=0)
    columns = [KMeans(k, n_init=1, random_state=k).fit_predict(X) for k in range(6, 12)]
    fitted = Consensus(4).fit(np.column_stack(columns))
    assert set(fitted.candidates_) == {"lwea", "lwea+refine"}
    assert reference_nmi(fitted.labels_, truth) == pytest.approx(1)


@every_method
def test_one_cluster(method):
    assert not Consensus(1, method=method, refine=True).fit(ragged(50)).labels_.any()


def test_a_cluster_too_small_for_the_cheap_linkage_is_found():
    labelings, truth = noisy(15_000, [0.6, 0.3, 0.098, 0.002], noise=0.15)
    labels = Consensus(4).fit(labelings).labels_
    assert reference_nmi(labels, truth) > 0.99
    assert np.bincount(labels).min() == pytest.approx((truth == 3).sum(), abs=2)


def test_hbgf_finds_many_clusters():
    labelings, truth = noisy(2400, [1 / 120] * 120, width=10, noise=0.25)
    assert reference_nmi(Consensus(120, method="hbgf").fit(labelings).labels_, truth) > 0.995


def test_hundreds_of_clusters_are_found_through_noise_and_gaps():
    labelings, truth = noisy(12_000, [1 / 600] * 600, width=10, noise=0.2)
    labelings[:, 5:][np.random.default_rng(0).random((12_000, 5)) < 0.3] = -1
    fitted = Consensus(600).fit(labelings)
    assert adjusted_rand_score(truth, fitted.labels_) > 0.99
    assert fitted.anmi_ == pytest.approx(reference_anmi(labelings, fitted.labels_))
    for i in range(0, 12_000, 500):
        companions = (labelings == labelings[i])[:, labelings[i] >= 0]
        kept = companions[fitted.labels_ == fitted.labels_[i]].sum(axis=0) / companions.sum(axis=0)
        assert fitted.confidence_[i] == pytest.approx(kept.mean())


def test_owners_who_share_few_objects():
    labelings, truth = noisy(3000)
    labelings[:1350, :10] = labelings[1650:, 10:] = -1
    assert reference_nmi(Consensus(10).fit(labelings).labels_, truth) >= 0.99


def test_a_cluster_too_rare_for_the_sample_survives():
    truth = np.arange(400_000) % 3
    truth[[1234, 345_678]] = 3
    np.testing.assert_array_equal(Consensus(4).fit(np.column_stack([truth] * 3)).labels_, truth)


@pytest.mark.parametrize("shares", [[0.25] * 4, UNEVEN])
def test_k_is_found_through_noise(shares):
    assert Consensus("auto").fit(noisy(2000, shares)[0]).n_clusters_ == len(shares)


def test_k_is_found_beneath_finer_labelings():
    X, truth = make_blobs(600, centers=12 * np.eye(4), random_state=0)
    columns = [KMeans(k, n_init=1, random_state=k).fit_predict(X) for k in range(6, 18)]
    fitted = Consensus("auto").fit(np.column_stack(columns))
    assert reference_nmi(fitted.labels_, truth) == pytest.approx(1)


def test_is_a_scikit_learn_estimator():
    labelings, original = ragged(50), Consensus(3, method="hbgf", random_state=5)
    before = labelings.copy()
    np.testing.assert_array_equal(
        clone(original).fit_predict(labelings), original.fit(labelings).labels_
    )
    np.testing.assert_array_equal(labelings, before)


@pytest.mark.parametrize(
    ("estimator", "labelings", "weights", "message"),
    [
        (Consensus(2, method="best"), [[0], [1]], None, "no method 'best'"),
        (Consensus(0), [[0], [1]], None, "n_clusters|number of clusters"),
        (Consensus(2), [0, 1], None, "row for each object"),
        (Consensus(2), [np.arange(600) % 2] * 3, None, "np.column_stack"),
        (Consensus(2), np.empty((0, 3)), None, "no labels"),
        (Consensus(2), [[-1], [-1]], None, "No object has a label"),
        (Consensus(2), [[0], [1]], [1, 2], "one finite weight"),
        (Consensus(2), [[0], [1]], [-1], "one finite weight"),
        (Consensus(2), [[0], [1]], {"a": 2}, "no labeling 'a'"),
        (Consensus(2), np.arange(20_000)[:, None], None, "different labels"),
    ],
)
def test_mistakes_are_named(estimator, labelings, weights, message):
    with pytest.raises(DmcError, match=message):
        estimator.fit(labelings, weights=weights)


@pytest.mark.slow
def test_large_clear_cases_are_exact_in_a_gigabyte_with_no_path_and_no_stray_file(tmp_path):
    script = """
import numpy as np, pathlib, re
from dmc_dask import Consensus
for n, k, copies, method in [
    (2_000_000, 5, 3, "auto"), (40_000, 4, 100, "cspa"), (240_000, 16, 7, "hgpa")
]:
    truth = np.arange(n) % k
    fitted = Consensus(k, method=method).fit(np.column_stack([truth] * copies))
    assert (fitted.labels_ == truth).all()
Consensus(3, method="supra").fit(np.random.default_rng(0).integers(3, size=(200, 5)))
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    tmp_path.chmod(0o555)
    environment = os.environ | {"PATH": ""}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stderr == ""
    assert int(done.stdout) < 1_000_000
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_the_objects_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    truth, order = rng.integers(4, size=(400, 1)), rng.permutation(400)
    noisy = np.where(rng.random((400, 6)) < 0.6, rng.integers(4, size=(400, 6)), truth)
    for method in ("auto", "cspa", "hgpa", "mcla"):
        first = Consensus(4, method=method).fit(noisy).labels_
        again = Consensus(4, method=method).fit(noisy[order].astype(str)).labels_
        assert len(set(zip(first[order], again, strict=True))) == len(set(first)) == len(set(again))
