"""A small study, with its sites' files and its parties' keys."""

import numpy as np
import pandas as pd

from dmc_dask.io.studies import make_key

MARKER = "zq-marker"
TEXT = """\
name = "liver"
id = "patient"
coordinator = "<public key>"

[sites]
north = "<public key>"
south = "<public key>"

[columns]
age = { type = "number", unit = "years", range = [18, 100] }
bili = { type = "number", range = [1, 1000], transform = "log", missing = [0] }
admissions = { type = "count", range = [0, 50] }
stage = { type = "ordinal", levels = [1, 2, 3, 4] }
sex = { type = "category", levels = ["F", "M"] }

[outcomes]
died = { type = "category", levels = [0, 1] }

[privacy]
min_records = 11
"""


def patients(site, n):
    """Two clusters, and a column that the study does not list."""
    rng = np.random.default_rng([n, *site.encode()])
    sick = np.arange(n) % 2
    return pd.DataFrame(
        {
            "patient": [f"{MARKER}-{site}-{i}" for i in range(n)],
            "age": rng.normal(40 + 30 * sick, 3),
            "bili": np.exp(rng.normal(2 + 2 * sick, 0.2)),
            "admissions": rng.poisson(2 + 6 * sick),
            "stage": 1 + 2 * sick + rng.integers(2, size=n),
            "sex": rng.choice(["F", "M"], n),
            "died": rng.binomial(1, 0.1 + 0.5 * sick),
            "note": MARKER,
        }
    )


def write_study(folder, sizes, text=TEXT):
    """study.toml, and for each site NAME.csv and the home NAME. The coordinator's home is hub."""
    for site, n in sizes.items():
        patients(site, n).to_csv(folder / f"{site}.csv", index=False)
    sites = "".join(f'{site} = "{make_key(folder / site)}"\n' for site in sizes)
    text = text.replace('north = "<public key>"\nsouth = "<public key>"\n', sites)
    (folder / "study.toml").write_text(text.replace("<public key>", make_key(folder / "hub")))
    return folder / "study.toml"


def serving(site, mailbox="mail"):
    """The arguments of `dmc`, in the folder of `write_study`."""
    own = ("--site", site, "--data", f"{site}.csv", "--home", site)
    return ("serve", "study.toml", *own, "--mailbox", mailbox)


def mutations(original, count, seed, pieces=()):
    """Bytes with flips, cuts, repeats and insertions."""
    rng, pieces = np.random.default_rng(seed), [b"\0", b"\n", b"\xff", b'"', *pieces]
    for _ in range(count):
        made = original
        for _ in range(rng.integers(1, 4)):
            start = int(rng.integers(len(made) + 1))
            stop = start + int(rng.choice([0, 1, 1, 3, 20, len(made)]))
            choices = [b"", rng.bytes(1), made[start:stop] * 2, pieces[rng.integers(len(pieces))]]
            made = made[:start] + choices[rng.integers(4)] + made[stop:]
        if made != original:
            yield made
