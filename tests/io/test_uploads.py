from itertools import count

import fsspec
import pytest

from dmc_dask.errors import DmcError
from dmc_dask.io.atomic import check_target, staged

OLD = {"summary.json": b"old", "a/1": b"old", "a/zarr.json": b"old", "stale": b"old"}
NEW = {"summary.json": b"new", "a/1": b"new", "a/zarr.json": b"new", "a/z/2": b"new"}


class Killed(BaseException):
    pass


def make(url, files):
    with staged(url, replace=True) as draft:
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)


def die_after(patch, kind, n_changes):
    """From then on the store hears nothing, as when a process is killed."""
    changes = count()

    def mortal(method):
        def call(*args, **options):
            if next(changes) >= n_changes:
                raise Killed
            return method(*args, **options)

        return call

    for name in ("put_file", "pipe_file", "cp_file", "rm_file"):
        patch.setattr(kind, name, mortal(getattr(kind, name)))


@pytest.mark.parametrize("before", [{}, OLD])
def test_a_kill_at_any_step_leaves_a_whole_result_and_no_draft_outlives_the_next(before, tmp_path):
    fs = fsspec.filesystem("memory")

    def held(folder):
        return {name.removeprefix(f"{folder}/"): fs.cat_file(name) for name in fs.find(folder)}

    def store(files):
        return {name[2:]: content for name, content in files.items() if name.startswith("a/")}

    outcomes = []
    for n_changes in count():
        run = f"{tmp_path}/{n_changes}/run[1]"
        if before:
            make(f"memory:/{run}", before)
        with pytest.MonkeyPatch.context() as patch:
            die_after(patch, type(fs), n_changes)
            try:
                make(f"memory:/{run}", NEW)
                break
            except Killed:
                pass
        assert "summary.json" not in held(run) or held(run) in (before, NEW)
        assert "a/zarr.json" not in held(run) or held(f"{run}/a") in map(store, (before, NEW))
        check_target(f"memory:/{run}", replace=True)
        outcomes.append((before, NEW).index(held(run)))
        make(f"memory:/{run}", NEW)
        assert held(f"{tmp_path}/{n_changes}") == {f"run[1]/{name}": b"new" for name in NEW}
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_a_failed_upload_leaves_only_the_old_result(tmp_path, monkeypatch):
    fs, url = fsspec.filesystem("memory"), f"memory:/{tmp_path}/run"
    make(url, OLD)
    put, calls = type(fs).put_file, count()

    def failing(*args):
        if next(calls):
            raise OSError
        put(*args)

    monkeypatch.setattr(type(fs), "put_file", failing)
    with pytest.raises(OSError):
        make(url, NEW)
    assert fs.cat(fs.find(str(tmp_path))) == {f"{tmp_path}/run/{name}": b"old" for name in OLD}


def test_a_bucket_is_no_target(monkeypatch):
    monkeypatch.setattr("dmc_dask.io.atomic.filesystem", lambda url: (None, "bucket"))
    with pytest.raises(DmcError, match="whole bucket"):
        check_target("s3://bucket")
