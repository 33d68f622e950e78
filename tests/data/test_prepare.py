"""Counting, holding out, mixing, packing, caching and showing."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.data.prepare import open_prepared
from alignment.data.report import dump, summary_text
from alignment.data.statistics import class_weights
from alignment.data.store import best_fit
from alignment.errors import UserError
from alignment.recipe.data_schema import Data, Source, check_data
from alignment.recipe.schema import Loss


def pairs(count, name="q", each=1):
    return [{"prompt": f"{name}{i // each}", "chosen": f"yes{i}", "rejected": "no"} for i in range(count)]


def prompts(rows):
    return {tuple(row["prompt_ids"]) for row in rows}


DIRTY = [
    {"prompt": "q", "chosen": "a", "rejected": "b"},
    {"prompt": "q", "chosen": "a", "rejected": "b"},
    {"prompt": "q", "chosen": "b", "rejected": "a"},
    {"prompt": "r", "chosen": "a", "rejected": "a"},
    {"prompt": "s", "chosen": "a", "rejected": " "},
    {"prompt": None, "chosen": "a", "rejected": "b"},
    {"prompt": "t", "chosen": "a", "rejected": "b", "score_chosen": 7, "score_rejected": 7.0},
]


def test_drops_are_counted_by_reason_and_contradictions_reported(prepared):
    result, _ = prepared(DIRTY)
    reasons = ["duplicate", "identical answers", "empty answer", "empty prompt", "tie"]
    assert result.summary["dropped"] == dict.fromkeys(reasons, 1)
    assert list(result.train["source_row"]) == [0, 2]
    assert result.summary["contradictions"] == 1 and result.summary["first_contradiction"].endswith("line 3")


def test_a_published_recipe_can_keep_them(prepared):
    result, _ = prepared(DIRTY, keep=["duplicates", "identical", "ties", "empty"])
    assert list(result.train["source_row"]) == [0, 1, 2, 3, 4, 6]


def test_a_row_is_kept_if_one_of_its_sides_is(prepared):
    summary = prepared(DIRTY, "kto")[0].summary
    assert (summary["kept"], summary["dropped_from_kept_rows"], summary["contradictions"]) == (
        3,
        {"empty answer": 1},
        2,
    )


@pytest.mark.parametrize(("rows", "message"), [([], "has no rows"), (DIRTY[3:4], "1 identical answers.*line 1")])
def test_nothing_left_says_why(rows, message, prepared):
    with pytest.raises(UserError, match=message):
        prepared(rows)


def test_losing_most_rows_is_pointed_out(prepared):
    rows = [{"prompt": f"q{max(i, 1)}", "completion": f"a{i}", "label": i % 2} for i in range(6)]
    assert prepared(rows)[0].summary["notes"] == [
        "Most rows were dropped (no opposite answer to the same prompt). Thumbs that do not pair up suit kto."
    ]


@pytest.mark.parametrize("stage", ["dpo", "kto"])
def test_prompts_are_held_out_whole_by_seed_and_not_by_order(stage, prepared):
    rows = pairs(100, each=4)
    first, _ = prepared(rows, stage, eval_fraction=0.2)
    assert len(prompts(first.eval)) == 5 and not prompts(first.eval) & prompts(first.train)
    assert prompts(prepared(rows[::-1], stage, eval_fraction=0.2)[0].eval) == prompts(first.eval)
    assert prompts(prepared(rows, stage, eval_fraction=0.2, train={"seed": 1})[0].eval) != prompts(first.eval)


@pytest.mark.parametrize(
    ("count", "keys", "sizes"),
    [
        (30, {"eval_rows": 7}, (23, 7)),
        (30, {"eval_fraction": 0}, (30, 0)),
        (30, {"first_rows": 10, "eval_fraction": 0.1}, (9, 1)),
        (3, {"eval_rows": 1000}, (2, 1)),
        (1, {"eval_fraction": 0.5}, (1, 0)),
    ],
)
def test_how_many_are_held_out(count, keys, sizes, prepared):
    result, _ = prepared(pairs(count), **keys)
    assert (len(result.train), len(result.eval)) == sizes


def test_a_split_column_is_the_source_s_own_split(prepared):
    rows = [row | {"split": "test" if i % 3 == 0 else "train"} for i, row in enumerate(pairs(9))]
    assert list(prepared(rows, eval_fraction=0.5)[0].eval["source_row"]) == [0, 3, 6]
    assert len(prepared(rows[::3])[0].train) == 3


def test_a_mixture_is_weighted_after_the_split(prepared, as_file):
    mix = [Source(path=as_file(pairs(40, "a")), weight=0.25), Source(path=as_file(pairs(10, "b")), weight=2)]
    result, _ = prepared(None, mix=mix)
    rows = list(result.train["source_row"])
    assert len({row for row in rows if row < 40}) == 10 and rows[10:] == sorted([*range(40, 50)] * 2)
    assert result.summary["dropped"] == {"left out by weight": 30}
    split, _ = prepared(None, mix=mix, eval_fraction=0.4)
    assert len(split.eval) == len(prompts(split.eval)) == 20 and not prompts(split.eval) & prompts(split.train)


def test_a_weight_holds_for_rows_that_another_source_also_has(prepared, as_file):
    path = as_file(pairs(4))
    assert len(prepared(None, mix=[Source(path=path), Source(path=path)])[0].train) == 4
    assert len(prepared(None, mix=[Source(path=path, weight=0.5), Source(path=path, weight=2)])[0].train) == 10


def test_one_source_s_held_out_prompt_does_not_train_through_another(prepared, as_file):
    own = Source(path=as_file(pairs(3, "a")), eval_path=as_file(pairs(2, "b")))
    result, _ = prepared(None, mix=[own, Source(path=as_file(pairs(6, "b")))])
    assert len(result.train) == 7 and not prompts(result.eval) & prompts(result.train)


def test_kto_weights_even_out_the_training_rows(prepared):
    summary = prepared([{"prompt": f"q{i}", "completion": "a", "label": i < 2} for i in range(8)], "kto")[0].summary
    assert (summary["desirable_weight"], summary["undesirable_weight"]) == (3, 1)
    assert list(class_weights(6, 2, Loss()).values()) == [1, 3]
    assert list(class_weights(6, 2, Loss(desirable_weight=2)).values()) == [2, 6]
    assert list(class_weights(6, 2, Loss(desirable_weight=1, undesirable_weight=1)).values()) == [1, 1]
    assert list(class_weights(6, 0, Loss()).values()) == [1, 1]


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(1, 32)))
def test_packing_places_every_document_once(lengths):
    rows = best_fit(lengths, 32)
    filled = [sum(lengths[index] for index in row) for row in rows]
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert max(filled, default=0) <= 32 and sum(size <= 16 for size in filled) <= 1


@pytest.mark.parametrize("assistant_only", [True, False])
def test_packed_rows_hold_the_same_documents(assistant_only, prepared):
    train = {"max_length": 100, "assistant_only": assistant_only}
    loose, packed = (prepared(pairs(20), "sft", train=train | {"packing": on})[0] for on in (False, True))
    documents = []
    for row in packed.train:
        start = 0
        for size in row["seq_lengths"]:
            documents.append((row["input_ids"][start : start + size], row["loss_mask"][start + 1 : start + size]))
            assert not start or not row["loss_mask"][start]
            start += size
        assert start == len(row["input_ids"]) <= 100
    assert sorted(documents) == sorted((row["input_ids"], row["loss_mask"][1:]) for row in loose.train)
    assert len(packed.train) < len(loose.train) and "seq_lengths" in packed.eval.column_names


def test_the_cache_follows_content_and_the_digest_follows_ids(prepared, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("prompt,chosen,rejected\nq,a,b\n")
    first, _ = prepared(path)
    written = (first.folder / "train.arrow").stat().st_mtime_ns
    assert (prepared(path)[0].folder / "train.arrow").stat().st_mtime_ns == written
    assert prepared(path, template="zephyr")[0].digest != first.digest
    assert prepared(path, train={"max_length": 8})[0].digest != first.digest
    path.write_text("prompt,chosen,rejected\nq,b,a\n")
    assert prepared(path)[0].digest != first.digest
    path.write_text("Title\n\nRejected;Chosen;Prompt\nx;x;x\nb;a;q\n", encoding="utf-16")
    assert prepared(path)[0].digest == first.digest


def test_a_damaged_cache_is_rebuilt_and_a_copy_opens_anywhere(prepared, as_file, tmp_path):
    path = as_file(pairs(5))
    first, _ = prepared(path)
    rows = first.train.to_list()
    shutil.copytree(first.folder, tmp_path / "copy")
    (first.folder / "train.arrow").unlink()
    assert prepared(path)[0].train.to_list() == rows
    shutil.rmtree(first.folder)
    copy = open_prepared(tmp_path / "copy")
    assert (copy.train.to_list(), copy.digest, copy.summary) == (rows, first.digest, first.summary)


def test_two_at_once_share_one_result(prepared, as_file):
    path = as_file(pairs(200))
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda _: prepared(path)[0], range(2))
    assert one.folder == other.folder and len(one.train) == len(other.train) == 200


def test_the_dump_holds_the_trainer_s_rows_in_file_order(prepared, tmp_path):
    result, _ = prepared(pairs(10), eval_fraction=0.3)
    dump(result, tmp_path / "ids.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "ids.jsonl").read_text().splitlines()]
    assert [row["source_row"] for row in rows] == list(range(10))
    for split in ("train", "eval"):
        assert [row for row in rows if row["split"] == split] == [r | {"split": split} for r in getattr(result, split)]


def test_the_summary_shows_counts_and_trained_tokens_on_any_terminal(prepared, capsys, monkeypatch):
    rows = [*DIRTY, {"prompt": "é\x1b", "chosen": "1234", "rejected": "b"}]
    result, chat = prepared(rows)
    assert capsys.readouterr().out == ""
    text = summary_text(result, chat, 3)
    for expected in (
        "8 read, 3 kept, 5 dropped",
        "chosen answer in 33%",
        "0.0% truncated",
        "⟦1234<|im_end|>⟧",
        "é\\x1b",
    ):
        assert expected in text
    assert "⟦" not in summary_text(result, chat, 0)
    assert "assistant\\n⟦a<|im_end|>⟧\\n" in summary_text(*prepared(rows, "sft"), 1)
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert (plain := summary_text(result, chat, 3)).isascii() and "[[1234<|im_end|>]]" in plain


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval_fraction": 5}, "eval_fraction"),
        ({"keep": ["duplicate"]}, "Did you mean 'duplicates'"),
        ({"on_error": "ignore"}, "skip"),
        ({"first_rows": 0}, "first_rows"),
        ({"encoding": "ansii"}, "not an encoding"),
        ({"path": "a", "mix": [Source(path="b")]}, "data.path=null"),
        ({"first_rows": 5, "mix": [Source(path="b")]}, "does not reach"),
        ({"mix": [Source(path="b", weight=0)]}, "data.mix.0.weight"),
    ],
)
def test_senseless_keys_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        check_data(Data(**keys))
