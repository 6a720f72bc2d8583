import numpy as np
import pandas as pd
import pytest

from dmc_dask.errors import DmcError
from dmc_dask.io.labelings import open_labelings, read_labelings
from dmc_dask.io.labels import Labelled, write_labels
from dmc_dask.records.reading import Reading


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


def test_frames_and_files_agree_on_labels_and_gaps(write, tmp_path):
    table = pd.DataFrame(
        {"a": ["01", None, "-9", "1"], "ID ": ["007", "NA", "1.0", "1"], "b": [1, -1, None, 1]}
    ).assign(note="x")
    table.to_parquet(tmp_path / "a.parquet")
    text = write("a,ID ,b,note\n01,007,1,x\n,NA,-1.0,x\n-9,1.0,NA,x\n1,1,\uff11,x")
    for source in (table, tmp_path / "a.parquet", text):
        (found,) = read_labelings([source], Reading(id="id", ignore="note", missing="-9"))
        assert found.names == ["a", "b"] and found.ids.tolist() == ["007", "NA", "1.0", "1"]
        assert (found.codes < 0).T.tolist() == [[False, True, True, False]] * 2
        assert (found.codes[0] == found.codes[3]).tolist() == [False, True]


def test_one_label_is_not_split_by_its_spelling(files):
    codes = open_labelings(files(a="s,t 1,1.1 1.0,1.10 01,1.1"), Reading()).codes
    assert codes.T.tolist() == [[0, 0, 1], [0, 1, 0]]
    paths = files(a="s,t gold,1 Gold,2 gold,2")
    with pytest.raises(DmcError, match="differ only in case"):
        open_labelings(paths, Reading())
    assert open_labelings(paths, Reading(keep="s")).codes[:, 0].tolist() == [0, 1, 0]


def test_measurements_are_no_labels(files):
    paths = files(a="id,s,bmi " + " ".join(f"{i},{i % 2}.5,2{i % 15}.5" for i in range(30)))
    with pytest.raises(DmcError, match=r"'bmi' of a holds measurements.*dmc ensemble"):
        open_labelings(paths, Reading(id="id"))
    assert open_labelings(paths, Reading(id="id", keep="bmi")).names == ["s", "bmi"]


def test_a_missing_code_counts_in_an_array_file(tmp_path):
    np.save(tmp_path / "a.npy", [[0, 5], [5, 5], [5, 0]])
    joined = open_labelings([tmp_path / "a.npy"], Reading(missing=0))
    assert joined.codes.tolist() == [[-1, 0], [0, 0], [0, -1]]


def test_labels_keep_their_numbers_through_a_folder_of_large_files(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).integers(-1, 30, (40_000, 2)), columns=["s", "t"])
    table[:30_000].to_csv(tmp_path / "1.csv", index=False)
    table.iloc[30_000:, ::-1].to_parquet(tmp_path / "2.parquet")
    joined = open_labelings([tmp_path], Reading())
    codes = joined.codes[joined.places]
    np.testing.assert_array_equal(codes < 0, table < 0)
    for found, given in zip(codes.T, table.to_numpy().T, strict=True):
        assert len(set(zip(found, given, strict=True))) == len(set(found)) == 31


def test_a_header_of_labels_must_be_declared_and_costs_no_row(files):
    for text in ("a,x a,y b,y", "0,1 1,1"):
        with pytest.raises(DmcError, match="--names"):
            open_labelings(files(a=text), Reading())
    assert len(open_labelings(files(a="0,1 0,1 1,1 0,1"), Reading(header=1)).codes) == 3


def test_an_object_that_nobody_labelled_keeps_its_place(files):
    joined = open_labelings(files(a="p,q 0,0 , 1,1 , "), Reading())
    assert joined.codes[:, 0].tolist() == [0, -1, 1, -1]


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


def test_without_ids_a_large_file_gives_the_same_rows_in_any_order(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).integers(-1, 4, (25_000, 3)), columns=[*"stu"])
    found = []
    for rows in (table, table.sample(frac=1, random_state=0)):
        rows.to_csv(tmp_path / "a.csv", index=False)
        joined = open_labelings([tmp_path / "a.csv"], Reading())
        found.append(rows.to_numpy()[np.argsort(joined.places)])
        np.testing.assert_array_equal(found[-1] < 0, joined.codes < 0)
    np.testing.assert_array_equal(*found)
