"""Differentially private fits through the secure sums, with owners' sites reached as text."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from dmc_dask import DistributedMixture, DmcError, Gaussian, Privacy, Reading, Site
from dmc_dask.coordinator.differential import PrivateSums
from dmc_dask.errors import SiteError
from dmc_dask.privacy import masks, noise
from dmc_dask.privacy.bounded.base import SENSITIVITY
from dmc_dask.protocol.messages import JoinRequest, SumsRequest, new_run, read_answer
from dmc_dask.protocol.sums import ModelsQuery, PrivateQuery
from dmc_dask.site.answer import answer_text
from tests.privacy.commands import dmc
from tests.privacy.private import CLINIC, TYPED, clinic, shown_epsilon, with_less_noise
from tests.studies import TEXT, write_study
from tests.summing import Owners

pytest.importorskip("opendp")

NAMES = "east", "north", "south", "west"
RHO = noise.allowance(1.0, 1e-6)
PLAIN = Privacy(epsilon=1, bounds=(-20, 20))


def owners_of(folder, sizes=(40, 40, 40), **settings):
    folder.mkdir(exist_ok=True)
    files = {name: str(folder / f"{name}.csv") for name in NAMES[: len(sizes)]}
    for seed, (file, size) in enumerate(zip(files.values(), sizes, strict=True)):
        clinic(size, seed)[0].to_csv(file, index=False)
    return Owners(folder, files, **{"policy": replace(CLINIC, budget=2.5)} | settings)


def spent(owners, name, run):
    """The epsilons that the site was charged, and the run's share of what one allows."""
    with owners.sites[name].ledger.open() as book:
        return [charge[1] for charge in book.charges()], sum(book.losses(run).values()) / RHO


def asked(owners, name, request, **changes):
    request = SumsRequest(**{f: getattr(request, f) for f in SumsRequest.model_fields} | changes)
    return read_answer(answer_text(owners.sites[name], request.text), request, name)


def first_step(owners, run=None):
    """The first request for EM's sums, from a run that is stopped before the sites get it."""
    made = []

    def stop(self, step):
        made.append(self._request([PrivateQuery(model=step.model, rho=RHO / 2, kind="drawn")]))
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PrivateSums, "_step", stop)
        owners.fit(1, TYPED, run)
    return made[0]


def test_only_masked_sums_leave_and_the_run_costs_its_epsilon_once(tmp_path):
    owners, run = owners_of(tmp_path, (2345, 1, 2000, 1500)), new_run()
    fitted = owners.fit(2, TYPED, run)
    table, ill = clinic(2000, 9)
    assert adjusted_rand_score(ill, fitted.model.predict(table)) > 0.85
    assert not fitted.releases and abs(fitted.summary["records"] - 5846) < 300
    assert fitted.summary["rounds"]["epsilon"] == 1
    assert fitted.summary["rounds"]["honest_sites"] == 2

    joining = [json.loads(made.text) for _, request, made in owners.seen if request.kind != "sums"]
    for made in joining:
        made["introduction"].pop("key")
    assert len(joining) == 4 and all(made == joining[0] for made in joining)
    words = np.concatenate([made.words for _, r, made in owners.seen if r.kind == "sums"])
    assert np.median(np.abs(words.view(np.int64) * 1.0)) > 2.0**61
    for name in NAMES:
        assert spent(owners, name, run) == ([1], pytest.approx(1, abs=1e-6))


def test_a_resumed_run_is_repeated_for_nothing_and_a_new_one_is_charged(tmp_path):
    owners, run = owners_of(tmp_path, silent={"north": 6}), new_run()
    with pytest.raises(SiteError):
        owners.fit(1, TYPED, run)
    assert spent(owners, "east", run)[0] == [1]
    owners.silent = {}
    first, again = (owners.fit(1, TYPED, run).model.components.means for _ in range(2))
    assert np.array_equal(first, again, equal_nan=True)
    assert spent(owners, "east", run) == ([1], pytest.approx(1, abs=1e-6))
    with pytest.raises(DmcError, match="spent this run's epsilon"):
        owners.fit(2, TYPED, run, seed=5, rounds=12)
    owners.fit(1, TYPED)
    with pytest.raises(SiteError, match="budget is spent"):
        owners.fit(1, TYPED)
    assert spent(owners, "east", run)[0] == [1, 1]


def test_a_voided_round_is_paid_for_and_the_others_then_add_more_noise(tmp_path, monkeypatch):
    sizes, real = [], noise.with_noise
    monkeypatch.setattr(noise, "with_noise", lambda *a: sizes.append(a[2]) or real(*a))
    owners, run = owners_of(tmp_path, silent={"north": 4}), new_run()
    fitted = owners.fit(1, TYPED, run, min_sites=2)
    assert list(fitted.summary["small_sites"]) == ["east", "south"]
    assert sizes[:11] == [2] * 11 and set(sizes[11:]) == {1}
    assert spent(owners, "east", run) == ([1], pytest.approx(1, abs=1e-6))


def test_a_site_holds_a_run_to_the_epsilon_that_it_charged(tmp_path):
    owners = owners_of(tmp_path)
    request = first_step(owners)
    assert spent(owners, "east", request.run) == ([], 0)

    def code(share, **changes):
        query = PrivateQuery(model=request.queries[0].model, rho=share * RHO, kind="drawn")
        return getattr(asked(owners, "east", request, queries=(query,), **changes), "code", None)

    assert [code(1.01), code(0.6), code(0.6), code(0.5), code(0.39)] == [
        "spent", None, None, "spent", None,
    ]  # fmt: skip
    fewer = replace(request.roster, members=request.roster.members[:2])
    assert code(0.6, roster=fewer) == code(0.1, privacy=Privacy(epsilon=100)) == "spent"
    assert spent(owners, "east", request.run) == ([1], pytest.approx(0.99))

    # A small first charge does not open the way to the owner's whole epsilon.
    run = new_run()
    assert code(1e-3, run=run, privacy=Privacy(epsilon=0.1)) is None
    assert code(0.5, run=run) == "spent" and spent(owners, "east", run)[0] == [1, 0.1]


def test_a_mask_never_hides_two_answers(tmp_path):
    owners = owners_of(tmp_path)
    request = first_step(owners)
    first = asked(owners, "east", request)
    assert asked(owners, "east", request).text == first.text
    clinic(41)[0].to_csv(tmp_path / "east.csv", index=False)
    first_step(owners, request.run)  # The run is opened anew, on the changed file.
    assert asked(owners, "east", request).code == "changed"


def test_an_epsilon_allows_no_other_sum_and_the_gate_no_private_one(tmp_path):
    owners = owners_of(tmp_path)
    request = first_step(owners)
    thin = request.queries[0].model_copy(update={"honest": 3})
    assert asked(owners, "east", request, queries=(thin,)).code == "roster"
    plain = ModelsQuery(models=(request.queries[0].model,))
    for queries in (plain,), (*request.queries, plain), request.queries * 2:
        assert asked(owners, "east", request, queries=queries).code == "unsupported"
    joining = JoinRequest(run=new_run(), family=TYPED, join="masked")
    assert json.loads(answer_text(owners.sites["east"], joining.text))["code"] == "unsupported"
    owners.sites["east"] = replace(owners.sites["east"], policy=Privacy())
    for privacy in Privacy(), CLINIC:
        assert asked(owners, "east", request, privacy=privacy).code == "epsilon"


def test_the_strictest_owner_sets_the_noise(tmp_path):
    owners, run = owners_of(tmp_path), new_run()
    owners.sites["east"] = replace(owners.sites["east"], policy=replace(CLINIC, epsilon=0.5))
    summary = owners.fit(1, TYPED, run).summary
    assert summary["rounds"]["epsilon"] == 0.5 and "mostly noise" in " ".join(summary["notes"])
    share = noise.allowance(0.5, 1e-6) / RHO
    assert spent(owners, "east", run) == ([0.5], pytest.approx(share))


def test_sites_that_cannot_share_the_noise_release_and_the_run_says_so(tmp_path):
    owners, run = owners_of(tmp_path, (900, 900, 900)), new_run()
    owners.sites["south"] = replace(owners.sites["south"], policy=Privacy())
    fitted = owners.fit(2, TYPED, run)
    assert [made.privacy.epsilon for made in fitted.releases] == [1, 1, None]
    assert not owners.n_sums and spent(owners, "east", run) == ([1], 0)
    (note,) = [note for note in fitted.summary["notes"] if "whole noise" in note]
    assert "'south' has no epsilon" in note and "gate alone" in note

    fitted = owners_of(tmp_path / "few", policy=replace(CLINIC, max_rounds=0)).fit(1, TYPED)
    assert len(fitted.releases) == 3 and "10 rounds" in " ".join(fitted.summary["notes"])


def test_sites_may_differ_in_their_columns_and_ranges():
    table, ill = clinic(9000)
    sites = [
        table[:3000],
        table[3000:6000].drop(columns=["sex", "crp"]),
        table[6000:].iloc[:, ::-1],
    ]
    fitted = DistributedMixture(2, TYPED, privacy=CLINIC).fit(sites)
    assert adjusted_rand_score(ill, fitted.predict(table)) > 0.85


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model is mostly noise")
@pytest.mark.parametrize("seen", ["total", "half"])
def test_a_person_cannot_be_told_from_the_sums_unless_the_noise_is_cut(seen, monkeypatch):
    """The person has 30 rows. For "half", two of the four sites hand over what they sent."""
    rng, totals, real = np.random.default_rng(0), [], noise.with_noise
    rows = [
        pd.DataFrame(rng.normal(size=(8, 2)), columns=["a", "b"]).assign(who=range(8))
        for _ in NAMES
    ]
    person = pd.DataFrame({"a": 19.0, "b": rng.normal(size=30), "who": 99})
    before, after = ([Site(name, own) for name, own in zip(NAMES, each, strict=True)]
                     for each in (rows, [pd.concat([rows[0], person]), *rows[1:]]))  # fmt: skip

    def noting(sums, rho, honest):
        totals.append((rho, real(sums, rho, honest)))
        return totals[-1][1]

    def statistic(sites):
        """The steps' counts, each weighted as in the likelihood ratio."""
        totals.clear()
        settings = {"local_components": 1, "n_virtual": 0, "n_init": 1, "privacy": PLAIN}
        fitted = DistributedMixture(1, Gaussian("diag"), reading=Reading(id="who"), **settings)
        fitted.fit(sites)
        if seen == "total":
            return fitted.summary_["records"]
        honest = [step for i, step in enumerate(totals) if i % 4 < 2]
        return sum(rho * sums[0] / SENSITIVITY for rho, sums in honest)

    monkeypatch.setattr(noise, "with_noise", noting)
    assert shown_epsilon(statistic, before, after, 50) < 1
    with_less_noise(monkeypatch)
    assert shown_epsilon(statistic, before, after, 40) > 1


def test_masks_with_all_sites_cancel():
    secrets = [bytes([i + 1]) * 32 for i in range(30)]
    keys, words = list(map(masks.public_key, secrets)), np.arange(3, dtype=np.uint64)
    sent = [masks.masked(words, own, i, keys, b"", with_all=True) for i, own in enumerate(secrets)]
    assert masks.add(sent).tolist() == [0, 30, 60]
    assert sent[0].tolist() != masks.masked(words, secrets[0], 0, keys, b"").tolist()


def test_a_study_gives_the_types_and_a_whole_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_study(tmp_path, dict.fromkeys(NAMES[:3], 600), TEXT + "epsilon = 2\nbudget = 2\n")
    dmc("fit east.csv north.csv south.csv --study study.toml -k 2 -o run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["rounds"]["epsilon"] == 2 and summary["findings"]["source"] == "model"
    assert not (tmp_path / "run/releases").exists()
    assert "epsilon of 2 and" in dmc("ledger north.csv")
