"""eval.tasks on tiny models, held to the harness's own transformers model."""

import json
import shutil

import pytest
import yaml

from alignment import api, cli
from alignment.results import sampling
from alignment.results.benchmarks import add_benchmarks, benchmarks_text, examinee, harness
from alignment.results.benchmarks.catalogue import load_task
from alignment.results.benchmarks.examinee import Examinee
from alignment.results.benchmarks.protocol import Asked, Question
from alignment.results.policy import Policy
from tests.judging.server import server  # noqa: F401
from tests.results import made_up_tasks as made
from tests.results.test_mt_bench import ROWS
from tests.support import Lab, plan_of

# ruff: noqa: F811
SYSTEM = "Be brief."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = made.write_sums(tmp_path_factory.mktemp("tasks"))
    made.write_task(folder, "picks")
    made.write_task(folder, "word", made.NEXT_WORD)
    made.write_task(folder, "whole", made.WHOLE_TEXT)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny, pairs, folder):
    tasks = ",".join(["GSM8K", *(str(folder / f"{name}.yaml") for name in ("picks", "word", "whole"))])
    settings = [f"eval.tasks=[{tasks}]", f"eval.task_folder={folder}", "eval.task_limit=5", "eval.task_shots=2"]
    settings += ["eval.task_max_tokens=6", "eval.skills=false", "model.template=zephyr", f"data.system={SYSTEM}"]
    lab = Lab(tmp_path_factory.mktemp("runs"), tiny(), pairs)
    return lab.train("sft", "method=full", "train.lr=1e-2", *settings)


def measured(run, published=None, **settings):
    recipe, result = run.recipe(), {}
    recipe.published = published
    vars(recipe.eval).update(settings)
    add_benchmarks(result, run, recipe, plan_of(run), run.model)
    return result["benchmarks"]


def items_of(run, entry):
    return {line["item"]: line for line in map(json.loads, (run.folder / entry["file"]).read_text().splitlines())}


def by_the_harness(run, weights, name, **settings):
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    recipe = run.recipe()
    vars(recipe.eval).update(settings)
    loaded = load_task(name, recipe.eval)
    return lm_eval.simple_evaluate(
        HFLM(str(weights), tokenizer=str(run.model), device="cpu"),
        tasks=list(loaded.groups.values() or loaded.tasks.values()),
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        limit=recipe.eval.task_limit,
        gen_kwargs={"max_gen_toks": 6},
        apply_chat_template=True,
        system_instruction=SYSTEM,
        bootstrap_iters=0,
    )


@pytest.mark.parametrize(
    ("task", "side"),
    [("gsm8k", "after"), ("picks", "before")]
    + [
        pytest.param(*each, marks=pytest.mark.slow)
        for each in (("gsm8k", "before"), ("word", "after"), ("whole", "after"))
    ],
)
def test_prompts_answers_and_scores_are_those_of_the_harness(run, tiny, folder, task, side):
    entry = json.loads(run.eval_file.read_text())["benchmarks"][task]
    name = task if task == "gsm8k" else str(folder / f"{task}.yaml")
    theirs, ours = by_the_harness(run, run.model if side == "after" else tiny(), name), items_of(run, entry)
    assert len(ours) == entry["items"] == 5 and entry["shots"] == 2
    assert any(each["before"]["answer"] != each["after"]["answer"] for each in ours.values())
    for sample in theirs["samples"][task]:
        item = ours[f"{task}/{sample['doc_id']}"]
        assert item["prompt"] == sample["arguments"][0][0]
        answers = [each for request in sample["resps"] for each in request]
        given = item[side]["answer"] if len(answers) > 1 else [item[side]["answer"]]
        assert given == (answers if task == "gsm8k" else [pytest.approx(each, rel=1e-4) for each in answers])
    for metric, figure in entry["metrics"].items():
        expected = theirs["results"][task][metric if "," in metric else f"{metric},none"]
        value = figure["value" if side == "after" else "before"]
        assert value == pytest.approx(expected * (100 if figure["unit"] else 1), rel=1e-3)


def test_the_entry_has_a_paired_change_and_is_shown(run):
    result = json.loads(run.eval_file.read_text())
    entry = result["benchmarks"]["whole"]
    assert entry["lower_is_better"] and entry["change"][0] <= entry["value"] - entry["before"] <= entry["change"][1]
    assert result["benchmarks"]["picks"]["observations"]["prompts"] == [f"picks/{n}" for n in range(5)]
    text = benchmarks_text(result)
    assert "GSM8K: 5 of 8 items, 2-shot" in text and "replies were cut off" in text


@pytest.mark.slow
@pytest.mark.parametrize("by_size", [True, False])
def test_a_group_is_scored_as_the_harness_scores_it(run, tmp_path, by_size):
    made.write_task(tmp_path, "few", rows=made.PICKS[:2])
    made.write_task(tmp_path, "more")
    scores = [{"metric": "acc", "weight_by_size": by_size}]
    file = tmp_path / "both.yaml"
    file.write_text(yaml.safe_dump({"group": "both", "task": ["few", "more"], "aggregate_metric_list": scores}))
    settings = {"task_folder": str(tmp_path), "task_shots": 0}
    entry = measured(run, tasks=[str(file)], **settings)["both"]
    expected = by_the_harness(run, run.model, str(file), **settings)["results"]["both"]["acc,none"]
    assert entry["value"] == pytest.approx(100 * expected) and entry["items"] == 7 and entry["change"]


@pytest.mark.slow
def test_nothing_is_computed_twice(run, monkeypatch):
    monkeypatch.setattr(Policy, "model", property(lambda self: pytest.fail("It loaded a model.")))
    assert json.loads(json.dumps(measured(run))) == json.loads(run.eval_file.read_text())["benchmarks"]


def test_a_benchmark_that_fails_loses_nothing_else(run, tmp_path, monkeypatch, capsys):
    def broken(*arguments):
        raise RuntimeError("The device is gone.")

    shutil.copytree(run.folder, tmp_path / "run")
    (tmp_path / "run/eval.json").unlink()
    monkeypatch.setattr(harness._Model, "generate_until", broken)
    assert cli.main(["eval", str(tmp_path / "run")]) == 1
    was, now = (json.loads((each / "eval.json").read_text()) for each in (run.folder, tmp_path / "run"))
    assert "RuntimeError: The device is gone." in now["benchmarks"]["gsm8k"]["error"]
    assert now["benchmarks"]["picks"] == was["benchmarks"]["picks"] and now["verdict"] == was["verdict"]
    assert "GSM8K failed" in capsys.readouterr().out


@pytest.mark.slow
def test_a_judged_benchmark_stands_beside_its_published_score(run, server, tmp_path):
    for name, rows in ROWS.items():
        made.write_rows(tmp_path / name, rows)
    server.answer = lambda body: "[[1]]"
    judge = {"judge": server.address, "judge_model": "local", "task_folder": str(tmp_path)}
    (entry,) = measured(run, "zephyr-beta-dpo-paper", tasks=["MT-Bench"], task_limit=2, **judge).values()
    assert (entry["value"], entry["before"], entry["unit"], entry["items"], entry["of"]) == (1, 1, "", 2, 5)
    assert (entry["judge"], entry["published"]["judge"], entry["published"]["score"]) == ("local", "gpt-4", 7.34)
    assert len(items_of(run, entry)["1"]["after"]["judgments"]) == 2
    assert "judged by gpt-4, and ours by local" in benchmarks_text({"benchmarks": {"mt_bench": entry}})


@pytest.mark.slow
def test_published_scores_find_their_metrics(run, tmp_path):
    made.require_punkt()
    rules = {"instruction_id_list": ["punctuation:no_comma", "startend:quotation"], "kwargs": [{}, {}]}
    made.write_rows(made.write_sums(tmp_path) / "ifeval.jsonl", [{"key": n, "prompt": f"{n}", **rules} for n in (1, 2)])
    settings = {"task_folder": str(tmp_path), "task_limit": 2}
    entries = measured(run, "tulu3-8b-dpo", tasks=["ifeval", "gsm8k_cot"], **settings)
    assert {each["metric"]: each["published"]["score"] for each in entries.values()} == {
        "prompt_level_loose_acc": 81.1,
        "exact_match,flexible-extract": 84.3,
    }
    (entry,) = measured(run, "smollm2-135m-dpo", tasks="ifeval", **settings).values()
    strict = [entry["metrics"][f"{level}_level_strict_acc"]["value"] for level in ("prompt", "inst")]
    assert entry["value"] == sum(strict) / 2 > 0 and entry["published"]["score"] == 29.9


@pytest.mark.slow
def test_an_adapter_without_turns_scores_as_its_export_does(lab, folder, monkeypatch):
    monkeypatch.chdir(lab.folder)
    keys = [f"eval.tasks=[gsm8k,{folder / 'picks.yaml'}]", f"eval.task_folder={folder}", "eval.task_max_tokens=6"]
    keys += ["eval.skills=false", "eval.task_shots=1"]
    run = lab.train("sft", "model.template=raw", "train.lr=1e-2", *keys)
    assert "GSM8K" in (run.folder / "report.html").read_text()
    api.export(run.folder, "export")
    again = api.evaluate("export", *keys, start=lab.model)
    for task, entry in json.loads(run.eval_file.read_text())["benchmarks"].items():
        theirs = (again.file.parent / again["benchmarks"][task]["file"]).read_text().splitlines()
        for ours, other in zip(items_of(run, entry).values(), map(json.loads, theirs), strict=True):
            assert ours["prompt"] == other["prompt"] and ours["prompt"].startswith(("Question:", "How many"))
            for side in ("before", "after"):
                given, expected = ours[side]["answer"], other[side]["answer"]
                assert given == (expected if task == "gsm8k" else [pytest.approx(x, rel=1e-4) for x in expected])


@pytest.mark.slow
def test_a_reward_model_and_a_rehearsal_run_no_benchmark(lab):
    keys = ("eval.tasks=gsm8k", f"eval.task_folder={lab.folder}")
    scorer, rehearsal = lab.train("reward", *keys), lab.train("sft", "smoke=true", *keys)
    assert "eval.tasks is not run" in scorer.eval_file.read_text()
    assert "benchmarks" not in json.loads(rehearsal.eval_file.read_text())


@pytest.fixture
def sitter(run, tmp_path, monkeypatch):
    monkeypatch.setattr(examinee, "cache_dir", lambda kind: tmp_path / kind)
    return Examinee(Policy.starting(run), "")


@pytest.mark.slow
def test_a_reply_ends_before_a_stop_text_and_leaves_out_reasoning(sitter):
    (whole,) = sitter.replies([Asked("How many", 6)])
    stop = whole[len(whole) // 2 :][:2]
    assert sitter.replies([Asked("How many", 6, ("never", stop))]) == [whole.partition(stop)[0]]
    ids = sitter.encode("<think>\nQuestion: 3?\n</think>\n\nIt is 4.Question: 5")
    assert sitter._read(Asked("", 99, ("Question:",)), ids) == ("It is 4.", True)
    assert sitter._read(Asked("", 99), sitter.encode("<think>\nIt is 3")) == ("", False)


@pytest.mark.slow
def test_the_models_own_settings_hold_where_the_benchmark_names_none(sitter, monkeypatch):
    from alignment.results.generation import Generation

    turns = [{"role": "user", "content": "How many?"}]
    assert len(set(sitter.answer([Question(turns, 6, 0.7, seed) for seed in (0, 1, 0)]))) == 2
    assert sitter._generation({"temperature": 0.7}).settings == {"top_k": 50}
    own = Generation.of({"do_sample": True, "temperature": 0.3, "top_k": 0, "top_p": 0.8, "repetition_penalty": 1.1})
    monkeypatch.setattr(sitter.policy, "own_generation", lambda: own)
    assert sitter._generation({"temperature": 0.7}) == Generation(0.7, own.settings, own=True)
    assert sitter._generation({}) == Generation(0, {"repetition_penalty": 1.1}, own=True)


@pytest.mark.slow
def test_running_out_of_memory_makes_smaller_batches(sitter, monkeypatch, tmp_path):
    import torch

    asked = [Asked("How many " * n, 6) for n in range(1, 6)]
    expected, sample = sitter.replies(asked), sampling.sample_sharing

    def cramped(model, wishes, how, watch, room):
        if room > 2**22:
            raise torch.OutOfMemoryError
        return sample(model, wishes, how, watch, room)

    shutil.rmtree(tmp_path / "benchmarks")
    monkeypatch.setattr(sampling, "sample_sharing", cramped)
    assert Examinee(sitter.policy, "").replies(asked) == expected


@pytest.mark.gpu
def test_a_gpu_gives_the_scores_of_the_cpu(lab, folder):
    settings = [f"eval.tasks=[gsm8k,{folder / 'whole.yaml'}]", f"eval.task_folder={folder}", "eval.task_max_tokens=6"]
    runs = [lab.train("sft", *settings, *hw) for hw in ([], ["hw=auto", "hw.devices=1", "hw.precision=fp32"])]
    cpu, gpu = (json.loads(each.eval_file.read_text())["benchmarks"] for each in runs)
    assert gpu["gsm8k"]["items"] == 8 and gpu["whole"]["before"] == pytest.approx(cpu["whole"]["before"], rel=1e-2)
