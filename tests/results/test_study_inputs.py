import argparse
import json

from scripts.sentiment_study import write_inputs


def test_labels_are_dropped_and_no_held_out_prefix_is_trained_on(tmp_path):
    lines = [f"{n % 2} film {n // 2} is good or bad {n}" for n in range(20)]
    (tmp_path / "lines.txt").write_text("\r\n".join(["A title above the rest", "", *lines]), encoding="utf-8-sig")
    write_inputs(
        argparse.Namespace(sentences=tmp_path / "lines.txt", out=tmp_path, held_out=3, prefixes=7, sft_sentences=99)
    )
    sentences, trained, held = (
        [next(iter(json.loads(line).values())) for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()]
        for name in ("sentences", "prefixes", "held_prefixes")
    )
    assert sorted(trained + held) == [f"film {n} is" for n in range(10)] and len(held) == 3
    assert len(sentences) == 14 and all(sentence.startswith(tuple(trained)) for sentence in sentences)
