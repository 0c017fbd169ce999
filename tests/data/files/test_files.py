import gzip
import unicodedata

import keras
import numpy as np
import pandas as pd
import pytest

import keras_fed as kf
from keras_fed.client.data_adapter import DataAdapter
from keras_fed.errors import DataError
from tests.data.matching.test_names import linear, taken
from tests.frameworks import only_on
from tests.models import compiled

CLEAN = "user,item,price,town,y\n007,9007199254740993,1.5,Zürich,1\n7,2,0.25,NA,0\nNA,3,-2,Köln €,1\n007,4,1e3,Bern,0\n"
EXPECTED = {
    "007": (
        {"user": ["007"] * 2, "item": [9007199254740993, 4], "price": [1.5, 1000], "town": ["Zürich", "Bern"]},
        [1, 0],
    ),
    "7": ({"user": ["7"], "item": [2], "price": [0.25], "town": ["NA"]}, [0]),
    "NA": ({"user": ["NA"], "item": [3], "price": [-2], "town": ["Köln €"]}, [1]),
}
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "whole numbers with a point": CLEAN.replace("993,", "993.0,").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN.strip().encode(),
    "semicolons": SEMICOLONS.encode(),
    "Excel's hint": ("sep=;\n" + SEMICOLONS).encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "accents as on a Mac": unicodedata.normalize("NFD", CLEAN).encode(),
    "a total": (CLEAN + "Total,,999.75,,2\n").encode(),
    "subtotals": CLEAN.replace("NA,3", "A Total,,1.75,,1\nNA,3").encode() + b"B Total,,998,,1\nGrand Total,,,,2",
    "a total in between": CLEAN.replace("NA,3", "Sum,,999.75,,2\nNA,3").encode(),
    "two files joined": CLEAN.replace("NA,3", f"\ufeff{HEADER}\nNA,3").encode(),
    "spaces before quotes": CLEAN.replace(",Bern,", ', "Bern" ,').replace("\n7,2,", '\n" 7"," 2 ",').encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": ("Sales by user, 2020,,,\n\ny\n" + CLEAN).encode(),
    "empty rows": ("\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n,,\n")).encode(),
    "header in capitals": (HEADER.upper().replace(",", " , ") + "\n" + BODY).encode(),
    "spaces": CLEAN.replace(",", ", ").encode(),
    "all quoted": ('"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"').encode(),
    "row numbers and a last comma": "".join(
        f"{i or ''},{line},\n" for i, line in enumerate(CLEAN.splitlines())
    ).encode(),
}


def plain(clients):
    return {key: ({name: list(values) for name, values in x.items()}, list(y)) for key, (x, y) in clients.items()}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return kf.Clients.from_csv(tmp_path / "a.csv", **{"client": "user", "label": "y", **options})

    return read


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_clients(read, name):
    assert plain(read(SAVED[name])) == EXPECTED


@pytest.mark.parametrize(
    "content, message",
    [
        ("Title\nusers,a,y\n1,2,3\n", r"line 2: there is no column 'user'.*Did you mean 'users'"),
        ("user,a,y\n1,2,3\n\n1,2\n", r"line 4, column 'y': the row has 2 values, but the header has 3\. Add"),
        ("user,a,y\n1,2,5,3\n", r"line 2: the row has 4 values.*Quote"),
        ("user,a,y\n,,\n1,2,3\n1,2,\n", r"line 4, column 'y': the label is missing\. Fill"),
        ("user,a,y\n1,2,3\n1,2,NA\n", r"line 3, column 'y': the label is missing"),
        ('user,a,y\n1,"x\ny",3\n ,z,3\n', r"line 4, column 'user': the client id is missing"),
        ("user,a,y\n1,2,3\n1,two,3\n1,4,3\n", r"line 3, column 'a': 'two' is no number.*`dtypes`"),
        ('user,a,y\n1,"1,234.5",3\n', r"line 2, column 'a': '1,234.5' is no number"),
        ('user,a,y\n1,5,3\n1,"1,234",3\n', r"line 3, column 'a': '1,234' may have.*decimal=','"),
        ("user;a;y\n1;1.234;3\n", r"line 2, column 'a': '1.234' may have.*decimal='.'"),
        ("user;a;y\n1;1,5;3\n1;1.234;3\n", r"line 3, column 'a': '1.234' is no number with a decimal comma"),
        ("user,a,y\n1,,3\n1,9007199254740993,3\n", r"line 3, column 'a'.*would lose digits"),
        ('user,y,a\n1,2,x\n1,2,"open\n1,2,z\n', r"line 3: a quoted value does not end"),
        ("user,a,a,y\n1,2,3,4\n", r"line 1: two columns are named 'a'"),
        ("user,,y\n1,2,3\n", r"line 1: column 2 has values but no name"),
        ("user,y\n1,2\nTOTAL:,5\n", r"line 3, column 'user': the row looks like a total \('TOTAL:'\).*Delete"),
        ("user,y\na,2\nb,5\nAverage,3.5\n", r"line 4, column 'user': the row looks like a total"),
        ("user,a,y\na,1,2\nb,2,2\nc,4,1\nYhteensä,7,5\n", r"line 5, column 'a': .*since 7 is the sum"),
        ("user,a,y\nWorld,7,5\na,1,2\nb,2,2\nc,4,1\n", r"line 2, column 'a': .*since 7 is the sum of those below"),
        ("user,y\na,1\nb,2\nAll,3\n", r"line 4, column 'user': the row looks like a total"),
        ("user,y\na,1\nb,2\nTotal,3\nCount,2\n", r"line 5, column 'user': the row follows the last total"),
        ("user,y\nTotal,5\na,2\nb,3\nuser,y\nc,\n", r"line 6, column 'y': the label is missing"),
        ("a,1,2\nuser,a,y\nb,3,4\n", r"line 2 is the header, but the line above it looks like a row"),
        ("user,a,y\n1,7,3\n1,007,3\n", r"line 3, column 'a': '007' is also.*leading zeros.*`dtypes`"),
        ("user,y\n\n", "no rows"),
        ("", "is empty"),
        (b"user,y\r1,2\rcaf\xe9,3\r", r'line 3: .*xe9. is not text in utf-8.*encoding="cp1252".*encoding="utf-16"'),
        (CLEAN.encode("utf-16"), "line 1: .* is not text"),
        ("user,y\n1,2\n".encode("utf-16-le"), "line 1: .* is not text"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
        (b"PK\x03\x04\x00", "spreadsheet"),
        (gzip.compress(b"user,y\n" + b"x" * 2**25, mtime=0), r"line 2: it is longer than the limit of 16 MB"),
        ("user,y" + ",a" * 50_000, "the limit is 50,000"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_broken_or_ambiguous_names_file_line_column_and_fix(read, content, message):
    with pytest.raises(DataError, match=rf"a\.csv.*{message}"):
        read(content)


def test_columns_can_be_chosen_and_typed(read):
    x, y = read(CLEAN, columns=["Price", "item"], dtypes={"item": str, "y": "float32"})["007"]
    assert (
        list(x) == ["Price", "item", "user"] and list(x["item"]) == ["9007199254740993", "4"] and y.dtype == "float32"
    )
    assert list(read("user;a;y\n1;1.234;3\n", decimal=".")["1"][0]["a"]) == [1.234]
    with pytest.raises(DataError, match=r"line 2, column 'item'.*does not fit the type int32"):
        read(CLEAN, dtypes={"item": "int32"})


def test_a_model_can_look_the_client_up_by_its_number(read):
    user = keras.Input((), dtype="int32", name="user")
    table = keras.layers.Embedding(9, 1, embeddings_initializer="zeros")
    fed = kf.FederatedModel.from_keras(compiled(keras.Model(user, table(user))), aggregation="row_mean")
    fed.fit(read("User,y\n7,5\n"), verbose=0)
    assert fed.model.get_weights()[0][7] == 1
    with pytest.raises(DataError, match="holds text, such as '007'"):
        fed.fit(read("user,y\n007,5\n7,5\n"), verbose=0)


def test_text_keeps_quoted_spaces_and_words_that_only_resemble_totals(read):
    content = 'user,title,size,y\nann,"Film (1995) ",average,1\nann, Up ,big,2\nann,Total Recall,average,2\n'
    assert plain(read(content))["ann"][0]["title"] == ["Film (1995) ", "Up", "Total Recall"]


@pytest.mark.parametrize(
    "rows",
    [
        "a,Total,2020,3 a,n,2020,1 a,s,2020,2 b,Total,2020,9 b,n,2020,4 b,s,2020,5",
        "a,n,2020,1 a,s,2020,2 ,Total,,12 b,n,2020,4 b,s,2020,5",
    ],
)
def test_totals_are_left_out_wherever_they_stand(read, rows):
    clients = read("user,ward,year,y\n" + rows.replace(" ", "\n"))
    assert {name: list(y) for name, (_, y) in clients.items()} == {"a": [1, 2], "b": [4, 5]}


def test_a_last_row_of_zeros_is_no_total_of_centred_columns(read):
    assert list(read("user,x,y\na,-1,-2\na,1,2\na,-2,-4\na,2,4\na,0,0\n")["a"][1]) == [-2, 2, -4, 4, 0]


@only_on("tensorflow")
def test_codes_reach_a_model_as_they_are_written_where_it_takes_text(read):
    clients = read("user,zip,note,month,y\na,02134,,01,2\na,55117,,12,14\n")
    kf.adapt(codes := keras.layers.StringLookup(), clients, column="zip")
    assert sorted(codes.get_vocabulary()[1:]) == ["02134", "55117"]
    inputs = [keras.Input((), dtype="string", name=name) for name in ("zip", "note")] + [keras.Input((), name="month")]
    adapter = DataAdapter(keras.Model(inputs, keras.layers.Identity()(inputs[2])))
    assert taken(adapter, clients.split_examples(0.5, last=True)[0]["a"]) == ["02134", "", 1, 2]


def test_ids_in_two_unicode_forms_are_one_client_from_every_source(read, tmp_path):
    frame = pd.DataFrame({"user": ["Gene\u0300ve", "Bern", "Genève"], "y": [1, 2, 7]})
    frame.to_parquet(tmp_path / "a.parquet")
    for clients in (
        read(frame.to_csv()),
        kf.Clients.from_parquet(tmp_path / "a.parquet", client="user", label="y"),
        kf.Clients.from_dataframe(frame, client="user", label="y"),
        kf.Clients.from_arrays(np.ones(3), frame.y, client=frame.user),
    ):
        assert {client: list(y) for client, (_, y) in clients.items()} == {"Genève": [1, 7], "Bern": [2]}


def test_all_columns_as_the_label_get_the_way_to_an_autoencoder(read):
    with pytest.raises(DataError, match=r"autoencoder.*clients\.map"):
        taken(DataAdapter(linear()), read("user,a,b\nu,1,2\n", label=["a", "b"])["u"])


def test_a_folder_or_glob_has_a_client_per_file_or_goes_by_a_column(tmp_path):
    (tmp_path / "007.csv").write_text("site,a,y\ns,1,2\n")
    (tmp_path / "b.1.csv.gz").write_bytes(gzip.compress(b"Y;A;SITE\n4;3,5;s\n6;5;t\n"))
    (tmp_path / "notes.md").write_text("no data")
    expected = {"007": ({"a": [1]}, [2]), "b.1": ({"a": [3.5, 5]}, [4, 6])}
    assert plain(kf.Clients.from_csv(tmp_path, label="y", columns=["a"])) == expected
    assert list(kf.Clients.from_csv(f"{tmp_path}/*.csv*", client="site", label="y")["s"][1]) == [2, 4]
    (tmp_path / "c.csv").write_text("site,a,y\ns,1,2\ns,x,2\n")
    with pytest.raises(DataError, match=r"c\.csv, line 3, column 'a'"):
        kf.Clients.from_csv(tmp_path, label="y")
    with pytest.raises(FileNotFoundError, match="matches no file"):
        kf.Clients.from_csv(tmp_path / "nothing.csv", client="site")


def test_parquet_keeps_types_and_sequences(tmp_path):
    frame = pd.DataFrame(
        {"User ": [2**60 + 1, 7, 7], "words": [[1, 2], [3], [4, 5, 6]], "y": [1.0, 0, 1]}, index=[5, 3, 1]
    )
    frame.to_parquet(tmp_path / "a.parquet")
    clients = kf.Clients.from_parquet(tmp_path / "a.parquet", client="user", label="y", dtypes={"y": "int8"})
    x, y = clients[7]
    assert list(clients) == [2**60 + 1, 7] and list(x) == ["user", "words"] and y.dtype == np.int8
    assert [list(words) for words in x["words"]] == [[3], [4, 5, 6]] and clients.describe()["longest example"] == 3
    frame.assign(y=[1, None, 0]).to_parquet(tmp_path / "b.parquet")
    assert list(kf.Clients.from_parquet(tmp_path)) == ["a", "b"]
    with pytest.raises(DataError, match=r"b\.parquet, row 2, column 'y': the label is missing"):
        kf.Clients.from_parquet(tmp_path, label="y")
    with pytest.raises(DataError, match=r"a\.parquet, row 1, column 'user'.*does not fit"):
        kf.Clients.from_parquet(tmp_path, client="user", dtypes={"user": "int32"})
