"""Prepared rows with images: what is stored, held out and shown, and when it counts as changed."""

import dataclasses
import json
import shutil

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.data import image_groups, validation_rows
from alignment.data.image_marks import code_of, codes_in
from alignment.data.prepare import prepare
from alignment.data.report import summary_text
from alignment.data.tokenizer import load_chat
from alignment.errors import UserError
from alignment.inputs import stored_inputs
from alignment.recipe.data_schema import Data, Source
from alignment.running.resuming import reopen
from tests.data.album import BASE64, FILES, PAIR, URLS, chat, saved
from tests.vision import draw, recipe_of

A, B, C = map(code_of, FILES.values())


@pytest.fixture(scope="module")
def seer(seeing):
    folder = seeing("smolvlm_256m")
    return folder, load_chat(recipe_of(folder), str(folder))


@pytest.fixture
def prepared(album, seer):
    def run(rows, stage="dpo", chat=seer[1], packing=False, **keys):
        recipe = recipe_of(seer[0], stage)
        path = album.write(rows) if isinstance(rows, list) else rows
        recipe.data, recipe.train.packing = Data(path=path and str(path), **{"eval_fraction": 0, **keys}), packing
        recipe.train.max_length = 1024
        return prepare(recipe, chat)

    return run


def shown(rows, column="prompt_ids"):
    return [codes_in(ids) for ids in rows[column]]


def test_only_the_images_of_kept_rows_are_stored_and_reported(prepared, seer):
    rows = [PAIR | {"image": "c.png", "rejected": "yes"}, PAIR | {"images": ["b.png", "a.png"]}, PAIR | {"image": None}]
    data = prepared([*rows, PAIR | {"images": [BASE64["b"], URLS["a"]]}, PAIR | {"image": "a.png"}])
    assert shown(data.train) == [[B, A], [], [A]]
    assert data.summary["dropped"] == {"identical answers": 1, "duplicate": 1}
    assert {mark.code: data.images.content(mark.code) for mark in data.images.marks()} == {A: FILES["a"], B: FILES["b"]}
    assert data.summary["images"] == {"count": 2, "rows": 2, "most_in_a_row": 2, "largest": [64, 48]}
    assert data.summary["sources"][0]["unused_columns"] == []
    text = summary_text(data, seer[1], 1)
    assert "Images    2 in 2 of the rows, at most 2 in one; the largest is 64 x 48" in text
    assert f"[image 40 x 72, {len(seer[1].vision.ids(40, 72))} tokens]" in text
    assert "[image 64 x 48, " in text and "<image>" not in text


def test_packed_rows_keep_their_images(prepared):
    data = prepared([PAIR | {"image": "a.png"}, PAIR, PAIR | {"image": "b.png"}], "sft", packing=True)
    assert shown(data.train, "input_ids") == [[A, B]]


def test_an_image_in_plain_text_is_not_trained(prepared):
    (row,) = prepared([{"text": "See <image> here.", "image": "a.png"}], "sft").train
    assert {trained for token, trained in zip(row["input_ids"], row["loss_mask"], strict=True) if token == A} == {0}


def test_text_needs_no_processor_and_keeps_its_narrow_ids(prepared, seer):
    blind = dataclasses.replace(seer[1], load_vision=None)
    plain, blank = prepared([PAIR], chat=blind), prepared([PAIR | {"images": []}], chat=blind)
    assert plain.digest == blank.digest and blank.images is None and "images" not in blank.summary
    assert blank.train.data.schema.field("prompt_ids").type.value_type == pa.int32()


def test_the_cache_follows_the_image_files_and_the_processor(prepared, album, seer, monkeypatch):
    file = album.write([PAIR | {"image": "a.png"}, PAIR | {"image": "x.png"}])
    first = prepared(file, on_error="skip")
    with monkeypatch.context() as patch:
        patch.setattr("alignment.data.prepare._Builder", None)
        assert prepared(file, on_error="skip").folder == first.folder
    (album.folder / "a.png").write_bytes(FILES["b"])
    assert shown(prepared(file, on_error="skip").train) == [[B]]
    (album.folder / "x.png").write_bytes(FILES["c"])
    last = prepared(file, on_error="skip")
    assert shown(last.train) == [[B], [C]]
    assert first.images.content(A) == FILES["a"]
    monkeypatch.setattr(seer[1].vision, "fingerprint", "another")
    assert prepared(file, on_error="skip").folder != last.folder


def test_each_source_of_a_mix_has_its_own_images(prepared, album):
    (album.folder / "other").mkdir()
    (album.folder / "other/a.png").write_bytes(FILES["b"])
    file = str(album.write([PAIR | {"image": "a.png"}]))
    mix = [Source(path=file), Source(path=file, image_dir=str(album.folder / "other"))]
    assert shown(prepared(None, mix=mix).train) == [[A], [B]]


def test_rows_are_held_out_by_image_and_their_prompts_keep_it(prepared, album):
    rows = [
        {side: chat([{"type": "image", "url": url}, f"Q{number}"], side) for side in ("chosen", "rejected")}
        for url in URLS.values()
        for number in range(3)
    ]
    data = prepared(rows, eval_rows=3)
    held = {code for codes in shown(data.eval) for code in codes}
    assert len(data.eval) == 3 and len(held) == 1 and not any(held & set(codes) for codes in shown(data.train))
    for prompt in data.held_prompts():
        assert set(codes_in(prompt["prompt_ids"])) == held
        assert album.shown(prompt["turns"][0]["content"])[:-1] in ("[a]Q", "[b]Q", "[c]Q")
        assert "base64" not in json.dumps(prompt)


@pytest.mark.parametrize("packing", [False, True])
def test_validation_tells_conversations_apart_by_their_images(packing, prepared, album):
    rows = [{"prompt": "Q", "completion": answer, "image": f"{name}.png"} for name in "ab" for answer in ("One", "Two")]
    data = prepared(rows[:1], "sft", packing=packing, eval_path=str(album.write(rows, "held.jsonl")))
    a, same, b, same_too = (prompt for row in validation_rows._prompts_of_rows(data) for prompt in row)
    assert a == same != b == same_too


def test_rows_that_all_show_one_image_are_held_out_by_prompt(prepared):
    data = prepared([PAIR | {"prompt": f"Q{number}", "image": "a.png"} for number in range(6)], eval_rows=2)
    assert len(data.eval) == 2
    assert "An image of a held-out row is also in a training row (2 of the rows)" in data.summary["notes"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 25), min_size=1, max_size=3).map(tuple), max_size=14))
def test_groups_follow_shared_images_whatever_the_order(rows):
    groups = image_groups.groups(dict(enumerate(rows)))
    assert groups == image_groups.groups(dict(reversed(list(enumerate(rows)))))
    assert len(set(groups.values())) != 1 and bool(groups) == (len({row[0] for row in rows}) > 1)
    by_first = all(groups[place] == rows[place][0] for place in groups)
    for one in groups:
        for other in groups:
            if rows[one][0] == rows[other][0] or (not by_first and set(rows[one]) & set(rows[other])):
                assert groups[one] == groups[other]


def test_a_run_holds_its_images_and_refuses_changed_ones(lab, seer, tmp_path, capsys):
    (home := tmp_path / "home").mkdir()
    (home / "x.png").write_bytes(FILES["a"])
    (home / "rows.jsonl").write_text(json.dumps(PAIR | {"image": "x.png"}) + "\n")
    lab.model = seer[0]

    def keys(folder):
        return f"data.path={folder / 'rows.jsonl'}", "train.max_length=1024", "train.global_batch=1"

    def again(folder):
        reopen(run, lab.request("dpo", *keys(folder), name="run").compose())

    run = lab.opened("dpo", *keys(home), name="run")
    again(home)
    again(moved := shutil.copytree(home, tmp_path / "moved"))
    for folder in (moved, home):
        (folder / "x.png").write_bytes(saved(draw(99)))  # Of the same size, and so with as many tokens.
        with pytest.raises(UserError, match="The data has changed"):
            again(folder)
    (home / "x.png").unlink()
    again(home)
    assert "Image files that are gone: 1. The run goes on" in capsys.readouterr().out
    assert stored_inputs(run).data.images.content(A) == FILES["a"]


def test_cuts_of_a_conversation_that_opens_without_an_image_stay_together():
    # The first is the second before its image came.
    groups = image_groups.groups({1: (-5,), 2: (-6,), 3: (-7,), 4: (-5,), 5: (-8,), 6: (-9,)}, [1, 1, 2, 3, 4, 5, 6, 7])
    assert groups[0] == groups[1] == groups[4] != groups[2] and 7 not in groups
