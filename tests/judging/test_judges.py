import json

import pytest
import torch
import transformers

from alignment.errors import UserError
from alignment.inputs import stored_inputs
from alignment.judging.prompts import Prompt
from alignment.judging.scorers import load_scorer
from alignment.judging.specs import check_scorer
from alignment.models.tiny import tiny_tokenizer
from alignment.recipe.eval_schema import Eval, check_eval
from tests.support import load_plainly


def asked(text, **more):
    return Prompt((), [{"role": "user", "content": text}], **more)


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
def test_a_reward_run_scores_the_ids_that_it_was_trained_on(lab, method):
    run = lab.train("reward", f"method={method}", "model.template=tulu")
    rows, ids = [json.loads(line) for line in lab.data.read_text().splitlines()], stored_inputs(run).data.train
    model = load_plainly(run)
    expected = [model(torch.tensor([row["prompt_ids"] + row["chosen_ids"]])).logits.item() for row in ids]
    scorer = load_scorer(str(run.folder))
    assert scorer.score([asked(row["prompt"]) for row in rows], [row["chosen"] for row in rows]) == pytest.approx(
        expected, abs=1e-4
    )
    assert len(scorer.score([asked("the " * 3000), asked("a"), asked("a")], ["it " * 3000, "", "</s>"])) == 3


def classifier(folder, labels, family="Bert"):
    config = getattr(transformers, f"{family}Config")(
        vocab_size=512, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16,
        max_position_embeddings=32, initializer_range=0.5, id2label=dict(enumerate(labels)), pad_token_id=2,
    )  # fmt: skip
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return lambda *texts: model(**tokenizer(*texts, return_tensors="pt")).logits[0]


def test_what_a_classifier_reads_and_which_label_is_good(tmp_path):
    logits = classifier(tmp_path, ["POSITIVE", "NEGATIVE"])
    prompts, replies = [asked("the water", raw=True), asked("the water"), asked("a")], [" is light", "many", "it " * 99]
    expected = [logits(text).softmax(0)[0].item() for text in ("the water is light", "many")]
    assert load_scorer(str(tmp_path)).score(prompts, replies)[:2] == pytest.approx(expected, abs=1e-5)
    assert load_scorer(str(tmp_path), "negative").score(prompts, replies)[0] == pytest.approx(1 - expected[0], abs=1e-5)
    with pytest.raises(UserError, match="Did you mean 'POSITIVE'"):
        check_scorer(str(tmp_path), "positiv")


def test_a_scorer_without_a_vocabulary_is_refused(tmp_path):
    classifier(tmp_path, ["POSITIVE", "NEGATIVE"])
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="no tokenizer vocabulary"):
        load_scorer(str(tmp_path))


def test_a_scorer_keeps_clear_of_cudnn_attention(tmp_path):
    classifier(tmp_path, ["POSITIVE", "NEGATIVE"])
    scorer, allowed = load_scorer(str(tmp_path)), []
    scorer.model.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    scorer.score([asked("a")], ["it"])
    assert allowed == [False]
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_reply_counts_after_a_prompt_longer_than_the_classifier_reads(tmp_path):
    classifier(tmp_path, ["POSITIVE", "NEGATIVE"], "Roberta")
    first, second = load_scorer(str(tmp_path)).score([asked("the " * 99, raw=True)] * 2, ["water", "light"])
    assert first != second


def test_one_output_reads_prompt_and_reply_and_unnamed_labels_are_not_guessed(tmp_path):
    logits = classifier(tmp_path / "one", ["LABEL_0"])
    assert load_scorer(str(tmp_path / "one")).score([asked("How")], ["so"]) == pytest.approx(
        [logits("How", "so").item()], abs=1e-5
    )
    classifier(tmp_path / "two", ["LABEL_0", "LABEL_1"])
    with pytest.raises(UserError, match="LABEL_0, LABEL_1. Name the good one: eval.judge_label="):
        check_scorer(str(tmp_path / "two"))


@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        ("lambda completions, answer: [c == a for c, a in zip(completions, answer)]", [1.0, 0.0]),
        (
            "lambda prompts, messages, **rest: [len(prompts[0]) + len(messages[0]), rest['Answer '][0] == '4']",
            [4.0, 1.0],
        ),
        ("lambda completions, tests: []", "takes 'tests', which the data does not have"),
        ("lambda: [1.0]", "each of its 2 completions"),
        ("lambda: [1.0, float('nan')]", "finite number"),
        ("lambda: ['1', '2']", "finite number"),
        ("lambda: 3", "finite number"),
        ("lambda: {}['x']", "raised KeyError"),
        ("3", "no function 'f'"),
        ("(", "SyntaxError"),
    ],
)
def test_the_users_function(tmp_path, source, outcome):
    (tmp_path / "mine.py").write_text(f"f = {source}\n")

    def score():
        return load_scorer(f"{tmp_path}/mine.py:f").score([asked("2+2", columns={"Answer ": "4"})] * 2, ["4", "5"])

    if isinstance(outcome, list):
        assert score() == outcome
    else:
        with pytest.raises(UserError, match=outcome):
            score()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (Eval(judge="http://127.0.0.1:1/v1"), "eval.judge_model"),
        (Eval(judge="http://me:secret@127.0.0.1/v1", judge_model="m"), "stored with the run"),
        (Eval(judge_label="good"), "Add eval.judge"),
        (Eval(temperature=-1), "0 or more"),
    ],
)
def test_settings_that_make_no_sense(settings, message):
    with pytest.raises(UserError, match=message):
        check_eval(settings)
