import copy

import pytest

from dmc_dask.report.simulation import simulation_report
from dmc_dask.simulation import simulate
from tests.report.pages import Page, records, report_of

QUICK = {"sites": 3, "partition": "dirichlet", "n_virtual": 1000, "n_init": 2}


@pytest.fixture(scope="module")
def simulation():
    return simulate(records(900, 0), 3, trials=2, **QUICK)


def with_likelihoods(simulation, alone, shared, pooled):
    summary = copy.deepcopy(simulation.summary)
    means = {"average local": alone, "global": shared, "pooled": pooled}
    for row in summary["results"]:
        if row["measure"] == "log_likelihood" and row["model"] in means:
            row["mean"] = means[row["model"]]
    return Page(simulation_report(summary)).text


@pytest.mark.parametrize(
    ("means", "answer"),
    [
        ((-9, -6, -5), "Sharing models gives 75% of what pooling would gain"),
        ((-9, -4.9, -5), "Sharing models does as well as pooling"),
        ((-480_000, -11, -5), "Sharing models beats the average site, but scores 6 below pooling"),
        ((-6, -7, -5), "Sharing models does worse than the average site alone"),
        ((-5, -5, -5), "Pooling would gain these sites little"),
        ((-5, -5.001, -5), "Pooling would gain these sites little"),
    ],
)
def test_the_answer_follows_the_figures(simulation, means, answer):
    assert with_likelihoods(simulation, *means).startswith(answer)


def test_without_a_finite_likelihood_the_clusters_decide(simulation):
    assert "(NMI with the pooled fit; higher" in with_likelihoods(simulation, None, -6, -5)


def test_every_model_is_shown_with_its_spread(simulation, tmp_path):
    page = report_of(simulation, tmp_path)
    for row in simulation.table.query("measure == 'nmi_pooled'").itertuples():
        assert f"{row.model} {row.mean:.3f}" + f" ± {row.sd:.3f}" * (row.sd > 0) in page.text
    assert "privacy" in page.ids


def test_a_sweep_names_its_best_and_worst_values(tmp_path):
    sweep = {"local_components": [1, "auto"]}
    # Rounds would take both to the same fit, and leave the order to chance.
    found = simulate(records(900, 0), 3, trials=1, sweep=sweep, rounds=0, **QUICK)
    page = report_of(found, tmp_path)
    assert page.text.startswith("With local_components = auto")
    assert "With the worst, local_components = 1" in page.text and "figures" in page.ids
