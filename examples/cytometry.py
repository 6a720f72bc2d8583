"""Find T-cell populations in five laboratories' flow cytometry, without pooling the cells.

The 121,410 cells are from the Lyoplate study of the Human Immunology Project Consortium (Maecker
and others 2012; Finak and others 2016), which also gated them by hand. The files are those of
github.com/Paul-Freulon/CytOpt, as DMC_DATA/hipc_cytometry/<laboratory>.csv: seven markers and
the gate as `label`.
"""

import os
from pathlib import Path

import pandas as pd

from dmc_dask import DistributedMixture, Reading
from dmc_dask.metrics import nmi

if not os.environ.get("DMC_DATA"):
    raise SystemExit("Set DMC_DATA to the folder that holds hipc_cytometry/.")
files = sorted(Path(os.environ["DMC_DATA"], "hipc_cytometry").glob("*.csv"))
mixture = DistributedMixture(10, reading=Reading(ignore=["label"])).fit(files)

for name, site in mixture.summary_["sites"].items():
    print(f"{name:<10}{site['records']:>8,} cells{site['bytes_sent'] / 1000:>6.0f} kB sent")

# Only because these files are public can we check the result against all the manual gates.
cells = pd.concat(map(pd.read_csv, files))
gates = cells.pop("label")
agreement = nmi(gates, mixture.predict(cells))
print(f"NMI with the manual gates: {agreement:.2f}")

mixture.report("cytometry.html")
print("The report is in cytometry.html")
