"""Covariances with as much freedom as the records support.

Each component's variances and correlations are drawn towards those that all components share, and
those towards equal variances and no correlation. How far is estimated from the same statistics, by
comparing the differences with what sampling alone would give (James and Stein). So there is one
M-step for every structure from spherical to full, and no fit of each.
"""

from __future__ import annotations

import numpy as np

from dmc_dask.families.gaussian.parameters import diagonal, floored, squares

STRUCTURES = ("auto", "tied", "tied-diag")  # each with fewer parameters than the last
# The columns of `freedom`: the share that is kept of a component's own variances and correlations,
# and of the differences between the shared variances and of the shared correlations.
OWN_VARIANCES, OWN_CORRELATIONS, VARIANCES, CORRELATIONS = range(4)


def shrunk(
    covariances: np.ndarray, counts: np.ndarray, floor: np.ndarray, structure: str
) -> tuple[np.ndarray, np.ndarray]:
    """From the components' sample covariances, or variances: their estimates, and `freedom`."""
    (k, d), n_records = covariances.shape[:2], counts.sum()
    freedom, shares = np.zeros((k, 4)), counts / n_records
    if not d:
        return covariances, freedom
    correlated = covariances.ndim == 3
    # Real clusters are not Gaussian, so they differ by more than sampling explains, and free
    # covariances bend them. The shared one is worth at least a record for each of its parameters.
    caution = d * (d + 1) / 2 if correlated else d
    own = np.maximum(diagonal(covariances), floor)
    typical, pooled = shares @ np.log(own), np.log(shares @ own)
    # One record's worth of the typical variance keeps a few equal values from looking certain.
    logs = np.log((own * counts[:, None] + np.exp(typical)) / (counts[:, None] + 1))
    if structure == "auto":
        # A log variance from n records has a sampling variance of 2 / n.
        prior = _prior_size(logs - shares @ logs, counts, 2.0, d) + caution
        freedom[:, OWN_VARIANCES] = counts / (counts + prior)
    # Where variances differ much, their mean is that of the few broadest components.
    shared = pooled + shares @ freedom[:, OWN_VARIANCES] * (typical - pooled)
    freedom[:, VARIANCES] = kept = _kept(shared - shared.mean(), 2 / n_records, d - 1)
    shared = shared.mean() + kept * (shared - shared.mean())
    variances = np.maximum(np.exp(shared + freedom[:, [OWN_VARIANCES]] * (logs - shared)), floor)
    if not correlated:
        return variances, freedom

    apart, n_pairs = 1 - np.eye(d), d * (d - 1) // 2
    correlations = (covariances / squares(np.sqrt(own), True)).clip(-1, 1) * apart
    common = np.tensordot(shares, correlations, 1)
    # A correlation r from n records has a sampling variance of (1 - r^2)^2 / n.
    errors = np.maximum(1 - common**2, 1e-6)
    if structure == "auto" and n_pairs:
        differences = (correlations - common) / errors / np.sqrt(2)
        prior = _prior_size(differences, counts, 1.0, n_pairs) + caution
        # Correlations near 1, as along a thin curve, are known better than others.
        weak = 1 - (correlations**2).sum(axis=(1, 2)) / (2 * n_pairs)
        sizes = counts / np.minimum(weak + 3 / counts, 1)
        freedom[:, OWN_CORRELATIONS] = sizes / (sizes + prior)
    if structure != "tied-diag" and n_pairs:
        error = (errors**2 * apart).sum() / 2 / n_pairs
        freedom[:, CORRELATIONS] = _kept(common / np.sqrt(2), error / n_records, n_pairs)
    kept_own = freedom[:, OWN_CORRELATIONS, None, None]
    correlations = kept_own * correlations + (1 - kept_own) * freedom[0, CORRELATIONS] * common
    return floored(
        _valid(correlations + 1 - apart) * squares(np.sqrt(variances), True), floor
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


def _kept(differences: np.ndarray, error: float, size: int) -> float:
    """The share of `size` differences from zero that their variance, `error`, leaves."""
    return max(1 - size * error / max(float((differences**2).sum()), 1e-300), 0.0) if size else 0.0


def _prior_size(differences: np.ndarray, counts: np.ndarray, error: float, size: int) -> float:
    """How many records the shared value is worth, given how the components differ from it.

    Each has `size` differences, whose variance is error / count if nothing but sampling is at work.
    """
    squared = counts @ (differences**2).reshape(len(counts), -1).sum(axis=1)
    excess = squared / size - (len(counts) - 1) * error
    spread = excess / max(counts.sum() - counts @ counts / counts.sum(), 1e-300)
    return float(error / spread) if excess > 0 and len(counts) > 1 else np.inf
