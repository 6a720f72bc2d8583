"""`dmc demo`: the main job, on data that scikit-learn ships."""

from pathlib import Path
from typing import Annotated

import typer

from dmc_dask.cli import options as opt
from dmc_dask.cli.display import say, show_table

CLINICS = {"north": 0.02, "east": 0.06, "south": 0.9}  # how strongly each draws malignant cases
COLUMNS = ["mean radius", "mean texture", "mean smoothness", "mean concave points", "worst area"]
OUTCOMES = ["diagnosis", "worst concavity"]


def demo(
    output: Annotated[
        str | None, typer.Option("-o", metavar="RUN", help="Keep the run in this folder.")
    ] = None,
    force: opt.Force = False,
) -> None:
    """Cluster breast-mass measurements held by three sites, and compare with pooling them."""
    from tempfile import TemporaryDirectory

    import numpy as np
    from sklearn.datasets import load_breast_cancer
    from sklearn.metrics import adjusted_rand_score

    from dmc_dask import Mixture, Tabular
    from dmc_dask.cli.fit import fit_and_label
    from dmc_dask.coordinator.settings import Settings
    from dmc_dask.coordinator.sites import as_sites

    say(
        "569 breast masses (Wolberg, Street and Mangasarian, University of Wisconsin).\n"
        "Sites north and east get mostly benign cases, and south mostly malignant ones.\n"
        "Each sends only parameters and sums. The two outcomes have no part in the fit."
    )
    data = load_breast_cancer(as_frame=True)
    table = data.data.assign(diagnosis=data.target_names[data.target])[[*COLUMNS, *OUTCOMES]]
    records = table[COLUMNS]
    chances = np.array([list(CLINICS.values()), [1 - share for share in CLINICS.values()]])
    rng = np.random.default_rng(0)
    home = np.array([rng.choice(len(CLINICS), p=p / p.sum()) for p in chances[data.target]])
    with TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.csv") for name in CLINICS]
        for i, file in enumerate(files):
            table[home == i].to_csv(file, index=False)
        outcomes = opt.outcomes(OUTCOMES, None)
        settings = Settings(2, Tabular(), Tabular(), rounds="auto", outcomes=outcomes)
        run = fit_and_label(as_sites(files), settings, output or f"{folder}/run", force)

    models = {
        "Across the sites": run.model,
        "All records pooled": Mixture(2).fit(records),
        **{
            f"Site {name} alone": Mixture(2).fit(records[home == i])
            for i, name in enumerate(CLINICS)
        },
    }
    rows = [
        (
            name,
            f"{model.score(records):.3f}",
            f"{adjusted_rand_score(data.target, model.predict(records)):z.2f}",
        )
        for name, model in models.items()
    ]
    say("")
    show_table(
        "On all 569 records",
        ["Model", "Log-likelihood", "Agreement with the diagnosis (ARI)"],
        rows,
    )
    if output:
        say(f"The run is in {output}; open its report.html")
    say("Next, on your own files: dmc fit a.csv b.csv c.csv -k auto -o run")
