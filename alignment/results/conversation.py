"""One model's side of a chat: its history, kept within its context, and its replies as they are written."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from alignment.data.image_marks import marks_in, without_codes
from alignment.data.records import Dropped, Ledger, Malformed, Record, Turn
from alignment.data.rendering import Renderer
from alignment.data.vision_ids import coded_ids
from alignment.errors import RunFailed, UserError

if TYPE_CHECKING:
    from alignment.results.generation import Generation
    from alignment.results.policy import Policy

Show = Callable[[str], None]
_OF_SAMPLING = ("top_k", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


@dataclass(frozen=True)
class Sampling:
    """None leaves a setting to the model."""

    temperature: float | None = None  # 0 takes the most likely token.
    top_p: float | None = None
    max_new_tokens: int = 512
    others: dict[str, Any] = field(default_factory=dict)  # By transformers' names.

    def over(self, own: "Generation") -> "Sampling":
        """With the model's settings wherever none was asked for. To ask for top_p is to ask for sampling."""
        asks_to_sample = self.top_p is not None and self.top_p < 1
        others = own.settings | self.others
        own_top_p = others.pop("top_p", None)
        return replace(
            self,
            temperature=(own.temperature or float(asks_to_sample)) if self.temperature is None else self.temperature,
            top_p=self.top_p or own_top_p,
            others=others,
        )

    def settings(self) -> dict[str, Any]:
        """For `generate`, which would cut the distribution to 50 tokens if it were not told otherwise."""
        if not self.temperature:
            return {name: value for name, value in self.others.items() if name not in _OF_SAMPLING}
        return {
            "do_sample": True,
            "temperature": self.temperature,
            "top_p": self.top_p or 1.0,
            "top_k": 0,
        } | self.others

    def __str__(self) -> str:
        left_out = {"do_sample": True, "top_p": 1, "top_k": 0}
        named = (f"{name} {value}" for name, value in self.settings().items() if left_out.get(name) != value)
        return ", ".join(["sampled" if self.temperature else "greedy", *named])


class Conversation:
    def __init__(self, policy: "Policy", system: str | None, sampling: Sampling, notify: Show) -> None:
        self.policy, self.sampling, self.notify = policy, sampling, notify
        self.opening: list[Turn] = [] if system is None else [{"role": "system", "content": system}]
        self.history: list[Turn] = []
        self._renderer = Renderer(policy.chat, keep_markers=True, ledger=Ledger(skip_malformed=False))

    def prompt_for(self, text: str) -> list[int]:
        """The ids that ask `text`. The oldest exchanges are forgotten until a reply has room."""
        limit = self.policy.positions
        room = limit - min(self.sampling.max_new_tokens, limit // 2)
        alone = self._encode([], text)
        if not alone:
            raise UserError("There is no text to continue. Type some.")
        if len(alone) >= limit:
            cure = "Shorten it, or /reset and attach fewer or smaller images" if marks_in(text) else "Shorten it"
            raise UserError(
                f"That message is {len(alone):,} tokens with its template and system prompt, and the model's context "
                f"is {limit:,}. {cure}."
            )
        kept = self.history
        while len(ids := self._encode(kept, text)) > room and kept:
            kept = kept[2:]
        if forgotten := (len(self.history) - len(kept)) // 2:
            which = "exchange is" if forgotten == 1 else f"{forgotten} exchanges are"
            self.notify(f"The oldest {which} left out, to fit the context of {limit:,} tokens.")
        self.history = kept
        return ids

    def _encode(self, history: list[Turn], text: str) -> list[int]:
        """As training rendered a prompt."""
        try:
            turns, _, _ = self._renderer.adapt(Record([*self.opening, *history, {"role": "user", "content": text}], []))
            return coded_ids(self.policy.chat, self._renderer.render(turns, None, generation=True))
        except (Malformed, Dropped) as error:
            raise UserError(f"Cannot ask that: {error}. /reset starts the conversation again.") from None

    def answer(self, text: str, prompt: list[int], seed: int, show: Show) -> bool:
        """Returns whether the model ended the reply itself. What it wrote before Ctrl-C stays in the history."""
        stream = _Stream(self.policy.chat, without_codes(prompt), show)
        try:
            self._generate(prompt, seed, stream)
        finally:
            if not self.policy.chat.raw:
                self.history += [
                    {"role": "user", "content": text},
                    {"role": "assistant", "content": stream.said()},
                ]
        return stream.stopped

    def _generate(self, prompt: list[int], seed: int, stream: "_Stream") -> None:
        import torch
        from transformers import GenerationConfig

        from alignment.models.attention_kernels import without_cudnn
        from alignment.models.sampling import prompt_inputs

        policy, sampling = self.policy, self.sampling
        # `generate` would fill in the rest from the model's settings, which under an adapter are those of its base.
        policy.model.generation_config = GenerationConfig()
        settings = GenerationConfig(
            max_new_tokens=min(sampling.max_new_tokens, policy.positions - len(prompt)),
            use_cache=True,
            eos_token_id=policy.chat.stop_ids,
            pad_token_id=policy.chat.tokenizer.pad_token_id,
            **sampling.settings(),
        )
        ids = torch.tensor([prompt], device=policy.model.device)
        torch.manual_seed(seed)
        try:
            with policy.autocast(), without_cudnn():
                inputs = prompt_inputs(policy.model, ids, torch.ones_like(ids))
                policy.model.generate(**inputs, generation_config=settings, streamer=stream)
        except torch.OutOfMemoryError:
            raise RunFailed("Out of memory in a reply. Lower --max-new-tokens, or leave out --beside.") from None


class _Stream:
    """A streamer for `generate` that passes on whole characters, and no stop token."""

    def __init__(self, chat: Any, prompt: list[int], show: Show) -> None:
        self.text, self.stopped = "", False
        self._chat, self._show = chat, show
        # Some tokenizers drop the space before the first token that they decode, so a little context leads.
        self._ids = prompt[-8:]
        self._lead, self._lead_tokens = len(self._decoded()), len(self._ids)
        self._prompt_seen = False

    def put(self, tokens: Any) -> None:
        if not self._prompt_seen:
            self._prompt_seen = True
            return
        token = int(tokens.item())
        self.stopped = token in self._chat.stop_ids
        if not self.stopped:
            self._ids.append(token)
            # A character of several bytes may be spread over tokens.
            self._pass_on(self._decoded().rstrip("\ufffd"))

    def end(self) -> None:
        self._pass_on(self._decoded())

    def said(self) -> str:
        """The reply for the history, in which the template has to tell its reasoning from its answer."""
        return str(self._chat.parted_reply(self._ids[self._lead_tokens :]) or self.text).strip()

    def _decoded(self) -> str:
        return self._chat.tokenizer.decode(self._ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _pass_on(self, decoded: str) -> None:
        reply = decoded[self._lead :] if self._chat.raw else decoded[self._lead :].lstrip()
        if new := reply[len(self.text) :]:
            self.text += new
            self._show(new)
