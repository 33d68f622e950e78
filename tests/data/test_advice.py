"""Each override that a data error suggests, pasted into a shell as it stands, gives the right rows."""

import ast
import json
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import alignment
from alignment.data.prepare import prepare
from alignment.data.tokenizer import load_chat, make_chat
from alignment.errors import UserError
from alignment.recipe import overrides
from alignment.recipe.typed import nested, to_recipe
from tests.data.sheets import workbook
from tests.real_templates import tokenizer_for
from tests.stand_in_hub import StandInHub

FAULTS = Path(__file__).parents[1] / "faults"
KEY = r"(?:data|model|train|online|eval|hw)\.[\w.]+="
ONE = rf"""(?:"{KEY}[^"]*"|'{KEY}[^']*'|{KEY}(?:'[^']*'|\[[^\]]*\]|[^\s,;]*[^\s,;.]))"""
OFFER = re.compile(rf"{ONE}(?: {ONE})*")


@dataclass
class Case:
    """`right` has the rows that each offer in the message must give, in the message's order.

    A row is its turns with `|` between them, and for KTO a `+` or `-`. `names` stand in for NAME, in order too.
    `files` replace those of a saved tokenizer, or are merged into them, or with None remove them.
    """

    stage: str
    data: object  # Rows, a path, or a function that writes into a folder and gives the path.
    right: list
    typed: str = ""
    names: list = field(default_factory=list)
    files: dict | None = None


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def rated(*values, column="label"):
    return [{"prompt": "q", "answer": f"a{place}", column: value} for place, value in enumerate(values)]


def thumbs(signs):
    return [f"q|a{place}{sign}" for place, sign in enumerate(signs) if sign != " "]


def duels(*values, column="winner", sides=("response_a", "response_b")):
    return [{"prompt": f"q{i}", sides[0]: "x", sides[1]: "y", column: value} for i, value in enumerate(values)]


def wins(sides):
    return [f"q{i}|{'x|y' if side == 'x' else 'y|x'}" for i, side in enumerate(sides) if side != " "]


def folder_of(**files):
    def write(folder):
        for name, rows in files.items():
            (folder / f"{name}-00000-of-00001.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder

    return write


def two_configs(folder):
    folder_of(first=[PLAIN], second=[PLAIN | {"answer": "b"}])(folder)
    configs = [{"config_name": name, "data_files": f"{name}-*"} for name in ("first", "second")]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    return "owner/set"


def two_sheets(folder):
    answers = {"Week 1 (new)": "a", "Week 2": "b"}
    return workbook(folder / "a.xlsx", {title: [list(PLAIN), ["q", a], ["r", a]] for title, a in answers.items()})


def damaged(folder):
    (folder / "a.csv").write_bytes("prompt,answer\nq,café\n".encode() + "r,thé\n".encode("cp1252"))
    return folder / "a.csv"


Q, A, B = said("user", "q"), said("assistant", "a"), said("assistant", "b")
PLAIN, PAIR = {"prompt": "q", "answer": "a"}, {"chosen": "a", "rejected": "b"}
UNKNOWN = [{"w": "q", "x": "a", "y": "b", "z": "up"}]
SEVEN, NUMBERED = range(-3, 4), ("response1", "response2")
ONE_TWO = [{"prompt": f"q{i}", "one": f"It is {i}.", "two": f"Not {i}."} for i in range(2)]
SORTED = [{"prompt": '["b", "a"]', "answer": '["a", "b"]'}]
CONFIG, OWN_TEMPLATE = "tokenizer_config.json", "model.template=null"
OWN_CODE = {
    CONFIG: {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}},
    "own.py": "from transformers import PreTrainedTokenizerFast\n\n\nclass Own(PreTrainedTokenizerFast): ...\n",
}

CASES = {
    "stars": Case("kto", rated(1, 2, 3, 4, 5), [thumbs("---++")]),
    "stars whose high end comes late": Case("kto", rated(1) * 210 + rated(1, 2, 5), [thumbs("--+")]),
    "out of ten": Case("kto", rated(2, 5, 6, 9), [thumbs("--++")]),
    "from 0 to 4": Case("kto", rated(0, 2, 3, 4), [thumbs("--++")]),
    "shares": Case("kto", rated(0.1, 0.6), [thumbs("-+")]),
    "ratings from -3 to 3": Case("kto", rated(*SEVEN), [thumbs("--- +++")]),
    "ratings from -3 to 3, 0 and -1 first": Case("kto", rated(0, -1, 1, -3, 2), [thumbs(" -+-+")]),
    "signed shares": Case("kto", rated(-0.2, 0, 0.1), [thumbs("- +")]),
    "counts of thumbs down": Case("kto", rated(0, 1, 7, column="thumbs_down"), [thumbs("+--")]),
    "ranks": Case("kto", rated(1, 2, 3, 4, column="rank"), [thumbs("++--")], "data.columns.label=rank"),
    "stars for sft": Case("sft", rated(1, 5), [["q|a1"], ["q|a0", "q|a1"]]),
    "stars on turns": Case("kto", [{"messages": [Q, A | {"rating": 2}, Q, B | {"rating": 5}]}], [["q|a-", "q|a|q|b+"]]),
    "stars in a list": Case(
        "kto",
        FAULTS / "label_in_a_list.jsonl",
        [[f"What is {n}+{n}?|It is {2 * n}.{sign}" for n, sign in enumerate("-+-+", 1)]],
    ),
    "0 and -1": Case("kto", rated(1, 0, -1), [thumbs("+ -"), thumbs("+--")]),
    "one word": Case("kto", rated("up", "so-so, I'd say", "down"), [thumbs("++-"), thumbs("+--"), thumbs("+ -")]),
    "a word with an escape": Case("kto", rated("up", "m\x1b[0m"), [thumbs("++"), thumbs("+-"), thumbs("+ ")]),
    "a word with a dollar": Case("kto", rated("up", "$5!"), [thumbs("++"), thumbs("+-"), thumbs("+ ")]),
    "one more word": Case(
        "kto", rated("fine", "meh"), [thumbs("++"), thumbs("+-"), thumbs("+ ")], "data.labels.good=fine"
    ),
    "two words": Case("kto", rated("accept", "refuse"), [thumbs("+-"), thumbs("-+")]),
    "winners from -3 to 3": Case(
        "dpo", duels(*SEVEN, column="overall_preference", sides=NUMBERED), [wins("xxx yyy"), wins("yyy xxx")]
    ),
    "winners 0 and 1": Case("dpo", duels(0, 1), [wins("xy"), wins("yx")]),
    "winners 1 and 2": Case("dpo", duels(1, 2, "tie"), [wins("xy"), wins("yx")]),
    "winners 0, 1 and 2": Case("dpo", duels(0, 1, 2, sides=NUMBERED), [wins(" xy"), wins("xy ")]),
    "winners 1, 2 and 3": Case("dpo", duels(1, 2, 3), [wins("x y"), wins("xy ")]),
    "winners from 1 to 8": Case("dpo", duels(1, 4, 5, 8), [wins("xxyy"), wins("yyxx")]),
    "winners in words": Case("dpo", duels("old one", "new one"), [wins("xy"), wins("yx")]),
    "one odd winner": Case("dpo", duels("A", "B", "skip"), [wins("xyx"), wins("xyy"), wins("xy ")]),
    "two prompts": Case("dpo", [{"prompt": "q", "Question (#)": "r", **PAIR}], [["q|a|b"], ["r|a|b"]]),
    "two scores in each answer": Case(
        "dpo",
        [{"prompt": "q", "answers": [{"text": "a", "score": 1, "reward": 0}, {"text": "b", "score": 0, "reward": 1}]}],
        [["q|a|b"], ["q|b|a"]],
    ),
    "no known names": Case(
        "sft",
        UNKNOWN,
        [["q|a"], ["q|b"], ["q|a"], ["q"]],
        names=["w", "x", "y", "w", "y", "w", "x", "z", "w"],
    ),
    "no prompt and no answer": Case(
        "kto", [{"w": "q", "x": "a", "label": 1}], [["q|a+"]], "data.columns.label=label", ["w", "x"]
    ),
    "no prompt to sample from": Case("grpo", UNKNOWN, [["q"]], names=["w"]),
    "no prompt for a pair": Case("dpo", [{"w": "q", **PAIR}], [["q|a|b"]], names=["w"]),
    "perhaps no prompt": Case(
        "dpo",
        [{"w": "q", "chosen": "It is a", "rejected": "It is b"}],
        [["q|It is a|It is b"], ["It is|a|b"]],
        names=["w"],
    ),
    "no verdict": Case(
        "dpo",
        [duels("B", column="w")[0] | {"s": 1, "t": 2}],
        [wins("y"), wins("y"), wins("x")],
        names=["w", "s", "t", "s", "t"],
    ),
    "scores of other answers": Case(
        "dpo", [duels(1, column="score_1")[0] | {"score_2": 2}], [wins("y")], names=["score_1", "score_2"]
    ),
    "no preferences": Case(
        "kto", [PLAIN | {"y": "b", "z": 0}], [["q|a-"], ["q|a+", "q|b-"]], names=["z", "answer", "y"]
    ),
    "a verdict under another name": Case("kto", rated(1, 0, column="is_wrong"), [thumbs("-+")]),
    "a verdict left unused": Case("sft", rated(True, False, column="is_correct"), [["q|a0"], ["q|a0", "q|a1"]]),
    "a verdict inside a column": Case(
        "sft", rated({"flagged": True}, {"flagged": False}, column="meta"), [["q|a1"], ["q|a0", "q|a1"]]
    ),
    "letters beside unknown answers": Case(
        "dpo",
        [row | {"chosen": a, "rejected": b} for row, (a, b) in zip(ONE_TWO, ("AB", "BA"), strict=True)],
        [["q0|It is 0.|Not 0.", "q1|Not 1.|It is 1."], ["q0|A|B", "q1|B|A"]],
    ),
    "letters beside a list": Case(
        "sft",
        [{"question": f"q{i}", "choices": [f"x{i}", "y", "z"], "answer": letter} for i, letter in enumerate("AC")],
        [["q0|x0", "q1|z"], ["q0|A", "q1|C"]],
    ),
    "flags beside an unknown answer": Case(
        "sft",
        [{"prompt": f"q{i}", "one": f"It is {i}.", "target": i} for i in range(2)],
        [["q1|It is 1."], ["q0|0", "q1|1"]],
    ),
    "a turn to a row": Case("sft", [{"role": "user", "text": "q"}, {"role": "assistant", "text": "a"}], [["q", "a"]]),
    "whose reasoning": Case("kto", [PLAIN | {"reasoning": "hm", "label": 1}], [["q|hm a+"], ["q|a+"]]),
    "lists as text": Case("sft", SORTED, [["b|a|a|b"], ['["b", "a"]|["a", "b"]']]),
    "how turns are counted": Case("kto", [{"messages": [Q, A, Q, B], "turn": 2, "label": 1}], [["q|a+"], ["q|a|q|b+"]]),
    "a turn that is not there": Case("kto", [{"messages": [Q, A, Q, B], "turn": 9, "label": 1}], [["q|a|q|b+"]]),
    "a malformed row": Case("sft", [{"prompt": "q", "answer": {"x": 1}}, PLAIN], [["q|a"]]),
    "nothing but malformed rows": Case("sft", [{"prompt": "q", "answer": {"x": 1}}] * 2, []),
    "too long": Case(
        "sft", [PLAIN | {"answer": "z" * 99}], [["q|" + "z" * 21]], "data.overlong=drop train.max_length=32"
    ),
    "ties": Case("dpo", [{"prompt": "q", **PAIR, "score_chosen": 1, "score_rejected": 1}], [["q|a|b"]]),
    "markers": Case("sft", [PLAIN | {"prompt": "<|im_start|>user\nq<|im_end|>"}], [["q|a"]] * 2),
    "splits": Case("sft", folder_of(train_prefs=[PLAIN], train_sft=[PLAIN | {"answer": "b"}]), [["q|a"]]),
    "configs": Case("sft", two_configs, [["q|b"]], names=["second"]),
    "sheets": Case("sft", two_sheets, [["q|a", "r|a"]]),
    "damaged UTF-8": Case("sft", damaged, [["q|café"]]),
    "no data": Case("sft", None, [["q|a"]], names=[[PLAIN]]),
    "a mixture and a path": Case("sft", [PLAIN], [["q|a"]], "data.mix=[{path:PATH}]"),
    "a broken template": Case("sft", [PLAIN], [["q|a"]], OWN_TEMPLATE, files={"chat_template.jinja": "{{ 1 / 0 }}"}),
    "a template without answers": Case("sft", [PLAIN], [["q|a"]], OWN_TEMPLATE, files={"chat_template.jinja": "Hi"}),
    "no end-of-text token": Case("sft", [PLAIN], [["q|a"]], files={CONFIG: {"eos_token": None}}),
    "no vocabulary": Case(
        "sft", [PLAIN], [["q|a"]], files={"tokenizer.json": None, CONFIG: None, "config.json": '{"model_type": "gpt2"}'}
    ),
    "a slow tokenizer": Case("sft", [PLAIN], [["q|a"]], files={CONFIG: {"tokenizer_class": "ByT5Tokenizer"}}),
    "a tokenizer with its own code": Case("sft", [PLAIN], [["q|a"]], files=OWN_CODE),
}


def recipe_of(stage, arguments):
    return to_recipe({"stage": stage, **nested(overrides.parse(["data.eval_fraction=0", *arguments]))})


def saved(tokenizer, folder, files):
    tokenizer.save_pretrained(folder)
    for name, content in files.items():
        if content is None:
            (folder / name).unlink()
        elif isinstance(content, dict):
            (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | content))
        else:
            (folder / name).write_text(content)
    return folder


def run(stage, arguments, tokenizer):
    """The rows that the trainer would get."""
    recipe = recipe_of(stage, ["model.template=chatml", *arguments])
    chat = load_chat(recipe, recipe.model.tokenizer) if recipe.model.tokenizer else make_chat(recipe, tokenizer)
    rows = []
    for row in prepare(recipe, chat).train:
        text = "".join(chat.tokenizer.decode(ids) for name, ids in row.items() if name.endswith("_ids"))
        turns = re.split(
            r"<\|im_start\|>\w+\n|<\|im_end\|>|</?s>", re.sub(r"\s*</think>\s*", " ", text.replace("<think>", ""))
        )
        rows.append("|".join(filter(None, map(str.strip, turns))) + {None: "", True: "+", False: "-"}[row.get("label")])
    return rows


@pytest.fixture(scope="module")
def refusal(as_file, new_tokenizer, tmp_path_factory):
    """A case's arguments, and the message that they get."""
    known, patch = {}, pytest.MonkeyPatch()
    hub = StandInHub(tmp_path_factory.mktemp("hub"), patch)
    patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))

    def refuse(name):
        if name not in known:
            case, folder = CASES[name], tmp_path_factory.mktemp("case")
            path = case.data(folder) if callable(case.data) else as_file(case.data)
            if path == "owner/set":
                hub.publish(path, folder)
            arguments = [*([f"data.path={path}"] if path else []), *case.typed.replace("PATH", str(path)).split()]
            if case.files:
                arguments.append(f"model.tokenizer={saved(new_tokenizer(), folder, case.files)}")
            with pytest.raises(UserError) as error:
                run(case.stage, arguments, new_tokenizer())
            known[name] = arguments, str(error.value)
        return known[name]

    yield refuse
    hub.close()
    patch.undo()


@pytest.mark.parametrize("name", CASES)
def test_each_suggested_override_gives_the_right_rows(name, refusal, as_file, new_tokenizer, tmp_path):
    case, (arguments, message) = CASES[name], refusal(name)
    names = iter(as_file(each) for each in case.names)
    offers = [re.sub("NAME|FILE_OR_HUB_ID", lambda _: next(names), offer) for offer in OFFER.findall(message)]
    if case.files:
        offers = [offer.replace("ID_OR_DIR", str(saved(new_tokenizer(), tmp_path, {}))) for offer in offers]
    found = [run(case.stage, arguments + shlex.split(offer), new_tokenizer()) for offer in offers]
    assert found == case.right, message


@pytest.mark.parametrize(
    ("stage", "row", "typed", "right"),
    [
        ("sft", PLAIN | {"answer": "z" * 99}, "data.overlong=drop", "q|" + "z" * 99),
        ("dpo", {"prompt": "q", "chosen": "z" * 99, "rejected": "z" * 98}, "", f"q|{'z' * 99}|{'z' * 98}"),
    ],
)
def test_a_limit_that_a_message_says_to_raise_keeps_the_rows(stage, row, typed, right, as_file, new_tokenizer):
    arguments = [f"data.path={as_file([row])}", "train.max_length=32", *typed.split()]
    with pytest.raises(UserError) as error:
        run(stage, arguments, new_tokenizer())
    (key,) = re.findall(r"Raise ([\w.]+\w)", str(error.value))
    assert run(stage, [*arguments, f"{key}=512"], new_tokenizer()) == [right]


def thinking(*arguments):
    """The rows and notes of pairs with reasoning, under a template that has none unless asked."""
    recipe = recipe_of("dpo", [f"data.path={FAULTS / 'think_pair.jsonl'}", *arguments])
    result = prepare(recipe, make_chat(recipe, tokenizer_for("qwen3_5_nothink")))
    return list(result.train), result.summary["notes"]


def test_the_template_argument_that_a_note_suggests_gives_the_same_rows_without_the_note():
    rows, (note,) = thinking()
    assert thinking(*OFFER.findall(note)) == (rows, [])


def suggestions(tree):
    """The source's strings that offer an override, each as a pattern of the message that it becomes."""
    if isinstance(tree, ast.Expr) and isinstance(tree.value, ast.Constant):
        return  # A docstring.
    if not isinstance(tree, ast.JoinedStr | ast.Constant):
        for child in ast.iter_child_nodes(tree):
            yield from suggestions(child)
        return
    parts = tree.values if isinstance(tree, ast.JoinedStr) else [tree]
    text = "".join(str(part.value) if isinstance(part, ast.Constant) else "\0" for part in parts)
    built = re.search(r"\b(override|_say|_with_usual)\(", ast.unparse(tree))
    # A key with a value of the user's, at the start of a message or in brackets, is quoted and suggests nothing.
    if built or re.search(KEY, re.sub(rf'(?:^|\(|Cannot read ){KEY}"?[\0{{]', "", text)):
        yield ".*".join(map(re.escape, text.split("\0")))


def test_every_message_that_suggests_an_override_has_a_case(refusal):
    root = Path(alignment.__file__).parent
    messages = [refusal(name)[1] for name in CASES] + thinking()[1]
    patterns = [
        (file.name, pattern)
        for file in [*root.glob("data/*.py"), root / "recipe/data_schema.py"]
        # Training raises those, and test_validation_rows.py and test_online_rewards.py have them.
        if file.name not in ("validation_rows.py", "gold.py")
        # These need images, and test_image_rows.py and test_image_sources.py follow them.
        and file.name not in ("image_rows.py", "hub_images.py", "mimic_it.py")
        for pattern in suggestions(ast.parse(file.read_text(encoding="utf-8")))
    ]
    assert len(patterns) > 30
    assert [each for each in patterns if not any(re.search(each[1], message) for message in messages)] == []
