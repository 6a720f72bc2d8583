"""From the sites' counts to the tables of clusters, sizes, sites and fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dmc_dask.findings.crosstab import Cells
from dmc_dask.findings.features import OTHER
from dmc_dask.findings.tables import Counts, Scores
from dmc_dask.privacy.cells import coarse, shown
from dmc_dask.records.schema import positions

CLUSTERS = (
    *("column", "level", "cluster", "n", "missing", "mean", "sd", "q1", "median", "q3", "share"),
    *("se", "overall", "overall_sd"),
)
_VAGUE = 0.125  # With so much noise on its rank, a quartile could pass for the median.
_TEXT = {"column", "level", "outcome", "treatment", "reference", "measure", "site", "term", "state"}


def frame(columns: Sequence[str], parts: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """One row for each cell of each part's arrays, which broadcast. What a part lacks is empty."""
    shapes = [np.broadcast_shapes(*map(np.shape, part.values())) for part in parts]

    def column(name: str) -> np.ndarray:
        kind, blank = (object, "") if name in _TEXT else (None, np.nan)
        each = (np.asarray(part.get(name, blank), kind) for part in parts)
        cells = [np.broadcast_to(a, shape).ravel() for a, shape in zip(each, shapes, strict=True)]
        return np.concatenate(cells) if cells else np.empty(0, kind)

    return pd.DataFrame({name: column(name) for name in columns})


def down(names: Sequence[str]) -> np.ndarray:
    """Labels for the first axis of a part."""
    return np.array(names, object).reshape(-1, 1)


def share_error(share: np.ndarray, total: np.ndarray, counts: Counts) -> np.ndarray:
    """The standard errors of shares of `total` people, which lie along the first axis.

    They include the noise, and the coarseness of what the withheld cells add to the total.
    """
    spread = share * (1 - share) * total * counts.inflation + counts.columns.variance
    spread += (np.nansum(share, axis=0) < 1 - 1e-9) * (share * counts.least / 4) ** 2
    return np.asarray(np.sqrt(spread) / total)


def sizes_frame(counts: Counts) -> pd.DataFrame:
    sizes, total = shown(counts.columns.sizes, counts.least)
    certainty = counts.confusion.diagonal() / counts.confusion.sum(axis=1) + 0 * sizes
    part = {"cluster": np.arange(len(sizes)), "n": sizes.round(), "share": sizes / total}
    part |= {"se": share_error(sizes / total, total, counts), "certainty": certainty}
    return frame(list(part), [part])


def clusters_frame(counts: Counts) -> pd.DataFrame:
    model, cells = counts.plan.model, counts.columns
    categories = () if model.family.sequential else cells.table.schema.categorical
    table = frame(CLUSTERS, [_numbers(counts), *(_levels(counts, name) for name in categories)])
    if counts.plan.features.terms is None:  # in the model's order of columns
        places = positions(table["column"].tolist(), model.schema.columns)
        table = table.iloc[np.argsort(places % (len(model.schema.columns) + 1), kind="stable")]
    # A row for levels without a name would mostly be empty.
    return table[(table["level"] != OTHER) | (table["overall"] > 0.001)].reset_index(drop=True)


def _numbers(counts: Counts) -> dict[str, Any]:
    """Each array is (columns, clusters)."""
    cells, features, least = counts.columns, counts.plan.features, counts.least
    rulers, n = cells.table.rulers, cells.observed
    offsets = cells.sums / n
    variances = np.maximum(cells.squares - n * offsets**2, cells.noise_on(2) / 2) / (n - 1)
    means, quartiles = rulers.centres + offsets, cells.quantiles([0.25, 0.5, 0.75])
    # Many equal values in one wide bin would mislead, but a quartile cannot lie far from the mean.
    reach = np.sqrt(variances) * np.sqrt([3, 1, 1 / 3])[:, None, None]
    bounded = quartiles.clip(means - reach, means + reach[::-1])
    stepped = (bounded / rulers.steps).round() * rulers.steps + 0.0
    quartiles = np.where(rulers.steps > 0, stepped, bounded)
    noise = cells.noise_on(1) ** 2
    if least:
        # Where nearly all of a cluster agree in a flag or a score, the rest are a small cell.
        apart = (means - quartiles[1]) * n / rulers.steps
        few = (quartiles[0] == quartiles[2]) & (np.abs(apart) < least)
        few &= variances * n < 2 * least * rulers.steps**2
        rest = coarse(np.abs(apart), least) / n
        means = np.where(few, quartiles[1] + np.sign(apart) * rest * rulers.steps, means)
        variances = np.where(few, rest * (1 - rest) * rulers.steps**2, variances)
        noise = noise + few * (least / 4 * rulers.steps) ** 2  # the coarseness of that count
    errors = np.sqrt(variances * n * counts.inflation + noise) / n
    missing = np.where(cells.missing < least, 0, cells.missing)
    held = cells.sizes[:, None] - missing
    unknown = np.isin(cells.table.schema.numeric, counts.plan.model.absent_columns())
    hidden = np.where((np.minimum(n, held) < max(least, 1e-6)) | unknown, np.nan, 0)
    weights = np.where(hidden == 0, held, 0)
    weights /= weights.sum(axis=0)
    overall = (weights * np.nan_to_num(means)).sum(axis=0)
    spread = (weights * np.nan_to_num(variances + (means - overall) ** 2)).sum(axis=0)
    names, levels = zip(*features.labels, strict=True) if features.labels else ((), ())
    is_share = np.array(list(map(bool, levels)), bool)
    as_number = hidden + np.where(is_share, np.nan, 0)
    vague = (cells.rank_noise > _VAGUE) | bool(features.terms)
    quartiles += as_number + np.where(vague, np.nan, 0)
    part = {
        "n": held.round() + hidden,
        "missing": np.where(np.minimum(held, missing) < least, np.nan, missing.round()),
        "mean": means + as_number,
        "sd": np.sqrt(variances) + as_number,
        **dict(zip(("q1", "median", "q3"), quartiles, strict=True)),
        "share": np.where(is_share, means.clip(0, 1), np.nan) + hidden,
        "se": errors + hidden,
        "overall": overall[None],
        "overall_sd": np.sqrt(spread)[None],
    }
    labels = {"column": down(names), "level": down(levels), "cluster": np.arange(len(n))}
    return labels | {name: array.T for name, array in part.items()}


def _levels(counts: Counts, column: str) -> dict[str, Any]:
    cells, schema, least = counts.columns, counts.columns.table.schema, counts.least
    holders, shares, total = _shares(cells, column, least)
    missing = cells.missing_levels[:, schema.categorical.index(column)]
    everyone, _ = shown(shown(cells.of_levels(column).T, least)[1], least)
    return {
        "column": column,
        "level": down([*schema.levels[column], OTHER]),
        "cluster": np.arange(len(total)),
        "n": holders.T.round(),
        "missing": np.where(
            np.minimum(total, missing.clip(0)) < least, np.nan, missing.round() + 0.0
        ),
        "share": shares.T,
        "se": share_error(shares.T, total, counts),
        "overall": everyone[:, None] / max(total.sum(), np.nansum(everyone)),
    }


def _shares(cells: Cells, column: str, least: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Holders and shares, (groups, levels), and each group's people with any level.

    The holders add up to the group's size, so the difference between the two tells nothing more.
    """
    holders, total = shown(cells.of_levels(column), least, spare=True)
    shares = holders / total[:, None]
    missing = cells.missing_levels[:, cells.table.schema.categorical.index(column)]
    known = cells.sizes - missing * (missing >= least)
    holders = np.maximum(shares * known[:, None], least)
    return holders, shares, np.where(total > 0, known, 0)


def states_frame(counts: Counts) -> pd.DataFrame:
    cells, parts = counts.columns, []
    schema = cells.table.schema
    for step, column in zip(counts.plan.features.times, schema.categorical, strict=True):
        _, shares, total = _shares(cells, column, counts.least)
        part = {"cluster": np.arange(len(total)), "step": step + 1, "share": shares.T[:-1]}
        n = np.where(total < counts.least, np.nan, total.round())
        parts.append(part | {"state": down(schema.levels[column]), "n": n})
    return frame(("cluster", "step", "state", "share", "n"), parts)


def terms_frame(counts: Counts) -> pd.DataFrame:
    parts = [
        {"cluster": j, "rank": rank, "term": name, "weight": value, "overall": overall}
        for j, top in enumerate(counts.plan.features.terms or ())
        for rank, (name, value, overall) in enumerate(top, 1)
    ]
    return frame(("cluster", "rank", "term", "weight", "overall"), parts)


def sites_frame(
    counts: Counts, names: Sequence[str], estimates: Mapping[str, Sequence[float]]
) -> pd.DataFrame:
    """estimates: the model's, of the shares at sites that have not counted them."""
    cells = np.full((2, len(names), counts.plan.k), np.nan)
    for i, name in enumerate(names):
        if name in counts.sites:
            cells[0, i], total = shown(counts.sites[name], counts.least)
            cells[1, i] = cells[0, i] / total
        elif name in estimates:
            cells[1, i] = estimates[name]
    estimated = np.array([name not in counts.sites and name in estimates for name in names], bool)
    part = {"site": down(names), "cluster": np.arange(counts.plan.k), "share": cells[1]}
    part |= {"n": cells[0].round(), "estimated": estimated[:, None]}
    return frame(list(part), [part])


def fit_frame(scores: Sequence[Scores], people: float, least: int) -> pd.DataFrame:
    """The first is the chosen model's. The sample-size adjustment is Sclove's, as in Mplus."""
    k = np.array([len(each.sizes) for each in scores])
    parameters = np.array([each.model.n_parameters for each in scores])
    log_likelihood = np.array([each.log_likelihood for each in scores])
    entropy = np.clip([each.entropy for each in scores], 0, people * np.log(k))
    smallest = np.array([each.sizes.min() for each in scores])
    totals = np.array([each.sizes.sum() for each in scores])
    bic = parameters * np.log(people) - 2 * log_likelihood
    part = {
        "k": k,
        "log_likelihood": log_likelihood,
        "parameters": parameters,
        "aic": 2 * parameters - 2 * log_likelihood,
        "bic": bic,
        "sabic": parameters * np.log((people + 2) / 24) - 2 * log_likelihood,
        "icl": bic + 2 * entropy,
        "entropy": 1 - entropy / (people * np.log(k)),
        "smallest": np.where(smallest < least, np.nan, smallest / totals),
        "chosen": np.arange(len(k)) == 0,
    }
    return frame(list(part), [part]).sort_values("k", kind="stable", ignore_index=True)
