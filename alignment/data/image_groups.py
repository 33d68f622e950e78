"""Which examples are held out together because they show the same image."""

from collections import Counter
from collections.abc import Sequence

Shown = dict[int, tuple[int, ...]]  # For each example that has images, their codes in order.


def groups(shown: Shown, topics: Sequence[int] = ()) -> dict[int, int]:
    """For each example, one image that names its group. Empty where that would make a single group of them all.

    Cuts of a conversation that opens without an image stay together too, since its topic links them as an image does.
    """
    openings = {topics[example] for example in shown if topics}
    openings &= {topic for example, topic in enumerate(topics) if example not in shown}
    shown = shown | {at: (*shown.get(at, ()), topic) for at, topic in enumerate(topics) if topic in openings}
    linked = _linked(shown)
    # An image that many rows show, such as an example in the system turn, would link most of them.
    if linked and 2 * max(Counter(linked.values()).values()) <= len(shown):
        return linked
    first = {example: codes[0] for example, codes in shown.items()}
    return first if len(set(first.values())) > 1 else {}


def _linked(shown: Shown) -> dict[int, int]:
    """Groups that share no image, each named by its lowest code, whatever the order of the rows."""
    parents: dict[int, int] = {}

    def root(code: int) -> int:
        while (parent := parents.get(code, code)) != code:
            parents[code] = code = parents.get(parent, parent)
        return code

    for codes in shown.values():
        roots = set(map(root, codes))
        parents |= dict.fromkeys(roots, min(roots))
    return {example: root(codes[0]) for example, codes in shown.items()}
