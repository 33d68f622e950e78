"""Every file and sheet of a source is read, or named in the summary. None is overwritten."""

import bz2
import gzip
import json
import lzma
import re
import shlex
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.cli import main
from alignment.data.sources import resolve
from alignment.errors import UserError
from alignment.recipe.compose import Request
from alignment.recipe.data_schema import Source
from tests.data.sheets import workbook
from tests.support import ROOT

FAULTS = ROOT / "tests/faults"
NAMES = ["prompt", "chosen", "rejected"]
PACKERS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": lambda b: pa.compress(b, "zstd")}


def line(prompt):
    return (json.dumps({"prompt": prompt, "chosen": "Lima", "rejected": "Quito"}) + "\n").encode()


def archive(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in files.items():
            file.writestr(name, content)
    return path


@pytest.fixture
def kinds(tmp_path):
    pq.write_table(pa.Table.from_pylist([json.loads(line("q"))]), tmp_path / "a.parquet")
    workbook(tmp_path / "a.xlsx", {"Pairs": [NAMES, ["q", "Lima", "Quito"]]})
    files = {name: (tmp_path / name).read_bytes() for name in ("a.parquet", "a.xlsx")}
    return files | {
        "a.jsonl": line("q"),
        "a.json": b"[%s]" % line("q"),
        "a.csv": b"prompt,chosen,rejected\nq,Lima,Quito",
    }


@pytest.mark.parametrize("ending", PACKERS)
def test_every_kind_of_file_in_every_compression(ending, kinds, tmp_path, texts):
    for name, content in kinds.items():
        packed = bytes(PACKERS[ending](content))
        for saved, stored in ((name + ending, packed), (name + ending.upper(), content), (name, packed)):
            (tmp_path / saved).write_bytes(stored)
            assert texts(tmp_path / saved) == [("q", "Lima", "Quito")], saved
        assert texts(archive(tmp_path / "a.zip", {name + ending: packed})) == [("q", "Lima", "Quito")]
        assert texts(archive(tmp_path / "a.zip", {name: content})) == [("q", "Lima", "Quito")]


@pytest.mark.parametrize("ending", [*PACKERS, ".zip"])
def test_a_damaged_archive_is_one_message(ending, tmp_path, read):
    content, path = b"".join(line(f"q{i}") for i in range(300)), tmp_path / f"a.jsonl{ending}"
    packed = bytes(PACKERS[ending](content)) if ending in PACKERS else archive(path, {"a.jsonl": content}).read_bytes()
    for damaged in (packed[:-30], packed[:40] + bytes(30) + packed[70:]):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="^Cannot read .*a.jsonl"):
            read(path)


def test_a_zip_archive_is_read_like_a_folder(tmp_path, prepared):
    files = {"set/train.jsonl": line("a") + line("b"), "set/test.jsonl": line("c"), "set/card.pdf": b""}
    result, _ = prepared(archive(tmp_path / "set.zip", files | {"__MACOSX/set/._train.jsonl": b"\0\5"}))
    assert (len(result.train), len(result.eval)) == (2, 1)
    assert result.summary["notes"] == [f"{tmp_path}/set.zip: files not read: set/card.pdf"]
    halves = archive(tmp_path / "test.zip", {"a/x.jsonl": line("a"), "a/y.jsonl": line("b"), "b/x.jsonl": line("c")})
    assert [len(prepared(halves, data_dir=folder)[0].train) for folder in (None, "a", "b")] == [3, 2, 1]


def test_the_mixed_folder_is_read_whole(read):
    records, counts = read(FAULTS / "mixed_folder", "kto")
    files = {re.search(r"mixed_folder/(.*), line", record.where)[1] for record in records}
    assert files == {"part1.jsonl", "part2.jsonl.zst", "part3.zip/t.csv"} and counts["read"] == 4 + 40 + 10


STEMS = ["a", "b_train", "c_test", "d_dev", "README", "license_plates", "state", "sub/e", "__old", "test/f"]
ENDINGS = [".jsonl", ".json", ".JSONL.GZ", ".txt", ".md", ".tar", ".jsonl.bak", ""]


@settings(max_examples=40)
@given(st.sets(st.tuples(st.sampled_from(STEMS), st.sampled_from(ENDINGS)).map("".join), max_size=3))
def test_each_file_of_a_folder_is_read_or_named(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("folder")
    for name in {*names, "z.jsonl"}:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(line(name))
    parts = [part for part in resolve(Source(str(folder))) if part]
    read = [row.values["prompt"] for part in parts for table in part.tables for row in table(print)]
    named = re.split(r"[ ,();/]+", " ".join(note.partition("not read")[2] for part in parts for note in part.notes))
    for name in names:
        assert read.count(name) + named.count(name.rpartition("/")[2]) == 1, name


def test_a_file_added_later_and_links_that_lead_nowhere_are_named(tmp_path, prepared):
    (tmp_path / "a.jsonl").write_bytes(line("a"))
    assert prepared(tmp_path)[0].summary["notes"] == []
    (tmp_path / "b.jsonl").symlink_to(tmp_path / "gone")
    (tmp_path / "more").symlink_to(FAULTS)
    assert prepared(tmp_path)[0].summary["notes"] == [f"{tmp_path}: files not read: b.jsonl, more"]


def test_a_split_that_eval_path_displaces_is_named(tmp_path, prepared):
    for name in ("set/train.jsonl", "set/test.jsonl", "other.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(line(name))
    (note,) = prepared(tmp_path / "set", eval_path=str(tmp_path / "other.jsonl"))[0].summary["notes"]
    assert "not read: test (test.jsonl)" in note


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        (
            "a.csv",
            "March\nprompt,chosen,rejected\nq,Lima,Quito\n",
            "line 2 is the header, and the row above it was not read",
        ),
        ("a.csv", "prompt,,chosen,rejected,\nq,x,Lima,Quito,\n", "column 2 has no name, and was not read"),
        ("a.json", json.dumps({"rules": "Be kind", "data": [json.loads(line("q"))]}), "keys not read: rules"),
    ],
)
def test_what_a_file_holds_beside_its_rows_is_named(name, content, note, tmp_path, read):
    (tmp_path / name).write_text(content)
    records, counts = read(tmp_path / name)
    assert len(records) == len(counts["notes"]) == 1 and counts["notes"][0].endswith(note)


def suggested(path, read):
    with pytest.raises(UserError, match="tables on several sheets") as refusal:
        read(path, "kto")
    return shlex.split(str(refusal.value).partition("Choose one: ")[2].removesuffix("."))


def test_an_example_sheet_does_not_pass_for_the_data(read):
    path = FAULTS / "two_sheets.xlsx"
    columns = ["data.columns.prompt=Frage", "data.columns.completion=Antwort"]
    data = Request("kto", [*suggested(path, read), *columns]).compose().data
    records, counts = read(path, "kto", sheet=data.sheet, columns=data.columns)
    assert [record.label for record in records] == [False, True, False, True]
    assert "sheet Data was read; sheets not read: Instructions, Example" in counts["notes"][0]


@pytest.mark.parametrize("title", ["Data (2), new", "2024", "007", "null", 'Bob\'s "best"', "Données", "a=b $x"])
def test_the_suggested_sheet_can_be_pasted(title, tmp_path, read):
    row = ["q", "a", "b"]
    path = workbook(tmp_path / "a.xlsx", {"May": [NAMES, row], title: [NAMES, row, row]})
    assert Request("dpo", suggested(path, read)).compose().data.sheet == title


def test_a_sheet_of_notes_is_named(tmp_path, read):
    sheets = {"Notes": [[f"Rule {i}"] for i in range(9)], "Pairs": [NAMES, ["q", "Lima", "Quito"]], "Sheet3": []}
    (note,) = read(workbook(tmp_path / "a.xlsx", sheets))[1]["notes"]
    assert note == "a.xlsx: sheet Pairs was read; sheets not read: Notes; data.sheet chooses"


def test_a_merged_prompt_belongs_to_each_of_its_rows(texts):
    assert texts(FAULTS / "merged_cells.xlsx") == [
        (f"What is {i}+{i}?", f"It is {2 * i}.", f"No idea {i}.") for i in range(1, 5)
    ]


def test_merged_titles_headers_and_last_columns(tmp_path, texts):
    rows = [["March"], ["Answers", None, "prompt"], ["chosen", "rejected"], ["a", "b", "q"], [], ["c", "d"], ["e", "f"]]
    path = workbook(tmp_path / "a.xlsx", {"S": rows}, merged=["A1:C1", "A2:B2", "C2:C3", "C4:C6"])
    assert texts(path) == [("q", "a", "b"), ("q", "c", "d")]


@pytest.mark.parametrize(
    ("source", "dump"),
    [
        ("data.path=set/train.jsonl", "set/../set/train.jsonl"),
        ("data.path=set/train.jsonl", "soft"),
        ("data.path=soft", "set/train.jsonl"),
        ("data.path=set", "hard"),
        ("data.path=s*/*.jsonl", "set/test.jsonl"),
        ("data.path=set/*.zip", "set/more.zip"),
        ("data.path=set/train.jsonl data.eval_path=set/test.jsonl", "set/test.jsonl"),
        ("data.path=null data.mix=[{path:set/test.jsonl},{path:soft}]", "hard"),
        ("data.path=set --recipe mine.yaml", "mine.yaml"),
    ],
)
def test_a_dump_never_overwrites_an_input(source, dump, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set").mkdir()
    for name in ("train", "test"):
        (tmp_path / f"set/{name}.jsonl").write_bytes(line(name))
    archive(tmp_path / "set/more.zip", {"a.jsonl": line("a")})
    (tmp_path / "soft").symlink_to("set/train.jsonl")
    (tmp_path / "hard").hardlink_to("set/train.jsonl")
    (tmp_path / "mine.yaml").write_text("hw: cpu")
    before = (tmp_path / dump).read_bytes()
    assert main(["data", "dpo", *source.split(), "--dump", dump]) == 2
    assert "would overwrite" in capsys.readouterr().err and (tmp_path / dump).read_bytes() == before
