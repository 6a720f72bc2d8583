"""The privacy options."""

from typing import Any

from dmc_dask.cli.options import option_group
from dmc_dask.errors import DmcError


def _privacy(bounds: tuple[str, ...] = (), levels: tuple[str, ...] = (), **given: Any) -> Any:
    from dmc_dask.privacy.policy import Privacy

    pairs = [entry.partition("=") for entry in levels]
    if not all(name and listed for name, _, listed in pairs):
        raise DmcError("--levels takes COL=A:B:C for each category.")
    named = {name: listed.split(":") for name, _, listed in pairs}
    return Privacy(bounds=_bounds(bounds) if bounds else None, levels=named or None, **given)


def _bounds(entries: tuple[str, ...]) -> Any:
    """From LOW:HIGH or LOW,HIGH for every column, or COL=LOW:HIGH for each."""
    if not any("=" in entry for entry in entries):
        return _range(":".join(entries))
    if not all("=" in entry for entry in entries):
        raise DmcError("--bounds takes one range for all columns, or a COL=LOW:HIGH for each.")
    return {name: _range(ends) for name, _, ends in (entry.rpartition("=") for entry in entries)}


def _range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise DmcError(f"--bounds takes a range such as 0:100, not {text!r}.") from None
    return low, high


def protection(release: Any) -> str:
    """What its policy does for a release, in a sentence or two."""
    from dmc_dask.privacy.differential import records_needed

    privacy = release.privacy
    if privacy.epsilon:
        promise = (
            f"It is differentially private, with epsilon {privacy.epsilon:g} and delta "
            f"{privacy.delta:g} for adding or removing a person."
        )
        if release.n_records >= (needed := records_needed(release.model, privacy)):
            return promise
        return (
            f"{promise} It is mostly noise: at this epsilon, each cluster needs about "
            f"{needed:,.0f} records. Use a larger epsilon or fewer columns."
        )
    if not privacy.gated:
        return "The gate is off: these parameters are exact, and may reveal records."
    return (
        f"Each component rests on {privacy.min_records} people or more, and carries the noise that "
        f"holds a test of membership to an AUC of {privacy.max_auc:g}."
    )


with_privacy = option_group(
    "privacy",
    "Privacy",
    {
        "min_records": (int, "N", "People behind each released component: 11, or 0 for no gate."),
        "max_auc": (float, "AUC", "How well a release may tell its members from others: 0.62."),
        "max_rounds": (int, "N", "The most rounds that a site takes part in, in one run: 60."),
        "min_bits": (float, "BITS", "Release the finest model with this much log-privacy."),
        "epsilon": (float, "EPS", "Make each run or release differentially private."),
        "delta": (float, "DELTA", "With --epsilon: 1e-6."),
        "bounds": (
            list[str],
            "LOW:HIGH",
            "The values' public range, or COL=LOW:HIGH,... for each.",
        ),
        "levels": (list[str], "COL=A:B", "With --epsilon: the public levels of each category."),
        "budget": (float, "EPS", "The most that all epsilons may add up to; remembered."),
    },
    _privacy,
)
