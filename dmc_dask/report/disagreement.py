"""Which sites differ from the rest, judged from their releases."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dmc_dask.findings.features import OTHER
from dmc_dask.io.runs import Run
from dmc_dask.mixture.model import Model, pool
from dmc_dask.report.findings import traits

_FACTOR, _LEAST = 2, 0.25  # a site stands out at twice the usual divergence plus this many nats
_PRESENT = 0.1  # the share from which a site counts as having a cluster
_TRAITS = 5
_NOTICEABLE = 100  # records; a smaller cluster may be one that other sites were too small to find


class Disagreement(NamedTuple):
    """kl: from the site's model to the global one. mix: the part due to its cluster shares."""

    site: str
    kl: float
    mix: float
    stands_out: bool


def disagreements(run: Run) -> list[Disagreement]:
    """Those that stand out come first, and otherwise the largest divergence."""
    if not (names := [release.site for release in run.releases]):
        return []
    sites = [run.summary["sites"][name] for name in names]
    kl, errors, records, components, shares = (
        np.array([site[key] for site in sites], float)
        for key in ("kl", "kl_standard_error", "records", "components", "cluster_shares")
    )
    kl = np.maximum(kl, 0)
    mix = (shares * np.log(np.maximum(shares, 1e-12) / run.model.cluster_weights)).sum(axis=1)

    # A small site's estimate is noisier. It is allowed what the others' divergences would be at
    # its size, up to what estimation and the gate can explain: a nat per parameter and record.
    records = np.maximum(records, 1)
    least = np.array([release.privacy.min_records for release in run.releases])
    # The gate's noise is that of `least` more records in each component, which are not counted.
    weak = (1 + least * components / records) / records
    noise = components * weak
    explained = np.array([release.model.n_parameters for release in run.releases]) * weak
    allowance = np.minimum(_median_of_others(kl / noise) * noise, explained)
    usual = np.maximum(_median_of_others(kl), allowance)
    # A release with fewer components than its site has clusters lies far off for that alone.
    detailed = components >= (shares > _PRESENT).sum(axis=1)
    stands_out = detailed & (kl > _FACTOR * usual + _LEAST + 3 * errors)
    found = map(Disagreement, names, kl.tolist(), np.clip(mix, 0, kl).tolist(), stands_out.tolist())
    return sorted(found, key=lambda each: (not each.stands_out, -each.kl, each.site))


def differences(site: Model, everyone: Model) -> list[dict[str, Any]]:
    """What sets a site's model apart, found as for a cluster: it joins the rest as a tiny one."""
    both = pool((site, 1e-6), (everyone, 1))[0]
    apart = both.grouped(np.arange(both.n_components) >= site.n_components)
    # That a small site leaves levels unnamed is no difference in its people.
    found = traits(apart, _TRAITS + len(site.schema.levels))[0]
    return [trait for trait in found if not trait["name"].endswith(f" = {OTHER}")][:_TRAITS]


def own_clusters(run: Run) -> dict[str, list[int]]:
    """By site, the clusters that are mostly its people, and far more than its size explains."""
    table, everyone = run.tables["sites"], run.summary["sites"] | run.summary["small_sites"]
    table = table[table["site"].isin(list(everyone))]  # The others took no part.
    shares = table.pivot(index="site", columns="cluster", values="share").fillna(0)
    records = np.array([everyone[site]["records"] or 0 for site in shares.index])[:, None]
    counts, total = records * shares.to_numpy(float), run.summary["records"]
    # Sites without a row are taken to be like the whole.
    others = (total - records.sum()) * run.model.cluster_weights[shares.columns.to_numpy(int)]
    parts = counts / np.maximum(counts.sum(axis=0) + others, 1e-9)
    owned = (parts > np.maximum(2 / 3, 0.5 + records / total)) & (counts >= _NOTICEABLE)
    return {
        name: np.flatnonzero(row).tolist()
        for name, row in zip(shares.index, owned, strict=True)
        if row.any()
    }


def _median_of_others(values: np.ndarray) -> np.ndarray:
    n = len(values)
    if n == 1:
        return values
    ordered, ranks = np.sort(values), values.argsort().argsort()
    low, high = (ordered[middle + (middle >= ranks)] for middle in ((n - 2) // 2, (n - 1) // 2))
    return (low + high) / 2
