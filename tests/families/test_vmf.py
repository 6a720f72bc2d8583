"""von Mises-Fisher mixtures against mpmath, SciPy and scikit-learn."""

import json
import tracemalloc

import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array, load_npz
from scipy.stats import ks_2samp, vonmises_fisher
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from sklearn.preprocessing import normalize

from dmc_dask import DistributedMixture, DmcError, Mixture, Privacy, VonMisesFisher, load
from dmc_dask.families.vmf import annealing, bessel, products, rows
from dmc_dask.families.vmf.sampling import draw
from dmc_dask.records.convert import as_block
from tests.makers import make_case, split

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FAMILY = VonMisesFisher()


def reference(d, kappa):
    """log C and A, by integrating over the angle; mpmath's series stalls at high orders."""
    with mpmath.workdps(30):
        kappa, m = mpmath.mpf(kappa), d - 2
        mode = mpmath.acos(2 * kappa / (m + mpmath.sqrt(m**2 + 4 * kappa**2)))
        steps = (mode + i / mpmath.sqrt(kappa + d) for i in (-30, -8, -3, 0, 3, 8, 30))
        marks = sorted({0, mpmath.pi, *(min(max(step, 0), mpmath.pi) for step in steps)})

        def log_height(angle):
            return kappa * mpmath.cos(angle) + (m and m * mpmath.log(abs(mpmath.sin(angle))))

        def height(angle):
            return mpmath.exp(log_height(angle) - log_height(mode))

        mass = mpmath.quad(height, marks)
        length = mpmath.quad(lambda angle: mpmath.cos(angle) * height(angle), marks) / mass
        half = mpmath.mpf(d - 1) / 2
        log_area = mpmath.log(2 * mpmath.pi**half / mpmath.gamma(half))
        return float(-log_area - log_height(mode) - mpmath.log(mass)), float(length)


def assert_matches(d, kappa, log_normaliser, length):
    assert bessel.log_normaliser(d, [kappa])[0] == pytest.approx(log_normaliser, 1e-13, 1e-12)
    assert bessel.mean_length(d, [kappa])[0] == pytest.approx(length, rel=1e-13)
    assert bessel.concentration(d, [length])[0] == pytest.approx(kappa, rel=1e-13 / (1 - length))


@pytest.mark.parametrize("d", [2, 3, 4, 11, 61, 62, 63, 768, 5000, 100_000])
def test_the_normaliser_matches_bessel_functions(d):
    for kappa in (1e-8, 0.01, 1, 2.5, 10, 30, 500, 3000):
        with mpmath.workdps(30):
            order = mpmath.mpf(d) / 2 - 1
            low, high = (mpmath.besseli(order + i, kappa) for i in (0, 1))
            exact = mpmath.log(mpmath.mpf(kappa) ** order / (2 * mpmath.pi) ** (order + 1) / low)
            assert_matches(d, kappa, float(exact), float(high / low))


@pytest.mark.slow
@pytest.mark.parametrize("d", [2, 3, 62, 768, 5000, 100_000])
def test_the_normaliser_matches_quadrature_at_high_concentrations(d):
    for kappa in (1e4, 1e5, 1e6, 1e8):
        assert_matches(d, kappa, *reference(d, kappa))


def test_no_concentration_is_the_uniform_density():
    assert bessel.log_normaliser(3, [0])[0] == pytest.approx(-np.log(4 * np.pi))
    assert bessel.concentration(3, [0])[0] == 0


@pytest.mark.parametrize("form", [np.asarray, csr_array])
@pytest.mark.parametrize(
    ("n", "d", "k"), [(1, 2, 1), (53, 3, 9), (100, 37, 5), (7, 64, 16), (60, 90, 27)]
)
def test_the_products_match_numpy(form, n, d, k):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.6)
    vectors, (scales, offsets) = rng.normal(size=(k, d)), rng.normal(size=(2, k))
    shares, block = rng.random((k, n)) * (rng.random((k, n)) < 0.3), as_block(form(X), FAMILY)
    expected = (X @ vectors.T * scales + offsets).T
    np.testing.assert_allclose(products.project(block, vectors, scales, offsets), expected)
    np.testing.assert_allclose(products.weighted_sums(block, shares), shares @ X, atol=1e-12)
    groups = rng.integers(k, size=n)
    sums = rows.group_sums(block.reweighted(shares[0]), groups, k)
    np.testing.assert_allclose(sums, np.eye(k)[groups].T * shares[0] @ X, atol=1e-12)
    by_term = np.asfortranarray(vectors)
    np.testing.assert_allclose(rows.row_lengths(by_term), np.linalg.norm(vectors, axis=1))
    np.testing.assert_allclose(rows.scale_rows(by_term, scales), vectors * scales[:, None])


def test_untidy_sparse_rows_are_tidied_in_a_copy():
    rng = np.random.default_rng(0)
    for _ in range(300):
        bounds = np.append(0, rng.integers(3, size=4).cumsum())
        cells, terms = rng.integers(6, size=(2, bounds[-1]))
        given = csr_array((cells.astype(float), terms.copy(), bounds), shape=(4, 6))
        matrix, expected = as_block(given, FAMILY).matrix, csr_array(given.toarray())
        for name in "data", "indices", "indptr":
            np.testing.assert_array_equal(getattr(matrix, name), getattr(expected, name))
        np.testing.assert_array_equal(given.indices, terms)


@pytest.mark.parametrize("index", [slice(3, 11), slice(15, 99), slice(4, 4), slice(1, 12, 3)])
def test_slices_of_sparse_rows_match_numpy(index):
    X = np.random.default_rng(0).poisson(0.3, (20, 6))
    matrix = as_block(csr_array(X), FAMILY)[index].matrix
    matrix.check_format()
    np.testing.assert_array_equal(matrix.toarray(), X[index])


@pytest.mark.parametrize(("d", "kappa"), [(2, 3), (3, 0.5), (10, 1e5), (50, 40)])
def test_fitting_scoring_and_sampling_match_scipy(d, kappa):
    rng = np.random.default_rng(0)
    X = vonmises_fisher(np.ones(d) / np.sqrt(d), kappa).rvs(3000, rng)
    fitted = Mixture(1, FAMILY).fit(X * rng.uniform(0.1, 9, (3000, 1)))
    peer = vonmises_fisher(*vonmises_fisher.fit(X))
    np.testing.assert_allclose(fitted.score_samples(X), peer.logpdf(X), atol=1e-6)
    ours, theirs = fitted.sample(5000)[0], peer.rvs(5000, rng)
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), 1)
    for axis in (peer.mu, np.eye(d)[0]):
        assert ks_2samp(ours @ axis, theirs @ axis).pvalue > 1e-3


@pytest.mark.parametrize(("d", "kappas"), [(3, [10, 80, 2000]), (100, [60, 200, 900])])
def test_different_concentrations_are_recovered(d, kappas):
    rng = np.random.default_rng(0)
    X = draw(np.eye(3, d), np.array(kappas, float), rng.integers(3, size=6000), rng)
    federated = DistributedMixture(3, FAMILY, n_init=2).fit(np.split(X, 3))
    for fitted in (Mixture(3, FAMILY).fit(X), federated):
        np.testing.assert_allclose(np.sort(fitted.model_.components.concentrations), kappas, 0.15)
    shared = Mixture(3, VonMisesFisher(concentration="shared")).fit(X)
    assert np.ptp(shared.model_.components.concentrations) == 0


def test_groups_are_joined_as_by_comparing_all_pairs():
    X = normalize(np.random.default_rng(0).normal(size=(120, 6)) + 1)
    nearest = (X @ X[:30].T).argmax(axis=1)
    groups = [X[nearest == j] for j in range(30)]

    def length(members):
        return np.sqrt(max((members.sum(axis=0) ** 2).sum() - len(members), 0))

    while len(groups) > 4:
        pairs = {
            (a, b): np.vstack([groups[a], groups[b]]) for b in range(len(groups)) for a in range(b)
        }
        a, b = min(
            pairs, key=lambda p: length(groups[p[0]]) + length(groups[p[1]]) - length(pairs[p])
        )
        groups[a] = pairs[a, b]
        del groups[b]
    found = annealing._join(as_block(X, FAMILY), X[:30], 4)
    expected = [members.sum(axis=0) for members in groups]
    np.testing.assert_allclose(np.sort(found, axis=0), np.sort(expected, axis=0))


@pytest.mark.parametrize("shared", [0, 1])
def test_a_few_documents_with_rare_terms_are_sorted(shared):
    topics = np.arange(9) % 3
    X = np.hstack([np.eye(3)[topics].repeat(10, axis=1), np.eye(9), np.full((9, 1), shared)])
    assert adjusted_rand_score(topics, Mixture(3, FAMILY).fit_predict(csr_array(X))) == 1


def test_small_clusters_are_found_in_many_dimensions():
    rng = np.random.default_rng(0)
    labels = np.arange(6).repeat([1000, 300, 100, 50, 30, 30])
    X = draw(np.eye(6, 200), np.full(6, 200.0), labels, rng)
    assert adjusted_rand_score(labels, Mixture(6, FAMILY).fit_predict(X)) > 0.99


@pytest.mark.parametrize("form", [np.array, csr_array])
def test_an_empty_row_has_no_label(form):
    X = form(np.array([[1.0, 0, 2], [0, 0, 0], [0, 3, 0]]))
    before = X.copy()
    fitted = Mixture(2, FAMILY).fit(X)
    first, empty, last = fitted.predict(X)
    assert (empty, {first, last}) == (-1, {0, 1})
    np.testing.assert_allclose(fitted.predict_proba(X)[1], fitted.model_.weights)
    assert not (before != X).sum()


def test_dense_and_sparse_counts_give_one_model():
    case = make_case("vmf-tfidf")
    scores = (Mixture(3, case.family).fit(X).score(X) for X in (case.data, case.data.toarray()))
    assert next(scores) == pytest.approx(next(scores))


def test_an_empty_cell_of_text_is_a_term_that_does_not_occur():
    counts = make_case("vmf-text").data.toarray()
    gaps = np.where(counts, counts, np.nan)
    whole, found = (Mixture(3, FAMILY).fit(X).score_samples(X) for X in (counts, gaps))
    np.testing.assert_allclose(found, whole)


def test_tfidf_is_that_of_scikit_learn():
    case = make_case("vmf-tfidf")
    weighted = TfidfTransformer().fit_transform(case.data)
    np.testing.assert_allclose(
        Mixture(3, case.family).fit(case.data).score_samples(case.data[:9]),
        Mixture(3, FAMILY).fit(weighted).score_samples(weighted[:9]),
    )


def test_term_weights_are_learned_across_sites():
    case = make_case("vmf-tfidf", n=1500)
    sites = [case.data[case.labels == label] for label in range(3)]
    idf = DistributedMixture(3, case.family, n_init=1).fit(sites).model_.components.idf
    errors = idf - TfidfTransformer().fit(case.data).idf_
    assert 0.01 < np.sqrt(np.mean(errors**2)) < 0.25


def test_a_large_vocabulary_is_never_densified():
    rng, n, d = np.random.default_rng(0), 4000, 100_000
    labels = rng.integers(2, size=n)
    topical, others = rng.integers(100, size=(n, 15)), rng.integers(d, size=(n, 15))
    terms = np.c_[topical + 100 * labels[:, None], others].ravel()
    X = csr_array((np.ones(len(terms)), (np.arange(n).repeat(30), terms)), shape=(n, d))
    tracemalloc.start()
    fitted = DistributedMixture(2, FAMILY, n_init=1).fit([X[:2000], X[2000:]])
    found, peak = fitted.predict(X), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert adjusted_rand_score(labels, found) == 1
    assert peak < 400e6  # one site's dense rows would take 1.6e9


def test_the_gates_noise_is_not_taken_for_topics():
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(800, 0.1), 4)
    X = csr_array([rng.multinomial(16, topics[i % 4]) for i in range(900)])
    fitted = DistributedMixture("auto", VonMisesFisher(tfidf=True))
    assert fitted.fit([X[i::3] for i in range(3)]).model_.n_components == 4


def test_traits_are_a_topics_own_terms():
    case = make_case("vmf-text")
    fitted = DistributedMixture(3, FAMILY, n_init=1).fit(split(case, 2)).model_
    traits = FAMILY.profile(fitted.components, fitted.weights, fitted.schema)
    topics = sorted(sorted({int(trait.name[1:]) // 40 for trait in own}) for own in traits)
    assert topics == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("X", "cause"),
    [([[1, np.nan], [1, 2]], "missing"), ([[1], [2]], "two columns"), ([[0, 0]] * 2, "No record")],
)
def test_records_without_a_direction_are_refused(X, cause):
    with pytest.raises(DmcError, match=cause):
        Mixture(1, FAMILY).fit(np.array(X))


@pytest.mark.parametrize(
    ("name", "factor"), [("directions", 2), ("concentrations", -1), ("smoothing", 0)]
)
def test_an_invalid_file_is_refused(name, factor, tmp_path):
    Mixture(1, VonMisesFisher(tfidf=True)).fit(np.eye(3)).save(tmp_path / "good.json")
    file = json.loads((tmp_path / "good.json").read_text())
    file["components"][name] = (np.array(file["components"][name]) * factor).tolist()
    (tmp_path / "bad.json").write_text(json.dumps(file))
    with pytest.raises(DmcError, match=name[:-1]):
        load(tmp_path / "bad.json")


@pytest.mark.slow
def test_one_round_beats_the_best_site_on_known_mixtures():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        truth = normalize(rng.normal(size=(5, 100))), rng.uniform(40, 120, 5)
        X, fresh = (draw(*truth, rng.integers(5, size=5000), rng) for _ in range(2))
        best_site = max(Mixture(5, FAMILY).fit(site).score(fresh) for site in np.split(X, 5))
        assert DistributedMixture(5, FAMILY).fit(np.split(X, 5)).score(fresh) > best_site


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "k", "privacy"),
    [
        ("classic4", 4, Privacy()),
        ("re0", 13, Privacy()),
        ("yahoo_k1", 20, Privacy(max_auc=1)),
        pytest.param(
            "yahoo_k1",
            20,
            Privacy(),
            marks=pytest.mark.xfail(reason="The gate hides small topics."),
        ),
    ],
)
def test_text_across_sites_comes_near_the_pooled_fit(data, name, k, privacy):
    X, family = csr_array(load_npz(data / name / "counts.npz")), VonMisesFisher(tfidf=True)
    labels, scores = pd.read_csv(data / name / "labels.csv")["label"], []
    for seed in range(3):
        owners = np.random.default_rng(seed).permutation(len(labels)) % 5
        sites = [X[owners == site] for site in range(5)]
        fits = [Mixture(k, family, random_state=seed).fit(X)]
        fits += [
            DistributedMixture(k, family, rounds=r, privacy=privacy, random_state=seed).fit(sites)
            for r in (0, 5)
        ]
        scores.append([normalized_mutual_info_score(labels, fit.predict(X)) for fit in fits])
    pooled, one_round, five_rounds = np.mean(scores, axis=0)
    assert one_round > pooled - 0.05
    assert five_rounds > pooled - 0.03
    assert name != "yahoo_k1" or pooled >= 0.60
