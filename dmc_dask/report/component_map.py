"""A map of the global and local components, from their divergences alone.

The clusters are laid out first. Each local component is then placed by its distances from them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from dmc_dask.mixture.merge import SigmaPoints
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.release import Release
from dmc_dask.report.plots import WIDTH, Figure, colour
from dmc_dask.report.words import percent

MAX_CLUSTERS, MAX_SITES, MAX_LOCAL = 100, 100, 400
_MAX_WORK = 20_000_000  # cells of the local components' records, times clusters that score them
_MARGIN = 22
_STEPS = 80


class Dot(NamedTuple):
    """cluster: the nearest global component. share: of all records, or of its site's."""

    x: float
    y: float
    radius: float
    cluster: int
    share: float
    site: str = ""


class ComponentMap(NamedTuple):
    clusters: list[Dot]
    local: list[Dot]
    height: int
    width: int = WIDTH


def component_map(model: Model, releases: Sequence[Release]) -> ComponentMap:
    """releases: with matched columns. Of more than it can show, the first are taken."""
    rng = np.random.default_rng(0)
    shown = model[np.arange(min(model.n_components, MAX_CLUSTERS))]
    k, bundles = shown.n_components, SigmaPoints.of(shown, rng)
    most = int(np.clip(_MAX_WORK // max(bundles.records.n_cells, 1), 20, MAX_LOCAL))
    divergences, owners, shares, weights = [], [], [], []
    n_sites = min(len(releases), MAX_SITES, most // 4)
    for release in releases[:n_sites]:
        local = release.model
        index = local.size_order()[: most // n_sites]
        local_bundles = SigmaPoints.of(local[index].conform(model.schema), rng)
        own = local_bundles.scores(local_bundles.source).diagonal()
        divergences.append(own[:, None] - local_bundles.scores(shown).T)
        owners += [release.site] * len(index)
        shares += local.weights[index].tolist()
        weights += (local.weights[index] * release.n_records).tolist()

    between = _lengths((bundles.divergences + bundles.divergences.T) / 2)
    to_clusters = _lengths(np.concatenate(divergences))
    # Divergences grow without bound, so beyond the usual gap between neighbours they are damped.
    unit = (np.median(np.sort(between, axis=1)[:, 1]) if k > 1 else 0) or 1.0
    between, to_clusters = np.arcsinh(between / unit), np.arcsinh(to_clusters / unit)
    centres = _lay_out(between, rng)
    height = int(np.clip(170 + 40 * np.sqrt(k), 260, 520))
    places = _fit_to_page(np.vstack([centres, _place(to_clusters, centres, rng)]), height)

    largest = float(np.clip(30 / np.sqrt(k), 7, 12))
    radii = np.maximum(largest * np.sqrt(shown.weights / shown.weights.max()), 7)
    small = 1.5 + 2.5 * np.sqrt(np.array(weights) / max(weights))
    nearest = to_clusters.argmin(axis=1).tolist()
    clusters = zip(*places[:k].T, radii.round(1), range(k), model.weights[:k], strict=True)
    dots = zip(*places[k:].T, small.round(1), nearest, shares, owners, strict=True)
    return ComponentMap([Dot(*each) for each in clusters], [Dot(*each) for each in dots], height)


def draw_map(layout: ComponentMap, model: Model, outlined: Collection[str]) -> Figure:
    figure, labels = Figure("Map of the global and local components"), model.cluster_of.tolist()
    figure.height = layout.height
    figure.add("rect", width=WIDTH, height=layout.height, rx=8, fill="#f8f9fb")
    for dot in layout.local:
        end, paint = layout.clusters[dot.cluster], colour(labels[dot.cluster])
        figure.add("path", d=f"M{dot.x} {dot.y}L{end.x} {end.y}", stroke=paint, opacity=0.2)
        tip = f"{dot.site}: about {percent(dot.share)} of its records"
        edge = "#000" if dot.site in outlined else "none"
        figure.add("circle", tip, cx=dot.x, cy=dot.y, r=dot.radius, fill=paint, stroke=edge)
    for dot in layout.clusters:
        figure.badge(dot.x, dot.y, labels[dot.cluster], radius=dot.radius)
    return figure


def _lengths(divergences: np.ndarray) -> np.ndarray:
    """A KL divergence behaves as a squared distance."""
    return np.sqrt(np.clip(np.nan_to_num(divergences, nan=1e12), 0, 1e12))


def _lay_out(distances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Classical scaling, improved by stress majorisation that favours near neighbours."""
    k = len(distances)
    centring = np.eye(k) - 1 / k
    values, vectors = np.linalg.eigh(-centring @ distances**2 @ centring / 2)
    points = rng.normal(scale=1e-3, size=(k, 2))
    points[:, :k] += (vectors * np.sqrt(np.maximum(values, 0)))[:, ::-1][:, :2]
    if k == 1:
        return points
    weights = (1 - np.eye(k)) / (distances + 0.05) ** 2
    for _ in range(_STEPS):
        points = (points + _pulled(points, points, distances, weights)) / 2
    return points


def _place(distances: np.ndarray, centres: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each point near its own cluster, on the side of the others that it resembles."""
    nearest = distances.min(axis=1, keepdims=True)
    # In many dimensions noise puts every estimate far from its cluster. Discount what all share.
    floor = 0.9 * np.quantile(nearest, 0.1)
    distances = np.sqrt(np.maximum(distances**2 - floor**2, (distances / 10) ** 2))
    weights = 1 / (distances + 0.05) ** 4
    own = centres[distances.argmin(axis=1)]
    points = own + rng.normal(scale=0.05, size=own.shape)
    for _ in range(_STEPS // 4):
        points = _pulled(points, centres, distances, weights)
    # A plane cannot keep all distances, but no point should seem to belong to another cluster.
    others, offsets = centres - own[:, None], points - own
    along = (others * offsets[:, None]).sum(axis=2) / np.maximum((others**2).sum(axis=2), 1e-18)
    return np.asarray(own + offsets / np.maximum(along.max(axis=1, keepdims=True) / 0.45, 1))


def _pulled(
    points: np.ndarray, anchors: np.ndarray, distances: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The weighted mean of where each anchor would have each point."""
    points, anchors = points @ [1, 1j], anchors @ [1, 1j]
    offsets = points[:, None] - anchors
    wanted = anchors + offsets * (distances / np.maximum(np.abs(offsets), 1e-9))
    moved = np.average(wanted, axis=1, weights=weights)
    return np.column_stack([moved.real, moved.imag])


def _fit_to_page(points: np.ndarray, height: int) -> np.ndarray:
    """One scale for both directions, so that distances can be compared."""
    low, high, page = points.min(axis=0), points.max(axis=0), np.array([WIDTH, height])
    scale = ((page - 2 * _MARGIN) / np.maximum(high - low, 0.5)).min()
    return ((points - (low + high) / 2) * scale + page / 2).round(1)
