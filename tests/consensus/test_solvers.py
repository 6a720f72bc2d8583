"""Each solver against a plain, quadratic reference on the objects themselves."""

from itertools import combinations

import numpy as np
import pytest
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform
from scipy.stats import entropy

from dmc_dask.consensus import spectral
from dmc_dask.consensus.linkage import Tree, co_association, reliability
from dmc_dask.consensus.refine import merge_down, refine
from tests.consensus.samples import noisy, ragged, reference_anmi, reference_nmi


def test_reliability_is_the_published_index(posed):
    problem, members = posed(noisy(200, [0.5, 0.3, 0.2], width=4)[0])
    rows = problem.patterns[members]
    bits = [
        np.mean(
            [entropy(np.bincount(column), base=2) for column in rows[(rows == h).any(axis=1)].T]
        )
        for h in range(12)
    ]
    np.testing.assert_allclose(reliability(problem), np.exp(-np.array(bits) / 0.4))


def test_co_association_averages_over_the_labelings_that_label_both(posed):
    problem, _ = posed(ragged(80), np.array([1, 2, 3, 1, 1, 4.0]))
    a, b, weights = problem.patterns[:, None], problem.patterns, problem.inputs.weights
    both = (a >= 0) & (b >= 0)
    expected = ((a == b) & both) @ weights / (both @ weights)
    found = co_association(problem, np.ones(problem.inputs.n_clusters))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_linkage_of_patterns_is_scipys_of_objects(posed):
    labelings = noisy(150, [0.5, 0.3, 0.2], width=5)[0]
    problem, members = posed(labelings, np.random.default_rng(0).uniform(0.5, 2, 5))
    assert len(problem) < 100
    similarity = co_association(problem, reliability(problem))[np.ix_(members, members)]
    distances = np.where(members == members[:, None], 0, 1 - similarity.astype(float))
    expected = 1 - linkage(squareform(distances, checks=False), "average")[-10:, 2]
    np.testing.assert_allclose(Tree.grow(problem).heights[-10:], expected, atol=1e-6)


@pytest.mark.parametrize("dense_clusters", [1000, 0])
def test_hbgf_embeds_objects_by_their_singular_vectors(posed, monkeypatch, dense_clusters):
    monkeypatch.setattr(spectral, "_DENSE_CLUSTERS", dense_clusters)
    problem, members = posed(noisy(400, [0.25] * 4, width=12)[0])
    graph = problem.incidence().toarray()[members]
    expected = np.linalg.svd(graph / np.sqrt(graph.sum(axis=0)), full_matrices=False)[0][:, :4]
    found = graph @ spectral._cluster_vectors(problem, 4, np.random.default_rng(0)) / np.sqrt(12)
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=1e-4)


def test_refinement_leaves_no_move_that_raises_anmi(posed):
    labelings = ragged(40)
    problem, members = posed(labelings)
    start = np.arange(len(problem)) % 3
    labels = refine(problem, start)
    reached = reference_anmi(labelings, labels[members])
    assert reached > reference_anmi(labelings, start[members]) + 0.2
    assert set(labels) == {0, 1, 2}
    for pattern in range(len(problem)):
        for step in (1, 2):
            moved = labels.copy()
            moved[pattern] = (moved[pattern] + step) % 3
            assert reference_anmi(labelings, moved[members]) < reached + 1e-3


def test_merging_takes_the_pair_that_costs_least(posed):
    labelings, truth = noisy(600, [0.4, 0.3, 0.2, 0.1], width=12, noise=0.2)
    problem, members = posed(labelings)
    labels = np.empty(len(problem), int)
    labels[members] = truth
    labels[::2][labels[::2] == 0] = 4
    options = [np.where(labels == b, a, labels)[members] for a, b in combinations(range(5), 2)]
    best = max(options, key=lambda option: reference_anmi(labelings, option))
    assert reference_nmi(merge_down(problem, labels, 4)[members], best) == pytest.approx(1)
