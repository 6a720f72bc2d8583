"""Text files as people save them give the clean file's records, or a message."""

import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest

from dmc_dask import Mixed
from dmc_dask.io import delimited


def at(text, line, new):
    lines = text.split("\n")
    return "\n".join([*lines[:line], new, *lines[line:]])


def aligned(text):
    rows = (line.split(",") for line in text.splitlines())
    return "\n".join("".join((cell or "NA").rjust(22) for cell in row) for row in rows)


def german(text):
    return text.replace(",", ";").replace(".", ",")


FORMS = {
    "clean": lambda t: t,
    "semicolons": lambda t: t.replace(",", ";"),
    "tabs": lambda t: t.replace(",", "\t"),
    "bars": lambda t: t.replace(",", "|"),
    "aligned": aligned,
    "padded": lambda t: t.replace(",", " , "),
    "decimal commas": german,
    "quoted": lambda t: '"' + t.replace(",", '","').replace("\n", '"\n"')[:-1],
    "quoted decimal commas": lambda t: (
        '"' + german(t).replace(";", '","').replace("\n", '"\n"')[:-1]
    ),
    "padded quotes": lambda t: '"' + t.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "byte-order mark": lambda t: "\ufeff" + t,
    "CRLF": lambda t: t.replace("\n", "\r\n"),
    "CR": lambda t: t.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "title": lambda t: "Secret ward, spring\n\n" + t.replace("\n", ",\n"),
    "padded title": lambda t: "Secret ward,,\nExported:,2024-05-01,\n,,\n" + t,
    "title and decimal commas": lambda t: "Ward 7, spring, 2024\n" + german(t),
    "comments": lambda t: "# made by a script\n# 1,2\n" + t,
    "separator hint": lambda t: "sep=;\n" + t.replace(",", ";"),
    "blank lines": lambda t: at(at(t, 3000, ""), 5, "  ") + "\n\n",
    "bare separators below": lambda t: t + ",,\n,,\n",
    "empty columns": lambda t: "," + t.replace("\n", ",,\n,")[:-1],
    "joined files": lambda t: at(t, 3000, "age,bmi,chol"),
    **{
        f"missing as {code}": lambda t, code=code: t.replace(",\n", f",{code}\n")
        for code in ("NA", "n/a", "?", " ?", "NULL", "None", "-", ".", "#N/A", "nan")
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_records(form, frame, write, read):
    block = read(write(FORMS[form](frame.to_csv(index=False))))
    assert block.schema.columns == ("age", "bmi", "chol")
    np.testing.assert_array_equal(block.values, frame)


def test_compressed_and_other_encodings(frame, write, read, refusal):
    text = frame.rename(columns={"bmi": "größe"}).to_csv(index=False)
    np.testing.assert_array_equal(
        read(write(gzip.compress(text.encode()), "a.CSV.GZ")).values, frame
    )
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        path = write(text.encode(encoding))
        assert "--encoding" in refusal(path)
        block = read(path, encoding=encoding)
        assert block.schema.columns[1] == "größe"
        np.testing.assert_array_equal(block.values, frame)
    assert "cut short" in refusal(write(gzip.compress(text.encode())[:-99], "a.csv.gz"))


@pytest.mark.parametrize("line", [2, 3000])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("1,secret,3", "Column 'bmi', row {row} (line {line}) is not a number"),
        ("1,4242_1x,3", "Column 'bmi', row {row} (line {line}) is not a number"),
        ("1,4242e999,3", "Column 'bmi', row {row} (line {line}) is infinite"),
        ('1,"4242,500",3', "--decimal"),
        ("4242,2", "Line {line} has 2 cells"),
        ("1,2,3,secret", "Line {line} has 4 cells"),
        ('1,2,"secret', "Line {line} has a double quote"),
        ('1,"4242"5,3', "Line {line} has a double quote"),
        (",,", "Line {line} has only empty cells"),
    ],
)
def test_a_bad_row_is_located_but_not_quoted(row, expected, line, frame, write, refusal):
    message = refusal(write(at(frame.to_csv(index=False), line, row)))
    assert expected.format(row=line, line=line + 1) in message


@pytest.mark.parametrize(
    "text",
    [
        "4242,1\n2,3\n",
        "secret,4242\nb,3\n",
        "secret,?\nb,3\nc,4\n",
        "secret,\nb,3\nc,4\nd,5\n",
        "secret,red\nb,blue\nc,red\n",
        "secret1,red\nsecret2,blue\n",
        "secret,2024-01-31\nb,2024-02-01\n",
        "A secret title\n4242,1,2\n2,3,4\n5,6,7\n",
        "secret ward,secret\nage,bmi\n1,2\n3,4\n",
    ],
)
def test_a_first_row_that_may_be_a_record_stops_the_run(text, write, refusal):
    assert "--header" in refusal(write(text))


def test_options_settle_the_header(write, read, refusal):
    assert read(write("2019,2020\n1,2\n"), header=1).schema.columns == ("2019", "2020")
    assert read(write("1,2\n3,4\n"), names=["a", "b"]).values.tolist() == [[1, 2], [3, 4]]
    assert read(write("B,a\n3,4\n"), names=["a", "b"]).schema.columns == ("B", "a")
    assert "--header 1" in refusal(write("secret,y\n3,4\n"), names=["a", "b"])
    assert len(read(write("x,y\n3,4\n"), names=["a", "b"], header=1)) == 1
    assert "gives 1 names" in refusal(write("1,2\n3,4\n"), names="a")
    assert "same name" in refusal(write("a,A \n3,4\n"))


def test_a_sparse_first_record_is_no_title(write, read):
    block = read(write("Ann,,\nBo,1,2\nCy,3,4\n"), names=["n", "a", "b"], id="n")
    assert list(block.ids) == ["Ann", "Bo", "Cy"]


def test_grouped_digits_need_the_decimal_mark(write, read, refusal):
    points, commas = write("a;b\n1.234;5\n12.000;7\n"), write("a;b\n1,234;5\n12,000;7\n", "b.csv")
    for path, grouping, other in ((points, ",", "."), (commas, ".", ",")):
        assert "--decimal" in refusal(path)
        assert read(path, decimal=grouping).values[:, 0].tolist() == [1234, 12000]
        assert read(path, decimal=other).values[:, 0].tolist() == [1.234, 12]
    assert read(write("a;b\n1.234,5;5\n1.000;7\n")).values[:, 0].tolist() == [1234.5, 1000]
    assert "--decimal" in refusal(write('a,b\n1.234,5\n"2,5",7\n'))


def test_a_late_point_among_decimal_commas_is_not_a_decimal_mark(frame, write, read):
    path = write(at(german(frame.to_csv(index=False)), 3000, "1;1.500;3"))
    assert read(path).values[2999, 1] == 1500


def test_empty_rows(write, read, refusal):
    path = write("a,b\n1,2\n,\n3,4\n")
    assert len(read(path, empty_rows="keep")) == 3
    assert len(read(path, empty_rows="skip")) == len(read(path, ignore="b")) == 2
    assert len(read(write("a,b\n1,2\nNA,NA\n3,4\n"))) == 3
    single = write("a\n1\n\n3\n\n")
    assert "--empty-rows" in refusal(single)
    np.testing.assert_array_equal(read(single, empty_rows="keep").values[:, 0], [1, np.nan, 3])


def test_units_and_totals_are_no_records(frame, write, refusal):
    assert "row of units" in refusal(write("a,b\n-,-\n1,2\n"))
    assert "row of units" in refusal(write("a,b\nkg,cm\n1,2\n3,4\n"))
    text = frame.rename_axis("name").to_csv() + "Total,4242,2,3\n"
    assert "row of totals" in refusal(write(text), ignore="name")


@pytest.mark.parametrize("seed", range(4))
def test_chunks_and_threads_change_nothing(seed, write, read, monkeypatch):
    """Quoted line ends fall on chunk boundaries."""
    rng = np.random.default_rng(seed)
    ids = ["007", "NA", "a,b", 'say "hi"', "é", "1.0", "two\nlines"]
    levels = np.array(["x", "None", "-", "", "1"], object)
    table = pd.DataFrame({"id": rng.choice(ids, 1500, p=[0.165] * 6 + [0.01])})
    table["v"], table["c"] = rng.normal(size=1500), rng.choice(levels, 1500)
    path = write(table.to_csv(index=False))
    monkeypatch.setattr(delimited, "CHUNK", int(rng.integers(500, 3000)))
    block = read(path, Mixed(categorical=["c"]), threads=1 + seed % 2, id="id")
    assert list(block.ids) == list(table["id"])
    np.testing.assert_array_equal(block.values[:, 0], table["v"])
    assert list(block.to_data()["c"].astype(object).fillna("")) == list(table["c"])


def test_a_repeated_header_of_years_is_no_record(frame, write, read):
    text = frame[["age", "bmi"]].to_csv(header=["2019", "2020"], index_label="id")
    assert len(read(write(at(text, 3000, "id,2019,2020")), id="id", header=1)) == len(frame)


def test_blank_lines_count_as_lines_but_not_as_rows(frame, write, refusal):
    text = at(frame.to_csv(index=False), 3000, "1,secret,3").replace("\n", "\r\r\n")
    assert "row 3000 (line 6001)" in refusal(write(text))
    assert "Line 3001 has only empty" in refusal(
        write(at(frame["bmi"].to_csv(index=False), 3000, ""))
    )


def test_limits(write, refusal, monkeypatch):
    assert "empty" in refusal(write("\n \n"))
    assert "no records" in refusal(write("a,b\n"))
    assert "200,000 columns" in refusal(write("a," * 200_001 + "b\n"))
    monkeypatch.setattr(delimited, "MAX_LINE", 100)
    assert "over 100 characters" in refusal(write("a,b\n1," + "2" * 200))


def test_published_files_equal_their_tidy_copies(data, read):
    wine = read(data / "wine_quality/original/*.csv")
    tidy = pd.read_csv(data / "wine_quality/wine_quality.csv")
    np.testing.assert_array_equal(wine.values, tidy.iloc[:, :12])

    tidy = pd.read_csv(data / "pendigits/pendigits.csv")
    digits = read(data / "pendigits/original/*", names=list(tidy))
    np.testing.assert_array_equal(np.unique(digits.values, axis=0), np.unique(tidy, axis=0))

    tidy = pd.read_csv(data / "heart_disease/heart_disease.csv").drop(columns="site")
    heart = read(data / "heart_disease/original", names=list(tidy), missing="chol=0")
    np.testing.assert_array_equal(heart.values[:, 4], tidy["chol"].replace(0, np.nan))
    np.testing.assert_array_equal(heart.values[:, 9:13], tidy.iloc[:, 9:13])


@pytest.mark.parametrize("before", [500, 30_000])
def test_the_decimal_mark_is_judged_where_the_first_one_stands(write, read, refusal, before):
    whole = "day;age;income\n" + "01.02.2020;40;950\n" * before
    for last in "1.200", "2.000":
        file = write(f"{whole}01.02.2020;50;{last}\n")
        assert "may group thousands" in refusal(file, ignore="day")
        assert read(file, ignore="day", decimal=",").values[-1, 1] == 1000 * float(last)
    for last in "12,5", "12.5":
        file = write(f"{whole}01.02.2020;50;{last}\n" + "01.02.2020;40;950\n" * before)
        assert read(file, ignore="day").values[before].tolist() == [50, 12.5]


def test_a_long_line_that_ends_a_chunk_is_not_taken_for_an_open_quote(write, refusal):
    text = "a,note\n" + "1.5,x\n" * 500 + "2.5," + "x" * (delimited.MAX_LINE + 1) + "\n"
    assert "A line has over" in refusal(write(text), ignore="note")


def test_a_level_spelled_anew_is_found_after_the_first_block(write, read, refusal):
    file = write("a,sex\n" + "1.5,male\n" * 300_000 + "2.5,Male\n")
    assert "differ only in case" in refusal(file, Mixed(["sex"]))
    assert read(file, Mixed(["sex"]), keep="sex").schema.levels["sex"] == ("Male", "male")


@pytest.mark.parametrize("seed", range(20))
def test_awkward_cells_read_as_the_csv_module_wrote_them(seed, write, read, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(delimited, "CHUNK", int(rng.integers(3000, 4000)))
    pieces = ["a", ",", ";", '"', "\n", "\n\n", ', "', "é"]
    ids = ["<" + "".join(rng.choice(pieces, rng.integers(4))) + ">" for _ in range(900)]
    values = rng.normal(size=900)
    writer = csv.writer(text := io.StringIO(), quoting=seed % 3, lineterminator="\n")
    writer.writerow(header := ["name", "weight\n(kg)", "size"])
    for row in zip(ids, values.tolist(), values.tolist(), strict=True):
        writer.writerows(
            [row, *[[[], ["", "", ""], header][rng.integers(3)]] * (rng.random() < 0.1)]
        )
    block = read(write(text.getvalue()), id="name", threads=1 + seed % 2)
    assert list(block.ids) == ids and block.schema.columns == ("weight (kg)", "size")
    np.testing.assert_array_equal(block.values[:, 1], values)


def test_stray_quotes_and_spare_separators(write, read):
    block = read(write('h,a,b\n5\'11",1,2,,\n "x, y" ,3,4\nz,5,"6",""\n'), id="h")
    assert list(block.ids) == ["5'11\"", "x, y", "z"]
    assert block.values.tolist() == [[1, 2], [3, 4], [5, 6]]


def test_a_separator_beyond_ascii(write, read):
    block = read(write('h§a\n"x§\ny"§1.5\n§\nh§a\né§2§\n'), id="h", separator="§")
    assert list(block.ids) == ["x§\ny", "é"] and block.values.tolist() == [[1.5], [2]]


def test_one_long_row_on_several_threads(write, read):
    path = write("a,note\n1.5," + "x" * 9999 + "\n")
    assert read(path, ignore="note", threads=4).values.tolist() == [[1.5]]


@pytest.mark.parametrize("separator", ";\t|")
def test_a_faulty_quote_in_the_head_does_not_hide_the_separator(separator, write, refusal):
    text = "id,a\n" + "x,1\n" * 5 + 'y,"4242"5\n' + "z,2\n" * 5
    assert "Line 7 has a double quote" in refusal(write(text.replace(",", separator)), id="id")


def test_a_dash_for_a_gap_may_first_come_late(write, read):
    block = read(write("a,b\n" + "-1.5,.5\n" * 300 + "-,.\n"))
    np.testing.assert_array_equal(block.values[-2:], [[-1.5, 0.5], [np.nan, np.nan]])
