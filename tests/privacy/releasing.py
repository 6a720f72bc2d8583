"""Making releases directly, and records to plant among others."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, issparse, vstack

from dmc_dask import Privacy
from dmc_dask.privacy.local import Request, fit_and_release
from dmc_dask.records.convert import as_block
from dmc_dask.records.source import Source

DEFAULT = Privacy()
OPEN = Privacy(max_auc=1)  # the least noise that the gate adds, so the hardest case for the rest


def source(data, family, schema=None):
    return Source.of(as_block(data, family, schema))


def release(data, family, k=3, local=None, privacy=DEFAULT, seed=0):
    request = Request(family, k, local, privacy, seed)
    return fit_and_release("site", source(data, family), request)[0]


def joined(*parts):
    if isinstance(parts[0], list):
        return [record for part in parts for record in part]
    if isinstance(parts[0], pd.DataFrame):
        return pd.concat(parts, ignore_index=True)
    return vstack(parts, format="csr") if issparse(parts[0]) else np.vstack(parts)


def far_records(case, n):
    """Distinct records that lie close together, and far from all those of a case."""
    data, rng = case.data, np.random.default_rng(1)
    if isinstance(data, pd.DataFrame):
        numeric = data.select_dtypes("float").columns
        far = data.dropna().iloc[:n].copy()
        for name in far.columns.difference(numeric):
            far[name] = [f"rare{i}" for i in range(n)]
        far[numeric] = 600 + rng.normal(size=(n, len(numeric)))
        return far
    if issparse(data):
        counts = np.zeros((n, data.shape[1]))
        counts[:, -20:] = 5 + rng.poisson(2, (n, 20))
        return csr_array(counts)
    if isinstance(data, list) and data[0].ndim == 1:
        return [np.array(list("adcb" * 6 + "adcb"[: i % 4] + "adcb" * (i // 4))) for i in range(n)]
    if isinstance(data, list):
        return [600 + rng.normal(size=(15, data[0].shape[1])) for _ in range(n)]
    return -600 + rng.normal(size=(n, data.shape[1]))
