"""A file as people save it gives the columns of a clean one, or a message that names the cause."""

import gzip
from pathlib import Path

import duckdb
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpukde.cli.database import database, local_file
from gpukde.cli.reading import Forms, read_columns

CLEAN = 'east,soil type,depth,note\n1234.5,clay,12,a\n-0.25,sand,1500,"b, c"\n987.125,clay,11,d\n'
SEMICOLONS = "east;soil type;depth;note\n1234,5;clay;12;a\n-0,25;sand;1500;b, c\n987,125;clay;11;d\n"
NAMES = [("east", "x"), ("depth", "y"), ("soil type", "label")]
HEADER, BODY = CLEAN.split("\n", 1)
VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "title": "Wells\n\n" + CLEAN,
    "title with crlf": ("\n\nWells\n\n\n" + CLEAN).replace("\n", "\r\n"),
    "title with cr": ("Wells\n\n" + CLEAN).replace("\n", "\r"),
    "title with other line ends": "Wells\r\n\r\n" + CLEAN,
    "header with other line ends": HEADER + "\r" + BODY,
    "padded title": "\ufeffDepth,,,\n,,,\n" + CLEAN,
    "title with a lone quote": '"Wells of 6 inches\n' + CLEAN,
    "title in the other separator": "Wells, east of town\nsep=;\n" + SEMICOLONS,
    "header in other case": CLEAN.replace(HEADER, "# East , SOIL_TYPE,Depth ,note"),
    "line break in a name": CLEAN.replace("soil type", '"soil\ntype"'),
    "line break in a cell": CLEAN.replace("b, c", "b\nc"),
    "line break in the first row of an untidy file": CLEAN.replace(",a\n", ',"a\r\nb"\n'),
    "line break in an id": 'id,east,soil type,depth\n"a\nb",1234.5,clay,12\n,-0.25,sand,1500\n,987.125,clay,11',
    "empty rows": CLEAN.replace(",a\n", ",a\n\n,,,\n   \n") + ",,,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", ", "),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("1234", "1.234").replace("1500", "1.500"),
    "thousands spaces": SEMICOLONS.replace("1234", "1\xa0234").replace("1500", "1\u202f500"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"').replace("1500", '"1,500"'),
    "settings above the header": "east,1\nsite,Ely\n" + CLEAN,
    "aligned by spaces": '# east  "soil type"\tdepth\n 1234.5  clay\t  12\n  -0.25  sand\t1500 \n987.125  clay\t  11\n',
    "minus sign and exponent": CLEAN.replace("-0.25", "−2.5E-01"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, names=(("x", "x"),), file="table.csv", whole=False, **forms):
        path = tmp_path / file
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_columns(path, names, Forms(**forms), whole).columns

    return read


def assert_clean(columns):
    east, depth, soil = columns
    assert (east.values.tolist(), depth.values.tolist()) == ([1234.5, -0.25, 987.125], [12, 1500, 11])
    assert (soil.classes, soil.values.tolist()) == (["clay", "sand"], [0, 1, 0])


def microseconds(*moments):
    return np.array(moments, dtype="M8[us]").astype(np.int64).tolist()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_clean_columns(read, variant):
    assert_clean(read(VARIANTS[variant], NAMES))


def test_gzip_parquet_and_records_give_the_clean_columns(read, tmp_path):
    assert_clean(read(gzip.compress(("Wells\n" + SEMICOLONS).encode()), NAMES, "wells.CSV.GZ"))
    read(CLEAN, NAMES)
    duckdb.read_csv(str(tmp_path / "table.csv")).write_parquet(str(tmp_path / "wells.parquet"))
    assert_clean(read_columns(tmp_path / "wells.parquet", NAMES, Forms()).columns)
    rows = [(1234.5, 12, "clay"), (-0.25, 1500, "sand"), (987.125, 11, "clay")]
    np.save(tmp_path / "wells.npy", np.array(rows, dtype=[("east", ">f4"), ("depth", "i2"), ("soil type", "U4")]))
    assert_clean(read_columns(tmp_path / "wells.npy", NAMES, Forms()).columns)


def test_an_array_has_numbered_columns_and_is_never_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", [[1, 2, 3], [4, np.nan, 6]])
    columns = read_columns(tmp_path / "a.npy", [("1..2", "x")], Forms()).columns
    assert [column.name for column in columns] == ["1", "2"]
    assert_array_equal([column.values for column in columns], [[2, np.nan], [3, 6]])
    np.save(tmp_path / "b.npy", np.array([{}, {}]))
    with pytest.raises(ValueError, match="not an npy file of numbers"):
        read_columns(tmp_path / "b.npy", [("0", "x")], Forms())


@pytest.mark.parametrize(
    "file", ["t[1].csv", "t*.csv", "t?.csv", "it's.csv", "c0=7/t.csv", "[a]/t1.csv", "~/t.csv", "a\\t[1].csv"]
)
def test_a_path_means_that_file_alone(read, file):
    read("x\n9\n", file="t1.csv")
    read("x\n9\n", file="a/t[1].csv")
    assert read("x\n1\n2\n", file=file)[0].values.tolist() == [1, 2]


def test_a_name_like_a_url_is_a_local_path_and_no_extension_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert local_file(Path("s3://bucket/t.csv"), tmp_path) == f"'{tmp_path}/s3:/bucket/t.csv'"
    with database("") as connection:
        settings = [f"current_setting('auto{step}_known_extensions')" for step in ("install", "load")]
        assert connection.sql(f"SELECT {', '.join(settings)}").fetchall() == [(False, False)]


def test_missing_values_are_nan_and_empty_rows_keep_a_place_only_if_asked(read):
    text = "x,note\n1,a\n,b\nNA,c\n,\n n/a ,d\nNaN,e\n2,f\n,\n"
    assert_array_equal(read(text)[0].values, [1, *[np.nan] * 4, 2])
    assert_array_equal(read(text, whole=True)[0].values, [1, *[np.nan] * 5, 2])
    assert_array_equal(read('x\n1\n\n""\n2\n\n', whole=True)[0].values, [1, np.nan, np.nan, 2])


@pytest.mark.parametrize(
    ("text", "forms", "expected"),
    [
        ("x\n1,5\n2\n", {}, [1.5, 2]),
        ("x\n1.234\n2.500\n", {}, [1.234, 2.5]),
        ("x;y\n1.234;1\n0.125;1\n", {}, [1.234, 0.125]),
        ("x;y\n1.234;1\n2.500;1\n", {"decimal": ","}, [1234, 2500]),
        ("x;y\n1,234;1\n2,500;1\n", {"decimal": ","}, [1.234, 2.5]),
        ("x;y\n" + "1;1\n" * 3000 + "1.234;1\n2,5;1\n", {}, [1] * 3000 + [1234, 2.5]),
        ("weight, kg;x\n1,5;2,5\n", {}, [2.5]),
        ("x,y\n1,1\n2,2\n3,3\n", {}, [1, 2, 3]),
        ("x\ty\n1.234,5\t1\n1'000\t1\n", {}, [1234.5, 1000]),
        ("x,y\n−1.234,1\n1 000,1\n", {}, [-1.234, 1000]),
        ("x,X\n1,2\n", {}, [1]),
    ],
    ids=range(11),
)
def test_numbers_have_their_values(read, text, forms, expected):
    assert read(text, **forms)[0].values.tolist() == expected


@pytest.mark.parametrize(
    ("first", "second", "date_format"),
    [
        ("2024-02-01", "2024-02-13T18:30", None),
        ("2024/2/1", "2024/2/13 6:30 PM", None),
        ("2024-02-01T02:00:00+02:00", "2024-02-13 13:30:00 -0500", None),
        ("2024-02-01T00:00Z", "2024-02-13 18:30:00 UTC", None),
        ("01/02/2024", "13/02/2024 18:30", None),
        ("2/1/2024", "2/13/2024 6:30:00 PM", None),
        ("01.02.2024", "13.02.2024 18:30:00", None),
        ("1 Feb 2024", "13 February 2024 18:30", None),
        ("01/02/24", "13/02/24 18:30", "%d/%m/%y"),
        ("20240201", "20240213 18:30", "%Y%m%d"),
    ],
)
def test_dates_have_their_values(read, first, second, date_format):
    x, z = read(f"x,z\n{first},7\n{second},8\n", [("x", "x"), ("z", "x")], date_format=date_format)
    assert (x.kind, x.values.tolist()) == ("date", microseconds("2024-02-01", "2024-02-13T18:30"))
    assert (z.kind, z.values.tolist()) == ("number", [7, 8])


def test_a_date_after_many_missing_cells_and_times_of_day_are_read(read):
    [x] = read("x,y\n" + ",1\n" * 3000 + "2024-02-01,1\n")
    assert (x.kind, x.values[-1:].tolist()) == ("date", microseconds("2024-02-01"))
    [x] = read("x\n6:30\n18:00:01.5\n1:15 PM\n24:00\n")
    assert (x.kind, (x.values / 1e6).tolist()) == ("clock", [23400, 64801.5, 47700, 86400])


def test_stored_times_and_decimals_have_their_values(tmp_path):
    values = "DATE '2024-02-01' a, TIMESTAMPTZ '2024-02-01 02:00:00+02' b, TIMESTAMP_NS '2024-02-01' c, 1.25 d"
    duckdb.sql(f"SELECT {values}, TIME '00:01' e").write_parquet(str(tmp_path / "t.parquet"))
    columns = read_columns(tmp_path / "t.parquet", [("a..e", "x")], Forms()).columns
    assert [column.values[0] for column in columns] == [*microseconds("2024-02-01") * 3, 1.25, 6e7]


def test_labels_sort_by_value_if_numbers_and_can_be_taken_exactly(read):
    label = [("y", "label")]
    assert read("y\n10\n-1\n2\n", label)[0].classes == ["-1", "2", "10"]
    assert read("y\nNone\nNA\nl\xf6ss\n lo\u0308ss\n", label)[0].classes == ["None", "löss"]
    assert read("y\na\nA\nNA\n", label, exact_labels=True)[0].classes == ["A", "NA", "a"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Title\n\nx,y\n1,"a\nb"\n\n12 m,c\n', r"table.csv, line 7, column 'x': '12 m' is not a finite number"),
        ("x,y\n" + "1,a\n" * 30000 + "#DIV/0!,a\n", "line 30002, column 'x': '#DIV/0!'"),
        ("x,y\n1,a\ninf,a\n", "line 3.*not a finite number"),
        ("x,y\n2024_01,a\n", "line 2.*not a finite number"),
        ("x;y\n1,5;a\n2.5;a\n", "line 3.*with a decimal comma"),
        ('x,y\n1.234,a\n"2,5",a\n', "line 2.*--decimal"),
        ("x;y\n1,234;a\n2.5;a\n", "line 2.*--decimal"),
        ("x;y\n1.234;a\n", "line 2.*--decimal"),
        ('x,y\n7,a\n"1,234",a\n', "line 3.*--decimal"),
        ("x,y\n01/01/2024,a\n01/02/2024,a\n", "line 3.*day or the month first.*--date-format"),
        ("x,y\n13/01/2024,a\n14/01/2024,a\n01/15/2024,a\n", "line 4.*not a day-first date"),
        ("x,y\n01-02-03,a\n", "line 2.*--date-format"),
        ("x,y\n2024-01-02,a\n2024-02-30,a\n", "line 3.*not a date"),
        ("x,y\n1,a\n1,234.5,a\n", "line 3: the table has 2 columns.*has 3"),
        ("x,y\n1,a\n2\n", "line 3: the table has 2 columns.*has 1"),
        ('x,y\n1,"a\n2,a\n3,a\n', "line 2: a quote is not closed"),
        ("n,x,y\na,1,a\nb,2.5,a\nTotal,3.5,\n", "line 4 is a row of totals"),
        ("x,y\n1,Yes\n2,Yes\n4,yes\n", "line 4, column 'y': the label 'yes' looks like 'Yes'"),
        ("x,y\n1,1\n2,1.0\n", "--exact-labels"),
        ("xx,y\n1,a\n", "no column 'x'. Its columns are 'xx', 'y'. Did you mean 'xx'"),
        ("x,x,y\n1,2,a\n", "columns 1 and 2 are all called 'x'"),
        ("1,2\n3,4\n", "has no header"),
        ("\n", "is empty"),
        (b"x,y\n1,\x81\x8d\n", "not UTF-8"),
        ("x,y\n1,a\n2,b\n,\nstat,x,y\nmin,1,a\n", "line 5: the table has 2"),
        ("x,y,\n1,a,\n2,b,\n,,\nstat,x,y\nmin,1,a\n", "line 5, column 'x': 'stat'"),
        ("x,y\n1,a\n2,b\n\nSecond site\nx,y\n3,a\n", "line 5"),
        ("x,y,\n1,a,\n2.5,b,\n3.5,a,Total\n,,Source: the office\n", "line 4 is a row of totals"),
        ("x,y,\n1,a,\n2,b,\n9,a,\n\n4,a,Average\n,,\n", "line 6 is a row of totals"),
        ('x,y,town\n1,a,Ely\n2,b,"\n3,a,"\n4,a,Rye\n', "line 3: a quote is not closed.*down to line 4"),
        ('x,y,town\n1,a,"\n2,b,Ely\n3,a,"\n', "line 2: a quote is not closed.*down to line 4"),
    ],
    ids=range(31),
)
def test_a_doubtful_file_is_refused_with_its_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text, [("x", "x"), ("y", "label")])


def test_a_cut_off_or_foreign_file_is_refused(read):
    whole = gzip.compress(("x,y\n" + "".join(f"{k},1\n" for k in range(50000))).encode())
    for text, file, message in [
        (whole[: len(whole) // 2], "t.csv.gz", "not a whole gzip file"),
        (whole[:-6], "t.csv.gz", "not a whole gzip file"),
        (CLEAN, "t.parquet", "t.parquet cannot be read"),
        (whole[:-8] + bytes(4) + whole[-4:], "t.csv.gz", "CRC check failed"),
        (CLEAN, "t.xlsx", "t.xlsx cannot be read"),
        (CLEAN, "t.json", "Save the table as CSV"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(text, file=file)


def test_a_column_of_truth_values_is_ones_and_zeros(read):
    assert_array_equal(read("x\nTrue\nNA\nFALSE\n")[0].values, [1, np.nan, 0])
    with pytest.raises(ValueError, match=r"line 3.*'TRUE' is not a finite number"):
        read("x\n2\nTRUE\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("above", [0, 30000])
def test_text_keeps_its_letters_in_any_usual_encoding(read, encoding, above):
    text = "t°C,€\n" + "1,Ely\n" * above + "2,Sète\n3,Año £\n"
    heat, town = read(text.encode(encoding), [("t°C", "x"), ("€", "label")])

    assert (heat.values[-2:].tolist(), town.classes) == ([2, 3], ["Año £", *["Ely"][:above], "Sète"])


@pytest.mark.parametrize(
    "text",
    ["1,7,a\n2,8,b\n", "# made today\n1 7 a\n  2\t8  b\n", "x;y;z\n1;7;a\n2;8;b\n", "1\t7\ta\n2\t8\tb", "1,7\n2,8\n"],
)
def test_columns_are_numbered_from_one_without_a_header(read, text):
    assert [column.values.tolist() for column in read(text, [("1", "x"), ("2", "y")])] == [[1, 2], [7, 8]]


def test_numbers_in_a_header_are_names(read):
    assert read("fat,850,852\n1,2,3\n", [("850..852", "x")])[1].values.tolist() == [3]
    assert read("0,1\n5,6\n", [("1", "x")])[0].values.tolist() == [6]


def test_a_title_that_names_the_column_is_not_the_header(read):
    assert read("Depth\nof the wells\neast,depth\n1,2\n", [("depth", "x")])[0].values.tolist() == [2]
    assert read("Depth,\n,\neast,depth\n1,2\n", [("depth", "x")])[0].values.tolist() == [2]


def test_a_workbook_gives_the_sheet_with_the_columns_and_names_its_rows(tmp_path):
    import pandas as pd

    rows = {"day": pd.to_datetime(["2024-02-01", "2024-02-13"]), "x": [0.1, 1500], "y": [2, 10], "z": [1, "a\nb"]}
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"x": ["about"]}).to_excel(book, sheet_name="Notes")
        pd.DataFrame(rows).to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
    day, x, y = read_columns(path, [("day", "x"), ("x", "x"), ("y", "label")], Forms()).columns

    assert day.values.tolist() == microseconds("2024-02-01", "2024-02-13")
    assert (x.values.tolist(), y.classes) == ([0.1, 1500], ["2", "10"])
    with pytest.raises(ValueError, match="line 5, column 'z': 'a b'"):
        read_columns(path, [("z", "x")], Forms())


def test_a_parquet_time_with_a_zone_is_in_utc(tmp_path):
    import pandas as pd

    times = pd.date_range("2024-02-01 01:00", periods=1, tz="Europe/Paris", unit="ns")
    pd.DataFrame({"at": times}).to_parquet(tmp_path / "t.parquet")
    [column] = read_columns(tmp_path / "t.parquet", [("at", "x")], Forms()).columns

    assert column.values.tolist() == microseconds("2024-02-01")
