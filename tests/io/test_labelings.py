import numpy as np
import pytest

from dmc_dask.errors import DmcError
from dmc_dask.io.labelings import open_labelings
from dmc_dask.io.labels import Labelled, write_labels
from dmc_dask.io.reading import Reading


@pytest.fixture
def files(tmp_path):
    def write(**texts):
        for name, text in texts.items():
            (tmp_path / f"{name}.csv").write_text(text.replace(" ", "\n") + "\n")
        return [tmp_path / f"{name}.csv" for name in texts]

    return write


def test_files_join_on_ids_as_typed(files):
    paths = files(a="id,s,t 7,x,p 007,y, 9,x,-1", b="s,id u,10 v,007 v,7")
    joined = open_labelings(paths, Reading(id="id"))
    assert joined.names == ["a:s", "t", "b:s"]
    assert joined.ids.tolist() == ["7", "007", "9", "10"]
    assert joined.codes[joined.places].tolist() == [[0, 0, 1], [1, -1, 1], [0, -1, -1], [-1, -1, 0]]


@pytest.mark.parametrize("suffix", ["zarr", "csv", "parquet"])
def test_our_own_label_files_are_one_labeling(files, tmp_path, suffix):
    ours = Labelled(np.array([0, 1, -1]), np.array([0.9, 0.8, 0]), np.array(["=1", "007", "c"]))
    write_labels(tmp_path / f"ours.{suffix}", [ours])
    paths = [tmp_path / f"ours.{suffix}", *files(old="id,s 007,x =1,y")]
    joined = open_labelings(paths, Reading(id="id"))
    assert joined.names == ["ours", "s"]
    assert joined.codes[joined.places].tolist() == [[0, 1], [1, 0], [-1, -1]]


def test_a_column_to_ignore_need_be_in_only_one_file(files):
    paths = files(a="id,s,note 1,x,p 2,y,q", b="id,t 1,x 2,y")
    assert open_labelings(paths, Reading(id="id", ignore=("note",))).names == ["s", "t"]
    with pytest.raises(DmcError, match="'nose'"):
        open_labelings(paths, Reading(id="id", ignore=("nose",)))


@pytest.mark.parametrize(
    ("second", "id", "message"),
    [
        ("id,t 01,x 02,y 02,y", "id", "'02' is repeated in b"),
        ("id,t 01,x ,y", "id", "Row 2 of b has no id"),
        ("key,t 01,x 02,y", "id", "b.csv.*no column 'id'"),
        ("id,t 1,x 2,y", "id", "shares no labelled id"),
        ("id,t 03,x 02,y 01,y", None, "--id"),
    ],
)
def test_rows_that_cannot_be_matched(files, second, id, message):
    with pytest.raises(DmcError, match=message):
        open_labelings(files(a="id,s 01,x 02,y 03,y", b=second), Reading(id=id))


def test_without_ids_rows_match_by_position(files):
    paths = files(a="s,t x,p x,p y,q", b="u,v x,p y,p y,q", short="w,z x,p y,q")
    assert open_labelings(paths[:2], Reading()).codes[:, 2].tolist() == [0, 1, 1]
    with pytest.raises(DmcError, match="cannot be matched"):
        open_labelings(paths, Reading())
