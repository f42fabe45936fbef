import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spar.data.tables import read_table
from spar.errors import BadInput


def returns(tmp_path, text):
    path = tmp_path / "table.csv"
    path.write_bytes(text.encode())
    return read_table(path, ["return"]).numbers("return").tolist()


@pytest.mark.parametrize(
    "text",
    [
        "return\n1.5\n-20\n",
        "\ufeffreturn\r\n1.5\r\n-20",
        "seed;Return\n1;1,5\n;\n2;-20\n",
        "Hopper, second run\n\nseed, RETURN \n1, 1.5\n\n2,-20\n",
        'return\tnote\n"1.5"\ta, b\n-2e1\t\n',
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    assert returns(tmp_path, text) == [1.5, -20]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("score\n1\n", "lacks the column return"),
        ("return\n", "no rows"),
        ("return,Return\n1,2\n", "more than one column"),
        ("return\n1\nnan\n", "row 2 is missing"),
        ('return\n1\n""\n', "row 2 is missing"),
        ("seed,return\n1,\n", "row 1 is missing"),
        ("return\n1\nfell\n", "row 2 is 'fell'"),
        ("seed,return\n1,2\nAverage,2\n", "marked 'Average'"),
        ("return\n1,5\n", "2 cells"),
        ("seed;return\n1;1,234\n", "cannot tell what the comma"),
    ],
)
def test_an_ambiguous_or_faulty_table_names_the_cause(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        returns(tmp_path, text)


def test_lists_read_alike_from_csv_json_lines_and_parquet(tmp_path):
    (tmp_path / "a.csv").write_text('x\n"[1, 2]"\n')
    (tmp_path / "a.jsonl").write_text('{"x": [1, 2]}\n')
    pq.write_table(pa.table({"x": [[1, 2]]}), tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        assert read_table(path, ["x"]).arrays("x", (2,)).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "text", ["id,city\n1,007\n2,Lima", "id, city\n1, 007\n2, Lima", "id;city\r\n1;007\r\n;\r\n2;Lima\r\n"]
)
def test_a_text_stays_as_it_is_written_whichever_parser_reads_it(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert read_table(tmp_path / "a.csv", ["id", "city"], texts=["city"]).only("city")[1].to_pylist() == ["007", "Lima"]
