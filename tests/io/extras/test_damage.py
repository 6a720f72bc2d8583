import sqlite3
import sys

import flowio
import numpy as np
import pyreadstat
import pytest
import rdata


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("a.sas7bdat", "pyreadstat", "stats"),
        ("a.rds", "rdata", "stats"),
        ("a.fcs", "flowio", "fcs"),
        ("a.h5ad", "anndata", "anndata"),
        ("a.fasta", "Bio.SeqIO.FastaIO", "fasta"),
    ],
)
def test_a_missing_library_gets_its_install_line(name, module, extra, write, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'dmc-dask[{extra}]'" in refusal(write("secret", name))


def save(table, path):
    if path.suffix == ".rds":
        rdata.write_rds(path, table)
    elif path.suffix == ".sqlite":
        table.to_sql("t", connection := sqlite3.connect(path), index=False)
        connection.close()
    elif path.suffix == ".fcs":
        with path.open("wb") as file:
            flowio.create_fcs(file, table.to_numpy().ravel().tolist(), list(table))
    else:
        getattr(pyreadstat, f"write_{path.suffix[1:]}".replace("xpt", "xport"))(table, path)


@pytest.mark.parametrize("suffix", ["sav", "dta", "xpt", "rds", "fcs", "sqlite"])
def test_a_file_that_is_cut_short_gets_one_message(suffix, frame, tmp_path, write, read, refusal):
    save(frame, path := tmp_path / f"whole.{suffix}")
    np.testing.assert_allclose(read(path).values, frame, rtol=1e-6)
    content = path.read_bytes()
    for size in (10, 301, len(content) // 2 + 1, len(content) - 1001):
        assert "damaged" in refusal(write(content[:size], f"cut.{suffix}"))


@pytest.mark.parametrize("suffix", ["sas7bdat", "h5ad"])
def test_another_format_under_the_name(suffix, write, refusal):
    assert "damaged" in refusal(write("secret,4242\n" * 999, f"a.{suffix}"))


def test_a_header_that_claims_too_many_rows(frame, tmp_path, write, refusal):
    save(frame, path := tmp_path / "a.sav")
    content = path.read_bytes()
    assert int.from_bytes(content[80:84], "little") == len(frame)
    many = (10**8).to_bytes(4, "little")
    content = content.replace(len(frame).to_bytes(8, "little"), many + bytes(4))
    assert "damaged" in refusal(write(content[:80] + many + content[84:], "a.sav"))
