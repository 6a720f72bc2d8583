"""A study from its TOML text. Each mistake is told with its line and its cause."""

from __future__ import annotations

import difflib
import math
import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from typing import Any

from dmc_dask.errors import DmcError
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import check_site_name
from dmc_dask.protocol.keys import PublicKey
from dmc_dask.protocol.study import ROLES, Study
from dmc_dask.records.cells import MISSING, as_text, level_name
from dmc_dask.records.declared import ANY, Column
from dmc_dask.records.schema import column_key

VERSION = 1
MAX_BYTES = 4 << 20
MAX_NAME = 200
NO_KEY = "<public key>"  # stands for a key that is yet to be filled in
TRANSFORMS = ("log", "asinh", "none")
# What each type takes, beside type, unit, missing and sites.
TYPES = {
    "number": ("range", "transform"),
    "count": ("range",),
    "flag": (),
    "ordinal": ("levels",),
    "category": ("levels",),
}
_OUTCOME_TYPES = TYPES | {"time": ("range", "event", "event_level", "until")}
# By what the TOML parser says.
_CURES = {
    "overwrite|twice|Duplicate": "Each name may stand only once",
    "inline table": "A comma is missing, or the } that must end the same line",
    "Unclosed array|Expected ']": "A comma or a ] is missing",
    "Invalid value|string|Illegal character": 'Text needs straight "quotes" at both ends',
}
_TABLES = ("sites", "columns", "outcomes", "privacy")

_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_KEY = rf"{_PART}(?:[ \t]*+\.[ \t]*+{_PART})*+"
# tomllib takes quadratic time over the parts of a dotted key.
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+{_PART}[ \t]*+){{20}}")

Path = tuple[str, ...]


class _Mistake(Exception):
    def __init__(self, path: Path, cause: str) -> None:
        self.path, self.cause = path, cause


def parse_study(text: str, source: str = "The study") -> Study:
    """source: the file's name, for messages."""
    if len(text) > MAX_BYTES:
        raise DmcError(f"{source} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    try:
        if _LONG_KEY.search(text):
            raise RecursionError
        return replace(_study(tomllib.loads(text)), text=text)
    except _Mistake as mistake:
        line, subject = _line(text, mistake.path), ".".join(mistake.path)[:MAX_NAME]
        cause = f"{subject}: {mistake.cause}" if subject else mistake.cause
    except RecursionError:
        line, cause = None, "it is nested too deeply"
    except ValueError as error:
        cause, _, place = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", place)
        line = int(found[1]) if found else text.rstrip().count("\n") + 1 if place else None
        cure = next((cure for sign, cure in _CURES.items() if re.search(sign, cause)), "")
        cause = f"it is not valid TOML ({cause[:MAX_NAME]}). {cure}"
    raise DmcError(f"{source}{f', line {line}' if line else ''}: {cause.rstrip('.')}.")


def _study(document: dict[str, Any]) -> Study:
    _only(document, (), ("version", "name", "coordinator", "treatment", *ROLES, *_TABLES))
    if document.get("version", VERSION) != VERSION:
        raise _Mistake(("version",), f"only version {VERSION} is known. Upgrade dmc-dask")
    if "name" not in document:
        raise _Mistake((), 'it needs a name, above the first table: name = "..."')
    texts = {n: _text(document[n], (n,)) for n in ("name", "treatment", *ROLES) if n in document}
    sites, listed, described, privacy = (_table(document.get(n, {}), (n,)) for n in _TABLES)
    if not listed:
        raise _Mistake(("columns",), "it must list at least one column to cluster on")
    columns = {n: _column(entry, ("columns", n), sites) for n, entry in listed.items()}
    outcomes = {n: _column(entry, ("outcomes", n), sites) for n, entry in described.items()}
    _check_parts(texts, columns, outcomes)
    keys = _keys(document.get("coordinator", NO_KEY), sites)
    settings: dict[str, Any] = texts | _privacy(privacy)
    if settings["share_labels"] and not (texts.get("id") or texts.get("sequence")):
        raise _Mistake(("privacy", "share_labels"), "it needs the id by which sites know a person")
    return Study(
        columns=columns,
        outcomes=outcomes,
        coordinator=keys[0],
        sites=dict(zip(sites, keys[1:], strict=True)),
        **settings,
    )


def _keys(coordinator: Any, sites: dict[str, Any]) -> list[PublicKey | None]:
    """The coordinator's, and then each site's."""
    names: set[str] = set()
    for name in sites:
        with _blaming(("sites", name)):
            if check_site_name(name).casefold() in names:
                raise DmcError("another site has this name, apart from case")
        names.add(name.casefold())
    keys: list[PublicKey | None] = []
    holders: dict[bytes, str] = {}
    given: list[tuple[Path, Any]] = [(("sites", name), text) for name, text in sites.items()]
    for path, text in [(("coordinator",), coordinator), *given]:
        with _blaming(path):
            key = None if text in (NO_KEY, "") else PublicKey.parse(_text(text, path))
            for half in key or ():
                if half in holders:
                    raise DmcError(f"{holders[half]} has this key too. Each party needs its own")
                holders[half] = path[-1]
        keys.append(key)
    return keys


def _column(entry: Any, path: Path, sites: Collection[str]) -> Column:
    name, types = _text(path[1], path), TYPES if path[0] == "columns" else _OUTCOME_TYPES
    if not isinstance(entry, dict) or "type" not in entry:
        raise _Mistake(path, 'it needs a type, as in { type = "number", range = [0, 100] }')
    kind = _choice(entry["type"], (*path, "type"), types)
    if name == ANY and (path[0] == "outcomes" or "sites" in entry):
        raise _Mistake(path, "only [columns] takes it, and for all sites")
    _only(entry, path, ("type", "unit", "missing", "sites", *types[kind]), f"a {kind}")
    for needed in {"levels", "event"}.intersection(types[kind]).difference(entry):
        raise _Mistake(path, f"a {kind} needs its {needed}")
    readers: dict[str, Any] = {
        "range": _range,
        "levels": _levels,
        "until": _positive,
        "event_level": lambda given, at: _levels([given], at)[0],
        "missing": lambda given, at: tuple(map(as_text, _values(given, at))),
        "transform": lambda given, at: _choice(given, at, TRANSFORMS),
        "sites": lambda given, at: tuple(_choice(v, at, sites) for v in _values(given, at)),
    }
    column = Column(name, **{n: readers.get(n, _text)(v, (*path, n)) for n, v in entry.items()})
    low = column.range[0] if column.range else 1
    if column.transform == "log" and low <= 0:
        raise _Mistake((*path, "range"), 'a log needs a range above 0. Raise it, or use "asinh"')
    if kind in ("count", "time") and low < 0:
        raise _Mistake((*path, "range"), f"a {kind} cannot be below 0")
    if any("=" in code for code in column.missing):
        raise _Mistake((*path, "missing"), "a code cannot hold =")
    if kind == "flag":
        column = column._replace(levels=("0", "1"))
    if both := set(column.levels).intersection(map(level_name, column.missing)):
        raise _Mistake((*path, "missing"), f"{min(both)!r} is also a level")
    return column


def _range(given: Any, path: Path) -> tuple[float, float]:
    with suppress(TypeError, ValueError, OverflowError):
        low, high = (float(end) if type(end) in (int, float) else math.nan for end in given)
        if -1e100 < low < high < 1e100:
            return low, high
    raise _Mistake(path, "it must be two numbers, [low, high], with low below high")


def _positive(given: Any, path: Path) -> float:
    if type(given) not in (int, float) or not 0 < given < 1e100:
        raise _Mistake(path, "it must be a number above 0")
    return float(given)


def _levels(given: Any, path: Path) -> tuple[str, ...]:
    levels = tuple(map(level_name, _values(given, path)))
    if not levels or len(set(levels)) < len(levels):
        raise _Mistake(path, "it must list at least one level, and each only once")
    if gaps := MISSING.intersection(levels):
        raise _Mistake(path, f"{min(gaps)!r} always marks a missing cell")
    return levels


def _check_parts(
    texts: dict[str, str], columns: dict[str, Column], outcomes: dict[str, Column]
) -> None:
    """Each column plays one part, and the names that refer to an outcome are right."""
    parts = {column_key(texts[r]): f"the {r}" for r in ("id", "sequence", "step") if r in texts}
    for table, entries in ("columns", columns), ("outcomes", outcomes):
        for name in entries:
            if (key := column_key(name)) in parts:
                raise _Mistake((table, name), f"this column is {parts[key]} already")
            parts[key] = f"in [{table}]"
    named: dict[Path, str | None] = {("treatment",): texts.get("treatment")}
    named |= {("outcomes", name, "event"): outcome.event for name, outcome in outcomes.items()}
    for path, other in named.items():
        if other is not None and not (other in outcomes and outcomes[other].levels):
            raise _Mistake(path, f"{other!r} must be listed in [outcomes], as a flag or a category")
    for name, outcome in outcomes.items():
        if outcome.event and outcome.event_level:
            levels = outcomes[outcome.event].levels
            _choice(outcome.event_level, ("outcomes", name, "event_level"), levels)


def _privacy(given: dict[str, Any]) -> dict[str, Any]:
    known = [field.name for field in fields(Privacy) if field.name != "bounds"]
    _only(given, ("privacy",), (*known, "max_releases", "share_labels"))
    limits = {name: value for name, value in given.items() if name in known}
    try:
        policy = Privacy(**limits)
    except DmcError as error:  # Each of its messages begins with the setting's name.
        name = str(error).split()[0]
        path = ("privacy", name) if name in limits else ("privacy",)
        raise _Mistake(path, str(error)) from None
    most, shared = given.get("max_releases"), given.get("share_labels", False)
    if most is not None and (type(most) is not int or not 0 <= most <= 10**9):
        raise _Mistake(("privacy", "max_releases"), "it must be a whole number, 0 or more")
    if not isinstance(shared, bool):
        raise _Mistake(("privacy", "share_labels"), "it must be true or false")
    if shared and (policy.epsilon or policy.min_bits is not None):
        raise _Mistake(("privacy", "share_labels"), "epsilon and min_bits do not cover labels")
    if policy.epsilon and not policy.budget:
        raise _Mistake(
            ("privacy", "epsilon"),
            "it needs a budget in this file, which is the most that the epsilons of all runs may "
            f"add up to. For three runs, add the line budget = {3 * policy.epsilon:g}. "
            "An owner's --budget can only lower it",
        )
    limits = {name: getattr(policy, name) for name in limits}
    return {"limits": limits, "max_releases": most, "share_labels": shared}


def _table(given: Any, path: Path) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise _Mistake(path, f"it must be a table, which begins with the line [{path[-1]}]")
    return given


def _text(given: Any, path: Path) -> str:
    """Owners read these in a terminal, so nothing in them may hide or rewrite other text."""
    if not (isinstance(given, str) and 0 < len(given) <= MAX_NAME and given.isprintable()):
        raise _Mistake(path, f"it must be printable text in quotes, of 1 to {MAX_NAME} characters")
    return given


def _values(given: Any, path: Path) -> list[Any]:
    values = given if isinstance(given, list) else [given]
    if not all(isinstance(value, str | int | float) for value in values):
        raise _Mistake(path, 'it must be a list of numbers or texts, as in [1, 2] or ["F", "M"]')
    for value in values:
        _text(str(value) or " ", path)
    return values


def _choice(given: Any, path: Path, choices: Collection[str]) -> str:
    if not isinstance(given, str) or given not in choices:
        raise _Mistake(path, f"{str(given)[:40]!r} is unknown. {_hint(str(given), choices)}")
    return given


def _only(table: dict[str, Any], path: Path, known: Collection[str], owner: str = "") -> None:
    for name in table:
        if name not in known:
            cause = f"{owner} has no such setting" if owner else "there is no such setting"
            raise _Mistake((*path, name), f"{cause}. {_hint(name, known)}")


def _hint(given: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(given[:MAX_NAME].lower(), choices, 1)
    return f"Write {close[0]!r}" if close else f"Choose from {', '.join([*choices][:20]) or 'none'}"


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except DmcError as error:
        raise _Mistake(path, str(error)) from None


def _line(text: str, path: Path) -> int | None:
    """The first line that sets as much of the path as any does. tomllib keeps no places."""
    found, depth, table = None, 0, Path()
    start = re.compile(
        rf"[ \t]*+(?:\[\[?[ \t]*+({_KEY})[ \t]*+\]\]?[ \t]*+(?:#|\r?$)|({_KEY})[ \t]*+=)"
    )
    for number, line in enumerate(text.split("\n"), 1):
        if not (match := start.match(line)) or not (parts := _parts(match[1] or match[2])):
            continue
        table = parts if match[1] else table
        here = parts if match[1] else (*table, *parts)
        shared = min(len(here), len(path))
        if shared > depth and here[:shared] == path[:shared]:
            found, depth = number, shared
    return found


def _parts(key: str) -> Path:
    parts: list[str] = []
    with suppress(ValueError):
        node = tomllib.loads(f"{key} = 0")
        while node:
            [(part, node)] = node.items()
            parts.append(part)
    return tuple(parts)
