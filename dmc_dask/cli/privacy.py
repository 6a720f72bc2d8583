"""The privacy options."""

from typing import Any

from dmc_dask.cli.options import option_group


def _privacy(**given: Any) -> Any:
    from dmc_dask.privacy.policy import Privacy

    return Privacy(**given)


with_privacy = option_group(
    "privacy",
    "Privacy",
    {
        "min_records": (int, "N", "Records behind each released component: 11, or 0 for no gate."),
        "max_rounds": (int, "N", "The most further rounds that a site takes part in: 20."),
    },
    _privacy,
)
