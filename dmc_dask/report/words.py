"""Numbers and names as people read them, on a page or in the terminal."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

NONE = "\N{EN DASH}"
_MAX_NAME = 300  # A survey's question, with its answer, fits in this many letters.
_MAX_DIGITS = 12  # Further ones of a float hold only the rounding of sums.


def number(value: float | None) -> str:
    if value is None or value != value:
        return NONE
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def fixed(value: float | None, places: int) -> str:
    return NONE if value is None or value != value else f"{value:z,.{places}f}"


def whole(value: float | None) -> str:
    return fixed(value, 0)


def digits_for(
    values: Iterable[float], spread: float | None = None, least: int = 3
) -> Callable[[float], str]:
    """One format for values that are read side by side, with digits enough to tell them apart.

    It shows `least` digits of the largest, and two of their spread: by default, their range.
    """
    known = [value for value in values if math.isfinite(value)] or [0]
    largest = max(*map(abs, known), spread if spread and spread > 0 else 0)
    spread = spread if spread and spread > 0 else max(known) - min(known)
    first = math.floor(math.log10(largest or 1))
    last = min(first - least + 1, math.floor(math.log10(spread)) - 1 if spread else first)
    last = max(last, first - _MAX_DIGITS + 1)
    plain = -6 <= first < _MAX_DIGITS
    form = f"z,.{max(-last, 0)}f" if plain else f"z.{first - last}e"
    return lambda value: format(value, form) if value == value else NONE


def percent(share: float, places: int = 0) -> str:
    """Only none is 0%, and only all is 100%."""
    if share != share:
        return NONE
    if 0 < share < 0.0005 or 0.9995 <= share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:z.{max(places, int(0 < share < 0.095 or 0.995 <= share < 1))}%}"


def trait_values(trait: Mapping[str, Any]) -> tuple[str, str]:
    """A trait's value in its cluster, and overall."""
    own, overall = trait["value"], trait["overall"]
    if trait["share"]:
        places = int(abs(own - overall) < 0.05)
        return percent(own, places), percent(overall, places)
    shown = digits_for([own, overall])
    return shown(own), shown(overall)


def size(n_bytes: float) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if n_bytes >= scale:
            return f"{number(n_bytes / scale)} {unit}"
    return f"{n_bytes:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(value: Any) -> str:
    """Control characters would steer a terminal, and XML forbids them."""
    text = str(value)
    return text if text.isprintable() else "".join(_printable(letter) for letter in text)


def _printable(letter: str) -> str:
    return letter if letter.isprintable() else repr(letter)[1:-1]


def clipped(name: Any, most: int = _MAX_NAME) -> str:
    """The middle goes, since long names often differ only in their ends, such as a level."""
    text, tail = str(name), most // 2
    if len(text) <= most:
        return text
    return text[: most - tail - 1] + "\N{HORIZONTAL ELLIPSIS}" + text[-tail:]


def listed(names: Sequence[Any], most: int = 5) -> str:
    words = [clipped(name) for name in names[:most]]
    if len(names) > most:
        words.append(f"{len(names) - most:,} more")
    return " and ".join([", ".join(words[:-1]), words[-1]]) if len(words) > 1 else "".join(words)
