"""The shipped rewards: which answer a reply commits to, and whether it keeps to a format."""

import json
import random
import re
from fractions import Fraction

import pytest

from alignment.judging.final_answers import final_answer
from alignment.judging.prompts import Prompt
from alignment.judging.replies import Completion
from alignment.judging.scorers import load_scorer
from alignment.judging.shipped import answer_reward, gold_value
from tests.support import ROOT

SHARED = ROOT.parent / "shared" / "data"


def marked(gold, reply, question="", stopped=True):
    return answer_reward([question], [Completion.of(reply).answer], [stopped], [gold])[0]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("9 * 2 = <<9*2=18>>18\n#### 18", ["18", "**18**.", "$18.00", "So 9*2=18 dollars."], ["180", "-18", "1.8", ""]),
        ("18", ["#### 18\nThat took 3 steps.", "#### 18!!!"], ["#### 17\nOr 18.", "#### 18 or 19"]),
        ("18", [r"$\boxed{18}$, in 3 steps", r"\boxed{\text{18 eggs}}", r"\boxed{x = 18}"], [r"\boxed{17}, not 18"]),
        ("18", ["<answer>18</answer> in 3", r"<ANSWER>So \boxed{18}</ANSWER>", "<answer>It is 18.</answer>"], ["x18"]),
        ("18", [r"\boxed{18}, so #### 18"], [r"\boxed{17} \boxed{18}", r"\boxed{18} \boxed{17}", r"\boxed{17, 18}"]),
        ("18", ["First 17. Then it is 18. Enjoy!"], ["It is 17, 19 or 18.", "It is 18 or 19.", "17 18", "18\n19"]),
        ("18", ["<think>17</think>18"], [r"<think>\boxed{18}</think>17", r"<think>\boxed{18}", "<think>18</think>No."]),
        ("18", ["#### Step 1\nAdd.\n#### 2. Result\nIt is 18.", "18cm", r"\boxed{18^\circ}"], ["18x", "18^2"]),
        ("5", ["3 + 2 = 5", "The sum of 3 and 2 comes to 5."], ["3 + 2", r"\boxed{3+2}", "2-5", "5 million"]),
        ("18", ["#### Final Answer: 18", "She earns $18/day.", "It weighs 18g.", r"\boxed{18 m^2}"], ["It is 18/x."]),
        ("18", ["The answer is 18. Ask 2 more.", "Answer:\n18", "The answer is easy. 9*2=18"], ["Answer: 17. Or 18?"]),
        ("2", [r"\boxed{x = 1+1 = 2}", r"So x \approx 2"], [r"\boxed{x=1, y=2}", r"\boxed{x = 3 \text{ or } x = 2}"]),
        (
            "2",
            ["4 minus 2 gives 2.", "It is 2 a day."],
            ["So x = 1 and y = 2.", "It is 1 or it is 2.", r"\boxed{x+y=2}"],
        ),
        (
            "2",
            [],
            [r"\boxed{2π}", r"\boxed{2 x}", r"The answer is 2 \pi.", "It is √2.", "It is x + 2.", r"So \sqrt{2}"],
        ),
        ("The answer is B.", [r"\boxed{B}", "Answer: (B)", "<answer>The answer is B</answer>"], ["The answer is A."]),
        ("1,234", ["1234", r"\boxed{1{,}234}", r"\boxed{1,\!234}", "1\u202f234", "€1,234.0"], ["1,2345", "1.234"]),
        ("-5", ["−5", "-$5", "$-5", "It is -5.", "2 - 7 = -5"], ["5", "2-5", "(3)-5"]),
        ("0.5", ["1/2", ".50", r"\boxed{\frac{1}{2}}", r"$\dfrac12$", "2/4", "5e-1"], ["1/0", "2", "0,5", "1/2/3"]),
        (r"\boxed{-\frac{3}{2}}", ["-1.5", "-1 1/2", r"\boxed{-1\frac{1}{2}}", r"\frac{-3}{2}"], ["1.5"]),
        ("1/3", ["0.333333"], ["0.33"]),
        ("0.30000000000000004", ["0.3"], ["0.3001"]),
        ("3000000", ["It is $3 Million.", "3e6"], ["3", "3000001", "3000000.5"]),
        ("50%", ["50", r"\boxed{50\%}"], ["0.5"]),
        (r"\sqrt{2}", [r"\boxed{\sqrt{2}}", r"$\sqrt{2}$"], ["2", r"\boxed{2}"]),
        (r"2\pi", [r"\boxed{2 \pi}"], ["2"]),
        ("(1, 2)", [r"\boxed{\left(1,2\right)}"], ["2", "1"]),
        ("x^2 + 1", [r"\boxed{x^2+1}"], ["1", "2"]),
        ("B", [r"\boxed{\text{(B)}}", "<answer>b</answer>", "B."], [r"\boxed{A}", "A or B"]),
    ],
)
def test_answers(gold, right, wrong):
    scores = {reply: marked(gold, reply, "What is 3 + 2?") for reply in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def test_a_reply_that_was_cut_off_counts_only_with_a_closed_mark():
    replies = ["1 + 17 = 18", "#### 18", r"\boxed{18", r"\boxed{18} and", "#### 18\nSo", "<answer>18</answer>"]
    assert [marked("18", reply, stopped=False) for reply in replies] == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("gold", [None, "", "There are many ways to write a poem about the sea. " * 9])
def test_it_does_not_apply_without_a_gold_answer_to_check(gold):
    assert marked(gold, "18") is None


def test_no_reply_is_right_for_two_numbers():
    generator = random.Random(0)
    pieces = [
        *"0123456789",
        " ",
        ", ",
        ". ",
        "\n",
        "=",
        " or ",
        "/",
        "-",
        "#### ",
        r"\boxed{",
        "}",
        "<answer>",
        "</answer>",
    ]
    counts = [
        sum(marked(str(gold), reply) for gold in range(10))
        for reply in ("".join(generator.choices(pieces, k=generator.randint(1, 9))) for _ in range(500))
    ]
    assert set(counts) == {0, 1}


@pytest.mark.parametrize(
    "piece", ["9", "1,000", "1e999999", r"\boxed{", "<answer>", "#### ", "1 ", "a", r"\text{", " "]
)
def test_degenerate_replies_are_read_without_a_fault(piece):
    assert marked("7", piece * 5000) == marked("7", "1 " + piece * 5000 + "?1") == 0


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared/data")
@pytest.mark.parametrize("name", ["gsm8k_test", "gsm8k_messages"])
def test_gsm8k(name):
    rows = list(map(json.loads, (SHARED / f"{name}.jsonl").read_text().splitlines()))
    unmarked = []
    for row in rows:
        question, gold = [turn["content"] for turn in row["messages"][-2:]] if "messages" in row else row.values()
        worked, _, last = gold.rpartition("#### ")
        number = int(last.strip("!").replace(",", ""))
        assert gold_value(gold, question) == Fraction(number)
        for form in ("#### {:,}", r"\boxed{{{}}}", "The answer is ${:,}."):
            assert [marked(gold, worked + form.format(each), question) for each in (number, number + 1)] == [1, 0]
        unmarked.append(final_answer(re.sub("<<.*?>>", "", worked), question) == number)
    print(f"{name}: {sum(unmarked)} of {len(rows)} worked solutions are read rightly without their last line")
    assert sum(unmarked) > 0.85 * len(rows)


@pytest.mark.parametrize(
    ("name", "kept", "broken"),
    [
        (
            "format",
            [
                r"So $\boxed{18}$.",
                "Work\n#### 18\n",
                "<think>a</think><answer>x</answer>",
                r"<answer>\boxed{1}</answer>",
            ],
            ["18", r"\boxed{}", r"\boxed{1} \boxed{1}", r"\boxed{1} is it", r"<think>\boxed{1}</think>1", "<answer>1"],
        ),
        (
            "think_format",
            ["<think>a</think>b", "\n[THINK]a[/THINK]b"],
            [
                "b",
                "<think></think>b",
                "<think>a",
                "<think>a</think>",
                "<think>a</think>b</think>",
                "c<think>a</think>b",
            ],
        ),
    ],
)
def test_formats(name, kept, broken):
    cut = Completion.of(kept[0])
    cut.stopped = False
    replies = [*kept, *broken, cut]
    scores = load_scorer(name).score([Prompt((), [])] * len(replies), replies)
    assert scores == [1] * len(kept) + [0] * (len(broken) + 1)
