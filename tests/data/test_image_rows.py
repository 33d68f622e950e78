"""Each image is shown where its row puts it, in every layout; or the row is named."""

import base64
import json

import pytest

from alignment.data import records
from alignment.data.image_marks import Mark
from alignment.errors import UserError
from alignment.recipe.data_schema import Columns
from tests.data.album import BASE64, PAIR, URLS, chat, text

SLOT = {"type": "image"}


def gpt(*values):
    return [{"from": ("human", "gpt")[place % 2], "value": each} for place, each in enumerate(values)]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "image": "a.png"},
        {"type": "image", "path": "a.png", "text": None},
        {"type": "image", "url": URLS["a"]},
        {"type": "image", "base64": BASE64["a"]},
        {"type": "image_url", "image_url": {"url": URLS["a"], "detail": "low"}},
        {"type": "image_url", "image_url": "a.png"},
        {"type": "input_image", "image_url": URLS["a"], "detail": "auto"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64["a"]}},
        {"type": "image", "data": BASE64["a"], "mimeType": "image/png"},
        {"inline_data": {"mime_type": "image/png", "data": BASE64["a"]}},
        {"fileData": {"mimeType": "image/png", "fileUri": "a.png"}},
        {"image": {"format": "png", "source": {"bytes": BASE64["a"]}}},
        {"image": "a.png"},
    ],
    ids=lambda part: json.dumps(part)[:50],
)
def test_spellings_of_a_part(part, album):
    rows = [{"messages": chat([text("See"), part, text("What?"), text("Say.")], "A")}]
    assert album.read(rows, "sft") == ["See[a]What?\nSay.|A"]


@pytest.mark.parametrize(
    "cell",
    [
        "a.png",
        " ./a.png ",
        ".\\a.png",
        ["a.png", None],
        URLS["a"],
        BASE64["a"],
        base64.urlsafe_b64encode(base64.b64decode(BASE64["a"])).decode().rstrip("="),
        base64.encodebytes(base64.b64decode(BASE64["a"])).decode(),
        {"bytes": None, "path": "a.png"},
        {"bytes": BASE64["a"], "path": "elsewhere.png"},
    ],
    ids=lambda cell: str(cell)[:20],
)
def test_spellings_of_a_cell(cell, album):
    assert album.read([PAIR | {"Image": cell}]) == ["[a]Q|yes|no"]


CALL = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "path": "b.png"}, text("shot")]}
RATED = [*chat("<image>Q1", "A1", "<image>Q2", "A2")]
RATED[1] = RATED[1] | {"label": True}
TWO = {"images": ["a.png", "b.png"]}
LAYOUTS = {
    "TRL's pairs": (
        "dpo",
        {
            "prompt": chat([text("Q"), SLOT, SLOT]),
            **{side: [chat("", [text(side)])[1]] for side in ("chosen", "rejected")},
        }
        | TWO,
        ["Q[a][b]|chosen|rejected"],
    ),
    "TRL's text turns": ("sft", {"messages": chat("Q1", "A1", "Q2", "A2")} | TWO, ["[a][b]Q1|A1|Q2|A2"]),
    "a prompt in each side": (
        "reward",
        {"chosen": chat([SLOT, text("Q")], "yes"), "rejected": chat([SLOT, text("Q")], "no"), "image": "a.png"},
        ["[a]Q|yes|no"],
    ),
    "a prompt that is also quoted": (
        "dpo",
        {"prompt": "<image>Q", "chosen": chat("<image>Q", "yes"), "rejected": chat("<image>Q", "no"), "image": "a.png"},
        ["[a]Q|yes|no"],
    ),
    "LLaVA": ("sft", {"id": 1, "image": "a.png", "conversations": gpt("Q\n<image>", "A")}, ["Q\n[a]|A"]),
    "LLaMA-Factory": ("sft", {"messages": chat("<image>Q1", "A1", "Q2<image>", "A2")} | TWO, ["[a]Q1|A1|Q2[b]|A2"]),
    "its Alpaca form": ("sft", {"instruction": "<image>Q", "input": "<image>", "output": "A"} | TWO, ["[a]Q\n\n[b]|A"]),
    "its pairs": (
        "dpo",
        {
            "conversations": gpt("<image>Q"),
            "chosen": gpt("", "yes")[1],
            "rejected": gpt("", "no")[1],
            "images": ["a.png"],
        },
        ["[a]Q|yes|no"],
    ),
    "its thumbs": ("kto", {"messages": chat("<image>Q", "A"), "label": False, "images": ["a.png"]}, ["[a]Q|A"]),
    "RLAIF-V": (
        "kto",
        {
            "image": {"bytes": BASE64["a"]},
            "question": "Q",
            "chosen": "yes",
            "rejected": "no",
            "image_path": "coco/1.jpg",
        },
        ["[a]Q|yes", "[a]Q|no"],
    ),
    "OpenAI's pairs": (
        "dpo",
        {
            "input": {"messages": chat([{"type": "image_url", "image_url": {"url": URLS["a"]}}, text("Q")])},
            "preferred_output": chat("", "yes")[1:],
            "non_preferred_output": chat("", "no")[1:],
        },
        ["[a]Q|yes|no"],
    ),
    "Gemini": (
        "sft",
        {
            "contents": [
                {"role": "user", "parts": [{"inlineData": {"data": BASE64["a"]}}, {"text": "Q"}]},
                {"role": "model", "parts": [{"text": "A"}]},
            ]
        },
        ["[a]Q|A"],
    ),
    "Ollama": ("sft", {"messages": [chat("Q")[0] | {"images": [BASE64["a"]]}, chat("", "A")[1]]}, ["[a]Q|A"]),
    "a tool's result": ("sft", {"messages": chat("Q", [CALL], [RESULT], "A"), "images": []}, ["Q||[b]shot|A"]),
    "system and history": (
        "dpo",
        PAIR | {"system": "S<image>", "history": [["<image>H", "h"]]} | TWO,
        ["S[a]|[b]H|h|Q|yes|no"],
    ),
    "a transcript": (
        "dpo",
        {side: f"Human: <image>Q\n\nAssistant: {side}" for side in ("chosen", "rejected")} | {"image": "a.png"},
        ["[a]Q|chosen|rejected"],
    ),
    "a contest": (
        "dpo",
        {"prompt": "Q", "response_a": "no", "response_b": "yes", "winner": "b", "image": "a.png"},
        ["[a]Q|yes|no"],
    ),
    "a rated turn before the last image": ("kto", {"messages": RATED} | TWO, ["[a]Q1|A1"]),
    "an unanswered last image": ("sft", {"messages": chat("<image>Q1", "A1", "<image>Q2")} | TWO, ["[a]Q1|A1"]),
    "no question": ("dpo", PAIR | {"prompt": "", "image": "a.png"}, ["[a]|yes|no"]),
    "plain text": ("sft", {"text": "A <image> and a <image>."} | TWO, ["A [a] and a [b]."]),
    "parts that are listed again": (
        "sft",
        {"messages": chat([{"type": "image", "image": "a.png"}, text("Q")], "A"), "images": [BASE64["a"]]},
        ["[a]Q|A"],
    ),
    "an answer about SVG": ("sft", {"prompt": "<image>Q", "completion": "<image>", "image": "a.png"}, ["[a]Q|<image>"]),
    "no image column": ("dpo", PAIR | {"prompt": "What is <image> in SVG?"}, ["What is <image> in SVG?|yes|no"]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, album):
    stage, row, expected = LAYOUTS[layout]
    assert album.read([row], stage) == expected


def test_images_may_begin_far_into_a_file_under_either_name(album):
    plain = [PAIR | {"prompt": f"Q{number}"} for number in range(250)]
    read = album.read([*plain, PAIR | {"image": "a.png"}, PAIR, PAIR | TWO])
    assert read[249:] == ["Q249|yes|no", "[a]Q|yes|no", "Q|yes|no", "[a][b]Q|yes|no"]


def test_thumbs_pair_up_only_over_the_same_image(album):
    thumbs = [("a.png", "A", True), ("b.png", "B", False), (BASE64["a"], "C", False)]
    rows = [{"prompt": "Q", "image": image, "completion": f"{said} it is", "label": up} for image, said, up in thumbs]
    assert album.read(rows) == ["[a]Q|A it is|C it is"]


def test_named_columns(album):
    rows = [PAIR | {"left": "b.png", "meta": {"right": "a.png"}, "image": "ubuntu:22.04"}]
    assert album.read(rows, columns=Columns(images=["Left", "meta.right"])) == ["[b][a]Q|yes|no"]
    assert album.read(rows, columns=Columns(images="")) == ["Q|yes|no"]
    with pytest.raises(UserError, match=r"data\.columns\.images=lefft names no column.*left"):
        album.read(rows, columns=Columns(images="lefft"))
    with pytest.raises(UserError, match=r"'ubuntu:22.04' is not in .*data\.columns\.images=''"):
        album.read(rows)
    slotted = [PAIR | {"prompt": [SLOT], "left": "b.png"}]
    with pytest.raises(UserError, match=r"0 images for 1 placeholder; .* add data\.columns\.images=NAME"):
        album.read(slotted)
    assert album.read(slotted, columns=Columns(images="left")) == ["[b]|yes|no"]
    captions = [{"image": "a.png", "caption": "A cat"}]
    assert album.read(captions, "sft", columns=Columns(prompt="image", completion="caption")) == ["[a]|A cat"]


@pytest.mark.parametrize(
    ("more", "note"),
    [
        ({"photo": "a.png"}, "'photo' seems to hold images, and is not read; data.columns.images='photo' reads it"),
        ({"meta": {"image": URLS["a"]}}, "data.columns.images='meta.image' reads it"),
        ({"image": None}, "'image' is empty in every row"),
    ],
)
def test_images_that_are_not_read_are_named(more, note, album):
    assert album.read([PAIR | more]) == ["Q|yes|no"]
    assert any(note in each for each in album.counts["notes"])


FORGED = str(Mark(-(2**62) - 5, 8, 8))
FAULTS = {
    "the image 'x.png' is not in": {"image": "x.png"},
    "the image 'rows.jsonl' is damaged, or in none of the formats": {"image": "rows.jsonl"},
    "an image in the row is damaged": {"image": URLS["a"][:222]},
    "an image in the row is not valid base64": {"image": BASE64["a"][:100] + "*" + BASE64["a"][100:]},
    "an image is given as 7": {"image": 7},
    "'image' has no path, address or content": {"image": {"id": 7}},
    "the image 'a.*png' ": {"image": "a\0.png"},
    "is neither a path nor base64": {"image": "n" * 5000},
    "it has 1 image for 2 placeholders": {"prompt": "<image><image>", "image": "a.png"},
    "it has 2 images for 1 placeholder": {"prompt": [SLOT]} | TWO,
    "it has 0 images for 1 placeholder": {"prompt": "<image>Q"},
    "it has 1 image for 0 placeholders": {"prompt": [{"type": "image", "path": "b.png"}], "image": "a.png"},
    "more images than the limit of 1,000": {"images": ["a.png"] * 1001},
    "an answer has an image": {"chosen": [{"type": "image", "path": "a.png"}]},
    "an answer has an image,": {"chosen": "Here: <image>", "image": "a.png"},
    "type 'input_audio', and only text and images": {"prompt": [{"type": "input_audio", "input_audio": {}}]},
    "type 'video/mp4'": {"prompt": [{"file_data": {"mime_type": "video/mp4", "file_uri": "a.mp4"}}]},
    "it has 'videos'": {"prompt": "<video>Q", "videos": ["a.mp4"]},
    "it has 'rejected_images'": {"image": "a.png", "rejected_images": ["b.png"]},
    "a file id": {"prompt": [{"type": "input_image", "file_id": "file-1"}]},
    "fetched only with images.download=true": {"image": "http://127.0.0.1/a.png"},
    r"cannot be fetched \(gs://\)": {"image": "gs://bucket/a.png"},
    "U.FDD0": {"prompt": FORGED},
    "U.FDD0,": {"prompt": json.dumps(chat(FORGED)), "chosen": chat("", "yes")[1:]},
    "U.FDD0, which": {"prompt": FORGED[:9], "chosen": FORGED[9:]},
    "U.FDD0, which is": {"tools": [{"name": FORGED}]},
    "U.FDD0, which is reserved": {"prompt": f"{FORGED[:-1]}<image>", "image": "a.png"},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_names_its_row_or_is_counted(message, album):
    rows = [PAIR | {"image": "a.png"}, PAIR | FAULTS[message], PAIR | {"image": "c.png"}]
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 2: .*{message}"):
        album.read(rows)
    assert album.read(rows, on_error="skip") == ["[a]Q|yes|no", "[c]Q|yes|no"]
    assert album.counts["dropped"] == {"malformed": 1}


def test_two_columns_that_differ_are_not_guessed_between(album):
    with pytest.raises(UserError, match="'image' and 'images' could each be the images"):
        album.read([PAIR | {"image": "a.png", "images": ["b.png"]}], on_error="skip")


@pytest.mark.parametrize("more", [{"image": "a.png"}, {"prompt": [{"type": "image", "path": "a.png"}]}])
def test_online_stages_refuse_images(more, album):
    with pytest.raises(UserError, match="line 2: it has an image, and grpo takes text only"):
        album.read([{"prompt": "Q"}, {"prompt": "Q2"} | more], "grpo", on_error="skip")


def test_an_empty_image_column_still_reaches_a_reward(album):
    (record,) = album.records([{"image": "", "prompt": "Q", "tests": "T"}], "grpo")
    assert list(record.columns.items()) == [("image", ""), ("tests", "T")]


def test_images_in_a_row_have_their_own_limit(album, monkeypatch):
    long = base64.b64encode(base64.b64decode(BASE64["a"]) + bytes(records.MAX_ROW_CHARS)).decode()
    spelt = json.dumps(chat([{"type": "image_url", "image_url": f"data:image/png;base64,{long}"}], "yes"))
    (record,) = album.records([{"chosen": spelt, "rejected": spelt.replace('"yes"', '"no"')}])
    assert [mark[1:] for mark in record.marks] == [(64, 48)]
    assert len(json.dumps(record.columns)) < 400
    with pytest.raises(UserError, match="the row is larger than the limit of 4,000,000 characters"):
        album.read([PAIR | {"chosen": long}])
    monkeypatch.setattr(records, "MAX_IMAGE_BYTES", 5_000_000)
    with pytest.raises(UserError, match="the images in the row are larger than the limit of 5,000,000 bytes"):
        album.read([PAIR | {"image": long}])
