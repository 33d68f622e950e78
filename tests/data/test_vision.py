"""Rows with images as token ids, held to each family's real processor."""

import functools
import itertools
import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForImageTextToText, AutoProcessor

from alignment.data.examples import NO_ROOM, Encoder
from alignment.data.image_marks import Mark, code_of, codes_in, is_code, marks_in, split
from alignment.data.records import Ledger, Record
from alignment.data.tokenizer import load_chat
from alignment.data.vision_ids import coded_ids
from alignment.errors import UserError
from tests.vision import SEEING, chat_of, draw, recipe_of

A, B, C = (Mark(code_of(bytes(n)), *size) for n, size in enumerate([(64, 48), (30, 100), (96, 32)]))
WITH_TEMPLATE = [name for name in SEEING if name not in ("idefics_9b", "gemma4_26b_a4b")]
PROMPTS = [
    [f"{A}What is it?"],
    [f"What is it? {A}"],
    [f"{A}{B}Which?"],
    [f"{A}"],
    [f"Is {A} like\n{B}\n<b>or</b> {C} {A}?"],
    [f"{A}\nWhat?", "A cat.", "Sure?", "Yes.", f"And {B}this?"],
    ["Hello", "Hi.", f"{C}"],
]


def turns_of(texts, system=None):
    talk = zip(itertools.cycle(("user", "assistant")), texts)
    return [{"role": role, "content": text} for role, text in [*[("system", system)] * bool(system), *talk]]


def picture(mark):
    return draw(0, (mark.width, mark.height))


def as_parts(turns):
    def part(each):
        return {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": picture(each)}

    # Gemma 4's template ends a system turn with a space if it is given as parts.
    return [
        turn | {"content": list(map(part, split(turn["content"])))}
        if marks_in(turn["content"]) or turn["role"] != "system"
        else turn
        for turn in turns
    ]


def real(ids, chat):
    return [chat.vision.token_id if is_code(each) else each for each in ids]


def runs(ids):
    return [code for code, _ in itertools.groupby(filter(is_code, ids))]


def encoded(chat, record, stage="dpo", keep=(), **train):
    recipe, ledger = recipe_of("", stage), Ledger(skip_malformed=True)
    vars(recipe.train).update(train)
    recipe.data.keep = list(keep)
    record.rows = (ledger.enter(),)
    examples = list(Encoder(recipe, chat, ledger).examples([record]))
    return examples, ledger.close(example.record.rows for example in examples)


def prompt_ids(chat, turns):
    return Encoder(recipe_of(""), chat, Ledger(skip_malformed=False)).prompt_ids(Record(turns, []))


def pair(prompt, chosen="Yes.", rejected="No."):
    return Record(prompt, [[{"role": "assistant", "content": text}] for text in (chosen, rejected)])


@pytest.fixture(scope="module")
def chats(seeing):
    return functools.cache(lambda name: chat_of(seeing(name)))


def with_template(folder, template):
    recipe = recipe_of(folder)
    recipe.model.template = template
    return load_chat(recipe, str(folder))


@pytest.mark.parametrize("name", WITH_TEMPLATE)
def test_ids_are_the_processors(chats, name):
    chat = chats(name)
    assert len(chat.vision.processor.tokenizer) == len(chat.tokenizer)
    for texts, system in itertools.product(PROMPTS, (None, "Be brief.")):
        turns = turns_of(texts, system)
        theirs = chat.vision.processor.apply_chat_template(as_parts(turns), add_generation_prompt=True, tokenize=True)
        ids = prompt_ids(chat, turns)
        assert real(ids, chat) == list(theirs[0]), texts
        assert runs(ids) == [part.code for text in texts for part in split(text) if isinstance(part, Mark)]
        assert chat.vision.token_id not in ids


def test_idefics_has_its_published_format(chats):
    chat, end = chats("idefics_9b"), "<end_of_utterance>"
    turns = turns_of([f"What is this? {A}{B}", "A cat.", f"{C} And that?"])
    items = ["User: What is this?", picture(A), picture(B), end, f"\nAssistant: A cat.{end}", "\nUser:", picture(C)]
    items += [f"And that?{end}", "\nAssistant:"]
    theirs = chat.vision.processor(text=[items], add_end_of_utterance_token=False)["input_ids"][0]
    assert real(prompt_ids(chat, turns), chat) == theirs.tolist()
    assert not chat.new_ids


def test_a_base_idefics_gets_no_new_token(seeing, tmp_path):
    folder = shutil.copytree(seeing("idefics_9b"), tmp_path / "base")
    for file in folder.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<end_of_utterance>", "<spare>"))
    chat = chat_of(folder)
    examples, _ = encoded(chat, Record(turns_of([f"{A}Hm?", "A cat.", "Sure?"]), [turns_of(["", "Yes."])[1:]]), "sft")
    last = chat.tokenizer.decode(real(examples[-1].ids[0], chat))
    assert last.endswith("<fake_token_around_image>Hm?\nAssistant: A cat.\nUser: Sure?\nAssistant: Yes.</s>")
    assert not chat.new_ids


def test_bos_is_added_as_the_processor_adds_it(seeing):
    chat = chat_of(seeing("idefics2_8b"))
    chat.tokenizer.add_bos_token = True
    turns = turns_of(PROMPTS[0])
    theirs = chat.vision.processor.apply_chat_template(as_parts(turns), add_generation_prompt=True, tokenize=True)
    assert real(prompt_ids(chat, turns), chat) == list(theirs[0])
    assert theirs[0][0] == chat.tokenizer.bos_token_id


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        *((name, None) for name in SEEING),
        ("smolvlm2", {"do_resize": False}),
        ("smolvlm2", {"size": {"longest_edge": 40}}),
    ],
)
def test_a_size_gives_the_ids_that_its_pixels_would(seeing, name, wanted):
    vision = chat_of(seeing(name), processor=wanted).vision

    @settings(max_examples=25)
    @given(st.integers(12, 200), st.integers(12, 200))
    def check(width, height):
        text = vision.placeholder.join(vision.around)
        theirs = vision.processor(images=[draw(1, (width, height))], text=[text], return_tensors="pt")
        ids = theirs["input_ids"][0]
        assert vision.ids(width, height) == ids[int(name == "idefics_9b") :].tolist()
        assert vision.type_key is None or theirs[vision.type_key][0].tolist() == (ids == vision.token_id).tolist()

    check()


def test_pixels_are_processed_once_for_a_layout(seeing, monkeypatch):
    vision, calls = chat_of(seeing("smolvlm_256m")).vision, []
    process = vision.processor.image_processor.preprocess
    monkeypatch.setattr(
        vision.processor.image_processor, "preprocess", lambda *a, **k: calls.append(1) or process(*a, **k)
    )
    assert len({tuple(vision.ids(width, 100)) for width in range(20, 400)}) == len(calls) == 3


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", SEEING)
def test_an_image_changes_a_tiny_models_output(seeing, chats, name):
    model, vision = AutoModelForImageTextToText.from_pretrained(seeing(name)), chats(name).vision
    text = vision.placeholder.join(vision.around) + "What?"
    batches = [vision.processor(images=[draw(seed)], text=[text], return_tensors="pt") for seed in (0, 1)]
    first, second = (model(**batch).logits[0, -1] for batch in batches)
    assert (first - second).abs().max() > 0.01
    assert all(torch.equal(value, batches[0][key]) for key, value in vision.inputs(draw(0)).items())


@pytest.mark.parametrize("name", WITH_TEMPLATE)
def test_an_image_in_a_system_or_tool_turn_is_shown(chats, name):
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    turns = turns_of(["Look."], f"Like {A} this.")
    turns += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": f"Seen: {B}"}]
    ids = prompt_ids(chats(name), turns)
    assert runs(ids) == [A.code, B.code]
    assert ids.count(B.code) == chats(name).vision.ids(B.width, B.height).count(chats(name).vision.token_id)


@pytest.mark.parametrize(
    ("name", "template"), [("qwen3_vl_4b", "chatml"), ("gemma3_4b", "raw"), ("idefics2_8b", "tulu")]
)
def test_a_template_without_images_shows_them_and_its_export_takes_parts(seeing, tmp_path, name, template):
    chat, turns = with_template(seeing(name), template), turns_of(PROMPTS[4], "Be brief.")
    ids = prompt_ids(chat, turns)
    chat.tokenizer.save_pretrained(tmp_path)
    chat.vision.save(tmp_path)
    again = chat_of(tmp_path)
    # Only that of Qwen needs torchvision to load, for video.
    processor = again.vision.processor if "qwen" in name else AutoProcessor.from_pretrained(tmp_path)
    theirs = processor.apply_chat_template(as_parts(turns), add_generation_prompt=True, tokenize=True)
    assert real(ids, chat) == list(theirs[0])
    assert runs(ids) == [A.code, B.code, C.code, A.code]
    assert (prompt_ids(again, turns), again.raw) == (ids, chat.raw)
    assert not with_template(tmp_path, template).new_ids


@pytest.mark.parametrize("shown", ["part.text or '<image>'", None])
def test_a_template_that_loses_an_image_drops_the_row(seeing, tmp_path, shown):
    said = f"{{% for part in turn.content %}}{{{{ {shown} }}}}{{% endfor %}}" if shown else "{{ turn.content }}"
    file = tmp_path / "last.jinja"
    file.write_text(
        "{% for turn in messages[-4:] %}{% if turn.content is string %}"
        "{{ turn.content[:9] if loop.first and loop.length > 3 else turn.content }}"
        f"{{% elif not loop.first or loop.length < 4 %}}{said}{{% endif %}}</s>{{% endfor %}}"
    )
    chat = with_template(seeing("smolvlm_256m"), str(file))
    _, counts = encoded(chat, pair(turns_of([f"What is it?{A}", "A cat.", "Sure?"])), "reward")
    assert counts["dropped"] == {"the template leaves out an image": 1}


@pytest.mark.parametrize("keep", [(), ("markers",)])
@pytest.mark.parametrize("typed", ["<start_of_image>", "<image_soft_token>"])
def test_a_typed_image_token_is_a_chat_marker(chats, typed, keep):
    _, counts = encoded(chats("gemma3_4b"), pair(turns_of([f"{A} and {typed}"])), keep=keep)
    assert counts["dropped"] == {"chat marker in the text": 1}


def test_text_needs_no_processor_and_an_image_needs_one(tiny):
    chat = chat_of(tiny())
    assert coded_ids(chat, "Hello") == chat.tokenizer.encode("Hello")
    assert encoded(chat, pair(turns_of(["Hello"])))[0]
    with pytest.raises(UserError, match="has no image processor, so it reads text only"):
        encoded(chat, pair(turns_of([f"{A}"])))


def test_an_image_that_the_processor_refuses_names_its_row(chats):
    record = pair(turns_of([str(A._replace(width=3000, height=2))]))
    record.where = "rows.jsonl, line 3"
    _, counts = encoded(chats("qwen3_vl_4b"), record)
    assert "line 3: the model's processor refuses an image of 3000 x 2" in counts["first_dropped"]["malformed"]


def test_settings_apply_and_are_saved(seeing, tmp_path):
    plain, chat = (
        chat_of(seeing("idefics2_8b")),
        chat_of(seeing("idefics2_8b"), processor={"do_image_splitting": False, "size": {"longest_edge": 32}}),
    )
    assert chat.vision.inputs(draw(0))["pixel_values"].shape == (1, 1, 3, 24, 32)
    assert len({each.vision.fingerprint for each in (plain, chat, chat_of(seeing("idefics2_8b"), max_side=9))}) == 3
    chat.tokenizer.save_pretrained(tmp_path)
    chat.vision.save(tmp_path)
    assert chat_of(tmp_path).vision.fingerprint == chat.vision.fingerprint
    theirs = AutoProcessor.from_pretrained(tmp_path)(images=[draw(0)], text=["<image>"], return_tensors="pt")
    assert torch.equal(theirs["pixel_values"], chat.vision.inputs(draw(0))["pixel_values"])


@pytest.mark.parametrize(
    ("name", "wanted", "message"),
    [
        ("smolvlm_256m", {"do_image_spliting": False}, "no setting images.processor.do_image_spliting.*splitting"),
        ("smolvlm_256m", {"size": {"longest": 5}}, "does not suit"),
        ("smolvlm_256m", {"do_image_splitting": "never"}, "does not suit"),
        ("gemma3_4b", {"do_pan_and_scan": True}, "keeps do_pan_and_scan=False"),
        ("gemma4_e2b", {"max_soft_tokens": 5}, "must be one of"),
    ],
)
def test_settings_that_would_not_apply_are_refused(seeing, name, wanted, message):
    with pytest.raises(UserError, match=message):
        chat_of(seeing(name), processor=wanted).vision.ids(8, 8)


def test_a_tokenizer_without_image_tokens_is_refused(seeing, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    for file in seeing("smolvlm_256m").glob("*processor_config.json"):
        shutil.copy(file, folder)
    chat = chat_of(folder)
    size = len(chat.tokenizer)
    with pytest.raises(UserError, match="lacks the tokens"):
        chat.vision.ids(8, 8)
    assert len(chat.tokenizer) == size


def test_a_processor_that_needs_torchvision_says_so(seeing, tmp_path):
    if pytest.importorskip("transformers.utils").is_torchvision_available():
        pytest.skip("torchvision is installed")
    folder = shutil.copytree(seeing("gemma4_e2b"), tmp_path / "model")
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "Gemma4UnifiedImageProcessor"})
    )
    with pytest.raises(UserError, match="works only with torchvision"):
        chat_of(folder).vision.ids(8, 8)


WORDS = st.integers(1, 30).map(lambda count: " ".join(["so on"] * count))
QUESTIONS = st.lists(WORDS | st.sampled_from([A, B, C]).map(str), min_size=1, max_size=4).map("".join)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["idefics2_8b", "smolvlm_256m", "idefics_9b", "gemma3_4b", "qwen3_vl_4b"])
@settings(max_examples=120)
@given(
    questions=st.lists(QUESTIONS, min_size=1, max_size=3),
    answer=WORDS,
    max_length=st.integers(8, 260),
    max_prompt_length=st.none() | st.integers(1, 200),
    way=st.sampled_from([("dpo", True), ("reward", True), ("sft", True), ("sft", False)]),
)
def test_truncation_cuts_only_text(chats, name, questions, answer, max_length, max_prompt_length, way):
    chat, (stage, assistant_only) = chats(name), way
    prompt = turns_of([text for question in questions for text in (question, "Fine.")][:-1])
    record = pair(prompt, answer) if stage != "sft" else Record(prompt, pair(prompt, answer).answers[:1])
    (whole,), _ = encoded(chat, record, stage, max_length=10_000, assistant_only=assistant_only)
    limits = {"max_length": max_length, "max_prompt_length": max_prompt_length, "assistant_only": assistant_only}
    examples, counts = encoded(chat, record, stage, **limits)
    marks = [[part for part in split(question) if isinstance(part, Mark)] for question in questions]
    needed = marks[0] if stage == "sft" else list(itertools.chain(*marks))
    if not examples:
        room = min(max_length - 32, max_prompt_length or max_length) - 33
        assert (
            NO_ROOM not in counts["dropped"]
            or sum(len(chat.vision.ids(*m[1:])) for m in needed) > room
            or (needed and not assistant_only)
        )
        assert NO_ROOM not in counts["dropped"] or "images.max_side" in counts["notes"][-1]
        return
    ids, *rest = examples[0].ids
    if stage == "sft":
        assert len(ids) == len(rest[0]) <= max_length and any(rest[0])
        assert not any(trained and is_code(each) for each, trained in zip(ids, rest[0], strict=True))
    else:
        assert len(ids) + max(map(len, rest)) <= max_length and all(rest) and not codes_in(rest[0])
        assert len(ids) <= (max_prompt_length or max_length)
    # What is left of the images is some whole ones, in order, each with its markers.
    left, kept = list(ids), 0
    for mark in itertools.chain(*marks):
        own = [mark.code if each == chat.vision.token_id else each for each in chat.vision.ids(*mark[1:])]
        own = own[2:-2] if name == "gemma3_4b" else own  # Its line breaks may join those of the text.
        if not codes_in(left):
            break
        start = next(place for place, each in enumerate(left) if is_code(each)) - own.index(mark.code)
        assert left[start : start + len(own)] == own
        left, kept = left[start + len(own) - 1 :], kept + 1
    assert kept >= len(needed) and not codes_in(left)
    assert examples[0].truncated == (examples[0].ids != whole.ids)


@pytest.mark.slow
def test_the_real_smolvlm_gets_its_processors_ids():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    chat, processor = chat_of(name), AutoProcessor.from_pretrained(name)
    wide, tall = A._replace(width=1500, height=700), B._replace(width=333, height=1000)
    for texts in (PROMPTS[5], [f"{wide}{tall} Which {wide._replace(height=750)}"]):
        turns = turns_of(texts, "Be brief.")
        theirs = processor.apply_chat_template(as_parts(turns), add_generation_prompt=True, tokenize=True)
        recipe = recipe_of(name)
        recipe.train.max_length = 8192
        ids = Encoder(recipe, chat, Ledger(skip_malformed=False)).prompt_ids(Record(turns, []))
        assert real(ids, chat) == list(theirs[0])
