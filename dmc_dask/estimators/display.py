"""How fitted estimators show in a notebook."""

from __future__ import annotations

from typing import Any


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
