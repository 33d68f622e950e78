"""A reward model's side of a chat. It is asked a question, and then scores each reply that is typed."""

from typing import TYPE_CHECKING

from alignment.data.records import Turn
from alignment.errors import UserError

if TYPE_CHECKING:
    from alignment.results.policy import Policy


class Grading:
    def __init__(self, policy: "Policy", system: str | None) -> None:
        self.policy = policy
        self.opening: list[Turn] = [] if system is None else [{"role": "system", "content": system}]
        self.history: list[Turn] = []  # The question, once there is one.

    def ask(self, question: str) -> None:
        self.history = [{"role": "user", "content": question}]

    def score(self, reply: str) -> float:
        from alignment.judging.scorers import conversation_ids
        from alignment.models.scoring import Answer

        policy, turns = self.policy, [*self.opening, *self.history]
        [ids] = conversation_ids(policy.chat, policy.positions + 1, "The reward model", [(turns, None, reply)])
        if len(ids) > policy.positions:
            raise UserError(f"That is more than the model's context of {policy.positions:,} tokens. Shorten it.")
        return policy.score([Answer.after(ids, [])])[0]
