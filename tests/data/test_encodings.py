"""Data files and recipes in any common encoding read as their text, and the encoding is told."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.cli import main
from alignment.errors import UserError
from alignment.recipe.compose import Request
from tests.support import ROOT

SCRIPTS = {
    "cp1252": ("Où est le café ?", "Près de l’église", "Größer als 5 €"),
    "cp1251": ("Как дела?", "Хорошо, спасибо", "Плохо"),
    "gb18030": ("你今天好吗?", "我很好,谢谢你的关心", "不知道"),
    "cp932": ("今日はいい天気ですね", "ありがとうございます", "わかりません"),
    "utf-16": ("Как дела?", "我很好", "Café"),
}
PLAIN = [(f"Question {i}", "yes " * 30, "no") for i in range(2500)]


def lines(rows):
    objects = (dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in objects)


@pytest.mark.parametrize(("encoding", "before"), [*((name, []) for name in SCRIPTS), ("cp1252", PLAIN)])
def test_the_encoding_is_found_and_told_however_late_an_accent_comes(encoding, before, tmp_path, read):
    (path := tmp_path / "a.jsonl").write_bytes(lines([*before, SCRIPTS[encoding]]).encode(encoding))
    records, counts = read(path)
    last, (note,) = records[-1], counts["notes"]
    assert tuple(turn["content"] for turn in last.prompt + sum(last.answers, [])) == SCRIPTS[encoding]
    name = encoding.replace("cp1252", "Windows-1252")
    assert note.startswith(f"a.jsonl is not UTF-8 and was read as {name}; data.encoding names another")
    assert note.endswith(f" if {SCRIPTS[encoding][0]!r} is garbled") or encoding in ("utf-16", "cp932")


def test_a_wrong_code_page_shows_in_the_note(tmp_path, read):
    (path := tmp_path / "a.jsonl").write_bytes(lines([*PLAIN, ("Kısa", "a", "b")]).encode("cp1254"))
    assert read(path)[1]["notes"][0].endswith("data.encoding names another if 'Kýsa' is garbled")


def test_an_accent_past_the_limit_is_not_trained(tmp_path, monkeypatch, texts):
    monkeypatch.setattr("alignment.data.charsets.MOST_BYTES", 100)
    (path := tmp_path / "a.jsonl").write_bytes(lines([PLAIN[0], SCRIPTS["cp1252"]]).encode("cp1252"))
    with pytest.raises(UserError, match="line 2: it has bytes that are not text.*data.encoding"):
        texts(path)


@pytest.mark.parametrize("word", ["Café", "José", "Größe", "£5", "it’s", "Spaß… schön für"])
def test_a_lone_accent_is_windows_1252(word, tmp_path, texts):
    (path := tmp_path / "a.csv").write_bytes(f"prompt,chosen,rejected\nq,{word},b\n".encode("cp1252"))
    assert texts(path) == [("q", word, "b")]


def test_data_encoding_decides(tmp_path, texts):
    (path := tmp_path / "a.jsonl").write_bytes(lines([("Καλημέρα", "é", "b")]).encode())
    assert texts(path, encoding="latin-1")[0][1] == "Ã©"
    path.write_bytes(lines([("Καλημέρα", "a", "b")]).encode("cp737"))
    assert texts(path, encoding="cp737") == [("Καλημέρα", "a", "b")]


@settings(max_examples=60)
@given(st.text("aéя’ÿ你😀\x00\x1b\x85\ufeff\ufffd", min_size=1))
def test_utf_8_is_never_taken_for_anything_else(tmp_path_factory, read, text):
    (path := tmp_path_factory.getbasetemp() / "any.jsonl").write_bytes(lines([("q", text, "other")]).encode())
    assert read(path)[1]["notes"] == []


@pytest.mark.parametrize(
    "text", ["<meta charset=windows-1252> é", "# -*- coding: cp1251 -*- é", "\x1b[32mé\x1b[0m", "é\0", "+AGE- ~{ab~}"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_what_a_row_says_does_not_set_the_encoding(text, encoding, tmp_path, texts):
    rows = [(text, "café au lait sans sucre", "merci beaucoup et bonne route"), *PLAIN[:2]]
    (path := tmp_path / "a.csv").write_bytes(
        "\n".join(map(",".join, [("prompt", "chosen", "rejected"), *rows])).encode(encoding)
    )
    assert texts(path) == rows


@pytest.mark.parametrize("damage", [b"\xff", b"\xe9", b"\x92", b"\xc3"])
@pytest.mark.parametrize("row", [("Café", "a", "b"), *SCRIPTS.values()])
def test_a_damaged_byte_in_utf_8_costs_its_own_row_only(row, damage, tmp_path, texts):
    broken = lines([("a?b", "c", "d")]).encode().replace(b"?", damage)
    (path := tmp_path / "a.jsonl").write_bytes(broken + lines([row]).encode())
    with pytest.raises(UserError, match="line 1 has bytes that are not UTF-8"):
        texts(path, on_error="skip")
    assert texts(path, on_error="skip", encoding="utf-8") == [row]


def test_a_recipe_in_windows_1251(capsys):
    assert main(["show", "dpo", "hw=cpu", "--recipe", str(ROOT / "tests/faults/recipe_cp1251.yaml")]) == 0
    shown, told = capsys.readouterr()
    assert "system: Ты помощник\n" in shown and told.count("was read as cp1251") == 1


def test_a_damaged_recipe_is_refused_by_line(tmp_path):
    (file := tmp_path / "a.yaml").write_bytes("# Größe café\ndata:\n  system: a?b\n".encode().replace(b"?", b"\xff"))
    with pytest.raises(UserError, match="line 3 has bytes that are not UTF-8"):
        Request("dpo", [], recipe_file=str(file)).compose()


def test_a_tab_among_a_recipe_s_spaces_is_named(tmp_path):
    (file := tmp_path / "a.yaml").write_text("train:\n  lr: 1e-6\n\tseed: 7\n")
    with pytest.raises(UserError, match="line 3 is not valid YAML: .*mix tabs with spaces"):
        Request("dpo", [], recipe_file=str(file)).compose()


def test_a_group_file_in_utf_16_keeps_its_package(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/mine.yaml").write_text("# @package _global_\ndata: {path: é.csv}\n", encoding="utf-16")
    assert Request("dpo", ["data=mine"], (str(tmp_path),)).compose().data.path == "é.csv"
