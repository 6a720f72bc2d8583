from pathlib import Path

import pytest

from dmc_dask.errors import DmcError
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
