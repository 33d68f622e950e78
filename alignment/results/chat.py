"""`alignment chat`: the terminal's side. Replies go to standard output, and everything else to standard error."""

import contextlib
import functools
import io
import math
import random
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from alignment.data.image_marks import readable
from alignment.errors import UserError
from alignment.judging.specs import is_reward_model
from alignment.recipe.image_schema import Images
from alignment.recipe.trained_images import trained_images
from alignment.results.attachments import Attachments
from alignment.results.conversation import Conversation, Sampling
from alignment.results.display import visible
from alignment.results.grading import Grading
from alignment.results.subject import Where, subject_at

if TYPE_CHECKING:
    from alignment.results.policy import Policy

_HELP = "Ctrl-C stops a reply, Ctrl-D leaves, /reset forgets the conversation. End a line with \\ to add another."
_RAW_HELP = "This model has no turns: it continues each text that you type. Ctrl-C stops it, Ctrl-D leaves."
_SCORER_HELP = "This is a reward model. Type a question, then replies to score. /reset asks another, Ctrl-D leaves."
_IMAGE_HELP = "/image FILE attaches an image to your next message."

Sides = Mapping[str, Conversation | Grading]  # By the label that their replies stand behind.


def chat(
    run: Where,
    sampling: Sampling,
    beside: bool = False,
    system: str | None = None,
    seed: int | None = None,
    start: Where | None = None,
    settings: Sequence[str] = (),
    images: Sequence[str] = (),
) -> None:
    """Answers each line of standard input. `images` are files that go with the first.

    `system` defaults to the one that the run was trained with.
    """
    _check(sampling)
    subject = subject_at(run, settings, start)
    recipe, beside = subject.run.recipe(), beside or start is not None
    attached = Attachments(recipe.images)
    for name in images:
        attached.attach(name)
    origins = {"before": subject.run.checked_origin()} if beside else {}
    if beside and recipe.stage_spec.is_scorer and not is_reward_model(origins["before"]):
        raise UserError("This reward model's starting model gives no scores. Leave out --beside and --start.")
    origins["after"] = subject.origin()
    pictures = attached if images or trained_images(origins["after"]) else None
    policies = {f"{name}: " * beside: subject.policy(origin, pictures) for name, origin in origins.items()}
    _load(policies.values())
    system = recipe.data.system if system is None else readable(visible(system))
    if recipe.stage_spec.is_scorer:
        converse({label: Grading(each, system) for label, each in policies.items()}, random.Random(), attached)
        return
    # Both answer by the trained model's settings, so that only their weights differ.
    sampling = sampling.over(policies["after: " * beside].own_generation())
    if sys.stdin.isatty():
        _notify(f"Replies are {sampling}.")
    sides = {
        label: Conversation(policy, system, sampling, functools.partial(_notify, label=label))
        for label, policy in policies.items()
    }
    converse(sides, random.Random(seed), attached)


def _load(policies: Iterable["Policy"]) -> None:
    """Now, so that a failure comes before anything is typed."""
    import torch

    try:
        for policy in policies:
            if policy.pictures is not None:
                policy.chat.vision  # noqa: B018
            policy.model  # noqa: B018
    except torch.OutOfMemoryError as error:
        raise UserError(f"Out of memory: {str(error).splitlines()[0]}. Chat on a larger machine.") from None


def _check(sampling: Sampling) -> None:
    if not (not sampling.temperature or 1e-3 <= sampling.temperature < math.inf):
        raise UserError(f"--temperature is {sampling.temperature}. Give 0.001 or more, or 0 for the most likely reply.")
    if sampling.top_p is not None and not 0 < sampling.top_p <= 1:
        raise UserError(f"--top-p is {sampling.top_p}. Give a share above 0 and at most 1.")
    if sampling.max_new_tokens < 1:
        raise UserError(f"--max-new-tokens is {sampling.max_new_tokens}. Give 1 or more.")


def converse(sides: Sides, seeds: random.Random, attached: Attachments | None = None) -> None:
    typed, attached = sys.stdin.isatty(), attached or Attachments(Images())
    writers = {label: side for label, side in sides.items() if isinstance(side, Conversation)}
    scorers = {label: side for label, side in sides.items() if isinstance(side, Grading)}
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` line editing and history.
        policy = next(iter(sides.values())).policy
        _notify(_SCORER_HELP if scorers else _RAW_HELP if policy.chat.raw else _HELP)
        if policy.may_see:
            _notify(_IMAGE_HELP)
    while True:
        try:
            text = _read(typed)
            if text is None or text.strip() in ("/exit", "/quit"):
                return
            if text.strip() == "/reset":
                for side in sides.values():
                    side.history.clear()
                attached.waiting.clear()
                _notify("The conversation starts again.")
            elif text.split()[:1] == ["/image"]:
                _attach(sides, text.strip().removeprefix("/image").strip(), attached)
            elif text.strip() and scorers:
                _grade(scorers, text, attached)
            elif text.strip():
                _exchange(writers, text, attached, seeds.getrandbits(63), typed)
        # With piped input, going on would put replies beside the wrong lines.
        except KeyboardInterrupt:
            if not typed:
                raise
            print(file=sys.stderr)
            _notify("Ctrl-D leaves.")
        except UserError as error:
            if not typed:
                raise
            _notify(str(error))


def _read(typed: bool) -> str | None:
    """One message, or None at the end of the input."""
    lines: list[str] = []
    while not lines or lines[-1].endswith("\\"):
        mark = ("... " if lines else "> ") if typed else ""
        if not sys.stdout.isatty():
            print(mark, end="", file=sys.stderr, flush=True)
            mark = ""
        try:
            lines.append(input(mark).removeprefix("\ufeff").removesuffix("\r"))
        except EOFError:
            print(end="\n" * typed, file=sys.stderr)
            break
    return "\n".join(line.removesuffix("\\") for line in lines) if lines else None


def _attach(sides: Sides, name: str, attached: Attachments) -> None:
    if not name:
        raise UserError("/image takes the name of a file, as in /image photo.jpg.")
    for side in sides.values():
        side.policy.see(attached)
    # A terminal quotes the name of a file that is dropped on it.
    mark = attached.attach(name[1:-1] if name[0] == name[-1] and name[0] in "'\"" else name)
    _notify(f"An image of {mark.width} x {mark.height} pixels goes with your next message.")


def _grade(sides: dict[str, Grading], text: str, attached: Attachments) -> None:
    """A message with an image is a new question, since no reply has one."""
    is_question = attached.waiting or not next(iter(sides.values())).history
    text = attached.placed(text)
    for label, side in sides.items():
        if is_question:
            side.ask(text)
        else:
            _show(f"{label}{side.score(text):.4f}\n")
    attached.waiting.clear()
    if is_question:
        _notify("Each line is now scored as a reply to that.")


def _exchange(sides: dict[str, Conversation], text: str, attached: Attachments, seed: int, typed: bool) -> None:
    """Both models draw from one seed, so that chance alone does not set their replies apart."""
    text = attached.placed(text)
    prompts = {label: side.prompt_for(text) for label, side in sides.items()}
    attached.waiting.clear()
    for label, side in sides.items():
        _show(label + readable(text) * side.policy.chat.raw)
        try:
            ended = side.answer(text, prompts[label], seed, _show)
            remark = "" if ended else "The reply was cut at its length limit, before the model ended it."
        except KeyboardInterrupt:
            if not typed:
                raise
            remark = "Stopped."
        finally:
            _show("\n")
        if remark:
            _notify(remark)
        _show("\n" * typed)


def _show(text: str) -> None:
    print(visible(text), end="", flush=True)


def _notify(text: str, label: str = "") -> None:
    print(f"[{label}{visible(text)}]", file=sys.stderr, flush=True)
