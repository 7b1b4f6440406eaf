import codecs

import pytest

from slurm_power.inputs.source import InputError, open_source
from slurm_power.inputs.table import ColumnMap, Table
from slurm_power.inputs.values import ValueReader

COLUMNS = ColumnMap({"name": "panel", "budget": ""}, required=["name", "budget"])
CLEAN = "name,budget (kW)\nSüd,12.5\nb,1200\n"


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "s.csv").write_bytes(data.encode() if isinstance(data, str) else data)
        with open_source(tmp_path / "s.csv", **options) as source:
            table = Table.of(source, COLUMNS)
            return table, table.rows()

    return read


def budgets(sheet):
    table, rows = sheet
    values, column = ValueReader(table), table.column("budget")
    return [values.quantity(row.text(column), column) for row in rows]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=|\n" + CLEAN.replace(",", "|"),
        "Hall 2; revised, again\nPanel,west\n,,\n" + CLEAN + ",\n\n",
        ' PANEL , Budget_kW,,\n"Süd", "12,5"\nb\u200b,1\u00a0200\n',
        'Name,"Budget\nin kW"\nSüd,1.25E+01\nName,"Budget\nin kW"\nb,"1,200.00"',
        "name,budget\n,[kW]\nSüd,\uff11\uff12.5\nb,1200\n",
        "budget,name\n12.5 kW,Süd\n1200kW,b\n",
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(read, data):
    table, rows = sheet = read(data)
    assert [row.text(table.column("name")) for row in rows] == ["Süd", "b"]
    assert budgets(sheet) == [(12.5, "kW"), (1200, "kW")]


def test_rows_keep_their_lines_and_other_columns_their_headings(read):
    table, rows = read('sep=,\nTitle\n\nname,budget,Inlet Temp (C)\na,1,"two\nlines"\n\nb,2\n')
    assert table.title_lines == [2]
    assert [(row.line, row.cells) for row in rows] == [(5, ["a", "1", "two\nlines"]), (8, ["b", "2", ""])]
    assert [(c.name, c.unit) for c in table.columns if not c.is_known] == [("inlettemp", "C")]


@pytest.mark.parametrize(
    ("data", "number"),
    [
        ("name,budget\na,1.200", 1.2),
        ("name;budget\na;1.200\nb;2,5", 1200),
        ("name;budget\na;1,200\nb;2,5", 1.2),
        ('name,budget\na,"1,200"\nb,2.5', 1200),
        ("name;budget\na;0,125", 0.125),
        ('name,budget,load (kW)\na,"1,200",2.5', 1200),
        ("name;budget\na;1.200.000", 1_200_000),
    ],
)
def test_a_column_shows_its_decimal_mark(read, data, number):
    assert budgets(read(data))[0] == (number, "")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("1,200", "could be 1.2 or 1200"),
        ("1.200", "could be 1.2 or 1200"),
        ("1e999", "too large"),
        *((cell, "not a number") for cell in ("nan", "#REF!", "1,2,3", "10-20", "1 2", "")),
    ],
)
def test_a_doubtful_number_is_refused(read, cell, message):
    with pytest.raises(ValueError, match=message):
        budgets(read(f"name;budget;circuits\na;{cell};1,3"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"PK\x03\x04" + bytes(2000), "save the sheet as CSV"),
        (b"\x7fELF\x02\x01\x01\0\0", "not text"),
        ("\n,,\n", "is empty"),
        (CLEAN * 100, "larger than"),
        ("name,budget\n", ":1: there are no rows"),
        ("Title\nname,bugdet\na,1", ':2: no column is headed budget in "name,bugdet"'),
        ('name,budget\na,1\n"b,2\nc,3\n', ":3: .*close its quote"),
        ("name,budget\na,1,5\n", ':2: "5" is past the last heading'),
        ("name,budget,Budget (W)\na,1,2", '"budget" and "Budget \\(W\\)" both head'),
    ],
)
def test_a_bad_file_names_its_cause(read, data, message):
    with pytest.raises(InputError, match=message):
        budgets(read(data, max_bytes=1000))
