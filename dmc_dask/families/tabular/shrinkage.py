"""Covariances with as much freedom as the records support.

Each component's variances and correlations are drawn towards those that all components share, and
those towards equal variances and no correlation. How far is estimated from the same statistics, by
comparing the differences with what sampling alone would give (James and Stein). So there is one
M-step for every structure from spherical to full, and no fit of each.
"""

from __future__ import annotations

import numpy as np

from dmc_dask.families.gaussian.parameters import diagonal, floored, squares
from dmc_dask.kernels.jit import kernel, plain

STRUCTURES = ("auto", "tied", "tied-diag")  # each with fewer parameters than the last
# The columns of `freedom`: the share that is kept of a component's own variances and correlations,
# and of the differences between the shared variances and of the shared correlations.
OWN_VARIANCES, OWN_CORRELATIONS, VARIANCES, CORRELATIONS = range(4)


def shrunk(
    covariances: np.ndarray, counts: np.ndarray, floor: np.ndarray, structure: str
) -> tuple[np.ndarray, np.ndarray]:
    """From the components' sample covariances, or variances: their estimates, and `freedom`."""
    (k, d), correlated = covariances.shape[:2], covariances.ndim == 3
    freedom = np.zeros((k, 4))
    if not d:
        return covariances, freedom
    # Real clusters are not Gaussian, so they differ by more than sampling explains, and free
    # covariances bend them. The shared one is worth at least a record for each of its parameters.
    caution = float(d * (d + 1) / 2 if correlated else d) if structure == "auto" else np.inf
    own, counts = plain(np.maximum(diagonal(covariances), floor)), plain(counts)
    variances = np.maximum(_variances(own, counts, caution, freedom), floor)
    if not correlated:
        return variances, freedom
    given = plain(covariances), np.sqrt(own), counts, caution, structure != "tied-diag", freedom
    return floored(
        _valid(_correlations(*given)) * squares(np.sqrt(variances), True), floor
    ), freedom


def n_parameters(freedom: np.ndarray, d: int, correlated: bool, structure: str) -> float:
    """A parameter of which a share is kept counts as that share of one."""
    freedom = freedom * [structure == "auto", structure == "auto", 1, structure != "tied-diag"]
    n_pairs, repeats = correlated * d * (d - 1) / 2, 1 - 1 / len(freedom)
    own = freedom[:, [OWN_VARIANCES, OWN_CORRELATIONS]].sum(axis=0) * repeats
    common = freedom[:, [VARIANCES, CORRELATIONS]].mean(axis=0)
    return float(min(d, 1) + own @ [d, n_pairs] + common @ [max(d - 1, 0), n_pairs])


def _valid(correlations: np.ndarray) -> np.ndarray:
    """Noisy sums can give negative eigenvalues. Then none is known to be less than their size."""
    try:
        np.linalg.cholesky(correlations)
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(correlations)
        return np.asarray((vectors * np.maximum(values, -values[:, :1])[:, None, :]) @ vectors.mT)
    return correlations


# These are kernels since a small site's fit would else spend most of its time on calls to NumPy.


@kernel
def _variances(
    own: np.ndarray, counts: np.ndarray, caution: float, freedom: np.ndarray
) -> np.ndarray:
    """The shrunk variances. It sets their columns of `freedom`."""
    (k, d), n_records = own.shape, counts.sum()
    logs, shared, typical = np.empty((k, d)), np.empty(d), np.empty(d)
    squared = 0.0
    for j in range(d):
        pooled = mean_log = centre = 0.0
        for c in range(k):
            pooled += counts[c] / n_records * own[c, j]
            mean_log += counts[c] / n_records * np.log(own[c, j])
        shared[j], typical[j] = np.log(pooled), mean_log
        for c in range(k):
            # One record's worth of the typical variance keeps a few equal values from looking
            # certain.
            logs[c, j] = np.log((own[c, j] * counts[c] + np.exp(mean_log)) / (counts[c] + 1))
            centre += counts[c] / n_records * logs[c, j]
        for c in range(k):
            squared += counts[c] * (logs[c, j] - centre) ** 2
    # A log variance from n records has a sampling variance of 2 / n.
    prior, free = _prior_size(squared / d, counts, 2.0) + caution, 0.0
    for c in range(k):
        freedom[c, OWN_VARIANCES] = counts[c] / (counts[c] + prior)
        free += counts[c] / n_records * freedom[c, OWN_VARIANCES]
    # Where variances differ much, their mean is that of the few broadest components.
    for j in range(d):
        shared[j] += free * (typical[j] - shared[j])
    level, squared = shared.sum() / d, 0.0
    for j in range(d):
        squared += (shared[j] - level) ** 2
    kept = _kept(squared, (d - 1) * 2 / n_records)
    for c in range(k):
        freedom[c, VARIANCES] = kept
        for j in range(d):
            centre = level + kept * (shared[j] - level)
            logs[c, j] = np.exp(centre + freedom[c, OWN_VARIANCES] * (logs[c, j] - centre))
    return logs


@kernel
def _correlations(
    covariances: np.ndarray,
    deviations: np.ndarray,
    counts: np.ndarray,
    caution: float,
    any_shared: bool,
    freedom: np.ndarray,
) -> np.ndarray:
    """The shrunk correlation matrices. It sets their columns of `freedom`."""
    (k, d), n_records = deviations.shape, counts.sum()
    n_pairs = max(d * (d - 1) // 2, 1)
    found, common, strengths = np.ones((k, d, d)), np.zeros((d, d)), np.zeros(k)
    squared = squared_common = chance = 0.0
    for i in range(d):
        for j in range(i):
            for c in range(k):
                r = covariances[c, i, j] / (deviations[c, i] * deviations[c, j])
                found[c, i, j] = r = min(max(r, -1.0), 1.0)
                common[i, j] += counts[c] / n_records * r
                strengths[c] += r**2 / n_pairs
            # A correlation r from n records has a sampling variance of (1 - r^2)^2 / n.
            error = max(1 - common[i, j] ** 2, 1e-6)
            squared_common += common[i, j] ** 2
            chance += error**2 / n_records
            for c in range(k):
                squared += counts[c] * ((found[c, i, j] - common[i, j]) / error) ** 2
    prior = _prior_size(squared / n_pairs, counts, 1.0) + caution
    kept = _kept(squared_common, chance) if any_shared else 0.0
    for c in range(k):
        # Correlations near 1, as along a thin curve, are known better than others.
        size = counts[c] / min(1 - strengths[c] + 3 / counts[c], 1.0)
        own = size / (size + prior)
        freedom[c, OWN_CORRELATIONS], freedom[c, CORRELATIONS] = own, kept
        for i in range(d):
            for j in range(i):
                r = own * found[c, i, j] + (1 - own) * kept * common[i, j]
                found[c, i, j] = found[c, j, i] = r
    return found


@kernel
def _kept(squared: float, chance: float) -> float:
    """The share of some squared differences from zero that is more than chance would give."""
    return max(1 - chance / max(squared, 1e-300), 0.0) if chance else 0.0


@kernel
def _prior_size(squared: float, counts: np.ndarray, error: float) -> float:
    """How many records the shared value is worth, given how the components differ from it.

    squared: the sum over the components of their count times their mean squared difference. A
    difference's variance is error / count if nothing but sampling is at work.
    """
    excess, n_records = squared - (len(counts) - 1) * error, counts.sum()
    effective = n_records
    for count in counts:
        effective -= count**2 / n_records
    return error * max(effective, 1e-300) / excess if excess > 0 and len(counts) > 1 else np.inf
