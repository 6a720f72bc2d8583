"""A study's file, and the key that a party keeps in its home."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path

from locket import lock_file

from dmc_dask.errors import DmcError
from dmc_dask.io.atomic import Location, absolute, filesystem, reaching, staged, writing
from dmc_dask.protocol.keys import Key, PublicKey
from dmc_dask.protocol.study import Study
from dmc_dask.protocol.study_file import MAX_BYTES, parse_study

KEY_FILE = "key.json"


def read_study(study: Study | Location) -> Study:
    """From its TOML file. A `Study` is returned as it is."""
    if isinstance(study, Study):
        return study
    if not isinstance(study, str | os.PathLike):
        raise DmcError("study must be the path of a study's TOML file.")
    fs, inner = filesystem(absolute(study))
    try:
        with reaching(study), fs.open(inner, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        parsed = parse_study(content.decode("utf-8-sig"), os.fspath(study))
        return replace(parsed, path=absolute(study))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DmcError(f"{study}, line {line}: it is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise DmcError(f"Cannot read the study {study}: {error.strerror or 'not found'}.") from None


def make_key(home: Location) -> str:
    """Make a party's key in its home, unless it has one. Returns the public half, for the study."""
    folder = Path(absolute(home))
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with lock_file(str(folder / "key.lock")):
            if not (folder / KEY_FILE).exists():
                document = {
                    "format": "dmc-key",
                    "version": 1,
                    "secret": Key.generate().secret.hex(),
                }
                with staged(folder / KEY_FILE) as draft:
                    draft.touch(mode=0o600)
                    draft.write_text(json.dumps(document) + "\n")
    return str(read_key(folder).public)


def read_key(home: Location) -> Key:
    path = Path(absolute(home), KEY_FILE)
    if not path.exists():
        raise DmcError(f"{home} has no key. Make one with: dmc key --home {home}")
    try:
        document = json.loads(path.read_bytes())
        if document["version"] == 1 and len(secret := bytes.fromhex(document["secret"])) == 32:
            return Key(secret)
    except (ValueError, LookupError, TypeError):
        pass
    raise DmcError(f"{path} is damaged, or of a newer version. Restore it, or upgrade dmc-dask.")


def key_in_study(study: Study, home: Location, site: str | None = None) -> Key:
    """The key of a site or of the coordinator, once it is clear that the study names it."""
    if site is not None and site not in study.sites:
        raise DmcError(f"The study has no site {site!r}. Its sites are: {', '.join(study.sites)}.")
    parties: dict[str, PublicKey | None] = {"the coordinator": study.coordinator}
    parties |= {f"site {name!r}": key for name, key in study.sites.items()}
    if lacking := [party for party, key in parties.items() if key is None]:
        raise DmcError(
            f"The study lacks the key of {lacking[0]}. Each party's `dmc key` prints it."
        )
    if not study.sites:
        raise DmcError("The study lists no site. Add each to [sites], with its `dmc key`.")
    key, party = read_key(home), "the coordinator" if site is None else f"site {site!r}"
    if key.public != parties[party]:
        raise DmcError(
            f"The key in {home} is not the one that the study gives for {party}. Name the right "
            "--home, or have the study list what `dmc key` prints for this one."
        )
    return key
