"""Data sets on the Hugging Face Hub, pinned to the commit that the revision names today."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from alignment.data.charsets import Note
from alignment.data.columnar import arrow_rows, undecoded
from alignment.data.hub_images import HubImages
from alignment.data.kept import Kept
from alignment.data.records import Row
from alignment.errors import UserError
from alignment.hub import DOWNLOAD_FIRST

_TIMEOUT_SECONDS = 10


class HubData:
    is_one_file = False

    def __init__(self, repo: str, config: str | None, data_dir: str | None, revision: str | None) -> None:
        self.name = f"{repo}/{data_dir}" if data_dir else repo
        self._asked, self._kept = revision, Kept(repo, config, data_dir)
        self.revision = _commit(repo, revision)
        self._online = self.revision is not None
        self.revision = self.revision or self._kept.commit(revision)
        self._arguments = {"path": repo, "name": config, "data_dir": data_dir, "revision": self.revision or revision}
        self._images = HubImages(repo, data_dir, self.revision or revision)
        self.splits = self._kept.splits(self.revision) or [str(name) for name in self._splits]

    def tables(self, split: str, first_rows: int | None) -> list[Callable[[Note], Iterator[Row]]]:
        return [partial(self._rows, split, first_rows)]

    def identity(self, split: str) -> list[str]:
        copy = None if self.revision else self._splits[split].cache_files
        return [f"{self._arguments}:{split}:{copy}"]

    def download(self, split: str, first_rows: int | None) -> None:
        """Keeps those rows for runs without a network."""
        with self._explained():
            if self._kept.rows(self.revision, split, first_rows) is None:
                rows = self._fetched(split, first_rows)
                if not (self._online and self.revision):
                    return
                self._kept.keep_rows(self.revision, split, first_rows, undecoded(rows) if first_rows else rows)
            if self._online and self.revision:
                self._kept.keep_commit(self._asked, self.revision, self.splits)

    def _rows(self, split: str, first_rows: int | None, note: Note) -> Iterator[Row]:
        with self._explained():
            pieces = self._kept.rows(self.revision, split, first_rows) or [self._fetched(split, first_rows)]
            schema = pieces[0].features and pieces[0].features.arrow_schema
            rows = itertools.chain.from_iterable(map(undecoded, pieces))
            yield from arrow_rows(f"{self.name} [{split}]", rows, schema, self._images)

    def _fetched(self, split: str, first_rows: int | None) -> Any:
        """The first rows of a large set are streamed. A whole one is downloaded, which resumes and is cached."""
        return self._splits[split] if first_rows or not self._online else self._load(split=split, keep_in_memory=False)

    @cached_property
    def _splits(self) -> Any:
        """Streaming lists the splits without downloading them. Offline, only the cache of `datasets` can answer."""
        splits = self._load(streaming=self._online)
        wanted = self._arguments["revision"]
        if not self._online and wanted not in (None, "main") and str(wanted) not in str(splits.cache_files):
            raise UserError(f"The cached copy of {self.name} is not known to be of revision {wanted}. {DOWNLOAD_FIRST}")
        return splits

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Network, archive and format errors share no base class.
            raise UserError(f"Reading {self.name} from the Hub failed: {_first_line(error)}") from error

    def _load(self, **options: Any) -> Any:
        import datasets

        try:
            return datasets.load_dataset(**self._arguments, **options)
        except Exception as error:
            if not self._online:
                raise UserError(f"These rows of {self.name} are not in the cache. {DOWNLOAD_FIRST}") from error
            if "config" in str(error).lower():
                raise UserError(f"{self.name}: {' '.join(str(error).split())[:400]} Set data.config=NAME.") from error
            raise UserError(f"Cannot load the data set {self.name}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__


def _commit(repo: str, revision: str | None) -> str | None:
    """One short request, so that a wrong id fails before `datasets` starts retrying. None in offline mode."""
    from huggingface_hub import HfApi, errors

    try:
        return HfApi().dataset_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS).sha
    except errors.OfflineModeIsEnabled:
        return None
    except errors.GatedRepoError:
        cause = f"is gated. Accept its terms at https://huggingface.co/datasets/{repo}, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        cause = f"has no revision '{revision}'. Check data.revision"
    except errors.RepositoryNotFoundError:
        cause = "is neither a file here nor a data set on the Hub. Check the spelling; if private, run `hf auth login`"
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = (
            f"is not a file here, and the Hub {f'answered {status}' if status else 'cannot be reached'}. "
            "Check the id and the network, or point data.path at a copy. HF_HUB_OFFLINE=1 uses what `alignment "
            "download` fetched"
        )
    raise UserError(f"{repo} {cause}.")
