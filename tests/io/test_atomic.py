import errno
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from dmc_dask.errors import DmcError, StorageError
from dmc_dask.io.atomic import check_target, staged, write_text


def make(path, text, **options):
    with staged(path, **options) as draft:
        draft.mkdir()
        (draft / text).write_text(text)


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def test_only_an_empty_folder_is_replaced_unasked(tmp_path):
    (tmp_path / "run").mkdir()
    make(tmp_path / "run", "old")
    with pytest.raises(DmcError, match="already exists"):
        make(f"file://{tmp_path}/run", "new")
    with pytest.raises(DmcError, match="is a folder"):
        write_text(tmp_path / "run", "new", replace=True)
    make(tmp_path / "run", "new", replace=True)
    assert listing(tmp_path) == ["run", "run/new"]


def test_a_result_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(DmcError), staged(tmp_path / "a.json") as draft:
        draft.write_text("ours")
        (tmp_path / "a.json").write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_the_old_result_survives_a_failed_rename(tmp_path, monkeypatch):
    make(tmp_path / "run", "old")
    rename = Path.rename

    def failing(path, target):
        if "partial" in path.name:
            raise OSError
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(OSError):
        make(tmp_path / "run", "new", replace=True)
    assert listing(tmp_path) == ["run", "run/old"]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    write_text("~/a.json", "ours")
    assert listing(tmp_path) == ["home", "home/a.json"]


def test_the_working_folder_is_never_a_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DmcError, match="working folder"):
        check_target("..", replace=True)


def test_a_write_that_does_not_fit_names_the_path_and_the_cause(tmp_path):
    code = """if True:
        import resource, numpy as np, pyarrow.parquet, pyarrow.csv, zarr
        from dmc_dask.errors import StorageError
        from dmc_dask.io.atomic import staged
        from dmc_dask.io.labels import Labelled, write_labels
        part = Labelled(np.arange(9999), np.random.default_rng(0).random(9999))
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        for suffix in "zarr", "csv", "parquet":
            try:
                with staged("run") as draft:
                    write_labels(draft / f"north.{suffix}", [part])
            except StorageError as error:
                print(error)
    """
    done = subprocess.run(
        [sys.executable, "-Bc", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == [
        f"Cannot write run/north.{suffix}: File too large." for suffix in ("zarr", "csv", "parquet")
    ]
    assert not listing(tmp_path)


@pytest.mark.parametrize("call", ["os.mkdir", "os.fsync", "os.replace"])
def test_a_disk_may_fill_at_any_step(call, tmp_path, monkeypatch):
    def full(*args, **options):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(call, full)
    with pytest.raises(StorageError, match=r"a\.json: No space left on device") as caught:
        write_text(tmp_path / "a.json", "text")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert not listing(tmp_path)
