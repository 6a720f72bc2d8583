import dataclasses
import functools
import http.server
import lzma
import pickle
import subprocess
import sys
import threading
import zipfile

import fsspec
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import xarray
import zarr

from dmc_dask import Gaussian, Mixed, VonMisesFisher
from dmc_dask.errors import DataError
from dmc_dask.io import files
from dmc_dask.io.files import find_files, site_name
from dmc_dask.io.records import read_records, refuse_absent
from dmc_dask.protocol.messages import ReleaseRequest, new_run, read_request
from dmc_dask.records import cells
from dmc_dask.records.convert import as_block
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import Schema
from dmc_dask.records.source import Source


def blocks(data, family, threads=1, **options):
    return list(read_records(data, family, Reading(**options), threads=threads).read())


@pytest.mark.parametrize("threads", [1, 2])
def test_blocks_do_not_depend_on_the_format(threads, tmp_path):
    values = np.random.default_rng(0).normal(size=(17_000, 3))
    values[5, 1] = np.nan
    table = pd.DataFrame(values, columns=["x0", "x1", "x2"])
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_parquet(tmp_path / "a [1]'.parquet", row_group_size=5000)
    np.save(tmp_path / "c.npy", values)
    np.save(tmp_path / "f.npy", np.asfortranarray(values).astype(">f8"))
    zarr.create_array(tmp_path / "store", data=values, chunks=(3000, 2))
    zarr.create_array(tmp_path / "stores/1.zarr", data=values[:9])
    zarr.create_array(tmp_path / "stores/2.zarr", data=values[9:])
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/_SUCCESS").touch()
    table[:7].to_csv(tmp_path / "parts/part2.csv", index=False)
    table.iloc[7:, ::-1].rename(columns=str.upper).to_parquet(tmp_path / "parts/part10.parquet")
    expected = list(Source.of(as_block(values, Gaussian())).read())
    assert len(expected) == 2
    for data in (table, values, tmp_path / "parts/part*", *tmp_path.iterdir()):
        for ours, theirs in zip(blocks(data, Gaussian(), threads), expected, strict=True):
            np.testing.assert_array_equal(ours.values, theirs.values)
            assert ours.values.flags.c_contiguous and ours.values.flags.writeable


def test_frames_and_files_agree_on_levels_ids_and_codes(tmp_path, read):
    table = pd.DataFrame(
        {
            "Id": ["007", "NA", "1.50", "=x"],
            "cp": [1.0, 2.5, np.nan, 9.0],
            "n": pd.array([1, None, 10**17 + 1, 1], "Int64"),
            "sex": pd.Categorical([" f", "m", None, "NA"]),
            "ok": [True, False, True, True],
            "chol": np.array([0, -99.9, 3, 4], np.float32),
            "age": [0, 9, 30, 40],
        }
    )
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_parquet(tmp_path / "a.parquet")
    table.set_index("Id").to_parquet(tmp_path / "indexed.parquet")
    family = Mixed(categorical=["cp", "n", "sex"])
    for data in (table, table.set_index("Id"), *tmp_path.iterdir()):
        block = read(data, family, id="id", missing=["chol=0", "chol=-99.9", "9"])
        assert list(block.ids) == ["007", "NA", "1.50", "=x"]
        assert block.schema.levels == {
            "cp": ("1", "2.5"),
            "n": ("1", str(10**17 + 1)),
            "sex": ("f", "m"),
        }
        assert (block.codes < 0).sum(axis=0).tolist() == [2, 1, 2]
        expected = [[1, np.nan, 0], [0, np.nan, np.nan], [1, 3, 30], [1, 4, 40]]
        np.testing.assert_array_equal(block.values, expected)


def test_a_text_column_gets_the_options(write, refusal, tmp_path):
    table = pd.DataFrame({"a": [1.5, 2.5], "b": ["secret", "x"], "c": pd.to_datetime([0, 4242])})
    table.to_parquet(tmp_path / "a.parquet")
    for path in (write(table.to_csv(index=False)), tmp_path / "a.parquet"):
        for column, other in ("bc", "cb"):
            message = refusal(path, ignore=other)
            assert all(w in message for w in (f"'{column}'", "--categorical", "--id", "--ignore"))


def test_all_text_columns_are_named_at_once_with_options_that_work(write, read, refusal):
    days = pd.date_range("2024-01-01", periods=3).repeat(10)
    table = pd.DataFrame({"who": [f"secret{i}" for i in range(30)], "day": days, "x": 0.5})
    table = table.assign(sex=["f", "m"] * 15, note=table["who"] + " again", **{"a, b": "secret"})
    path = write(table.to_csv(index=False))
    for data in (path, table):
        assert refusal(data).endswith("""--id who --ignore day,note --categorical 'sex,"a, b"'""")
    assert len(read(path, Mixed(categorical=["sex", "a, b"]), id="who", ignore=["day", "note"]))
    assert "vocabulary" in refusal(table[["who", "note"]], id="who")
    with pytest.raises(DataError, match="--ignore names 'notes', which is no column"):
        list(read_records(path, Gaussian(), Reading(ignore="notes"), one_of_many=True).read())


def test_a_model_reads_only_its_columns(write, read, refusal):
    path = write("id,B,note,a\n1,2,secret,3\n")
    block = read(path, schema=Schema(("a", "b", "c")), ignore="label")
    assert block.schema.columns == ("B", "a") and block.values.tolist() == [[2, 3]]
    assert "none of the model's" in refusal(path, schema=Schema(("z",)))
    assert "may be the model's 'no_te'" in refusal(path, schema=Schema(("a", "no_te")))
    assert "the model has 2" in refusal(path, schema=Schema.positional(2))


def test_a_misspelt_name_is_refused_unless_another_site_has_it(write, refusal):
    path = write("a,label\n1.5,2\n")
    assert "Did you mean 'label'" in refusal(path, ignore="lable")
    assert "--missing" in refusal(path, missing="b=0")
    assert "--id" in refusal(path, id="b")
    reading, family = Reading(ignore=["lable", "LABEL"]), Mixed(categorical=["sex"])
    absent = read_records(path, family, reading, one_of_many=True).absent
    assert set(absent) == {"lable", "sex"}
    refuse_absent([absent, ()])
    with pytest.raises(DataError, match="'lable'"):
        refuse_absent([absent, ["lable"]])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n", np.arange(100)),
        ("n", np.random.default_rng(0).permutation(100) + 5000),
        ("n", np.arange(100) ** 2),
        ("patient_id", np.random.default_rng(0).integers(10**8, size=100)),
        ("Unnamed: 0", np.zeros(100)),
    ],
)
def test_a_key_does_not_drive_the_clusters(name, values, write, read, refusal):
    table = pd.DataFrame({name: values, "x": 0.5})
    path = write(table.to_csv(index=False))
    assert all(option in refusal(path) for option in ("--id", "--ignore", "--keep"))
    with pytest.raises(DataError, match="--keep"):
        read(table)
    assert read(path, keep=name).values.shape == read(table.to_numpy()).values.shape == (100, 2)
    assert read(path, id=name).values.shape == (100, 1)


def test_a_key_in_an_array_file_does_not_either(tmp_path, read, refusal):
    np.save(path := tmp_path / "a.npy", np.column_stack([np.full(100, 0.5), np.arange(100)]))
    assert "'x1' looks like a row number" in refusal(path)
    assert read(path, ignore="x1").values.shape == (100, 1)


def test_measurements_are_no_keys(read):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"income": rng.integers(10**6, size=300), "lipid": np.arange(300) // 3})
    assert len(read(table.assign(time=np.linspace(0, 1, 300), valid=np.arange(300) % 2))) == 300


def test_saved_indexes(frame, write, read, refusal, tmp_path):
    some = frame.iloc[[7, 3, 5]]
    for text in (some.to_csv(), some.to_csv(index_label=False)):
        assert "'column1' has no heading" in refusal(write(text))
        assert list(read(write(text), id="column1").ids) == ["7", "3", "5"]
    some.to_parquet(tmp_path / "a.parquet")
    np.testing.assert_array_equal(read(tmp_path / "a.parquet").values, some)


def test_levels_are_checked(write, read, refusal, monkeypatch):
    family, path = Mixed(categorical=["c"]), write("x,c\n1,secret\n2,Secret\n3,b\n")
    assert "differ only in case" in refusal(path, family)
    assert len(read(path, family, keep="c").schema.levels["c"]) == 3
    monkeypatch.setattr(cells, "MAX_LEVELS", 2)
    assert "too many" in refusal(path, family)


def test_a_folder_names_the_member_at_fault(write, refusal, tmp_path):
    write("a,b\n1,2\n", "site/1.csv")
    write("a,b\n1,2\n3,secret\n", "site/2.csv")
    assert refusal(tmp_path / "site").startswith("In 2.csv: Column 'b', row 2")
    write("a\n1\n", "site/2.csv")
    assert "'b' is in only some" in refusal(tmp_path / "site")
    assert "no data file" in refusal(tmp_path / "*.tsv")
    assert "no such file" in refusal(tmp_path / "none.csv")


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "npy", "npz", "mtx", "csv.gz", "json"])
def test_a_damaged_file_is_not_quoted(suffix, write, refusal):
    assert "read" in refusal(write("secret,4242\n" * 9, f"a.{suffix}"))


def test_a_file_that_changes_between_passes_is_refused(write):
    source = read_records(write("a,b\n1,2\n"), Gaussian(), Reading())
    write("a,b\n1,2\n3,4\n")
    with pytest.raises(DataError, match="changed"):
        list(source.read())


def test_urls(frame, read, tmp_path):
    root = f"memory://{tmp_path.name}"
    frame[:100].to_csv(f"{root}/parts/1.csv.gz", index=False)
    frame[100:].to_parquet(f"{root}/parts/2.parquet")
    with fsspec.open(f"{root}/a.npy", "wb") as file:
        np.save(file, frame.to_numpy())
    zarr.create_array(f"{root}/a.zarr", data=frame.to_numpy())
    for tail in ("parts", "parts/*", "a.npy", "a.zarr"):
        np.testing.assert_array_equal(read(f"{root}/{tail}").values, frame)
    for url in (f"filecache::{root}/parts", f"simplecache::{root}/a.npy"):
        np.testing.assert_array_equal(read(url).values, frame)


def test_a_web_server(frame, read, tmp_path):
    pytest.importorskip("aiohttp")
    frame.to_csv(tmp_path / "a.csv", index=False)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        block = read(f"http://127.0.0.1:{server.server_port}/a.csv?token=1")
        server.shutdown()
    np.testing.assert_array_equal(block.values, frame)


def test_sparse_files(tmp_path, read, refusal):
    matrix = scipy.sparse.random_array((30, 8), density=0.3, rng=0, format="csr")
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
    scipy.io.mmwrite(tmp_path / "b.mtx", matrix)
    (tmp_path / "c.mtx.xz").write_bytes(lzma.compress((tmp_path / "b.mtx").read_bytes()))
    found = read(tmp_path, VonMisesFisher()).matrix.toarray()
    np.testing.assert_allclose(found, np.tile(matrix.toarray(), (3, 1)))
    assert "gives 3 names" in refusal(tmp_path, VonMisesFisher(), names=list("abc"))
    assert "--missing" in refusal(tmp_path, VonMisesFisher(), missing=-1)
    matrix.indices[0] = 4242
    scipy.sparse.save_npz(tmp_path / "a.npz", matrix)
    assert "damaged" in refusal(tmp_path / "a.npz", VonMisesFisher())


def test_workbooks(tmp_path, read, refusal):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    rows = [["Secret ward"], [], ["id", "a", "b"], ["007", 1.5, "NA"], [], [8, "2", 3]]
    for row in rows:
        book.active.append([None, *row])
    book.active.append([None, *rows[2]])
    book.active["B3"].font = openpyxl.styles.Font(color="FFFF0000")
    book.create_sheet("Read me")["A1"] = "Exported on Monday"
    book.save(path)
    block = read(path, id="id")
    assert list(block.ids) == ["007", "8"]
    np.testing.assert_array_equal(block.values, [[1.5, np.nan], [2, 3]])
    book.create_sheet("secret")["A1"] = 1
    book.save(path)
    assert "--sheet" in refusal(path, id="id")
    book["secret"].sheet_state = "hidden"
    book.save(path)
    assert len(read(path, id="id")) == 2
    assert len(read(path, id="id", sheet="1")) == len(read(path, id="id", sheet="sheet")) == 2


@pytest.mark.parametrize("cells", [["XFD1000000"], ["Z1", "A1000000"], ["XFD1", "A2000"]])
def test_far_cells_do_not_exhaust_the_memory(cells, tmp_path, refusal):
    book = openpyxl.Workbook()
    for cell in cells:
        book.active[cell] = 1
    book.save(tmp_path / "a.xlsx")
    assert "spans over" in refusal(tmp_path / "a.xlsx")


def test_a_workbook_that_unpacks_too_far_is_refused(tmp_path, refusal, monkeypatch):
    monkeypatch.setattr("dmc_dask.io.sheets.MAX_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 20_000)
    assert "unpacks" in refusal(tmp_path / "a.xlsx")


@pytest.mark.parametrize("n", [2, 30_000])
def test_text_is_read_without_heavy_imports(n, write):
    code = (
        "import sys; from dmc_dask import Gaussian; from dmc_dask.io.records import *;"
        "list(read_records(sys.argv[1], Gaussian(), Reading(id='c')).read());"
        "assert not {'pandas', 'fsspec', 'zarr', 'pyarrow.compute'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write("a,b,c\n" + "1,NA,x\n" * n)], check=True)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_a_zarr_array_declares_its_gaps_and_scale(version, dtype, tmp_path, read):
    values, store = np.array([[20.13, np.nan], [0, -3.5]]), tmp_path / "a.zarr"
    packing = {"dtype": dtype, "_FillValue": -9999, "scale_factor": 0.01, "add_offset": 1.0}
    xarray.Dataset({"t": (("row", "column"), values)}).to_zarr(
        store, zarr_format=version, encoding={"t": packing}, consolidated=False
    )
    for path in (store, store / "t"):
        np.testing.assert_allclose(read(path).values, values, atol=1e-5)


def test_terms_name_sparse_columns_and_match_across_vocabularies(tmp_path, write, read, refusal):
    matrix = scipy.sparse.csr_array([[1, 0, 2], [0, 3, 4]])
    scipy.sparse.save_npz(path := tmp_path / "a.npz", matrix)
    terms = str(write("wing\r\nair\r\nlift\r\n", "terms.txt"))
    for data, option in (path, {"terms": terms}), (matrix, {"names": ["wing", "air", "lift"]}):
        block = read(data, VonMisesFisher(), **option)
        assert block.schema.columns == ("wing", "air", "lift")
        moved = block.conform(Schema(("lift", "drag", "wing")))
        assert moved.matrix.toarray().tolist() == [[2, 0, 1], [4, 0, 0]]
    assert read(path, VonMisesFisher(), terms=terms, ignore="air").matrix.shape == (2, 2)
    assert "no such file as --terms" in refusal(path, VonMisesFisher(), terms=terms + "x")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", b"PK\3\4\xff\xfe", ".zip file"),
        ("a.dat", b"\x89HDF\r\n\xff", ".h5 file"),
        ("a.RData", b"\x1f\x8b\xff", ".rdata file"),
        ("a.orc", b"ORC\xff", ".orc file"),
        ("a.bin", b"a\0\1\2,b\n1,2\n", "format is not one"),
    ],
)
def test_a_format_that_is_not_read_is_named(name, content, expected, write, refusal):
    assert expected in refusal(write(content, name))


def test_windows_paths_are_split_at_their_own_separator(write, tmp_path, monkeypatch):
    write("a,b\n1,2\n", "site/part.csv")
    write("done", "site/_SUCCESS")
    found = {r"C:\site\part.csv": 9, r"C:\site\_SUCCESS": 9, r"C:\site\_tmp\part.csv": 9}
    monkeypatch.setattr(files, "_stamp", lambda path: None)
    with monkeypatch.context() as patch:
        patch.setattr("os.sep", "\\")
        sizes = {files._posix(path): size for path, size in found.items()}
    assert [file.path for file in files._members(sizes, None, "C:/site")] == ["C:/site/part.csv"]
    assert len(find_files(tmp_path / "site")) == 1


@pytest.mark.parametrize(
    "path",
    [
        *(f"data/north.csv{packing}" for packing in ("", ".gz", ".BZ2", ".xz")),
        "data/north/*.csv",
        "https://host/north.csv?token=1",
        "postgresql://me:se/cret@host:5432/north?sslmode=require",
    ],
)
def test_site_names(path):
    assert site_name(path) == "north"


def test_listed_columns_are_the_only_ones_read(write, read):
    path = write("Row,note,a\n" + "".join(f"{i},secret,0.5\n" for i in range(60)))
    assert read(path, columns=["a", "row"]).schema.columns == ("Row", "a")
    with pytest.raises(DataError, match="no column 'absent', which --study names"):
        read(path, columns=["a", "absent"])


def test_a_position_is_not_taken_for_a_name(read):
    values = np.arange(8.0).reshape(2, 4)
    family = pickle.loads(pickle.dumps(dataclasses.replace(Mixed([3]), covariance="diag")))
    for data in (values, pd.DataFrame(values).add_prefix("x")):
        assert read(data, family).schema.levels == {"x3": ("3", "7")}
    with pytest.raises(DataError, match="position 3"):
        as_block(pd.DataFrame(values, columns=["x1", "x2", "x3", "x4"]), family)


def test_a_position_is_still_one_at_a_remote_site(refusal):
    family = read_request(ReleaseRequest(run=new_run(), family=Mixed([3]), clusters=2).text).family
    assert family == Mixed([3])
    assert "position 3" in refusal(
        pd.DataFrame(np.eye(4), columns=["x1", "x2", "x3", "x4"]), family
    )
