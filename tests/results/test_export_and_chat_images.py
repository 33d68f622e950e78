"""A model that was trained on images, in other hands: its folders, its card and a chat with it."""

import io
import json
import re

import pytest
import torch
import transformers
from PIL import Image

from alignment import cli
from alignment.errors import RunFailed
from alignment.inputs import stored_chat
from alignment.results import export as exporting
from alignment.results.display import visible
from tests.models.test_current import export_here
from tests.results.with_images import LONG, plain_inputs, plain_model, plain_reply, train, unregistered  # noqa: F401
from tests.support import Lab, weights_of
from tests.vision import SEEING, chat_of, draw

slow = pytest.mark.slow
SETTINGS = ("images.processor={do_image_splitting:false}", "images.max_side=24")
EVERY_PART = "images.train=[language,connector,tower]"


@pytest.fixture(scope="module")
def run(tmp_path_factory, seeing, pairs):
    lab = Lab(tmp_path_factory.mktemp("pictured"), seeing("smolvlm_256m"), pairs)
    return train(lab, lab.model, "sft", *SETTINGS, EVERY_PART, "eval.enabled=false")


@pytest.fixture
def files(tmp_path):
    for seed in (1, 2):
        draw(seed).save(tmp_path / f"picture {seed}.png")
    return sorted(tmp_path.glob("picture*"))


@pytest.fixture
def say(monkeypatch, capsys):
    def command(folder, text, *flags, status=0):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="\n"))
        assert cli.main(["chat", str(folder), "--max-new-tokens", "6", *map(str, flags)]) == status
        return capsys.readouterr()

    return command


def shrunk(file):
    return Image.open(file).resize((24, 18), Image.Resampling.LANCZOS)


def as_the_card_says(folder, file, monkeypatch):
    """The variables of its code. Most processors load only beside packages for video, so ours stands in for those."""
    [code] = re.findall(r"```python\n(from PIL.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    ours = chat_of(folder).vision.processor
    if len(ours.get_attributes()) > 2:
        monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", lambda *args, **options: ours)
    exec(code.replace("max_new_tokens=64", "max_new_tokens=6"), variables := {"folder": folder, "file": file})
    return variables


def test_an_export_answers_about_an_image_as_its_run_does(run, files, tmp_path, say, monkeypatch):
    folder = export_here(run, tmp_path / "export", monkeypatch)
    for each in (run.model, folder):
        assert transformers.AutoProcessor.from_pretrained(each).image_processor.do_image_splitting is False
    before, after = weights_of(type(folder)(run.origin().base)), weights_of(folder)
    for part in ("vision_model", "connector", "text_model"):
        assert any(not torch.equal(before[name], after[name]) for name in before if part in name)
    card = " ".join((folder / "README.md").read_text().split())
    assert "pipeline_tag: image-text-to-text" in card and "at most 24 pixels a side" in card
    assert "It trained the language model, the connector and the vision tower." in card

    found = as_the_card_says(folder, files[0], monkeypatch)
    assert found["image"].tobytes() == shrunk(files[0]).tobytes()
    said = stored_chat(run).reply_text([], found["output"][0, found["inputs"]["input_ids"].shape[1] :].tolist())
    assert say(run, "What is in this image?\n", "--image", files[0]).out == visible(said.lstrip()) + "\n"


@slow
@pytest.mark.parametrize("stage", ["sft", "reward"])
@pytest.mark.parametrize("name", SEEING)
def test_every_familys_card_loads_it_and_agrees_with_chat(lab, seeing, files, say, monkeypatch, name, stage):
    run = train(lab, seeing(name), stage, EVERY_PART, "images.max_side=40", "train.lr=3e-3", "eval.enabled=false")
    folder = export_here(run, lab.folder / "export", monkeypatch)
    found, text = as_the_card_says(folder, files[0], monkeypatch), "What is in this image?\n"
    for model in (run, folder):
        if stage == "reward":
            score = found["model"](**found["inputs"]).logits.item()
            assert float(say(model, f"{text}A cat.\n", "--image", files[0]).out) == pytest.approx(score, abs=2e-4)
        else:
            said = stored_chat(run).reply_text([], found["output"][0, found["inputs"]["input_ids"].shape[1] :].tolist())
            assert say(model, text, "--image", files[0]).out == visible(said.lstrip()) + "\n"


@slow
@pytest.mark.parametrize(
    "more",
    [
        "method=full",
        "method=qlora",
        "model.template=chatml",
        "model.template=raw",
        "method=freeze freeze.modules=[mlp]",
    ],
)
def test_other_methods_and_templates_are_exported(lab, seeing, monkeypatch, more):
    run = train(lab, seeing("smolvlm_256m"), "sft", *SETTINGS, EVERY_PART, "train.lr=3e-3", *more.split())
    first = export_here(run, lab.folder / "first", monkeypatch)
    exporting.export(first, second := lab.folder / "second")
    assert json.loads((second / "chain.json").read_text())["images"] == {"max_side": 24}
    assert transformers.AutoProcessor.from_pretrained(second).image_processor.do_image_splitting is False


@slow
def test_an_export_that_loses_the_trained_tower_or_the_processors_settings_is_refused(run, tmp_path, monkeypatch):
    write, source = exporting.write_full, weights_of(type(run.model)(run.origin().base))

    def without_tower(folder, model, weights, origin):
        write(folder, model, weights | {name: source[name] for name in source if "vision_model" in name}, origin)

    def without_settings(folder, model, weights, origin):
        write(folder, model, weights, run.origin())

    for broken, cause in ((without_tower, "That is too far"), (without_settings, "write an image otherwise")):
        monkeypatch.setattr(exporting, "write_full", broken)
        with pytest.raises(RunFailed, match=cause):
            export_here(run, tmp_path / "export", monkeypatch)
        assert not (tmp_path / "export").exists()


@slow
def test_a_later_stage_on_text_keeps_the_processor_and_the_trained_tower(run, lab, monkeypatch):
    later = lab.train("dpo", f"model.path={run}", "train.max_steps=1")
    ours, earlier = (
        weights_of(export_here(each, lab.folder / f"{n}", monkeypatch)) for n, each in enumerate((later, run))
    )
    assert all(torch.allclose(ours[name], earlier[name], atol=1e-6) for name in ours if "vision_model" in name)
    for folder in (later.model, lab.folder / "0"):
        assert transformers.AutoProcessor.from_pretrained(folder).image_processor.do_image_splitting is False
    assert "had text alone, after one with images" in (lab.folder / "0/README.md").read_text()


@pytest.fixture
def shown(monkeypatch):
    """The coded prompts and the logits that `generate` starts from."""
    from alignment.models import sampling

    found, inputs = [], sampling.prompt_inputs
    monkeypatch.setattr(
        sampling,
        "prompt_inputs",
        lambda model, *given: found.append(model(input_ids=given[0]).logits[0, -1]) or inputs(model, *given),
    )
    return found


def test_images_are_attached_placed_remembered_and_forgotten(run, files, say, shown):
    first, second = map(shrunk, files)
    typed = f"/image '{files[0]}'\n/image {files[1]}\nIs <image> like <image>?\nWhy?\n/image {files[0]}\n/reset\nHi\n"
    said = say(run, typed)
    model, asked = plain_model(run.model), ["Is ", first, " like ", second, "?"]
    reply = stored_chat(run).reply_text([], plain_reply(model, run.model, [asked], 6)).strip()
    for logits, turns in zip(shown, ([asked], [asked, [reply], ["Why?"]], [["Hi"]]), strict=True):
        torch.testing.assert_close(logits, model(**plain_inputs(run.model, turns)).logits[0, -1], atol=1e-4, rtol=0)
    assert "An image of 24 x 18 pixels" in said.err


@slow
def test_a_run_on_text_is_shown_an_image_beside_its_start(lab, seeing, files, say, shown):
    run = lab.train("sft", f"model.path={seeing('smolvlm_256m')}", LONG, "train.lr=2e-2", SETTINGS[0])
    say(run, f"Hi\n/reset\n/image {files[0]}\nWhat?\n", "--beside")
    inputs = plain_inputs(run.model, [[Image.open(files[0]), "What?"]])
    for logits, folder in zip(shown[2:], (seeing("smolvlm_256m"), run.model), strict=True):
        torch.testing.assert_close(logits, plain_model(folder)(**inputs).logits[0, -1], atol=1e-4, rtol=0)


def test_bad_images_are_refused_before_a_model_loads(run, files, tmp_path, say):
    files[1].write_bytes(files[1].read_bytes()[:60])
    Image.new("1", (9000, 9000)).save(tmp_path / "large.png")
    causes = {"none.png": "No such file", ".": "Is a directory", files[1].name: "is damaged", "large.png": "the limit"}
    for name, cause in causes.items():
        assert cause in " ".join(say(run, "Hi\n", "--image", tmp_path / name, status=2).err.split())


@slow
def test_what_cannot_be_asked_is_refused(run, lab, files, say):
    assert "1 image for 2 placeholders" in say(run, "<image><image>\n", "--image", files[0], status=2).err
    assert "takes the name of a file" in say(run, "/image\n", status=2).err
    blind = lab.train("sft", "train.max_steps=1")
    assert "reads text only" in say(blind, "Hi\n", "--image", files[0], status=2).err
    assert "reads text only" in say(blind, f"/image {files[0]}\n", status=2).err


@slow
def test_a_reward_model_scores_each_line_as_a_reply(lab, say):
    from tests.support import load_plainly

    run = lab.train("reward", "train.lr=2e-2")
    model, tokenizer = load_plainly(run), stored_chat(run).tokenizer
    scores = map(float, say(run, "Why?\nYes.\nNo.\n/reset\nHow?\nSo.\n").out.split())
    for score, both in zip(scores, (("Why?", "Yes."), ("Why?", "No."), ("How?", "So.")), strict=True):
        turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), both, strict=True)]
        assert score == pytest.approx(
            model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item(), abs=1e-4
        )
    assert "gives no scores" in say(run, "", "--beside", status=2).err
    assert "Shorten it" in say(run, f"Why?\n{'x y ' * 5000}\n", status=2).err
