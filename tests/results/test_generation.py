"""The replies that are shown and judged follow the model's own generation settings."""

import json
from unittest import mock

import pytest
import torch
from transformers import GenerationConfig

from alignment import cli
from alignment.inputs import stored_inputs
from alignment.models import sampling
from alignment.models.sampling import sample_plainly, sample_sharing
from alignment.results import generation
from alignment.results.generation import Generation
from alignment.results.held_out import hold_out
from alignment.results.policy import Policy
from tests.support import load_plainly

REPLIES = ("data.eval_fraction=0.4", "train.lr=1e-2", "eval.samples=4", "eval.max_new_tokens=8")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({}, "greedy, as"),
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, "greedy, as"),
        ({"repetition_penalty": 1.1, "suppress_tokens": [3]}, "greedy, repetition_penalty 1.1, suppress_tokens, as"),
        ({"do_sample": True, "top_k": None}, "sampled at temperature 1, top_k 50, as"),
        (
            {"do_sample": True, "temperature": 0.7, "top_k": 0, "min_p": 0.1},
            "sampled at temperature 0.7, min_p 0.1, as",
        ),
    ],
)
def test_settings_are_read_as_transformers_reads_them(config, said):
    assert str(Generation.of(config)).startswith(said)
    assert GenerationConfig._get_default_generation_params().items() >= generation._SAMPLING_DEFAULTS.items()


def test_shown_replies_are_those_of_generate_and_kl_keeps_its_samples(lab, capsys):
    run = lab.train("dpo", *REPLIES)
    inputs, model, file = stored_inputs(run), load_plainly(run), run.model / "generation_config.json"
    prompts = [prompt.ids for prompt in hold_out(run.recipe(), inputs.chat, inputs.data).prompts]

    def generated(**settings):
        settings |= {"eos_token_id": inputs.chat.stop_ids, "max_new_tokens": 8}
        rows = [model.generate(input_ids=torch.tensor([ids]), **settings)[0, len(ids) :].tolist() for ids in prompts]
        return list(map(inputs.chat.reply_text, prompts, rows))

    def evaluated(*words):
        capsys.readouterr()
        assert cli.main(["eval", str(run.folder), "--json", *words]) == 0
        result = json.loads(capsys.readouterr().out)
        return [reply["after"] for reply in result["replies"]], result["kl"], result["temperature"]

    assert "Replies are greedy, as the model's own settings have it." in capsys.readouterr().out
    greedy, kl, temperature = evaluated()
    assert (greedy, temperature) == (generated(), 0)
    file.write_text(json.dumps({"repetition_penalty": 3.0}))
    assert evaluated() == (generated(repetition_penalty=3.0), kl, 0) and generated(repetition_penalty=3.0) != greedy
    file.write_text(json.dumps({"do_sample": True, "temperature": 2.0, "min_p": 1.0}))
    assert evaluated() == (greedy, kl, 2)
    warm = Policy.trained(run).sample(prompts, [(42, n) for n in range(4)], 8, 0.5)
    assert evaluated("eval.temperature=0.5") == ([reply.text for reply in warm], kl, 0.5)
    file.write_text("{")
    assert cli.main(["eval", str(run.folder)]) == 2 and "generation_config.json" in capsys.readouterr().err


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 6})])
def test_a_shared_opening_changes_no_reply(lab, tiny, family, changes):
    model = Policy.starting(lab.opened("sft", f"model.path={tiny(family, **changes)}")).model
    prompts = [(*range(10, 80), *range(60 + n, 61 + 3 * n)) for n in range(5)]
    wishes, how = [sampling.Wish(ids, (n,), 10) for n, ids in enumerate(prompts)], sampling.Sampling([1], 0.05)
    expected, read = sample_plainly(model, wishes, how), []
    model.get_input_embeddings().register_forward_hook(lambda layer, inputs, output: read.append(inputs[0].shape))
    assert sampling.sample_sharing(model, wishes, how) == expected
    assert read[1] == (1, 70 + sum(len(ids) - 70 for ids in prompts))


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 6})])
def test_rows_that_end_apart_keep_their_own_cache_and_penalty(lab, tiny, family, changes):
    model = Policy.starting(lab.opened("sft", f"model.path={tiny(family, **changes)}")).model
    wishes = [sampling.Wish((*range(60 + n, 62 + 2 * n),), (n,), most) for n, most in enumerate([3, 80, 9, 1, 70])]
    how = sampling.Sampling([], 0.02, repetition_penalty=1.5)
    alone = [sampling.sample_sharing(model, [wish], how)[0] for wish in wishes]
    assert sampling.sample_sharing(model, wishes, how) == alone and list(map(len, alone)) == [3, 80, 9, 1, 70]
    evenly = [sampling.Wish(wish.prompt, wish.seed, 70) for wish in wishes]
    plain = sample_plainly(model, evenly, sampling.Sampling([1], 0.02, repetition_penalty=1.5))
    assert all(ours[: len(theirs)] == theirs[: len(ours)] for ours, theirs in zip(alone, plain, strict=True))
    watched = sampling.sample_sharing(model, wishes, how, lambda index, ids, over: len(ids) > index)
    assert watched == [ids[: index + 1] for index, ids in enumerate(alone)]


def test_sampling_that_runs_out_of_memory_goes_on_in_smaller_batches(lab, monkeypatch):
    policy = Policy.starting(lab.opened("sft"))
    asked = [(5, n) for n in range(10, 20)], [(n,) for n in range(10)], 4, 1.0
    expected, fitting, tried = policy.sample(*asked), 2**29, []

    def cramped(model, wishes, how, watch, room):
        tried.append(len(wishes))
        sample_sharing(model, wishes if room <= fitting else wishes[:3], how, watch, room)
        if room > fitting:
            raise torch.OutOfMemoryError

    monkeypatch.setattr("alignment.results.sampling.sample_sharing", cramped)
    assert policy.sample(*asked) == expected and tried == [10, 7, 4]
    monkeypatch.setattr("alignment.results.sampling.sample_sharing", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        policy.sample(*asked)
