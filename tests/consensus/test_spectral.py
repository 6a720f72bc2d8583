import numpy as np
import pytest

from dmc_dask.consensus import spectral
from tests.consensus.samples import noisy


@pytest.mark.parametrize("dense_clusters", [1000, 0])
def test_hbgf_embeds_objects_by_their_singular_vectors(posed, monkeypatch, dense_clusters):
    monkeypatch.setattr(spectral, "_DENSE_CLUSTERS", dense_clusters)
    problem, members = posed(noisy(400, [0.25] * 4, width=12)[0])
    graph = problem.incidence().toarray()[members]
    expected = np.linalg.svd(graph / np.sqrt(graph.sum(axis=0)), full_matrices=False)[0][:, :4]
    found = graph @ spectral._cluster_vectors(problem, 4, np.random.default_rng(0)) / np.sqrt(12)
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=1e-4)
