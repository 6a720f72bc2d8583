"""Combine a new clustering with segmentations whose features are long gone.

The objects are the 178 wines that scikit-learn ships (UCI Wine, by M. Forina and others). The
old segmentations are made up here, each from one measurement and for only some of the wines.
"""

import pandas as pd
from sklearn.datasets import load_wine

from dmc_dask import Consensus, Ensemble, Reading, Site
from dmc_dask.metrics import nmi

wines, cultivar = load_wine(return_X_y=True, as_frame=True)
wines.index = cultivar.index = pd.Index([f"{i:03}" for i in wines.index], name="wine")


def bands(column, names, share, seed):
    known = wines.pop(column).sample(frac=share, random_state=seed)
    return pd.qcut(known, len(names), labels=names)


old = pd.concat(
    {
        "strength": bands("alcohol", ["light", "medium", "strong"], 0.9, 0),
        "colour": bands("color_intensity", ["pale", "deep"], 0.8, 1),
        "grade": bands("flavanoids", ["D", "C", "B", "A"], 0.9, 2),
        "body": bands("proline", ["thin", "round", "full"], 0.7, 3),
    },
    axis=1,
)
alone = Consensus(3).fit(old)

# A laboratory holds the other nine measurements, and shares only ids and labels.
together = Ensemble(3, reading=Reading(id="wine")).fit([Site("lab", wines)], segmentations=[old])

print("NMI with the true cultivars")
for name, labels in old.items():
    print(f"  {name:<24}{nmi(labels, cultivar[old.index]):.2f}")
print(f"  {'the four combined':<24}{nmi(alone.labels_, cultivar[old.index]):.2f}")
print(f"  {'with the laboratory':<24}{nmi(together.labels_, cultivar[together.ids_]):.2f}")
print("\nThe least certain wines")
print(pd.Series(together.confidence_, together.ids_).nsmallest(3).round(2).to_string())
