"""What is trained on equals what serving renders, and the loss covers the answers and their terminators."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment.data.formats import FORMATS
from alignment.data.tokenizer import load_chat, make_chat
from alignment.errors import UserError
from alignment.recipe.schema import Model, Recipe


def said(role, content):
    return {"role": role, "content": content}


def served(chat, turns, **options):
    return chat.tokenizer.apply_chat_template(turns, return_dict=False, **options)


def trained_runs(chat, row):
    runs = itertools.groupby(zip(row["input_ids"], row["loss_mask"], strict=True), key=lambda pair: pair[1])
    return [chat.tokenizer.decode([token for token, _ in run]) for trained, run in runs if trained]


TALK = [said("system", "S"), said("user", "Q"), said("assistant", "A"), said("user", "R"), said("assistant", "B")]
RENDERED = {
    "zephyr": "<|system|>\nS</s>\n<|user|>\nQ</s>\n<|assistant|>\nA</s>\n<|user|>\nR</s>\n<|assistant|>\nB</s>\n",
    "tulu": "<|system|>\nS\n<|user|>\nQ\n<|assistant|>\nA</s>\n<|user|>\nR\n<|assistant|>\nB</s>",
    "chatml": "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in TALK),
    "llama3": "<s>"
    + "".join(f"<|start_header_id|>{t['role']}<|end_header_id|>\n\n{t['content']}<|eot_id|>" for t in TALK),
    "mistral": "<s>[INST] S\n\nQ [/INST] A</s>[INST] R [/INST] B</s>",
    "gemma": "<s><start_of_turn>user\nS\n\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
    "<start_of_turn>user\nR<end_of_turn>\n<start_of_turn>model\nB<end_of_turn>\n",
    "question-answer": "S\n\nQuestion: Q\n\nAnswer: A</s>\n\nQuestion: R\n\nAnswer: B</s>",
    "raw": "SQA</s>RB</s>",
}


@pytest.mark.parametrize("name", RENDERED)
def test_a_format_renders_as_published_also_after_saving(name, new_tokenizer, tmp_path):
    chat = make_chat(Recipe(model=Model(template=name)), new_tokenizer())
    assert served(chat, TALK, tokenize=False) == RENDERED[name]
    chat.tokenizer.save_pretrained(tmp_path)
    again = load_chat(Recipe(), str(tmp_path))
    assert served(again, TALK) == served(chat, TALK)
    assert (again.stop_ids, again.new_ids, again.raw) == (chat.stop_ids, [], name == "raw")


TEXT = st.lists(st.sampled_from(["Hello", " yes", " ", "\n", "\n\n", ".", "é", "你", "user"]), min_size=1, max_size=4)
TEXT = TEXT.map("".join).filter(str.strip)
CASES = st.lists(st.tuples(st.none() | TEXT, st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3), TEXT), min_size=4)


def conversation(system, exchanges):
    turns = [said(role, text) for pair in exchanges for role, text in zip(("user", "assistant"), pair, strict=True)]
    return ([said("system", system)] if system else []) + turns


@pytest.mark.parametrize("style", ["bytes", "pieces"])
# idefics_base closes only the last answer, so each answer is a row of its own.
@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("raw", "idefics_base")])
@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(cases=CASES)
def test_training_equals_serving(name, style, cases, prepared, new_tokenizer):
    talks = [conversation(system, exchanges) for system, exchanges, _ in cases]
    rows = [
        {"chosen": talk, "rejected": [*talk[:-1], said("assistant", other + "!")]}
        for talk, (_, _, other) in zip(talks, cases, strict=True)
    ]
    for stage in ("sft", "dpo", "reward", "kto"):
        result, chat = prepared(rows, stage, name, new_tokenizer(style), keep=["duplicates"])
        stop = chat.tokenizer.decode(chat.stop_ids[:1])
        assert len(result.train) == len(rows) * (2 if stage == "kto" else 1)
        for row in result.train:
            source = rows[row["source_row"]]
            if stage == "sft":
                assert row["input_ids"] == served(chat, source["chosen"])
                answers = [turn["content"].strip() for turn in source["chosen"] if turn["role"] == "assistant"]
                runs = trained_runs(chat, row)
                assert [run.removesuffix(stop).strip() for run in runs] == answers
                assert all(run.endswith(stop) for run in runs)
                continue
            sides = {side: row.get(f"{side}_ids") for side in source}
            if stage == "kto":
                sides = {"chosen" if row["label"] else "rejected": row["completion_ids"]}
            for side, ids in sides.items():
                whole, seen = served(chat, source[side]), row["prompt_ids"] + ids
                assert seen == (whole if stage == "reward" else whole[: len(seen)])
                assert not chat.tokenizer.decode(whole[len(seen) :]).strip()
                assert stage == "reward" or ids[-1] == chat.stop_ids[0]
                assert whole[-1] != chat.tokenizer.pad_token_id or stage != "reward"
                assert seen.count(chat.tokenizer.bos_token_id) <= 1
                assert chat.tokenizer.decode(ids).replace(stop, "").strip() == source[side][-1]["content"].strip()


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["sft", "dpo", "reward", "kto"]),
    st.integers(2, 90),
    st.none() | st.integers(1, 100),
    st.lists(st.tuples(*[st.integers(1, 80)] * 3), min_size=1, max_size=6),
)
def test_truncation_keeps_the_prompt_s_end_and_something_to_train(prepared, stage, limit, prompt_limit, sizes):
    rows = [{"prompt": "1" * p, "chosen": "2" * c, "rejected": "3" * r} for p, c, r in sizes]
    whole, _ = prepared(rows, stage, keep=["duplicates"])
    cut, _ = prepared(rows, stage, keep=["duplicates"], train={"max_length": limit, "max_prompt_length": prompt_limit})

    def parts(row):
        if stage != "sft":
            return [value for name, value in row.items() if name.endswith("_ids")]
        first = row["loss_mask"].index(1)
        return [row["input_ids"][:first], row["input_ids"][first:]]

    for before, after in zip(whole.train, cut.train, strict=True):
        (long_prompt, *long_answers), (prompt, *answers) = parts(before), parts(after)
        assert prompt == long_prompt[-len(prompt) :] and 0 < len(prompt) <= (prompt_limit or limit)
        for long_answer, answer in zip(long_answers, answers, strict=True):
            assert answer and answer == long_answer[: limit - len(prompt)]
        if prompt_limit is None and len(long_prompt) + max(map(len, long_answers)) <= limit:
            assert after == before


PAIR = [{"prompt": "Hello", "chosen": "yes", "rejected": "no"}]


def test_a_cut_prompt_keeps_its_bos(prepared, new_tokenizer):
    rows = [PAIR[0] | {"prompt": "1" * 50 + "2"}]
    result, chat = prepared(rows, "dpo", "raw", new_tokenizer("pieces"), train={"max_prompt_length": 4})
    assert chat.tokenizer.decode(result.train[0]["prompt_ids"]) == "<s>112"


@pytest.mark.parametrize("stage", ["dpo", "reward", "kto"])
def test_pairs_that_truncation_makes_identical_are_dropped(stage, prepared):
    rows = [*PAIR, {"prompt": "q", "chosen": "1" * 99 + "a", "rejected": "1" * 99 + "b"}]
    assert prepared(rows, stage, train={"max_length": 64})[0].summary["dropped"] == {"identical after truncation": 1}


@pytest.mark.parametrize("stage", ["sft", "dpo", "reward", "kto"])
def test_overlong_rows_can_be_dropped(stage, prepared):
    rows = [*PAIR, PAIR[0] | {"prompt": "1" * 99}]
    assert prepared(rows, stage, train={"max_length": 64})[0].summary["truncated_share"] == 0.5
    assert prepared(rows, stage, train={"max_length": 64}, overlong="drop")[0].summary["dropped"] == {"too long": 1}


def test_a_token_that_spans_the_boundary_is_the_answer_s(prepared):
    result, chat = prepared([{"prompt": "The sky is bl", "chosen": "ue", "rejected": "!"}], template="raw")
    decoded = [chat.tokenizer.decode(result.train[0][f"{part}_ids"]) for part in ("prompt", "chosen", "rejected")]
    assert decoded == ["The sky is", " blue</s>", " bl!</s>"]


def test_markers_typed_by_hand_are_not_doubled(prepared, new_tokenizer):
    typed = [{"prompt": "<s>Hello", "chosen": "yes</s>", "rejected": "no</s>\n"}]
    for name in ("mistral", "raw"):
        digests = {prepared(rows, "dpo", name, new_tokenizer("pieces"))[0].digest for rows in (PAIR, typed)}
        assert len(digests) == 1


def test_text_that_is_already_in_a_chat_format_is_not_wrapped_again(prepared):
    with pytest.raises(UserError, match="chat marker in the text.*model.template=raw"):
        prepared([PAIR[0] | {"prompt": "<|im_start|>user\nHello<|im_end|>\n"}])


def loop(body, generation):
    return "{% for m in messages %}" + body + "{% endfor %}{% if add_generation_prompt %}" + generation + "{% endif %}"


def own_template(prepared, new_tokenizer, template, markers, stage="sft", rows=None):
    tokenizer = new_tokenizer(template=template, markers=markers)
    return prepared(rows or [{"messages": TALK}], stage, None, tokenizer)


def test_a_turn_that_ends_with_the_next_marker_trains_that_marker(prepared, new_tokenizer):
    markers = ["<system>", "<user>", "<assistant>"]
    result, chat = own_template(prepared, new_tokenizer, loop("<{{m.role}}>{{m.content}}", "<assistant>"), markers)
    assert trained_runs(chat, result.train[0]) == ["A<user>", "B<user>"]
    assert chat.tokenizer.decode(chat.stop_ids) == "<user></s>"
    assert result.train[0]["input_ids"] == served(chat, TALK)


def test_a_template_with_no_terminator_gets_one_for_every_answer(prepared, new_tokenizer):
    result, chat = own_template(prepared, new_tokenizer, loop("{{m.role}}: {{m.content}};", "assistant:"), [])
    assert [trained_runs(chat, row) for row in result.train] == [[" A;</s>"], [" B;</s>"]]
    assert [row["input_ids"] for row in result.train] == [served(chat, TALK[:3]), served(chat, TALK)]


def test_a_system_turn_that_the_template_refuses_is_not_lost(prepared, new_tokenizer):
    body = "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}[{{m.role}}]{{m.content}}</s>"
    result, chat = own_template(prepared, new_tokenizer, loop(body, "[assistant]"), [])
    assert chat.tokenizer.decode(result.train[0]["input_ids"]).startswith("[user]S\n\nQ</s>[assistant]A</s>")


def test_a_system_turn_shown_only_before_a_reply_is_trained_as_served(prepared, new_tokenizer):
    body = "{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{m.content}}]{% elif m.role != 'system' %}"
    rows = [{"prompt": TALK[:2], "chosen": "A", "rejected": "B"}]
    result, chat = own_template(
        prepared, new_tokenizer, loop(body + "{{m.content}}</s>{% endif %}", ""), [], "dpo", rows
    )
    assert [chat.tokenizer.decode(result.train[0][f"{part}_ids"]) for part in ("prompt", "chosen")] == ["[SQ]", "A</s>"]


def test_a_reasoning_block_that_serving_opens_is_kept_and_closed(prepared, new_tokenizer):
    template = loop("[{{m.role}}]{{m.content.split('</think>')[-1]}}</s>", "[assistant]<think>")
    rows = [{"prompt": "q", "completion": answer} for answer in ("<think>hm</think>A", "B")]
    result, chat = own_template(prepared, new_tokenizer, template, [], rows=rows)
    assert [trained_runs(chat, row) for row in result.train] == [["hm</think>A</s>"], ["</think>B</s>"]]


def test_tools_are_written_alike_by_a_named_format_and_for_a_template_without_them(prepared, new_tokenizer):
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]}
    turns = [said("user", "Q"), call, said("tool", "7"), said("assistant", "A")]
    tools = [{"type": "function", "function": {"name": "f"}}]
    rows = [{"messages": turns, "tools": tools}]
    named, chat = prepared(rows, "sft")
    assert named.train[0]["input_ids"] == served(chat, turns, tools=tools)
    written = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    assert trained_runs(chat, named.train[0]) == [written, "A<|im_end|>"]
    bare = loop("<|im_start|>{{m.role + '\n' + m.content}}<|im_end|>{{'\n'}}", "<|im_start|>assistant{{'\n'}}")
    assert (
        own_template(prepared, new_tokenizer, bare, ["<|im_start|>", "<|im_end|>"], rows=rows)[0].digest == named.digest
    )


def test_turns_of_weight_zero_are_context_only(prepared):
    result, chat = prepared([{"messages": [*TALK[:2], TALK[2] | {"weight": 0}, *TALK[3:]]}], "sft")
    assert trained_runs(chat, result.train[0]) == ["B<|im_end|>"]


def test_every_token_trains_in_plain_text_or_when_asked(prepared, new_tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text("Hello there.\n\n<s>The sky</s>\n")
    result, chat = prepared(tmp_path / "a.txt", "sft", tokenizer=new_tokenizer("pieces"))
    assert [trained_runs(chat, row) for row in result.train] == [["<s>Hello there.</s>"], ["<s>The sky</s>"]]
    result, chat = prepared([{"messages": TALK}], "sft", train={"assistant_only": False})
    assert trained_runs(chat, result.train[0]) == [RENDERED["chatml"]]


def test_markers_that_the_base_never_saw_are_reported(new_tokenizer):
    markers = ["<|im_start|>", "<|im_end|>"]
    for present in ([], markers):
        chat = make_chat(Recipe(), new_tokenizer(markers=present))
        assert chat.tokenizer.convert_ids_to_tokens(chat.new_ids) == markers
        assert chat.tokenizer.decode(chat.stop_ids) == "<|im_end|></s>" and "chatml" in chat.notes[0]
    assert make_chat(Recipe(model=Model(template="chatml")), chat.tokenizer).new_ids == []
    assert make_chat(Recipe(model=Model(template="zephyr")), new_tokenizer()).new_ids == []


def test_a_reward_model_s_pad_is_no_terminator(new_tokenizer):
    tokenizer = new_tokenizer(markers=["<|spare_pad|>"])
    tokenizer.pad_token = tokenizer.eos_token
    assert (
        make_chat(Recipe(stage="reward", model=Model(template="tulu")), tokenizer).tokenizer.pad_token
        == "<|spare_pad|>"
    )


def test_a_template_file_and_wrong_names(new_tokenizer, tmp_path):
    (tmp_path / "own.jinja").write_text(loop("{{m.content}}{{eos_token}}", ""))
    (tmp_path / "broken.jinja").write_text("{% for %}")
    chat = make_chat(Recipe(model=Model(template=str(tmp_path / "own.jinja"))), new_tokenizer())
    assert served(chat, TALK[:2], tokenize=False) == "S</s>Q</s>"
    for name, message in (("zefyr", "Did you mean 'zephyr'"), (str(tmp_path / "broken.jinja"), "cannot render")):
        with pytest.raises(UserError, match=message):
            make_chat(Recipe(model=Model(template=name)), new_tokenizer())
    with pytest.raises(UserError, match="model.tokenizer"):
        load_chat(Recipe(), str(tmp_path))
