"""Images that the rows of a Hub data set name by path. They are files of its repository, at the same commit."""

import os
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from alignment.data.image_files import ImageReader
from alignment.data.records import Malformed
from alignment.hub import explained


@dataclass(frozen=True)
class HubImages:
    repo: str
    data_dir: str | None
    revision: str | None

    def open_image(self, name: str, reader: ImageReader, folder: str | None) -> IO[bytes] | None:
        from datasets.utils.file_utils import xopen
        from huggingface_hub import errors, hf_hub_download

        with explained(self.repo):
            try:
                if self._is_own(name):
                    return xopen(name, "rb")
                if folder:
                    return None
                inner = posixpath.normpath(posixpath.join(self.data_dir or "", name.replace("\\", "/")))
                if inner.startswith(("/", "..")) or ":" in inner:  # A stranger's rows must not read this machine.
                    raise Malformed(f"is outside {self.repo}; data.image_dir names a folder of images on this machine")
                return Path(hf_hub_download(self.repo, inner, repo_type="dataset", revision=self.revision)).open("rb")
            except errors.LocalEntryNotFoundError:
                raise
            except (errors.RemoteEntryNotFoundError, FileNotFoundError):
                cure = "if the images come separately, add data.image_dir=FOLDER"
                raise Malformed(f"is not a file of {self.repo}; {cure}") from None

    def _is_own(self, name: str) -> bool:
        """`datasets` lists an image folder by address or by its place in the cache, perhaps as zip://x.png::ARCHIVE."""
        from datasets import config
        from huggingface_hub import constants

        *inner, outer = name.split("::")
        caches = (constants.HF_HUB_CACHE, config.HF_DATASETS_CACHE)
        return all(each.startswith("zip://") for each in inner) and (
            outer.startswith((f"hf://datasets/{self.repo}@", f"hf://datasets/{self.repo}/"))
            or any(Path(os.path.normpath(outer)).is_relative_to(cache) for cache in caches)
        )
