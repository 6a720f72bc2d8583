"""A study's file, drafted from an example table. It is public, so it holds no exact extreme."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.findings.outcomes import Outcome, Outcomes
from dmc_dask.io.columns import OUTCOME, Columns
from dmc_dask.io.examples import tally
from dmc_dask.io.grid import Grid
from dmc_dask.io.suspects import check_keys, named_like_key
from dmc_dask.io.tables import Grids
from dmc_dask.privacy.policy import Privacy
from dmc_dask.protocol.study_file import MAX_NAME, NO_KEY
from dmc_dask.records.blocks import Table
from dmc_dask.records.cells import MISSING_NUMBER, to_number
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import Schema, sorted_levels

MAX_CELLS = 5_000_000  # of the example
_WIDE = 2000  # Past this many columns, one line stands for all.
_FEW = 7  # The most whole numbers that are taken for a scale, as on a Likert item.
_MANY = 100  # Larger counts, such as days, are as well taken for numbers.
_LEAST = Privacy().min_records

_TEMPLATE = """\
# A draft from an example table. Every owner reads and approves this file, so all of it is public.
# Ranges are rounded outward, and levels that fewer than {least} people hold are left out.
# Check each type, widen what other sites may exceed, and delete the columns that you do not need.

name = {name}
{roles}
coordinator = "{key}"  # what the coordinator's `dmc key --home DIR` prints

[sites]  # each site's name, and what its own `dmc key --home DIR` prints
# north = "{key}"

# All that may be clustered on; no other column is read. A type is number, count, flag, ordinal or
# category. Also: unit = "mg/dL", missing = [-999], and for a number transform = "log" or "asinh".
[columns]
{columns}

[outcomes]  # described by cluster, never clustered on; move a line here to make it one
{outcomes}

[privacy]  # an owner may be stricter
min_records = {least}  # the fewest people behind anything that leaves
# For differential privacy, set an epsilon for each run, and a budget for the epsilons of all runs.
"""


def draft_study(
    data: Any,
    name: str = "study",
    *,
    outcomes: Sequence[str | Outcome] = (),
    treatment: str | None = None,
    reading: Reading | None = None,
) -> str:
    """The text of a study, from an example table: a path, a frame or an array.

    outcomes, treatment: the columns to describe by cluster, as `DistributedMixture` takes them.
    """
    reading, named = reading or Reading(), Outcomes.of(outcomes, treatment)
    return Grids(data, reading).first(lambda grid: _drafted(grid, name, reading, named))


def _drafted(grid: Grid, name: str, reading: Reading, outcomes: Outcomes) -> str:
    columns = Columns.of(grid, reading)
    columns.refuse_absent()
    described = _described(outcomes, columns)
    wide = len(columns.features) > _WIDE or not grid.named
    names = [*dict.fromkeys([*(() if wide else columns.features), *described])]
    person = columns.sequence or columns.id
    cells, decimal = _cells(grid, columns, [*names, *filter(None, [person])])
    if not person:
        person = next(
            (n for n in names if n not in described and _is_id(n, cells[n], decimal)), None
        )
        reading = replace(reading, id=person)
    lines = {}
    for column in (n for n in names if n != person):
        missing = sorted(columns.missing.get(column, ()))
        holders = _holders(cells[column], cells[person] if person else None, decimal, missing)
        outcome = described.get(column)
        is_key = not (outcome or column in columns.kept) and _is_key(column, cells[column], decimal)
        is_key |= column in grid.unnamed
        lines[column] = _line(column, holders, missing, is_key, decimal, outcome)
    listed = [line for column, line in lines.items() if column not in described]
    listed += ['"*" = { type = "number" }  # every column that is not named'] * wide
    if all(line.startswith("#") for line in listed):
        raise DataError("No column holds numbers, or levels that enough people share.")
    roles = {role: getattr(reading, role) for role in ("id", "sequence", "step", "split")}
    stated = [f"{role} = {_quoted(value)}" for role, value in roles.items() if value]
    stated = stated or ['# id = "patient"  # the column that names the person']
    if arms := outcomes.treatment:
        stated.append(f"treatment = {_quoted(str(columns.required(arms.name, OUTCOME)))}")
    return _TEMPLATE.format(
        name=_quoted(name),
        roles="\n".join(stated),
        key=NO_KEY,
        least=_LEAST,
        columns="\n".join(listed),
        outcomes="\n".join(lines[column] for column in described),
    )


def _described(outcomes: Outcomes, columns: Columns) -> dict[str, Outcome]:
    """By the file's spelling. A time's event and the treatment need levels, even as numbers."""
    found: dict[str, Outcome] = {}
    for each in (*outcomes.each, *filter(None, [outcomes.treatment])):
        name, event = (columns.required(n, OUTCOME) for n in (each.name, each.event))
        if each.type or name not in found:
            found[str(name)] = replace(each, event=event)
        if event:
            known = found[event].levels if event in found else ()
            found[event] = Outcome(event, "category", (*known, *filter(None, [each.event_level])))
    return found


def _cells(grid: Any, columns: Columns, names: list[str]) -> tuple[dict[str, Any], str | None]:
    names, batches, rows = [*dict.fromkeys(names)], [], 0
    for batch in grid.read({columns.position[name]: False for name in names}) if names else ():
        batches.append(batch)
        if (rows := rows + batch.n_rows) * len(names) > MAX_CELLS:
            break
    if names and not rows:
        raise DataError("The file has column names but no records.")
    parts = zip(names, zip(*(batch.columns for batch in batches), strict=True), strict=True)
    cells = {name: np.concatenate([*map(np.asarray, part)]) for name, part in parts}
    # The reader judges the decimal mark only from columns that it is to read as numbers.
    as_numbers = grid.read({columns.position[name]: True for name in names}) if names else ()
    return cells, next((batch.decimal for batch in as_numbers), None)


def _holders(cells: Any, people: Any, decimal: str | None, missing: list[str]) -> Counter[str]:
    """How many people hold each value."""
    if people is not None:
        pairs = zip(map(str, people), map(str, cells), strict=True)
        cells = cells[[*{pair: row for row, pair in enumerate(pairs)}.values()]]
    return tally(cells, decimal, missing)


def _is_id(name: str, cells: Any, decimal: str | None) -> bool:
    distinct = tally(cells, decimal)
    is_text = not any(to_number(value) is not None or " " in value for value in distinct)
    unique = len(distinct) == len(cells) > _LEAST
    return (named_like_key(name) and 20 * len(distinct) > len(cells)) or (is_text and unique)


def _is_key(name: str, cells: Any, decimal: str | None) -> bool:
    values = [to_number(str(cell), decimal) for cell in cells[:16_000]]
    try:
        check_keys(Table.of_values(np.array(values, float)[:, None], Schema((name,))), ())
    except DataError:
        return True
    return False


def _line(
    name: str,
    holders: Counter[str],
    missing: list[str],
    is_key: bool,
    decimal: str | None,
    outcome: Outcome | None,
) -> str:
    key = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _quoted(name)
    if is_key or not (name.isprintable() and len(name) <= MAX_NAME):
        return f"# {key} is left out: {'it looks like a key' if is_key else 'rename it'}"
    asked, stated = (outcome.type, outcome.levels) if outcome else (None, ())
    held = (v for v, n in holders.items() if n >= _LEAST and v.isprintable() and len(v) <= MAX_NAME)
    common = sorted_levels({*held, *stated})
    given = {v: _number(v, decimal) for v in holders if v not in MISSING_NUMBER}
    marked = [v for v in given if given[v] is None and any(to_number(v, m) for m in ".,")]
    if marked and all(given[v] is not None for v in set(given).difference(marked)):
        raise DataError(
            f"Column {name!r} has a comma, point or space that may group digits or mark decimals. "
            "Give the decimal mark: --decimal , or --decimal ."
        )
    values = np.array([v for v in given.values() if v is not None and abs(v) < 1e99])
    covered, remark = sum(holders[level] for level in common), ""
    numeric = asked in ("number", "time")
    if given and set(given) <= {"0", "1", "True", "False"} and not numeric:
        entry = 'type = "flag"'
    elif 2 * len(values) > len(given) and asked != "category":
        whole = not numeric and (values == np.round(values)).all() and len(values) == len(given)
        if whole and 1 < len(holders) == len(common) <= _FEW:
            steps = ", ".join(str(int(value)) for value in sorted(values))
            entry, remark = f'type = "ordinal", levels = [{steps}]', "a category, if unordered"
        else:
            kind = "count" if whole and values.min() == 0 and values.max() <= _MANY else "number"
            ends = "[{:.12g}, {:.12g}]".format(*_outward(values))
            entry = f'type = "{asked or kind}", range = {ends}'
            remark = "some cells hold text: correct it, or list it as missing" * (
                len(values) < len(given)
            )
    elif numeric:
        raise DataError(f"Outcome {name!r} is to be a {asked}, but does not hold numbers.")
    elif 2 * covered > holders.total():
        entry = f'type = "category", levels = [{", ".join(map(_quoted, common))}]'
        remark = "rare levels are left out" * (len(common) < len(holders))
    else:
        return f"# {key} is left out: too few people share its values"
    for setting in ("event", "event_level", "until") if outcome else ():
        if value := getattr(outcome, setting):
            entry += f", {setting} = {_quoted(value) if isinstance(value, str) else float(value)}"
    entry += f", missing = [{', '.join(map(_quoted, missing))}]" * bool(missing)
    return f"{key} = {{ {entry} }}" + f"  # {remark}" * bool(remark)


def _number(level: str, decimal: str | None) -> float | None:
    """A level's name has a decimal point already, unless its digits are grouped."""
    plain = to_number(level)
    return to_number(level, decimal) if plain is None else plain


def _outward(values: np.ndarray) -> tuple[float, float]:
    """Wider by a quarter at each end, for other sites, and then rounded. It does not cross 0."""
    low, high = values.min(), values.max()
    span = max(high - low, 1e-9 * abs(high)) if high > low else abs(high) or 1.0
    step = 10.0 ** math.floor(math.log10(span))
    ends = math.floor((low - span / 4) / step) * step, math.ceil((high + span / 4) / step) * step
    return max(ends[0], 0) if low >= 0 else ends[0], min(ends[1], 0) if high < 0 else ends[1]


def _quoted(text: str) -> str:
    """TOML's basic strings take JSON's escapes."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
