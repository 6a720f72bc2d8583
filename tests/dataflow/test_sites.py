import pickle

import pytest

from dmc_dask.dataflow import sites
from dmc_dask.dataflow.sites import Holding, run_at_site
from dmc_dask.errors import SiteError
from dmc_dask.records.reading import Reading

CELL = "Zq9marker"


class Panic(BaseException):
    pass


@pytest.mark.parametrize("error", [ValueError(CELL), ValueError(CELL + "\udc80"), Panic(CELL)])
@pytest.mark.parametrize("log_is_writable", [True, False])
def test_an_unforeseen_error_stays_at_the_site(tmp_path, monkeypatch, error, log_is_writable):
    def task(_):
        raise error

    monkeypatch.setattr(sites, "_held", lambda name, _: Holding(name, "north.csv", home=tmp_path))
    if not log_is_writable:
        (tmp_path / "errors.log").mkdir()
    with pytest.raises(SiteError, match=type(error).__name__) as caught:
        run_at_site("north", None, Reading(), 1, task)
    assert caught.value.__context__ is None and CELL.encode() not in pickle.dumps(caught.value)
    if log_is_writable:
        assert CELL in (tmp_path / "errors.log").read_text()
