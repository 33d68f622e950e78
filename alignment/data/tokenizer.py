"""A tokenizer made ready for chat: its template, the tokens that end a turn, and a pad token."""

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alignment.data import formats
from alignment.data.reasoning import REASONING, SPELLINGS, THINK, Reasoning, Tags
from alignment.data.template import CALL, PROBE, Template, without_image_parts
from alignment.data.vision import Vision, load_vision, places_of
from alignment.errors import UserError, suggest
from alignment.hub import fetch
from alignment.recipe.origin import Origin
from alignment.recipe.schema import Recipe, listed

_ASKED = [{"role": "user", "content": "Hello"}]
_ANSWERED = [*_ASKED, {"role": "assistant", "content": PROBE}]


@dataclass
class Chat:
    tokenizer: Any
    stop_ids: list[int]  # The token that ends an answer, then EOS, then others with which a model may end its turn.
    new_ids: list[int] = field(default_factory=list)  # Tokens whose embedding and head rows have to be trained.
    notes: list[str] = field(default_factory=list)
    load_vision: Callable[[], Vision] | None = field(default=None, repr=False, compare=False)

    @functools.cached_property
    def vision(self) -> Vision:
        """The model's processor. It is loaded at the first image, so text needs none."""
        if self.load_vision is None:
            raise UserError("There is an image to show, and this model is given text only. Leave the images out.")
        return self.load_vision()

    @property
    def terminators(self) -> list[int]:
        """The token that ends an answer, and EOS."""
        return list(dict.fromkeys([self.stop_ids[0], self.tokenizer.eos_token_id]))

    @property
    def raw(self) -> bool:
        """Whether text is continued as it stands, with no turns."""
        return str(self.tokenizer.chat_template).startswith(formats.RAW_TAG)

    def reply_text(self, prompt: Sequence[int], reply: Sequence[int]) -> str:
        """A sampled reply, without its terminator."""
        words = list(reply[:-1] if reply[-1] in self.stop_ids else reply)
        if (parted := self.parted_reply(words)) is not None:
            return parted
        text = self.tokenizer.decode(words, skip_special_tokens=True)
        if not self.raw:
            return text.removeprefix(" ")  # Where a template ends with a space, the reply's first token holds it.
        # Some tokenizers drop the space that opens a text, and a continuation needs it.
        last = list(prompt[-8:])
        opening, whole = (self.tokenizer.decode(ids, skip_special_tokens=True) for ids in (last, last + words))
        return whole.removeprefix(opening) if whole.startswith(opening) else text

    def parted_reply(self, words: Sequence[int]) -> str | None:
        """A reply with its reasoning in <think> tags, where special tokens set it apart, which text leaves out."""
        tags, lead = self._frame
        if tags is None:
            return None
        text = self.tokenizer.decode(list(words), skip_special_tokens=False)
        trace, closed, answer = text.removeprefix(tags.before).partition(tags.closing)
        if closed:
            return self._without_special(trace).strip().join(THINK) + self._without_special(answer).lstrip()
        if tags.before and text.startswith(tags.before):
            return THINK.before + self._without_special(trace)
        return self._without_special(text.removeprefix(lead)) if lead and text.startswith(lead) else None

    @functools.cached_property
    def _frame(self) -> tuple[Tags | None, str]:
        tags, lead = Reasoning(Template(self.tokenizer)).frame
        special = tags and self._without_special(tags.closing).strip() != tags.closing
        return (tags, lead) if special else (None, "")

    def _without_special(self, text: str) -> str:
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))


def load_chat(recipe: Recipe, source: str, revision: str | None = None, origin: Origin | None = None) -> Chat:
    """The tokenizer of a Hub id or folder, with the recipe's template. The processor is that of `origin`, if given."""
    try:
        tokenizer = read_tokenizer(source, revision, recipe.model.trust_remote_code)
    except Exception as error:  # The Hub client and the tokenizers library share no base class.
        cause = str(error).strip().partition("\n")[0]
        remote = "trust_remote_code" in str(error)
        cure = "Add model.trust_remote_code=true if you trust it." if remote else "model.tokenizer names another."
        raise UserError(f"Cannot load the tokenizer of {source}: {cause} {cure}") from error
    if not has_vocabulary(tokenizer):
        raise UserError(f"{source} holds no tokenizer vocabulary. Name one with model.tokenizer=ID_OR_DIR.")
    places = places_of(origin) if origin else [(source, revision)]
    chat = make_chat(recipe, tokenizer, None if tokenizer.chat_template else _published_format(tokenizer, places[-1]))
    chat.load_vision = functools.partial(load_vision, recipe, tokenizer, places)
    return chat


def _published_format(tokenizer: Any, model: tuple[str, str | None]) -> str | None:
    """Idefics 1 is older than chat templates. Its base model has no token that ends a turn."""
    added = tokenizer.get_added_vocab()
    file = "<fake_token_around_image>" in added and fetch(model[0], "config.json", model[1], known=True)
    if not file or json.loads(file.read_bytes()).get("model_type") != "idefics":
        return None
    return "idefics" if {*formats.FORMATS["idefics"].markers} <= added.keys() else "idefics_base"


def read_tokenizer(source: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """As it is published, with its processor's template if it has none of its own."""
    from transformers import AutoTokenizer

    # Where mistral-common is installed, as it is with vLLM, transformers prefers it, and it has no chat template.
    tokenizer = AutoTokenizer.from_pretrained(
        source, revision=revision, trust_remote_code=trust_remote_code, mistral_format=False
    )
    if not tokenizer.chat_template:
        with contextlib.suppress(UserError):  # A cached base model has no such file, and needs no Hub to say so.
            if file := fetch(source, "chat_template.json", revision, known=True):
                tokenizer.chat_template = json.loads(file.read_bytes()).get("chat_template")
    return tokenizer


def has_vocabulary(tokenizer: Any) -> bool:
    """transformers builds an empty tokenizer for a folder or a cache that has a config.json and no vocabulary."""
    return len(tokenizer) > len(tokenizer.added_tokens_decoder)


def make_chat(recipe: Recipe, tokenizer: Any, usual: str | None = None) -> Chat:
    """Apply the recipe's template to `tokenizer`, in place. `usual` is the format of a model that ships none."""
    if not tokenizer.is_fast:
        raise UserError(
            "This tokenizer cannot map tokens to text. Name one that has a tokenizer.json: model.tokenizer=ID_OR_DIR."
        )
    if tokenizer.eos_token is None:
        raise UserError("This tokenizer has no end-of-text token. Name one that has: model.tokenizer=ID_OR_DIR.")
    notes: list[str] = []
    size, own = len(tokenizer), without_image_parts(tokenizer.chat_template)
    name = recipe.model.template
    if name is None and not own:
        name = usual or "chatml"
        notes.append(f"The tokenizer has no chat template, so {name} is used; model.template chooses another.")
    known = _trained_markers(tokenizer) if name else set()
    if name and name == usual:
        known = set(tokenizer.added_tokens_decoder)
    inherited = Template(tokenizer).defaults
    if name:
        _apply_template(tokenizer, name)
    if Template(tokenizer).accept_strings():
        notes.append("The template took a turn's content only as a list of parts. It now takes plain text too.")
    stop = _close_last_turn(tokenizer, notes)
    used = marker_ids(tokenizer)
    fresh = used - known - {tokenizer.bos_token_id, tokenizer.eos_token_id}
    if not name or tokenizer.chat_template == own:
        fresh = set()
    if inherited or recipe.model.template_args:
        _set_args(tokenizer, recipe, inherited, notes)
    stop_ids = list(dict.fromkeys([stop, tokenizer.eos_token_id]))
    stop_ids += _other_stops(tokenizer, stop_ids)
    _choose_pad(tokenizer, {*stop_ids, *used}, recipe.stage_spec.is_scorer, notes)
    new_ids = sorted(fresh | set(range(size, len(tokenizer))))
    if new_ids:
        notes.append(f"New to the model, so their rows train: {' '.join(tokenizer.convert_ids_to_tokens(new_ids))}")
    return Chat(tokenizer, stop_ids, new_ids, notes)


def stop_as_declared(chat: Chat, origin: Origin) -> None:
    """Adds the stop tokens that the model's own files name to those of its template."""
    tokenizer, configs = chat.tokenizer, (origin.config, origin.config.get("text_config") or {})
    # A config may still hold its class's default id, which is a plain word in this vocabulary.
    declared = [each for config in configs for each in _eos_ids(config) if each in tokenizer.added_tokens_decoder]
    for source, revision in ((origin.base, origin.revision), (origin.adapter, origin.adapter_revision)):
        # A cached model needs no Hub to say that it has no such file, and loading the model reports a damaged one.
        with contextlib.suppress(UserError, ValueError, AttributeError):
            if source and (file := fetch(source, "generation_config.json", revision, known=True)):
                declared += _eos_ids(json.loads(file.read_bytes()))
    if more := [each for each in dict.fromkeys(declared) if each not in chat.stop_ids and each < len(tokenizer)]:
        inner = _after_reasoning(tokenizer)
        chat.stop_ids += [each for each in more if each not in inner]


def _eos_ids(config: dict[str, Any]) -> list[int]:
    ids: list[Any] = listed(config.get("eos_token_id"))
    return [each for each in ids if isinstance(each, int) and each >= 0]


def adds_bos(tokenizer: Any) -> bool:
    """Whether the tokenizer puts BOS in front of plain text."""
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id


def expects_bos(tokenizer: Any) -> bool:
    """Some tokenizers leave BOS to the template. In others it is only the marker that opens every turn."""
    bos, served = tokenizer.bos_token, Template(tokenizer).tried(_ASKED, generation=True)
    return adds_bos(tokenizer) or bool(bos and served.startswith(bos) and served.count(bos) == 1)


def marker_ids(tokenizer: Any) -> set[int]:
    """The added tokens that the template writes around turns."""
    text = _render(tokenizer, [*_ANSWERED, *_ANSWERED]) + _render(tokenizer, _ASKED, generation=True)
    return set(_markers_in(tokenizer, text))


def control_tokens(tokenizer: Any) -> set[str]:
    """What no text may spell: every special token, and the other markers that part one turn from the next."""
    added = tokenizer.added_tokens_decoder
    talk = [{"role": role, "content": PROBE} for role in ("user", "assistant", "user")]
    inner = _render(tokenizer, talk).partition(PROBE)[2].rpartition(PROBE)[0]
    parting = {added[index].content for index in _markers_in(tokenizer, inner)}
    # Prompts name reasoning tags, and a vocabulary may have an added token for a plain word such as "user".
    parting -= {tag for tags in SPELLINGS for tag in (tags.opening, tags.closing)}
    special = {token.content for token in added.values() if token.special and token.content.strip()}
    return special | {marker for marker in parting if marker.startswith(("<", "["))}


def _render(tokenizer: Any, turns: list[dict[str, str]], generation: bool = False) -> str:
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=generation))
    except Exception as error:  # A template is a program, and can raise anything.
        raise UserError(
            f"The chat template cannot render a plain conversation: {error}. Mend it, or use model.template=chatml."
        ) from error


def _markers_in(tokenizer: Any, text: str) -> list[int]:
    added = tokenizer.added_tokens_decoder
    ids = tokenizer.encode(text, add_special_tokens=False)
    return [i for i in ids if i in added and added[i].content.strip() and added[i].content in text]


def _trained_markers(tokenizer: Any) -> set[int]:
    """The markers of the template that the tokenizer came with, unless it looks like a base model's."""
    if not tokenizer.chat_template:
        return set()
    try:
        markers = marker_ids(tokenizer)
    except UserError:
        return set()
    # Some base models ship their chat model's template and were never trained on it. Their EOS gives them away.
    return markers if tokenizer.eos_token_id in markers else set()


def _apply_template(tokenizer: Any, name: str) -> None:
    key = name.lower().replace("-", "_")
    if key in formats.FORMATS:
        added = tokenizer.get_added_vocab()
        tokenizer.add_tokens([m for m in formats.FORMATS[key].markers if m not in added], special_tokens=True)
        tokenizer.chat_template = formats.template(key, adds_bos(tokenizer))
    elif (path := Path(name).expanduser()).is_file():
        try:
            tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot read model.template={name} as UTF-8 text: {error}") from error
    else:
        raise UserError(f"model.template={name} is neither a format nor a file. {suggest(name, formats.FORMATS)}")


def _set_args(tokenizer: Any, recipe: Recipe, inherited: dict[str, str], notes: list[str]) -> None:
    template, args = Template(tokenizer), recipe.model.template_args or {}
    for name in (name for name, value in args.items() if value is not None and name not in template.variables):
        unread = f"The chat template never reads model.template_args.{name}."
        if not recipe.smoke:  # A rehearsal has a stand-in for the model's template.
            hint = suggest(str(name), sorted(template.variables)) if template.variables else "It takes no arguments."
            raise UserError(f"{unread} Remove it, or choose another model.template. {hint}")
        notes.append(unread)
    template.set_defaults(inherited, args)
    _render(tokenizer, _ASKED, generation=True)  # A template may refuse a value.
    if kept := sorted(inherited.keys() - args.keys()):
        fates = {name: "still holds" if name in template.defaults else "is not read by this template" for name in kept}
        notes += [f"The earlier run's model.template_args.{name} {fate}." for name, fate in fates.items()]


def _close_last_turn(tokenizer: Any, notes: list[str]) -> int:
    """The token that ends an answer. A template that leaves its last answer open is extended to close it."""
    _, found, closing = _render(tokenizer, _ANSWERED).rpartition(PROBE)
    if not found:
        raise UserError("The chat template leaves out the assistant's text. Mend it, or use model.template=chatml.")
    if markers := _markers_in(tokenizer, closing):
        inner = _after_reasoning(tokenizer)
        return next((marker for marker in markers if marker not in inner), markers[0])
    # Some formats end a turn with the next turn's marker, which is then what the model has to learn to write.
    onward = _render(tokenizer, [*_ANSWERED, *_ASKED]).rpartition(PROBE)[2].removeprefix(closing)
    stop, ending = tokenizer.eos_token_id, tokenizer.eos_token
    if markers := _markers_in(tokenizer, onward):
        gap, marker, _ = onward.partition(tokenizer.convert_ids_to_tokens(markers[0]))
        if not gap.strip():
            stop, ending = markers[0], gap + marker
    tokenizer.chat_template = tokenizer.get_chat_template().removesuffix("\n") + (
        "{% if messages[-1]['role'] == 'assistant' and not add_generation_prompt %}"
        f"{{{{ {formats.literal(ending)} }}}}{{% endif %}}"
    )
    notes.append(f"The template left the last answer open. It now ends with {ending.strip()}, so that replies stop.")
    return int(stop)


def _after_reasoning(tokenizer: Any) -> list[int]:
    """The markers between an answer's reasoning and its text. As stop tokens they would cut a reply short."""
    answer = {"role": "assistant", "content": PROBE, REASONING: "Zq5", "thinking": "Zq5"}
    reasoned = Template(tokenizer).tried([*_ASKED, answer])
    return _markers_in(tokenizer, reasoned.partition("Zq5")[2].partition(PROBE)[0])


def _other_stops(tokenizer: Any, stop_ids: list[int]) -> list[int]:
    """Some templates end an earlier answer, or a tool call, with another token than the last answer."""
    template = Template(tokenizer)
    earlier = template.tried([*_ANSWERED, {"role": "user", "content": "Zq6"}]).partition(PROBE)[2].partition("Zq6")[0]
    called = template.tried([*_ASKED, {"role": "assistant", "content": "", "tool_calls": [CALL]}]).partition(PROBE)[2]
    endings = [(_markers_in(tokenizer, text), place) for text, place in ((earlier, 0), (called, -1))]
    found = [markers[place] for markers, place in endings if markers and not {*markers} & {*stop_ids}]
    return [marker for marker in dict.fromkeys(found) if marker not in _after_reasoning(tokenizer)]


def _choose_pad(tokenizer: Any, written: set[int], pooled: bool, notes: list[str]) -> None:
    """A reward model scores the last token that differs from pad, so its pad is none that the template writes."""
    if tokenizer.pad_token_id is not None and not (pooled and tokenizer.pad_token_id in written):
        return
    spare = [
        token.content
        for index, token in sorted(tokenizer.added_tokens_decoder.items())
        if token.special and index not in written and index != tokenizer.bos_token_id
    ]
    named = [token for token in spare if "pad" in token.lower()]
    if not pooled:
        tokenizer.pad_token = named[0] if named else tokenizer.eos_token
        return
    if not spare:
        tokenizer.add_tokens(["<|pad|>"], special_tokens=True)
    tokenizer.pad_token = (named or spare or ["<|pad|>"])[0]
    notes.append(f"The pad token is {tokenizer.pad_token}, which no conversation ends with.")
