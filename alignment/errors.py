"""The failures that the command line reports as one message, with no traceback."""

import difflib
import re
from collections.abc import Iterable

# Published methods, one letter from ours. Whoever types one means it, and the nearest name would train something else.
_OTHER_METHODS = (
    "ipo", "bco", "xpo", "rpo", "spo", "sppo", "apo", "gspo", "gmpo", "dapo", "gkd", "prm", "raft", "rlhf",
    "rlaif", "reinforce", "remax", "nash_md", "online_dpo", "alphapo", "adalora", "loha", "lokr", "vera", "pissa",
    "relora", "lomo", "badam", "apollo", "int4", "fp8", "gptq", "awq",
)  # fmt: skip
# Those that are offered, but not where one would look for them.
_OFFERED_AS = {
    "cpo": "CPO is a loss of the simpo stage: `alignment simpo loss.type=cpo`.",
    "dora": "DoRA is a setting of LoRA: method=lora lora.use_dora=true.",
    "qdora": "QDoRA is a setting of QLoRA: method=qlora lora.use_dora=true.",
    "rslora": "rsLoRA is a setting of LoRA: method=lora lora.use_rslora=true.",
}


class UserError(Exception):
    """The input is wrong or does not fit. The message names the cause and the cure. Exit status 2."""


class RunFailed(Exception):
    """Training went wrong after it began. The message names the cause and the likely cure. Exit status 1."""


class OutOfMemory(RunFailed):
    """A device ran out of memory. A leaner plan may still work."""


class KernelFailed(RunFailed):
    """A kernel left its process unable to go on. That is noted, so a new process goes without the kernel."""

    CURE = "Run the same command again to go without it."


class Stopped(Exception):
    """Raised on all ranks together when a request to stop comes before there is anything to save. Exit status 75."""


def died(who: str, evidence: str) -> RunFailed:
    """For a process that ended with no chance to say why."""
    return RunFailed(
        f"{who} died without a message, which most often means that the system killed it for want of RAM. "
        f"{evidence} Run the same command to resume."
    )


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or all of them when `word` is no slip for any."""
    by_lower = {name.lower(): name for name in sorted(known)}
    choices = f"Choose from: {', '.join(by_lower.values())}."
    if word.lower() in _OFFERED_AS:
        return _OFFERED_AS[word.lower()]
    if word.lower() in _OTHER_METHODS:
        return f"That is a real method, and is not offered here. {choices}"
    # Another number names another thing, as with rtx3070 and rtx3090.
    numbers = _numbers(word)
    alike = [name for name in by_lower if not numbers or _numbers(name)[: len(numbers)] in (numbers, [])]
    # So does another family of the same size, as with llama3_7b and olmo3_7b.
    if numbers and (family := {name for name in by_lower if _family(name) == _family(word.lower())}):
        alike = [name for name in alike if name in family]
    nearest = difflib.get_close_matches(word.lower(), alike, n=1, cutoff=0.6)
    return f"Did you mean '{by_lower[nearest[0]]}'?" if nearest else choices


def _family(name: str) -> str:
    return re.split("[^a-z]", name)[0]


def _numbers(name: str) -> list[str]:
    return re.findall(r"\d+", name)
