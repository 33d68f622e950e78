"""Coded ids give what the model's own pass gives for the processor's inputs, one row at a time."""

import functools

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from alignment.data.image_marks import code_of
from alignment.errors import RunFailed
from alignment.models import feature_cache
from alignment.models.architecture import auto_class
from alignment.models.cross_attention import serve_text
from alignment.models.feature_cache import FeatureCache
from alignment.models.parts import frozen_weights, parts_of, towers, train_parts
from alignment.models.route import Route
from alignment.models.self_check import Harness, choose_route
from alignment.models.shared_prefix import obstacle
from alignment.models.speed import accelerate_model
from alignment.models.vision import eyes_of, see_images
from alignment.recipe.image_schema import PARTS
from tests.support import distance
from tests.vision import SEEING, SIZES, chat_of, draw, recipe_of

PICTURES = {code_of(bytes([seed])): draw(seed, SIZES[seed % 3]) for seed in range(4)}
A, B, C, D = PICTURES  # A and D are of one size.
# Images and text. Two share a prompt, one differs from them by its image alone, and one has an image twice.
ROWS = [("Say", A, "what it is: red"), ("Say", A, "what it is: not blue"), ("Say", D, "what it is: red"),
        ("No image here",), (B, "and", C, "and", B, "again")]  # fmt: skip


class Scene:
    def __init__(self, folder, parts=PARTS, cache=None, fast=True):
        self.chat, self.folder = chat_of(folder), folder
        self.vision, self.model = self.chat.vision, self.load(parts)
        see_images(self.model, self.vision, PICTURES.__getitem__, recipe_of(folder, train=list(parts)), cache)
        self.fast = fast and not obstacle(self.model.config)
        if self.fast:
            accelerate_model(self.model)
        self.encodings, self.tokens = [], []
        towers(self.model)[0].register_forward_hook(lambda *_: self.encodings.append(1))
        self.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: self.tokens.append(ids[0].numel()))

    def load(self, parts):
        model = serve_text(
            auto_class(transformers.AutoConfig.from_pretrained(self.folder)).from_pretrained(self.folder)
        )
        train_parts(model, parts)
        for name in frozen_weights(model):
            model.get_parameter(name).requires_grad_(False)
        return model

    def processed(self, row):
        processor, images = self.vision.processor, [PICTURES[each] for each in row if each in PICTURES]
        if not self.vision.placeholder:
            return processor(text=[[PICTURES.get(each, each) for each in row]], return_tensors="pt")
        image = self.vision.placeholder.join(self.vision.around)
        text = " ".join(image if each in PICTURES else each for each in row)
        return processor(text=[text], images=[images] if images else None, return_tensors="pt")

    def coded(self, row):
        ids = self.processed(row)["input_ids"][0].clone()
        counts = {code: self.vision.ids(*PICTURES[code].size).count(self.vision.token_id) for code in PICTURES}
        codes = [each for each in row if each in PICTURES for _ in range(counts[each])]
        return ids.masked_scatter(ids == self.vision.token_id, torch.tensor(codes, dtype=torch.long))

    def ours(self, rows=ROWS):
        ids = [self.coded(row) for row in rows]
        padded = functools.partial(pad_sequence, batch_first=True)
        mask = padded([torch.ones_like(each) for each in ids])
        return self.model(input_ids=padded(ids), attention_mask=mask, use_cache=False).logits[mask.bool()]

    def own(self, model, rows=ROWS):
        return torch.cat([model(**self.processed(row), use_cache=False).logits[0] for row in rows])


def results(model, logits):
    model.zero_grad()
    (logits * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))).sum().backward()
    return {"logits": logits.detach()}, {n: each.grad for n, each in model.named_parameters() if each.grad is not None}


def assert_agree(scene, parts=PARTS):
    plain = scene.load(parts)
    ours, own = results(scene.model, scene.ours()), results(plain, scene.own(plain))
    assert distance(ours[0], own[0]) < 1e-5
    assert ours[1].keys() == own[1].keys()
    for part in parts:
        names = [name for name, each in parts_of(plain).items() if each == part and name in own[1]]
        assert distance(*({name: each[1][name] for name in names} for each in (ours, own))) < 1e-4, part


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("name", SEEING)
@pytest.mark.sample(3)
def test_outputs_and_every_parts_gradient(seeing, name, fast):
    scene = Scene(seeing(name), fast=fast)
    assert_agree(scene)
    assert len(scene.encodings) == 4


@pytest.mark.parametrize("part", ["language", "connector"])
@pytest.mark.parametrize("name", SEEING)
@pytest.mark.sample(2)
def test_a_frozen_tower_sees_an_image_once(seeing, tmp_path, name, part):
    first = Scene(seeing(name), [part], tmp_path)
    with torch.no_grad():
        before = first.ours()
    later = Scene(seeing(name), [part], tmp_path)
    assert_agree(later, [part])
    assert torch.equal(later.ours(), before)
    assert (len(first.encodings), len(later.encodings)) == (4, 0)


def test_rows_share_an_image_and_nothing_past_one_that_differs(seeing):
    scene = Scene(seeing("smolvlm_256m"))
    ids = [scene.coded(row) for row in ROWS[:3]]
    scene.ours(ROWS[:3])
    shared = [int((ids[0] != other[: len(ids[0])]).nonzero()[0]) for other in ids[1:]]
    assert shared[1] == (ids[0] == A).nonzero()[0] < (ids[0] == A).nonzero()[-1] < shared[0]
    assert scene.tokens == [sum(map(len, ids)) - sum(shared)]


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEING)
def test_text_alone_gives_every_trained_weight_a_gradient(seeing, name):
    scene = Scene(seeing(name))
    reached = results(scene.model, scene.ours())[1].keys()
    gradients = results(scene.model, scene.ours(ROWS[3:4]))[1]
    assert gradients.keys() == reached
    assert not any(
        gradients[name].any() for name, part in parts_of(scene.model).items() if part == "tower" and name in reached
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEING)
def test_generation_is_that_of_plain_transformers(seeing, name):
    scene, rows = Scene(seeing(name)), ROWS[2:]
    plain, settings = scene.load(PARTS), {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    ids = [scene.coded(row) for row in rows]
    left = functools.partial(pad_sequence, batch_first=True, padding_side="left")
    inputs = eyes_of(scene.model).generation_inputs(left(ids), left([torch.ones_like(each) for each in ids]))
    ours = torch.stack(scene.model.generate(**inputs, **settings).logits, 1)
    own = torch.cat([torch.stack(plain.generate(**scene.processed(row), **settings).logits, 1) for row in rows])
    assert distance({"logits": ours}, {"logits": own}) < 1e-4


def test_an_image_that_has_lost_a_token_is_an_error(seeing):
    scene = Scene(seeing("smolvlm_256m"))
    ids = scene.coded(ROWS[0])
    with pytest.raises(RunFailed, match="tokens of an image"):
        scene.model(input_ids=ids[None, int((ids == A).nonzero()[1]) :], use_cache=False)


@pytest.mark.slow
def test_the_self_check_gives_up_a_path_that_is_wrong_only_with_an_image(seeing, monkeypatch):
    from trl.trainer.utils import add_fused_lm_head

    from alignment.models.attention import SegmentAttention
    from alignment.models.head import install_head

    scene = Scene(seeing("gemma3_4b"))
    add_fused_lm_head(model := scene.model.eval())
    install_head(model)
    harness = Harness(model, model, scene.chat.tokenizer, model.device, torch.float32, coarse=False)
    assert not choose_route(harness).route.is_plain
    monkeypatch.setattr(SegmentAttention, "across_images", lambda self, output, *_: output)
    outcome = choose_route(harness)
    assert outcome.route == Route()
    assert "with an image" in outcome.warning


def test_the_cache_outlasts_damage_and_keeps_to_its_room(tmp_path, monkeypatch):
    cpu, entries = torch.device("cpu"), {str(n): {"levels": [torch.full((4096,), float(n))]} for n in range(8)}
    monkeypatch.setattr(feature_cache, "MEMORY_BYTES", 40_000)
    cache = FeatureCache(tmp_path, 60_000 / 2**30)
    for name, entry in entries.items():
        cache.put(name, entry)
    assert [name for name in entries if cache.get(name, cpu)] == ["0", "1", "2", "6", "7"]
    assert torch.equal(cache.get("1", cpu)["levels"][0], entries["1"]["levels"][0])
    content = bytearray((file := tmp_path / "1.pt").read_bytes())
    content[9000] ^= 1
    file.write_bytes(content)
    assert [name for name in entries if FeatureCache(tmp_path).get(name, cpu)] == ["0", "2"]
    FeatureCache(tmp_path / "none", 0).put("0", entries["0"])
    assert not (tmp_path / "none").exists()
