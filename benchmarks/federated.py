"""The jobs across four sites that everything.py times, for each family, beside pooled.py."""

from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pooled
import scipy.sparse
import zarr
from gaussian import overlapping
from hmm import draw, random_truth
from operations import noisy_labelings, rows

import dmc_dask as dmc

LEVELS = ["c6", "c7", "c8", "c9"]


def families(scale):
    """Each family, its options on the command line, its records and their number of clusters."""
    rng = np.random.default_rng(1)
    numbers = overlapping(rows(200_000, scale), 12, 8, seed=1).round(5)
    yield dmc.Gaussian(), ["--family", "gaussian"], pd.DataFrame(numbers).add_prefix("c"), 8

    frame = pd.DataFrame(overlapping(rows(100_000, scale), 10, 5).round(5)).add_prefix("c")
    frame[LEVELS] = np.array(list("abcd"))[np.digitize(frame[LEVELS], [-1, 0, 1])]
    levels = ["--categorical", ",".join(LEVELS)]
    yield dmc.Mixed(LEVELS), ["--family", "gaussian", *levels], frame, 5
    yield dmc.Tabular(LEVELS), levels, frame.assign(c0=np.exp(frame["c0"]).round(5)), 5

    n, topics = rows(40_000, scale, 400), rng.dirichlet(np.full(10_000, 0.02), 8)
    terms = np.concatenate([rng.choice(10_000, n // 8 * 60, p=topic) for topic in topics])
    cells = np.array([np.arange(len(terms)) // 60, terms], np.int32)
    texts = scipy.sparse.csr_array((np.ones(len(terms)), tuple(cells)))
    yield dmc.VonMisesFisher(), ["--family", "vmf"], texts[rng.permutation(texts.shape[0])], 8

    for family in dmc.CategoricalHMM(pooled.N_STATES), dmc.GaussianHMM(pooled.N_STATES):
        lengths = rng.integers(10, 90, rows(1000, scale, 120))
        options = ["--family", family.name, "--states", family.n_states, "--sequence", "id"]
        yield family, options, draw(random_truth(family, 3, rng), lengths, rng), 3


def most_tried(k):
    return k + 4  # where our own search for k stops


def across_sites(scale, folder):
    fresh = (folder / str(i) for i in count())
    for family, _, records, k in families(scale):
        name, peer = family.name, pooled.PEERS[family.name]
        sites, ours = [records[i::4].copy() for i in range(4)], dmc.DistributedMixture(k, family)
        fit = partial(ours.fit, sites)
        yield f"fit across sites, {name}", fit, {peer: partial(pooled.fit, name, records, k)}
        if scale <= 1:  # the peer would take many minutes
            sweep = partial(pooled.choose, name, records, most_tried(k))
            choose = partial(dmc.DistributedMixture("auto", family).fit, sites)
            yield f"choice of k, {name}", choose, {peer: sweep}
        model = pooled.fit(name, records[: rows(1000, 1)], k)

        def label(ours=ours, sites=sites):
            ours.label(sites, next(fresh))

        def theirs(name=name, model=model, sites=sites):
            for site in sites:
                labels = pooled.label(name, model, site)  # it is spared computing a confidence
                zarr.save_group(next(fresh), labels=labels, confidence=labels.astype("f4"))

        yield f"label, {name}", label, {f"{peer} and zarr": theirs}
        report = partial(ours.report, folder / "report.html", replace=True)
        yield f"report, {name}", report, {"(our fit)": fit}
        yield f"audit, {name}", partial(dmc.audit, ours.releases_[0], sites[0]), {"(our fit)": fit}


def write_sites(records, folder):
    folder.mkdir()
    for i, name in enumerate("abcd"):
        own = records[i::4]
        if scipy.sparse.issparse(own):
            scipy.sparse.save_npz(folder / f"{name}.npz", own)
            continue
        if isinstance(own, list):
            ids = np.arange(len(own)).repeat(list(map(len, own))) + i * len(records)
            own = pd.DataFrame(np.concatenate(own).round(5)).add_prefix("c").assign(id=ids)
        own.to_csv(folder / f"{name}.csv", index=False)
    return sorted(folder.iterdir())


def command(*arguments):
    return ["-m", "dmc_dask", *arguments]


def commands(scale, folder):
    release, out = folder / "a.json", folder / "out.csv"
    for family, options, records, k in families(scale):
        name = family.name
        files = write_sites(records, folder / name)
        run = folder / f"{name}-run"
        reading = options[-2:] if family.sequential else []

        def script(job, files, k=k, name=name, baseline=False):
            peer = pooled.PEERS[name]
            call = [Path(pooled.__file__), job, name, k, folder / "model", out, *files]
            return {f"(a fit: {peer.strip('()')})" if baseline else peer: call}

        fit = command("fit", *files, *options, "-o", run, "--force", "-k")
        if scale <= 1 and name == "gaussian":
            yield f"dmc fit -k auto, {name}", [*fit, "auto"], script("choose", files, most_tried(k))
        yield f"dmc fit, {name}", [*fit, k], script("both", files)
        ours = command("label", run, files[0], *reading, "-o", out, "--force")
        yield f"dmc label, {name}", ours, script("label", files[:1])
        ours = command("release", files[0], *options, "-k", k, "-o", release, "--force")
        yield f"dmc release, {name}", ours, script("fit", files[:1], baseline=True)
        ours = command("audit", release, files[0], *reading)
        yield f"dmc audit, {name}", ours, script("fit", files[:1], baseline=True)
        releases = sorted((run / "releases").iterdir())
        ours = command("merge", *releases, "-k", k, "-o", folder / "merged", "--force")
        yield f"dmc merge, {name}", ours, script("both", files, baseline=True)

    if find_spec("ccHBGF"):
        file, labelings = folder / "labelings.csv", noisy_labelings(rows(200_000, scale), 15, 7)
        pd.DataFrame(labelings).add_prefix("c").to_csv(file, index=False)
        code = (
            "import sys, pandas as pd; from ccHBGF import find_consensus as find;"
            "pd.Series(find(pd.read_csv(sys.argv[1]).to_numpy(), 7)).to_csv(sys.argv[2])"
        )
        ours = command("consensus", file, "-k", 7, "-o", out, "--force")
        yield "dmc consensus", ours, {"ccHBGF": ["-c", code, file, out]}
