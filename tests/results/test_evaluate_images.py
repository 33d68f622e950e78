"""The verdict, its judges and its report, on rows with images."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from alignment import api, cli
from alignment.data.image_marks import EDGE, Mark
from alignment.data.image_store import open_store
from alignment.data.records import Ledger, Record
from alignment.data.rendering import Renderer
from alignment.data.vision_ids import coded_ids
from alignment.inputs import stored_chat
from alignment.judging.placement import inference_plan
from alignment.models import image_features, sampling
from alignment.recipe.origin import resolve_origin
from alignment.results import thumbnails
from alignment.results.attachments import Attachments
from alignment.results.held_out import prompt_hash
from alignment.results.policy import Policy
from alignment.results.report import report_html
from alignment.runs import Run
from tests.judging.server import refusal, server  # noqa: F401
from tests.models.test_current import export_here
from tests.results.with_images import HELD, LONG, plain_inputs, plain_model, plain_reply, rows_of, train, unregistered  # noqa: F401
from tests.support import Lab
from tests.vision import SEEING, chat_of, draw, recipe_of

# ruff: noqa: F811
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def pictured(tmp_path_factory, seeing, pairs):
    return Lab(tmp_path_factory.mktemp("pictured"), seeing("smolvlm_256m"), pairs)


@pytest.fixture(scope="module")
def run(pictured):
    return train(pictured, pictured.model, "dpo", *HELD)


@pytest.fixture
def copy(run, tmp_path):
    return Run(shutil.copytree(run.folder, tmp_path / "copy"))


@pytest.fixture
def encoded(monkeypatch):
    """The pixels of every image that a tower is given."""
    seen, encode = [], image_features.encode
    monkeypatch.setattr(
        image_features,
        "encode",
        lambda model, inputs: seen.append(inputs["pixel_values"].numpy().tobytes()) or encode(model, inputs),
    )
    return seen


def row_of(lab, reply):
    return rows_of(lab)[reply["prompt"].replace("<image>", "")]


def from_url(url):
    return Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,"))))


def looks_like(found, drawn):
    return found.size == drawn.size and np.abs(np.asarray(found, float) - np.asarray(drawn, float)).mean() < 8


@torch.no_grad()
def plain_log_prob(model, folder, row, side):
    asked = [[*row["images"], row["prompt"]]]
    start = plain_inputs(folder, asked)["input_ids"].shape[1]
    inputs = plain_inputs(folder, [*asked, [row[side]]])
    ids, stop = inputs["input_ids"][0], chat_of(folder).stop_ids[0]
    end = max(place for place, token in enumerate(ids.tolist()) if token == stop) + 1
    return float(model(**inputs).logits[0, start - 1 : end - 1].log_softmax(-1).gather(1, ids[start:end, None]).sum())


def check_against_plain(lab, run, result):
    start, trained = plain_model(type(run.model)(run.origin().base)), plain_model(run.model)
    chat, margins = stored_chat(run), []
    assert result["rows"] == len(result["all_replies"]) and any("images" in each for each in result["all_replies"])
    for reply in result["all_replies"]:
        row = row_of(lab, reply)
        for when, model in (("before", start), ("after", trained)):
            ids = plain_reply(model, run.model, [[*row["images"], row["prompt"]]], 5)
            assert reply[when] == chat.reply_text([], ids)
        chosen, rejected = (
            plain_log_prob(trained, run.model, row, side) - plain_log_prob(start, run.model, row, side)
            for side in ("chosen", "rejected")
        )
        margins.append(run.recipe().loss.beta * (chosen - rejected))
    assert result["margin"] == pytest.approx(np.mean(margins), abs=1e-4) and abs(result["margin"]) > 1e-3


def test_the_verdict_is_that_of_plain_transformers_with_the_images(pictured, run):
    check_against_plain(pictured, run, json.loads(run.eval_file.read_text()))
    assert not run.image_cache.exists()
    for file in (run.eval_file, run.report_file):
        assert EDGE not in file.read_text() and "ufdd0" not in file.read_text()


@slow
@pytest.mark.parametrize("parts", ["[language]", "[connector]", "[language,connector,tower]"])
def test_no_model_encodes_an_image_twice_or_takes_another_towers_output(lab, seeing, encoded, parts):
    run = train(lab, seeing("smolvlm_256m"), "dpo", *HELD, f"images.train={parts}", "method=full", "train.lr=3e-3")
    closing = json.loads(run.eval_file.read_text())
    check_against_plain(lab, run, closing)
    encoded.clear()
    again = api.evaluate(run)
    assert again["all_replies"] == closing["all_replies"] and again["margin"] == pytest.approx(closing["margin"], 1e-4)
    store, vision = open_store(run.data), stored_chat(run).vision
    for name in (name for reply in again["all_replies"] for name in reply.get("images", [])):
        pixels = vision.inputs(store.picture(-int(name, 16)))["pixel_values"].numpy().tobytes()
        assert encoded.count(pixels) == 1 + ("tower" in parts)
    assert not [each for each in run.folder.iterdir() if "image" in each.name]


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", sorted(SEEING, key=lambda name: name != "qwen3_vl_4b"))
def test_samples_are_plain_transformers_and_do_not_depend_on_their_batch(seeing, monkeypatch, name):
    folder, recipe = seeing(name), recipe_of(seeing(name))
    chat, pictures = chat_of(folder), Attachments(recipe.images)
    asked = [[draw(1), "What?"], ["Hello there"], [draw(2), "What?"], ["See", draw(3, (40, 72)), "and", draw(1), "it"]]

    def written(part):
        if isinstance(part, str):
            return part
        part.save(file := io.BytesIO(), "PNG")
        return str(pictures.add(file.getvalue()))

    renderer = Renderer(chat, True, Ledger(skip_malformed=False))
    turns = (
        renderer.adapt(Record([{"role": "user", "content": "".join(map(written, each))}], []))[0] for each in asked
    )
    prompts = [coded_ids(chat, renderer.render(each, None, generation=True)) for each in turns]
    recipe.method = "full"
    policy = Policy(recipe, inference_plan("cpu", "fp32"), resolve_origin(str(folder)), chat, pictures)
    seeds, model = [(row,) for row in range(4)], plain_model(folder)
    live, batch = [], sampling._live_batch
    monkeypatch.setattr(
        sampling, "_live_batch", lambda model, wishes, how: live.extend(wishes) or batch(model, wishes, how)
    )

    greedy = [list(reply.ids) for reply in policy.sample(prompts, seeds, 6, 0)]
    assert [list(wish.prompt) for wish in live] == [prompts[1]]
    for row in (0, 2, 3):
        assert greedy[row] == plain_reply(model, folder, [asked[row]], 6)
    together = policy.sample(prompts, seeds, 6, 0.3)
    assert together == [policy.sample([prompt], [seed], 6, 0.3)[0] for prompt, seed in zip(prompts, seeds, strict=True)]

    # A random model's likeliest token may not depend on the image, so the logits are compared too.
    logits = []
    monkeypatch.setattr(sampling, "draw", lambda scores, *_: logits.append(scores) or scores.argmax(-1))
    rows = sorted((0, 2, 3), key=lambda row: -len(prompts[row]))
    policy.sample([prompts[row] for row in rows], seeds[:3], 3, 0)
    expected = [
        model.generate(
            **plain_inputs(folder, [asked[row]]), max_new_tokens=3, do_sample=False, output_logits=True,
            return_dict_in_generate=True,
        ).logits
        for row in rows
    ]  # fmt: skip
    found = [row for step in logits for row in step]
    for step in (step[0] for row in expected for step in row):
        assert min(float((step - each).abs().max()) for each in found) < 1e-4
    assert (expected[rows.index(0)][0] - expected[rows.index(2)][0]).abs().max() > 1e-4


def test_the_report_shows_each_image_beside_its_replies(pictured, run, copy, monkeypatch):
    replies = json.loads(run.eval_file.read_text())["all_replies"]
    cards = run.report_file.read_text().split('<article class="card reply">')[1:]
    for reply, card in zip(replies, cards, strict=True):
        shown, drawn = map(from_url, re.findall(r'<img src="([^"]+)"', card)), row_of(pictured, reply)["images"]
        assert all(looks_like(*both) for both in zip(shown, drawn, strict=True))
        assert card.count("&lt;image&gt;") == len(drawn)
    monkeypatch.setattr(thumbnails, "SIDE", 16)
    monkeypatch.setattr(thumbnails, "MOST_BYTES", 1500)
    urls = re.findall(r'<img src="([^"]+)"', page := report_html(run))
    assert 0 < sum(map(len, urls)) <= 1500 and max(from_url(urls[0]).size) == 16 and "not shown" in page
    (copy.data / "images.bin").write_bytes(b"damaged")
    assert "<img" not in report_html(copy) and "not shown" in report_html(copy)


def test_a_prompt_is_known_by_its_images_whatever_their_size():
    def hashed(*mark):
        return prompt_hash([{"role": "user", "content": f"{Mark(*mark)}What?"}])

    assert hashed(-(2**62), 64, 48) == hashed(-(2**62), 32, 24) != hashed(-(2**62) - 1, 64, 48)


@slow
def test_an_endpoint_is_sent_the_images(pictured, copy, server):
    server.answer = lambda body: "[[A]]"
    judge = (f"eval.judge={server.address}", "eval.judge_model=any")
    result = api.evaluate(copy, *judge)
    contents = [body["messages"][-1]["content"] for body in server.bodies]
    assert (sent := [each for each in contents if isinstance(each, list)]) and "judge_sees_images" not in result
    for question, *parts in sent:
        labels, _, prompt = json.loads(question["text"])["conversation"][0]["content"].rpartition("]")
        assert f"{labels}]" == "".join(part["text"] for part in parts[::2])
        shown = [from_url(part["image_url"]["url"]) for part in parts[1::2]]
        assert all(looks_like(*both) for both in zip(shown, rows_of(pictured)[prompt]["images"], strict=True))
    assert "ufdd0" not in json.dumps(server.bodies)


@slow
def test_an_endpoint_that_takes_no_images_is_told_of(copy, server, capsys):
    server.answer = lambda body: refusal(400, "Text only.")
    assert cli.main(["eval", str(copy), f"eval.judge={server.address}", "eval.judge_model=any"]) == 1
    assert "its model must take them" in capsys.readouterr().err


_FUNCTIONS = """
def red(pictures):
    return sum(each.getpixel((0, 0))[0] for each in pictures)

def by_column(completions, **kwargs):
    return list(map(red, kwargs["images"]))

def by_parts(prompts, completions, **kwargs):
    return [red(part["image"] for part in turns[0]["content"] if part["type"] == "image") for turns in prompts]

def blind(prompts, messages, completions, **kwargs):
    return [prompt.count("<image>") + turns[0]["content"].count("<image>") for prompt, turns in zip(prompts, messages)]
"""


@slow
@pytest.mark.parametrize("name", ["by_column", "by_parts", "blind"])
def test_a_function_is_given_the_images_or_is_said_not_to_see_them(pictured, copy, tmp_path, name):
    (tmp_path / "judges.py").write_text(_FUNCTIONS)
    result = api.evaluate(copy, f"eval.judge={tmp_path / 'judges.py'}:{name}")
    for reply in result["all_replies"]:
        images = row_of(pictured, reply)["images"]
        expected = 2 * len(images) if name == "blind" else sum(each.getpixel((0, 0))[0] for each in images)
        assert reply["score_after"] == expected
    assert any("by text alone" in note for note in result["notes"]) == (name == "blind")


@slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_reward_model_judges_with_the_images_at_its_own_size(pictured, copy, lab, seeing, monkeypatch, method):
    reward = train(lab, seeing("qwen3_vl_4b"), "reward", "images.max_side=24", f"method={method}", *HELD)
    result = api.evaluate(copy, f"eval.judge={reward}")
    folder = export_here(reward, lab.folder / "export", monkeypatch)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=True).eval()
    for reply in result["all_replies"]:
        row = row_of(pictured, reply)
        sizes = [[round(side * 24 / max(each.size)) for side in each.size] for each in row["images"]]
        images = [each.resize(size, Image.Resampling.LANCZOS) for each, size in zip(row["images"], sizes, strict=True)]
        inputs = plain_inputs(folder, [[*images, row["prompt"]], [reply["after"]]])
        assert reply["score_after"] == pytest.approx(model(**inputs).logits.item(), abs=1e-4)
    assert "judge_sees_images" not in result


@slow
def test_a_reward_model_of_text_is_said_not_to_see(copy, lab):
    result = api.evaluate(copy, f"eval.judge={lab.train('reward', 'train.max_steps=1')}")
    assert result["judge_sees_images"] is False and "The judge cannot see images" in " ".join(result["notes"])


@slow
def test_other_data_checkpoints_exports_and_comparison(pictured, run, lab, monkeypatch):
    expected = json.loads(run.eval_file.read_text())
    data = f"data.path={pictured.folder / 'pictured.jsonl'}"
    again = api.evaluate(run, data, "images.max_pixels=100000")
    assert again["margin"] == pytest.approx(expected["margin"], abs=1e-4) and "trained on" in again["notes"][-1]
    with pytest.raises(api.UserError, match="limit of 100"):
        api.evaluate(run, data, "images.max_pixels=100")

    export_here(run, lab.folder / "export", monkeypatch)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(lab.folder)
        alone = api.evaluate(lab.folder / "export", data, "eval.skills=false", *HELD[1:], start=pictured.model)
    replies = {each["prompt"]: each for each in alone["all_replies"]}
    assert all(replies[each["prompt"]] == each for each in expected["all_replies"])

    other = train(pictured, pictured.model, "dpo", *HELD, "images.max_side=24", "train.keep_models=[1]")
    kept = api.evaluate(other.kept_models()[1])
    assert kept["step"] == 1 and any("images" in reply for reply in kept["all_replies"])
    observed = (json.loads(each.eval_file.read_text())["observations"]["accuracy"]["prompts"] for each in (run, other))
    assert sorted(next(observed)) == sorted(next(observed))
    assert "images.max_side" in str(api.compare(run, other))


@slow
def test_a_run_on_text_is_evaluated_on_images(pictured, run, lab):
    text = lab.train("dpo", f"model.path={pictured.model}", LONG, "train.lr=2e-2")
    result = api.evaluate(text, f"data.path={pictured.folder / 'pictured.jsonl'}", *HELD[1:])
    check_against_plain(pictured, text, result)


@slow
@pytest.mark.parametrize(
    ("name", "stage", "more"),
    [
        *((name, stage, "") for name, stage in zip(SEEING, ["sft", "kto", "dpo"] * 3, strict=True)),
        ("idefics_9b", "reward", ""),
        ("gemma3_4b", "sft", "train.packing=true"),
        ("smolvlm_256m", "sft", "train.assistant_only=false"),
        ("smolvlm_256m", "sft", "model.template=raw"),
        ("qwen3_vl_4b", "simpo", "method=qlora"),
    ],
)
def test_every_family_gets_a_verdict(lab, seeing, name, stage, more):
    skills = (f"eval.skills={name in ('idefics_9b', 'qwen3_vl_4b')}", "eval.skill_questions=20")
    run = train(lab, seeing(name), stage, *HELD, *skills, "train.lr=1e-3", *more.split())
    result = json.loads(run.eval_file.read_text())
    assert result["rows"] and result["figures"] and "not finite" not in result["reason"]
    assert stage == "reward" or "<img" in run.report_file.read_text()
    assert stage == "reward" or bool(result["skills"]) == run.recipe().eval.skills


@slow
def test_a_pipeline_counts_a_later_stages_images_by_the_earlier_ones_processor(pictured, run, tmp_path, capsys):
    given = (f"model.path={pictured.model}", f"data.path={pictured.folder / 'pictured.jsonl'}", "hw=cpu", LONG)
    first = ("stages=[sft,dpo]", "sft.images.processor={do_image_splitting:false}", f"output_dir={tmp_path}")
    capsys.readouterr()
    assert cli.main(["pipeline", *given, *first, "--plan"]) == 0
    tokens = len(chat_of(pictured.model, processor={"do_image_splitting": False}).vision.ids(64, 48))
    assert re.findall(r"the largest (\d+) tokens", capsys.readouterr().out) == [str(tokens)] * 2


def test_pairs_refuses_images_by_its_own_name(pictured, run, tmp_path, capsys):
    given = (f"model.path={pictured.model}", f"data.path={pictured.folder / 'pictured.jsonl'}", "hw=cpu")
    assert cli.main(["pairs", str(tmp_path / "out.jsonl"), *given, "--judge", "answer"]) == 2
    assert "`alignment pairs` takes text only" in " ".join(capsys.readouterr().err.split())
