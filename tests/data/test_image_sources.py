"""Images are found wherever a source keeps them."""

import csv
import json
import os
import threading
import tracemalloc
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import datasets
import huggingface_hub
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from alignment.data import columnar, image_download, image_files, shapes
from alignment.data.encoded_images import as_data_url
from alignment.data.image_marks import code_of
from alignment.errors import UserError
from alignment.recipe.image_schema import Images
from alignment.running.given_rows import as_file
from tests.data.album import BASE64, FILES, PAIR, URLS, chat, text


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


def zipped(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def test_each_file_has_its_own_images_beside_it(album):
    for folder, name in (("train", "a"), ("test", "b")):
        album.write([PAIR | {"image": "x.png"}], f"set/{folder}/rows.jsonl")
        (album.folder / f"set/{folder}/x.png").write_bytes(FILES[name])
    root, both = album.folder / "set", ["[a]Q|yes|no", "[b]Q|yes|no"]
    archive = zipped(album.folder / "set.zip", {str(f.relative_to(root)): f.read_bytes() for f in root.glob("*/*")})
    for path in (root, root / "*/*.jsonl", archive):
        assert (album.read(path), album.counts["notes"]) == (both, [])
    assert album.read(root / "train/rows.jsonl", eval_path=str(root / "test/rows.jsonl")) == both


def test_image_dir_and_absolute_paths(album):
    rows = album.write([PAIR | {"images": ["coco/x.png", (album.folder / "c.png").as_uri()]}], "notes/rows.jsonl")
    (album.folder / "coco").mkdir()
    (album.folder / "coco/x.png").write_bytes(FILES["b"])
    for folder in (album.folder, zipped(album.folder / "images.zip", {"coco/x.png": FILES["b"]})):
        assert album.read(rows, image_dir=str(folder)) == ["[b][c]Q|yes|no"]
    with pytest.raises(UserError, match=r"data\.image_dir=nowhere is no folder"):
        album.read(rows, image_dir="nowhere", on_error="skip")


@pytest.mark.parametrize(("stored", "written"), [("\xe9.png", "e\u0301.png"), ("e\u0301.png", "\xe9.png")])
def test_accents_match_in_either_form(stored, written, album):
    (album.folder / stored).write_bytes(FILES["b"])
    assert album.read([PAIR | {"image": written}]) == ["[b]Q|yes|no"]


def test_an_image_folder_of_datasets(album):
    assert album.read(album.write([PAIR | {"file_name": "b.png"}], "metadata.jsonl")) == ["[b]Q|yes|no"]


def test_cells_of_a_table(album):
    cells = ['["a.png", "b.png"]', "['a.png' 'b.png']", "a.png; b.png", "a.png,b.png", "a.png\nb.png"]
    cells += [json.dumps([URLS["a"], BASE64["b"]]), str([{"bytes": FILES[name]} for name in "ab"])]
    with (album.folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([[*PAIR, "IMAGES"], *([*PAIR.values(), cell] for cell in [*cells, "", "[]", "nan"])])
    assert album.read(album.folder / "rows.csv") == ["[a][b]Q|yes|no"] * len(cells) + ["Q|yes|no"] * 3


@pytest.fixture
def with_feature():
    """Content is text in one turn and parts in another, which `datasets` keeps as JSON."""
    rows = [{"messages": chat([text("Q"), {"type": "image"}], "A"), "images": [{"bytes": FILES["b"], "path": None}]}]
    rows.append({"messages": chat("Q", "A"), "images": []})
    rows = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    return rows.cast_column("images", datasets.List(datasets.Image()))


def test_bytes_in_parquet_and_an_image_column_of_datasets(album, with_feature):
    pq.write_table(pa.Table.from_pylist([PAIR | {"image": FILES["a"]}]), album.folder / "raw.parquet")
    assert album.read(album.folder / "raw.parquet") == ["[a]Q|yes|no"]
    with_feature.to_parquet(album.folder / "rows.parquet")
    with_feature.save_to_disk(album.folder / "saved")
    with as_file(with_feature) as given:
        for path in (album.folder / "rows.parquet", album.folder / "saved", given):
            assert album.read(path, "sft") == ["Q[b]|A", "Q|A"]


def test_rows_from_python(album, monkeypatch):
    monkeypatch.chdir(album.folder)
    cells = ["a.png", album.folder / "b.png", FILES["c"], Image.new("CMYK", (5, 3))]
    with as_file(pd.DataFrame([PAIR | {"image": cell} for cell in cells])) as file:
        assert album.read(file) == [f"[{name}]Q|yes|no" for name in "abc?"]
        assert album.records(file)[3].marks[0][1:] == (5, 3)


@pytest.fixture
def hub(album, monkeypatch):
    """The Hub is played by a folder."""
    (repository := album.folder / "repository").mkdir()
    load = datasets.load_dataset

    def download(repo, name, repo_type, revision):
        assert (repo, repo_type, revision) == ("owner/set", "dataset", "c0")
        return repository / name

    def from_folder(path, revision, **options):
        return load(str(repository), cache_dir=str(album.folder / ".hub"), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", lambda *_, **__: SimpleNamespace(sha="c0"))
    return repository


@pytest.mark.parametrize("first_rows", [None, 2])
def test_an_image_column_on_the_hub(first_rows, album, hub, with_feature):
    with_feature.to_parquet(hub / "train.parquet")
    assert album.read("owner/set", "sft", first_rows=first_rows) == ["Q[b]|A", "Q|A"]


def test_paths_on_the_hub_stay_in_the_repository(album, hub):
    names = ["x.bin", "gone.png", "../a.png", str(album.folder / "a.png")]
    album.write([PAIR | {"image": name} for name in names], "repository/train.jsonl")
    (hub / "x.bin").write_bytes(FILES["c"])
    assert album.read("owner/set", on_error="skip") == ["[c]Q|yes|no"]
    assert "row 2: the image 'gone.png' is not a file of owner/set" in album.counts["first_dropped"]["malformed"]
    assert "add data.image_dir=FOLDER" in album.counts["first_dropped"]["malformed"]
    (album.folder / "gone.png").write_bytes(FILES["b"])
    assert album.read("owner/set", on_error="skip", image_dir=str(album.folder))[0] == "[b]Q|yes|no"


@pytest.mark.slow
def test_an_image_folder_on_the_hub(album, hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub))
    album.write([PAIR | {"file_name": "x.png"}], "repository/train/metadata.jsonl")
    (hub / "train/x.png").write_bytes(FILES["c"])
    (hub / "train/y.png").write_bytes(FILES["a"])
    assert album.read("owner/set") == album.read("owner/set", first_rows=1) == ["[c]Q|yes|no"]


def entry(number, images, related=()):
    return {"instruction": f"Q{number}", "answer": f"A{number}", "image_ids": [*images], "rel_ins_ids": [*related]}


INSTRUCTIONS = {
    "meta": {"version": "0.0.1"},
    "data": {"1": entry(1, "c"), "2": entry(2, "c", "1"), "3": entry(3, "ab", "12"), "4": entry(4, "")},
}
READ = ["[c]Q1|A1", "[c]Q1|A1|Q2|A2", "[c]Q1|A1|Q2|A2|[a][b]Q3|A3", "Q4|A4"]


@pytest.mark.parametrize("form", ["json", "parquet", "parts", "zip", "named"])
def test_mimic_it(form, album):
    (folder := album.folder / "XY").mkdir()
    (folder / "XY_instructions.json").write_text(json.dumps(INSTRUCTIONS, indent=1 if form == "json" else None))
    (folder / "XY_train.json").write_text(json.dumps({"1": []}))
    table, keys = pd.DataFrame({"base64": BASE64}), {}
    if form == "parquet":
        table.to_parquet(folder / "XY.parquet")
    elif form == "parts":
        (folder / "XY.parquet").mkdir()
        table[:1].to_parquet(folder / "XY.parquet/part.0.parquet")
        table[1:].rename_axis("id").to_parquet(folder / "XY.parquet/part.1.parquet")
    elif form == "named":
        with pytest.raises(UserError, match=r"has no XY\.parquet or XY\.json\. .*data\.image_dir=FILE"):
            album.read(folder, "sft", on_error="skip")
        keys = {"image_dir": str(album.write([BASE64], "LA.json"))}
    else:
        (folder / "XY.json").write_text(json.dumps(BASE64))
    path = (
        zipped(album.folder / "XY.zip", {f.name: f.read_text() for f in folder.iterdir()}) if form == "zip" else folder
    )
    assert album.read(path, "sft", **keys) == READ
    assert album.counts["notes"] == [f"{path}: files not read: XY_train.json"]
    assert album.read(folder / "XY_instructions.json", "sft", **keys) == READ


@pytest.mark.parametrize(
    ("faulty", "message"),
    [(entry(5, "z"), r"the image 'z' is not in .*XY\.json"), (entry(5, "a", "9"), "no instruction with the id '9'")],
)
def test_a_fault_in_mimic_it_names_its_id(faulty, message, album):
    album.write([BASE64], "XY.json")
    file = album.write([{"data": {"5": faulty} | INSTRUCTIONS["data"]}], "XY_instructions.json")
    with pytest.raises(UserError, match=rf"XY_instructions\.json, id 5: .*{message}"):
        album.read(file, "sft")
    assert album.read(file, "sft", on_error="skip") == READ


@pytest.mark.slow
@pytest.mark.parametrize("form", ["jsonl", "parquet", "mimic-it"])
def test_images_are_never_all_in_memory(form, album, monkeypatch):
    monkeypatch.setattr(shapes, "_SAMPLE_IMAGE_BYTES", 500_000)
    monkeypatch.setattr(columnar, "_BYTES_AT_ONCE", 500_000)
    monkeypatch.setattr(image_files, "current_hash", str)  # It reads blocks that are large beside these files.
    contents = {str(number): FILES["a"] + os.urandom(200_000) for number in range(120)}
    urls = {name: as_data_url(content) for name, content in contents.items()}
    if form == "mimic-it":
        album.write([urls], "XY.json")
        file = album.write([{"data": {name: entry(name, [name]) for name in urls}}], "XY_instructions.json")
    elif form == "parquet":
        rows = pa.Table.from_pylist([PAIR | {"image": content} for content in contents.values()])
        pq.write_table(rows, file := album.folder / "rows.parquet", write_batch_size=2)
    else:
        sides = [[chat([{"type": "image", "url": url}], side) for side in ("yes", "no")] for url in urls.values()]
        file = album.write([{"chosen": chosen, "rejected": rejected} for chosen, rejected in sides])
    album.records(file, "sft", encoding="utf-8", headers_only=True)  # Imports are not counted.
    tracemalloc.start()
    try:
        records, peak = album.records(file, "sft", encoding="utf-8"), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [record.marks[0].code for record in records] == list(map(code_of, contents.values()))
    assert peak < sum(map(len, contents.values())) / 2


@pytest.fixture
def server(monkeypatch):
    asked, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path == "/silent":
                over.wait(30)
                return
            self.send_response({"/moved": 302, "/gone": 404}.get(self.path, 200))
            self.send_header("Location", "/b")
            self.end_headers()
            self.wfile.write(FILES.get(self.path[1:], bytes(20_000)))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{served.server_port}", asked
        over.set()
        served.shutdown()


def test_addresses_are_fetched_once_and_only_when_asked_for(album, server):
    (address, asked), allowed = server, Images(download=True, size=[30, 20])
    rows = [PAIR | {"images": [f"{address}/a", f"{address}/moved"]}]
    with pytest.raises(UserError, match=r"line 1: .* only with images\.download=true"):
        album.read(rows)
    assert [mark[1:] for mark in album.records(rows, images=allowed, headers_only=True)[0].marks] == [(30, 20)] * 2
    assert asked == []
    assert album.read(rows, images=allowed) == album.read(rows, images=allowed) == ["[a][b]Q|yes|no"]
    assert asked == ["/a", "/moved", "/b"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("gone", "the server answered 404"), ("large", "larger than the limit of 10,000 bytes"), ("silent", "not within")],
)
def test_a_failed_download_names_its_row(name, message, album, server, monkeypatch):
    monkeypatch.setattr(image_download, "MAX_IMAGE_BYTES", 10_000)
    monkeypatch.setattr(image_download, "SECONDS", 0.1 if name == "silent" else 30)
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        album.read([PAIR | {"image": f"{server[0]}/{name}"}], images=Images(download=True))
