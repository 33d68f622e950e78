import functools
import gc
import os

# Two test processes share the machine, and tiny models gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from alignment.console import quiet_libraries  # noqa: E402

quiet_libraries()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "sample(n): `make test` runs n evenly spaced cases, and the rest are slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    matrices = {}
    for item in items:
        if (sample := item.get_closest_marker("sample")) and not item.get_closest_marker("slow"):
            matrices.setdefault((item.function, *sample.args), []).append(item)
    for (_, count), cases in matrices.items():
        kept = {round(place * (len(cases) - 1) / max(count - 1, 1)) for place in range(count)}
        for place in set(range(len(cases))) - kept:
            cases[place].add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Our caches start empty. Downloads and DeepSpeed's compiled code stay where they are."""
    from pathlib import Path

    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(usual / "huggingface")))
        patch.setenv("TORCH_EXTENSIONS_DIR", os.environ.get("TORCH_EXTENSIONS_DIR", str(usual / "torch_extensions")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family, **config) is the folder of a tiny random model."""
    from alignment.models.tiny import write_tiny

    made = {}

    def folder(family="llama", **changes):
        key = (family, *sorted(changes.items()))
        if key not in made:
            made[key] = tmp_path_factory.mktemp(family)
            write_tiny(made[key], family, **changes)
        return made[key]

    return folder


@pytest.fixture(scope="session")
def current(tmp_path_factory):
    """current(name, **config) is the folder of a tiny form of one of `current_models.CURRENT`."""
    from alignment.models.tiny import tiny_form, tiny_tokenizer
    from tests.current_models import config_of

    @functools.cache
    def folder(name, **changes):
        made = tmp_path_factory.mktemp(name)
        tiny_form(config_of(name), **changes).save_pretrained(made)
        tiny_tokenizer().save_pretrained(made)
        return made

    return folder


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """seeing(name, **config) is the folder of a tiny form of one of `vision.SEEING`, with its real processor."""
    from alignment.models.tiny_vision import write_seeing_form
    from tests.current_models import config_of

    @functools.cache
    def folder(name, **changes):
        made = tmp_path_factory.mktemp(name)
        write_seeing_form(made, config_of(name), **changes)
        return made

    return folder


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    from tests.support import write_pairs

    return write_pairs(tmp_path_factory.mktemp("data") / "pairs.jsonl", 11)


@pytest.fixture
def lab(tmp_path, tiny, pairs):
    from tests.support import Lab

    if not gc.get_freeze_count():
        import alignment.running.worker  # noqa: F401

        # Every run collects garbage, which would otherwise walk all of torch and transformers each time.
        gc.freeze()
    return Lab(tmp_path, tiny(), pairs)
