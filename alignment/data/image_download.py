"""Images at http and https addresses. Each is fetched once, and then read from the cache like any file."""

import hashlib
import time
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from alignment.data.records import MAX_IMAGE_BYTES, Malformed
from alignment.files import write_atomically
from alignment.paths import cache_dir

SECONDS = 30  # For one image, from the request to its last byte.
_LASTING = (400, 401, 403, 404, 410)


class Downloader:
    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources
        self.may_do_better = False  # Something failed that another try may fetch.

    def kept(self, address: str) -> Path:
        return cache_dir("downloaded_images") / hashlib.sha256(address.encode(errors="replace")).hexdigest()

    def fetch(self, address: str) -> Path:
        if not (file := self.kept(address)).is_file():
            content = self._content(address)
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, content)
        return file

    @cached_property
    def _client(self) -> Any:
        import httpx2

        return self._resources.enter_context(httpx2.Client(timeout=SECONDS, follow_redirects=True, max_redirects=5))

    def _content(self, address: str) -> bytes:
        import httpx2

        content, deadline = bytearray(), time.monotonic() + SECONDS
        try:
            with self._client.stream("GET", address) as response:
                if not response.is_success:
                    self.may_do_better |= response.status_code not in _LASTING
                    raise Malformed(f"cannot be fetched (the server answered {response.status_code})")
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > MAX_IMAGE_BYTES:
                        raise Malformed(f"is larger than the limit of {MAX_IMAGE_BYTES:,} bytes")
                    if time.monotonic() > deadline:
                        raise httpx2.ReadTimeout("")
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            self.may_do_better = True
            cause = f"not within {SECONDS} seconds" if isinstance(error, httpx2.TimeoutException) else error
            raise Malformed(f"cannot be fetched ({cause})") from None
        return bytes(content)
