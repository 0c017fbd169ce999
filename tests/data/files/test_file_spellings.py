"""Files without a header, with marks for gaps, in odd encodings, and in partitions."""

import datetime
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import keras_fed as kf
from keras_fed.errors import ArgumentError, ArgumentTypeError, DataError, MissingFileError

NAMES = ["user", "item", "y"]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return kf.Clients.from_csv(tmp_path / "a.csv", **options)

    return read


def columns(data):
    return {name: values.tolist() for name, values in data[0].items()}


def test_one_file_is_one_client(read, tmp_path):
    clients = read("age,y\n70,1\n60,0\n", label="y")
    assert list(clients) == ["a"] and columns(clients["a"]) == {"age": [70, 60]} and list(clients["a"][1]) == [1, 0]
    pd.DataFrame({"age": [70]}).to_parquet(tmp_path / "b.parquet")
    assert columns(kf.Clients.from_parquet(tmp_path / "b.parquet")["b"]) == {"age": [70]}


@pytest.mark.parametrize(
    "content, options",
    [
        ("5\t20\t3.5\n5\t30\t4\n", {}),
        ("\n5;20;3,5\r\n5;30;4", {}),
        ("5::20::3.5\n5::30::4\n", {}),
        ("5::20::3.5\n::::\n5::30::4\n", {"delimiter": "::"}),
        ("5§20§3.5\n5§30§4\n", {"delimiter": "§"}),
        ("5 20 3.5\n5 30 4\n", {"delimiter": " "}),
        ("5|20|3.5|\n5|30|4|\n", {}),
        ("User, Item, y\n5,20,3.5\n5,30,4\n", {}),
    ],
)
def test_names_stand_in_for_a_header(read, content, options):
    (data,) = read(content, names=NAMES, client="user", label="y", **options).values()
    assert columns(data) == {"user": ["5", "5"], "item": [20, 30]} and list(data[1]) == [3.5, 4]


@pytest.mark.parametrize("options", [{}, {"delimiter": "::"}])
def test_a_long_delimiter_is_kept_in_quotes_and_leaves_its_parts_alone(read, options):
    clients = read('user::title\n1::Alien: 3, The\n1::"a::b"\n', client="user", **options)
    assert columns(clients["1"])["title"] == ["Alien: 3, The", "a::b"]


@pytest.mark.parametrize(
    "content, options",
    [
        ("50,1,120,0\n60,0,150,2\n", {}),
        ("50,1,120,0\n60,0,150,2\n", {"label": "y"}),
        ("50,1,120,0\n60,0,150,2\n", {"label": "0"}),
        ("1,2,3\n4,5,6\n", {}),
        ("63.0,?,NA,,-1e3\n60,0,150,2,1\n", {}),
        ("1,5;2,5\n3,5;4,5\n", {}),
        ("1 2 3\n4 5 6\n", {}),
        ("1::2\n3::4\n", {}),
        ("Heart study\n1,2\n3,4\n", {}),
        ("7\n8\n", {}),
        ("0,1,2\n4,5,6\n", {}),
    ],
)
def test_a_row_of_numbers_is_no_header(read, content, options):
    with pytest.raises(DataError, match=r"a\.csv, line \d holds only numbers.*no header.*`names="):
        read(content, **options)


@pytest.mark.parametrize(
    "header, options",
    [
        ("0,1,2", {}),
        ("2019,2020,2021", {"columns": ["2020"]}),
        ("id,2020,2021", {"columns": ["2020"]}),
        ("Sales,,\nid,2020,2021", {"names": ["id", "2020", "2021"]}),
    ],
)
def test_columns_may_be_named_by_numbers(read, header, options):
    assert columns(read(f"{header}\n7.0,8.5,9.0\n", **options)["a"])[header.split(",")[-2]] == [8.5]


@pytest.mark.parametrize(
    "content, options, error, message",
    [
        ("1,2\n3,4\n", {"names": NAMES}, DataError, r"line 1, column 'y': the row has 2 values, but `names` has 3"),
        ("1;2;3;4\n", {"names": NAMES}, DataError, r"line 1: the row has 4 values.*correct `names`"),
        ("1,2\n3,4\n", {"names": ["a"]}, DataError, "line 1: the row has 2 values"),
        ("1::2::3\n1::x::3\n1::2::3", {"names": NAMES}, DataError, "line 2, column 'item': 'x' is no number"),
        ("1,5;2\n", {"names": ["a", "b"]}, DataError, "both ',' and ';'"),
        ("1,2\n", {"names": ["a", "a"]}, DataError, "two columns are named 'a'"),
        ("a,b,c\n1,2\n3,4,5\n6,7,8\n", {}, DataError, "line 2, column 'c': the row has 2 values"),
        ("1,2,\n" * 100 + "1,2,3\n", {"names": ["a", "b"]}, DataError, "column 3 has values but no name"),
        ("", {"names": NAMES}, DataError, "no rows"),
        ("u1,5\nu2,6\n", {"client": "user"}, DataError, "no column 'user'.*without a header, pass `names=`"),
        ("a  b\nx  y\n", {"delimiter": r"\s+"}, DataError, "not a pattern"),
        ("a::b\nx\x1fy::z\n", {"delimiter": "::", "label": "b"}, DataError, "control character"),
        ("a\n1\n?\n", {}, DataError, r"line 3, column 'a': '\?' is no number.*`na_values`"),
        ("a,y\n1,2\n1,?\n", {"label": "y", "na_values": "?"}, DataError, "line 3, column 'y': the label is missing"),
        ("a,y\n1,TRUE\n1,NA\n", {"label": "y"}, DataError, "line 3, column 'y': the label is missing"),
        ("a,b\n1,TRUE\n1,\n", {"dtypes": {"b": bool}}, DataError, "line 3, column 'b'.*does not fit the type bool"),
        ("age\n1\n", {"na_values": {"ages": "?"}}, ArgumentError, "Did you mean 'age'"),
        ("a\n1\n", {"na_values": [None]}, ArgumentTypeError, "`na_values` must be"),
        ("a\n1\n", {"names": "a"}, ArgumentTypeError, "`names` must list"),
        ("a\n1\n", {"delimiter": ""}, ArgumentError, "`delimiter` must be"),
    ],
)
def test_options_that_do_not_fit_the_file_are_explained(read, content, options, error, message):
    with pytest.raises(error, match=message):
        read(content, **options)


@pytest.mark.parametrize("rows, first", [('"two\nlines",1\nb,2\nc,3\n', "two\nlines"), ("a,1,\nb,2,\nc,3,\n", "a")])
def test_an_odd_first_row_does_not_displace_the_header(read, rows, first):
    assert columns(read("note,x\n" + rows)["a"]) == {"note": [first, "b", "c"], "x": [1, 2, 3]}


@pytest.mark.parametrize(
    "content, doubt",
    [
        ("north,1,2\nsouth,3,4\n", "it has the value '1'"),
        ("north,2024-01-02\nsouth,2024-01-03\n", "it has the value '2024-01-02'"),
        ("north,TRUE\nsouth,FALSE\n", "it has the value 'TRUE'"),
        ("good,pos\nbad,neg\nfine,pos\n", "'pos' is also a value in its column"),
        ("a,b\nshort\nc,d\ne,f\n", "line 1 has as many values"),
    ],
)
def test_a_doubtful_header_is_refused_where_no_column_is_named(read, content, doubt):
    with pytest.raises(DataError, match=rf"line \d may be the header or a row of data, since {doubt}.*`names="):
        read(content)


def test_a_total_is_left_out_even_if_its_title_is_in_no_chosen_column(read):
    assert columns(read("ward,x\nn,1\ns,2\nTotal,3\n", columns=["x"])["a"]) == {"x": [1, 2]}


def test_a_column_of_gaps_is_nan_from_every_source(read, tmp_path):
    frame = pd.DataFrame({"site": "a", "chol": [None, None]})
    frame.to_parquet(tmp_path / "a.parquet")
    for clients in (
        read("site,chol\na,\na,NA\n", client="site"),
        kf.Clients.from_parquet(tmp_path / "a.parquet", client="site"),
        kf.Clients.from_dataframe(frame, client="site"),
    ):
        np.testing.assert_array_equal(clients["a"][0]["chol"], np.full(2, np.nan), strict=True)


def test_na_values_mark_gaps(read):
    content = "chol,age,town,never\n260,-9,?,?\n?,-9.0,Bern,?\n?,-90,Bern,?\n"
    np.testing.assert_equal(
        columns(read(content, na_values=["?", -9])["a"]),
        {
            "chol": [260, np.nan, np.nan],
            "age": [np.nan, np.nan, -90],
            "town": ["", "Bern", "Bern"],
            "never": [np.nan] * 3,
        },
    )
    np.testing.assert_equal(columns(read("a,b\n0,0\n", na_values={"b": 0})["a"]), {"a": [0], "b": [np.nan]})


def test_booleans_beside_gaps_are_numbers_from_every_source(read, tmp_path):
    frame = pd.DataFrame({"site": "a", "flag": [True, False, None, None]})
    frame.to_parquet(tmp_path / "a.parquet")
    for clients in (
        read("site,flag\na,TRUE\na,false\na,\na,NA\n", client="site"),
        kf.Clients.from_parquet(tmp_path / "a.parquet", client="site"),
        kf.Clients.from_dataframe(frame, client="site"),
    ):
        np.testing.assert_array_equal(clients["a"][0]["flag"], np.array([1, 0, np.nan, np.nan]), strict=True)
    assert read("flag\nTRUE\nFALSE\n")["a"][0]["flag"].dtype == bool
    assert read("flag\nTRUE\nFALSE\n", dtypes={"flag": "float32"})["a"][0]["flag"].tolist() == [1, 0]


@pytest.mark.parametrize("codes", [["E11", "E10.9", "I10"], ["A1", "b2", "3"], ["<18", ">65", "#1"]])
def test_codes_are_text(read, codes):
    assert columns(read("\n".join(["code", *codes]))["a"]) == {"code": codes}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be"])
def test_another_encoding_is_read_when_it_is_named(read, encoding):
    assert columns(read("user|c\r€|é".encode(encoding), encoding=encoding)["a"]) == {"user": ["€"], "c": ["é"]}


@pytest.mark.parametrize("ids", [["a b/c", "ü=1"], [-3, 2**40], ["007", "7"]])
def test_parquet_may_be_partitioned_by_client(tmp_path, ids):
    frame = pd.DataFrame(
        {"site": [ids[0], ids[1], ids[1]], "year": [2020, 2020, 2021], "x": [1.0, 2, 3], "y": [4, 5, 6]}
    )
    frame.to_parquet(tmp_path, partition_cols=["year", "site"])
    (tmp_path / "_SUCCESS").touch()
    clients = kf.Clients.from_parquet(tmp_path, client="site", label="y")
    assert set(clients) == set(ids) and list(clients[ids[1]][1]) == [5, 6]
    assert columns(clients[ids[1]]) == {"x": [2, 3], "year": [2020, 2021], "site": [ids[1]] * 2}
    by_glob = kf.Clients.from_parquet(tmp_path / "*/*/*.parquet", client="site", label="y")
    assert columns(by_glob[ids[0]]) == {"x": [1], "site": ids[:1]}


def test_partitions_need_a_client_for_every_row(tmp_path):
    pyarrow.parquet.write_to_dataset(pa.table({"site": ["a", None], "x": [1, 2]}), tmp_path, ["site"])
    with pytest.raises(ArgumentError, match="client='site'"):
        kf.Clients.from_parquet(tmp_path)
    with pytest.raises(DataError, match="row 1, column 'site': the client id is missing"):
        kf.Clients.from_parquet(tmp_path, client="site")
    with pytest.raises(MissingFileError):
        kf.Clients.from_csv(tmp_path, client="site")


@pytest.mark.skipif(not hasattr(pa, "uuid"), reason="pyarrow knows UUIDs from version 18 on")
def test_parquet_uuids_become_text(tmp_path):
    ids = ["00000000-0000-0000-0000-000000000005", "12345678-1234-5678-1234-567812345678"]
    stored = pa.array([uuid.UUID(ids[at]).bytes for at in (0, 1, 0)], pa.uuid())
    pyarrow.parquet.write_table(pa.table({"user": stored, "y": [1, 2, 3]}), tmp_path / "a.parquet")
    clients = kf.Clients.from_parquet(tmp_path, client="user", label="y")
    assert {client: list(y) for client, (_, y) in clients.items()} == {ids[0]: [1, 3], ids[1]: [2]}


def test_parquet_dates_and_times_are_read(tmp_path):
    table = {
        "day": pa.array([datetime.date(2020, 1, 2), None]),
        "at": pa.array([10**9, None], pa.timestamp("ns", "Europe/Berlin")),
        "time": pa.array([10**9 + 1, None], pa.time64("ns")),
    }
    pyarrow.parquet.write_table(pa.table(table), tmp_path / "a.parquet")
    x = kf.Clients.from_parquet(tmp_path)["a"][0]
    assert x["day"][0] == np.datetime64("2020-01-02") and x["at"][0] == np.datetime64("1970-01-01T00:00:01")
    assert list(x["time"]) == [datetime.time(0, 0, 1), None]
