"""However a file was saved, it reads like the clean one, or the message names the line."""

import csv
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.data import json_files
from alignment.data.records import MAX_DEPTH, MAX_ROW_CHARS
from alignment.errors import UserError
from alignment.recipe.data_schema import Columns
from tests.data.sheets import workbook

NAMES = ["prompt", "chosen", "rejected"]
PAIRS = [
    ("Café, or thé?", "007", "NA"),
    ('Two lines; "quoted"', "One\nTwo", "true"),
    ("A formula’s text", "=1+1", "1.50"),
]
OBJECTS = [dict(zip(NAMES, pair, strict=True)) for pair in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def table(delimiter=",", header=NAMES, rows=PAIRS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


TEXTS = {
    "plain.csv": table(),
    "semicolons.csv": table(";"),
    "pipes.csv": table("|"),
    "tabs.tsv": table("\t"),
    "excel.txt": table("\t"),
    "declared.csv": "sep=;\n" + table(";"),
    "title.csv": "Feedback, March\nExported today\n\n" + table(),
    "padded title.csv": "Feedback;;\n;;\n" + table(";") + ";;\n\n",
    "header.CSV": table(header=[" Prompt", "CHOSEN ", "Rejected Response"]),
    "joined.csv": table(rows=PAIRS[:1]) + table(rows=PAIRS[1:]),
    "fenced.csv": f"```csv\n{table()}```\n",
    "plain.jsonl": LINES,
    "lines.json": LINES,
    "gaps.jsonl": "\n" + LINES.replace("}\n", "}\n \n"),
    "fenced.jsonl": f"```json\n// pairs\n{LINES}```",
    "keys.jsonl": LINES.replace('"prompt"', '"Prompt "', 1),
    "array.json": json.dumps(OBJECTS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(OBJECTS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in OBJECTS),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "wrapped lines.json": '{"data": [\n' + LINES.strip().replace("}\n", "},\n") + "\n]}",
    "columns.json": json.dumps({name: [row[name] for row in OBJECTS] for name in NAMES}),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in OBJECTS)) for name in NAMES}),
}


@pytest.mark.parametrize("name", TEXTS)
def test_every_layout_in_every_encoding_reads_like_the_clean_file(name, tmp_path, texts):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        for newline in ("\n", "\r\n", "\r"):
            content = TEXTS[name].replace("\n", newline).encode(encoding)
            (tmp_path / name).write_bytes(content)
            (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
            assert texts(tmp_path / name) == texts(tmp_path / f"{name}.gz") == PAIRS, (encoding, newline)


CELL = st.text(st.sampled_from([*"ab1 ,;|\t\n\"'=é"]), min_size=1, max_size=8).filter(str.strip)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(CELL, CELL, CELL).filter(lambda row: row[1] != row[2]), min_size=1), st.sampled_from(",;\t"))
def test_any_text_survives_a_table(tmp_path_factory, texts, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(table(delimiter, rows=rows), encoding="utf-8")
    assert texts(path) == rows


def test_parquet_and_xlsx(tmp_path, texts):
    pq.write_table(pa.Table.from_pylist(OBJECTS), tmp_path / "a.parquet")
    pairs = [["Title"], [], [None, *NAMES], *([None, *pair] for pair in PAIRS)]
    workbook(tmp_path / "a.xlsx", {"Notes": [["Read me"]], "Pairs": pairs})
    assert texts(tmp_path / "a.parquet") == texts(tmp_path / "a.xlsx") == PAIRS


def test_spreadsheet_cells_arrive_as_shown(tmp_path, texts):
    rows = [NAMES, ["a", 7, 0.5], ["b", True, 42], ["c", "x_x000D_\ny", 0.1 + 0.2]]
    book = openpyxl.load_workbook(path := workbook(tmp_path / "a.xlsx", {"Pairs": rows}))
    book["Pairs"]["B2"].number_format, book["Pairs"]["C2"].number_format = "000", "0%"
    book.save(path)
    assert texts(path) == [("a", "007", "50%"), ("b", "TRUE", "42"), ("c", "x\ny", "0.3")]


def test_two_sheets_of_data_need_a_choice(tmp_path, texts):
    workbook(tmp_path / "a.xlsx", {"May": [NAMES, PAIRS[0]], "June": [NAMES, PAIRS[1]]})
    with pytest.raises(UserError, match="May, June.*data.sheet"):
        texts(tmp_path / "a.xlsx")
    assert texts(tmp_path / "a.xlsx", sheet="June") == PAIRS[1:2]


def test_json_numbers_and_booleans_keep_their_spelling(tmp_path, texts):
    (tmp_path / "a.jsonl").write_text('{"prompt": 0, "chosen": 1.50, "rejected": false}\n')
    assert texts(tmp_path / "a.jsonl") == [("0", "1.50", "false")]


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path, texts):
    (tmp_path / "a.tsv").write_text('prompt\tchosen\trejected\nq\t"Hi", she said\t"No\n')
    assert texts(tmp_path / "a.tsv") == [("q", '"Hi", she said', '"No')]


def test_a_mapped_header_is_found_under_a_title(tmp_path, texts):
    (tmp_path / "a.csv").write_text(
        "Umfrage;2024;intern\n" + table(";", ["Frage", "Gut", "Schlecht"]), encoding="utf-8"
    )
    assert texts(tmp_path / "a.csv", columns=Columns(prompt="frage", chosen="gut", rejected="schlecht")) == PAIRS


@pytest.mark.parametrize(
    ("spelt", "text"),
    [
        *((number, number) for number in ("1.50", "1e5", "2.5E-07", "0.00000010", "-0.0", "12345678901234567890123")),
        ('"a\tb"', "a\tb"),
        (r'"\ud83d\ude00\u0000"', "\U0001f600\0"),
        ('"a", "score": NaN', "a"),
        ('"a", "chosen": "a"', "a"),
    ],
)
def test_an_item_of_a_list_reads_as_it_would_on_a_line(spelt, text, tmp_path, texts):
    first, second = json.dumps(OBJECTS[0]), f'{{"prompt": "q", "chosen": {spelt}, "rejected": "b"}}'
    (tmp_path / "a.json").write_text(f"[{first},\n{second}]")
    (tmp_path / "b.json").write_text(f"[{first}, // one\n{second},\n]")
    (tmp_path / "a.jsonl").write_text(f"{first}\n{second}")
    for name in ("a.json", "b.json", "a.jsonl"):
        assert texts(tmp_path / name) == [PAIRS[0], ("q", text, "b")]


@pytest.mark.parametrize("chunk", range(12, 40))
def test_a_list_reads_the_same_wherever_a_chunk_ends(chunk, tmp_path, monkeypatch):
    rows = [*OBJECTS, {"a": 1e-5, "b": None, "c": float("inf"), "d": "\U0001f600]"}]
    (path := tmp_path / "a.json").write_text("[" + "".join(f"{json.dumps(row)}, // ] {{\n" for row in rows) + "]\n")
    monkeypatch.setattr(json_files, "_CHUNK_CHARS", chunk)
    found = [(row.where, row.values) for row in json_files.read_json(path, "utf-8", False)]
    assert found == [(f"{path}, line {n} (item {n})", row) for n, row in enumerate(rows, 1)]


@pytest.mark.parametrize(
    ("item", "cause"),
    [('"' + "q" * 5000, "larger than"), ("[" + "1," * 5000, "larger than"), ('{"a" 1}' + " " * 5000, "not valid JSON")],
    ids=["text", "list", "syntax"],
)
def test_a_list_is_streamed_and_an_endless_item_is_not_read_to_its_end(item, cause, monkeypatch):
    monkeypatch.setattr(json_files, "_CHUNK_CHARS", 50)
    monkeypatch.setattr(json_files, "_MAX_SOURCE_CHARS", 500)
    file = io.StringIO('[{"a": 1},\n' + item)
    values = json_files._values("a.json", file, listed=True)
    assert next(values) == (1, {"a": 1}) and file.tell() == 50
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        next(values)
    assert file.tell() < 1100


def test_an_array_larger_than_the_buffer_keeps_its_rows_and_lines(tmp_path, read):
    rows = [{"prompt": f"q{i}", "chosen": "a" * 999, "rejected": i} for i in range(2500)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    records, _ = read(tmp_path / "a.json")
    assert [record.answers[1][0]["content"] for record in records] == [str(i) for i in range(2500)]
    assert records[-1].where.endswith(f"line {2 + 5 * 2499} (item 2500)")


def nested(depth):
    return b'{"prompt": "q", "chosen": "a", "rejected": "b", "x": ' + b"[" * depth + b"]" * depth + b"}"


BAD_LINES = {
    "not valid JSON": b'{"prompt": "q", "chosen": ',
    "comma before the closing bracket": b'{"prompt": "q", "chosen": "a", "rejected": "b", }',
    "expected an object": b'"text"',
    "has no 'rejected'": b'{"prompt": "q", "chosen": "a"}',
    "two values": b'{"prompt": "q", "chosen": "a", "chosen": "c", "rejected": "b"}',
    "not text in the file's encoding": b'{"prompt": "q\xff", "chosen": "a", "rejected": "b"}',
    "bytes that are not text": rb'{"prompt": "half an emoji \ud83d", "chosen": "a", "rejected": "b"}',
    "larger than the limit": b'{"prompt": "' + b"q" * MAX_ROW_CHARS + b'", "chosen": "a", "rejected": "b"}',
    "nests deeper": nested(MAX_DEPTH + 1),
    "deeper than the limit": nested(200_000),
    "only text and images": b'{"prompt": [{"type": "input_audio"}], "chosen": "a", "rejected": "b"}',
    "role 'narrator'": b'{"prompt": [{"role": "narrator", "content": "q"}], "chosen": "a", "rejected": "b"}',
}


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_malformed_line_is_named_or_counted(cause, tmp_path, read):
    path = tmp_path / "a.jsonl"
    path.write_bytes(LINES.encode() + BAD_LINES[cause] + b"\n" + LINES.encode())
    with pytest.raises(UserError, match=f"a.jsonl, line 4: .*{cause}.*data.on_error=skip"):
        read(path, encoding="utf-8")
    _, counts = read(path, on_error="skip", encoding="utf-8")
    assert (counts["read"], counts["kept"], counts["dropped"]) == (7, 6, {"malformed": 1})


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_malformed_item_of_a_list_is_named(cause, tmp_path, read):
    (tmp_path / "a.json").write_bytes(b"[" + LINES.encode().replace(b"}\n", b"},\n") + BAD_LINES[cause] + b"]")
    with pytest.raises(UserError, match=f"a.json, line 4.*{cause}"):
        read(tmp_path / "a.json", encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table() + "q,one, two,b\n", "line 6: it has 4 cells"),
        ("a.csv", table() + 'q,"open,b\nq,a,b\n', "line 6: a quote is not closed"),
        ("a.csv", "prompt,chosen,Chosen,rejected\nq,a,b,c\n", "two columns are called"),
        ("a.json", '[\n{"prompt": "q", "chosen": "a", "rejected": "b"},\n{"prompt" "q"}]', "line 3: not valid JSON"),
        ("a.json", '[\n{"prompt": "q", "chosen": "a", "rejected": "b"}', "not valid JSON"),
        ("a.json", json.dumps({"train": OBJECTS, "test": OBJECTS}), "several lists of rows"),
        ("a.parquet", "text", "Cannot read"),
        ("a.xlsx", "text", "Cannot read"),
        ("a.docx", "text", "not a known kind of file"),
    ],
)
def test_a_broken_file_is_one_message(name, content, message, tmp_path, read):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_a_cut_off_gzip_is_refused(tmp_path, read):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES.encode())[:-20])
    with pytest.raises(UserError, match="Cannot read"):
        read(tmp_path / "a.jsonl.gz")


def test_parquet_does_not_mix_one_tool_s_parameters_into_another(tmp_path, read):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    tools = [{"name": "f", "parameters": {"city": "text"}}, {"name": "g", "parameters": {"day": "text"}}]
    pq.write_table(pa.Table.from_pylist([{"messages": turns, "tools": [t]} for t in tools]), tmp_path / "a.parquet")
    assert [record.tools[0]["function"] for record in read(tmp_path / "a.parquet", "sft")[0]] == tools
