"""What reaches the terminal: none of other libraries' chatter, and no text that would steer it."""

import contextlib
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator

# Control characters but for tab and newline, marks that reorder the text around them, and halves of a character.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With what would steer a terminal or a page spelt out, such as `\\x1b`."""
    return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def quiet_libraries() -> None:
    """Call before importing them."""
    # A sample or a path that the terminal's encoding lacks must not end a run.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        # In a log file every redraw of a bar is another line.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("TQDM_MININTERVAL", "30")
    quiet_warnings()


@contextlib.contextmanager
def escaping_output() -> Iterator[None]:
    """The first of the above, for as long as we print in somebody else's program."""
    with contextlib.ExitStack() as stack:
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
            stack.callback(sys.stdout.reconfigure, errors=sys.stdout.errors)
            sys.stdout.reconfigure(errors="backslashreplace")
        yield


def quiet_warnings() -> None:
    logging.getLogger("DeepSpeed").addFilter(_not_about_accelerator)
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", message="`broadcast_buffers` is deprecated")
    # DeepSpeed calls these in every layer of every micro-batch.
    warnings.filterwarnings("ignore", message=r"`torch.distributed.\w+_tensor` is deprecated")
    warnings.filterwarnings("ignore", message="MatMul8bitLt: inputs will be cast")


def _not_about_accelerator(record: logging.LogRecord) -> bool:
    return "accelerator to" not in record.getMessage()
