"""How fitted estimators show in a notebook."""

from __future__ import annotations

from typing import Any

from dmc_dask.mixture.model import Model, as_html
from dmc_dask.privacy.release import Release


@as_html.register(Model)
@as_html.register(Release)
def _page(value: Model | Release) -> str:
    from dmc_dask.report.notebook import show_model, show_release

    return show_model(value) if isinstance(value, Model) else show_release(value)


class Displayed:
    """Once fitted, shows the result in place of scikit-learn's diagram of the settings."""

    def _result_html(self) -> str | None:
        """None before `fit`."""
        raise NotImplementedError

    def _repr_html_(self) -> str | None:
        return self._repr_mimebundle_().get("text/html")

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        if html := self._result_html():
            return {"text/plain": repr(self), "text/html": html}
        return super()._repr_mimebundle_(**options)  # type: ignore[misc]
