"""Holding a release to stated limits. Each check says what it measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np

from dmc_dask.mixture.outlines import listed
from dmc_dask.privacy import support
from dmc_dask.privacy.audit import Membership
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release
from dmc_dask.records.blocks import Block

_NEARLY_ALL = 0.9  # of a group, in a level that under half of the site hold
_SHOWN = 20  # names in one sentence


class Check(NamedTuple):
    """passed: None where it could not be tested."""

    name: str
    limit: str
    found: str
    passed: bool | None


class Uniform(NamedTuple):
    """A level that most of a component's people hold, and few of the site's.

    small: the group is small enough for that to single its people out.
    """

    component: int
    level: str
    share: float
    site_share: float
    small: bool


def nearest_groups(release: Release, sample: Block, least: int) -> tuple[list[int], list[Uniform]]:
    """The people whom each component describes best, and the levels that nearly all hold."""
    model = release.model
    sample = model.prepare(sample)
    labels = np.concatenate([model.labels(piece) for piece in sample.split()])
    sample, labels = sample[labels >= 0], labels[labels >= 0]
    people = np.bincount(labels, sample.record_weights(), model.n_components)
    names, shares = support.level_shares(sample, labels)
    # A few stray records near a broad component are not the group that it describes.
    sizes = np.maximum(people, model.weights * people.sum())[: len(shares) - 1]
    shares[:-1] *= (people[: len(sizes)] / sizes)[:, None] > 0.5
    small = support.nearly_uniform(shares, sizes, least) & (shares[:-1] >= _NEARLY_ALL - 0.1)
    shown = small | ((shares[:-1] >= _NEARLY_ALL) & (shares[-1] < 0.5))
    return people.round().astype(int).tolist(), [
        Uniform(int(j), names[i], float(shares[j, i]), float(shares[-1, i]), bool(small[j, i]))
        for j, i in np.argwhere(shown)
    ]


def release_checks(
    release: Release,
    limits: Privacy,
    people: Sequence[int] | None,
    uniform: Sequence[Uniform] | None = None,
    sample: Block | None = None,
) -> list[Check]:
    """sample: the site's records, for the levels that are not public."""
    policy, least = release.privacy, limits.min_records
    if policy.epsilon:  # Its guarantee covers groups and names of any size.
        most = limits.epsilon or policy.epsilon
        found = f"epsilon {policy.epsilon:g}, delta {policy.delta:g}"
        return [Check("Differential privacy", f"epsilon {most:g}", found, policy.epsilon <= most)]
    noise = "exact numbers" if not policy.gated else f"held to an AUC of {policy.max_auc:g}"
    checks = [
        Check("Differential privacy", f"epsilon {limits.epsilon:g}", "none", False)
        if limits.epsilon
        else Check("Noise", "on every number", noise, policy.gated),
        Check(
            "People behind each component",
            f"{least} or more",
            f"{min(people):,} or more" if people else "not recorded",
            min(people) >= least if people else None,
        ),
    ]
    if uniform is not None:
        small = [f"{each.level} in component {each.component}" for each in uniform if each.small]
        name = "Small groups nearly uniform in a rare level"
        checks.append(Check(name, "none", listed(small, _SHOWN) or "none", not small))
    if sample is not None and (named := release.model.schema.levels):
        holders = support.level_holders(sample.conform(release.model.schema))
        counts = [(holders[c, level], f"{c} = {level}") for c in named for level in named[c]]
        if counts:
            fewest, name = min(counts)
            found, passed = f"{fewest:,} or more", fewest >= least
            if not passed:
                found = f"{fewest:,} for {name}; give --study if a study lists that level"
            checks.append(
                Check("People behind each level's name", f"{least} or more", found, passed)
            )
    return checks


def membership_check(
    test: Membership | str | None, limits: Privacy, name: str = "Membership"
) -> Check:
    """A measured AUC fails once it is two standard errors above the limit.

    test: or else why there is none.
    """
    limit = f"AUC {limits.max_auc:g}"
    if not isinstance(test, Membership):
        return Check(name, limit, test or "too few records to test", None)
    found = f"AUC {test.auc:.3f} +/- {test.standard_error:.3f}"
    return Check(name, limit, found, test.auc - 2 * test.standard_error <= limits.max_auc)


def changes(old: Release, new: Release) -> list[str]:
    """What differs between two releases of a site, in sentences."""
    said = []
    if old.n_records != new.n_records:
        said.append(f"The count of records went from {old.n_records:,} to {new.n_records:,}.")
    for kind, before, after in zip(("Columns", "Levels"), names(old), names(new), strict=True):
        for verb, ours, others in ("added", after, set(before)), ("removed", before, set(after)):
            if only := [name for name in ours if name not in others]:
                said.append(f"{kind} {verb}: {listed(only, _SHOWN)}.")
    was, now = (
        asdict(r.privacy) | {"family": r.model.family, "number of components": r.model.n_components}
        for r in (old, new)
    )
    said += [
        f"The {key} went from {was[key]} to {now[key]}." for key in now if was[key] != now[key]
    ]
    return said or ["The size, names and settings are the same; only the numbers differ."]


def names(release: Release) -> tuple[list[str], list[str]]:
    """The columns and the levels whose names leave."""
    schema = release.model.schema
    levels = [f"{column} = {level}" for column, level in schema.slots if level is not None]
    return list(schema.columns) if schema.named else [], levels
