"""Which sites differ from the rest, judged from their releases."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dmc_dask.io.runs import Run

_FACTOR, _LEAST = 2, 0.25  # a site stands out at twice the usual divergence plus this many nats
_NOTICEABLE = 100  # records; a smaller cluster may be one that other sites were too small to find


class Disagreement(NamedTuple):
    """kl: from the site's model to the global one. mix: the part due to its cluster shares."""

    site: str
    kl: float
    mix: float
    stands_out: bool


def disagreements(run: Run) -> list[Disagreement]:
    """Those that stand out come first, and otherwise the largest divergence."""
    names = [release.site for release in run.releases]
    sites = [run.summary["sites"][name] for name in names]
    kl, errors, records, components, shares = (
        np.array([site[key] for site in sites], float)
        for key in ("kl", "kl_standard_error", "records", "components", "cluster_shares")
    )
    kl = np.maximum(kl, 0)
    mix = (shares * np.log(np.maximum(shares, 1e-12) / run.model.weights)).sum(axis=1)

    # A small site's estimate is noisier. It is allowed what the others' divergences would be at
    # its size, up to what estimation and the gate can explain: a nat per parameter and record.
    records = np.maximum(records, 1)
    noise = components / records
    explained = np.array([release.model.n_parameters for release in run.releases]) / records
    allowance = np.minimum(_median_of_others(kl / noise) * noise, explained)
    usual = np.maximum(_median_of_others(kl), allowance)
    stands_out = kl > _FACTOR * usual + _LEAST + 3 * errors
    found = map(Disagreement, names, kl.tolist(), np.clip(mix, 0, kl).tolist(), stands_out.tolist())
    return sorted(found, key=lambda each: (not each.stands_out, -each.kl, each.site))


def own_clusters(run: Run) -> dict[str, list[int]]:
    """By site, the clusters that are mostly its records, and far more than its size explains."""
    sites = run.summary["sites"]
    records = np.array([site["records"] for site in sites.values()])
    counts = records[:, None] * np.array([site["cluster_shares"] for site in sites.values()])
    parts = counts / np.maximum(counts.sum(axis=0), 1e-9)
    owned = parts > np.maximum(2 / 3, 0.5 + records[:, None] / records.sum())
    owned &= counts >= _NOTICEABLE
    return {
        n: np.flatnonzero(row).tolist() for n, row in zip(sites, owned, strict=True) if row.any()
    }


def _median_of_others(values: np.ndarray) -> np.ndarray:
    n = len(values)
    if n == 1:
        return values
    ordered, ranks = np.sort(values), values.argsort().argsort()
    low, high = (ordered[middle + (middle >= ranks)] for middle in ((n - 2) // 2, (n - 1) // 2))
    return (low + high) / 2
