"""The reward model that a separate value model starts from, held to the policy whose tokens it will read."""

from alignment.data.tokenizer import Chat, read_tokenizer
from alignment.errors import UserError
from alignment.judging.specs import find_network
from alignment.recipe.origin import Origin
from alignment.recipe.schema import Recipe
from alignment.recipe.value import value_source

_CURE = "Use ppo.value=head, or a run of `alignment reward` that began from this policy."


def value_origin(recipe: Recipe, chat: Chat) -> Origin:
    reward = value_source(recipe)
    assert reward is not None, "a recipe without one is refused before it gets here"
    network = find_network(reward.spec, reward.label, "online.reward", dict(recipe.commits))
    start = f"ppo.value=reward cannot start from {reward.spec}"
    if network.output is not None:
        raise UserError(f"{start}, which gives the probabilities of labels and not one score. {_CURE}")
    theirs = read_tokenizer(*network.origin.tokenizer_source()).get_vocab()
    ours = chat.tokenizer.get_vocab()
    # Either may have added tokens of its own after those that they share.
    if differing := sum(
        theirs.get(token) != index for token, index in ours.items() if index < chat.tokenizer.vocab_size
    ):
        raise UserError(
            f"{start}: it would read the policy's token ids, and {differing:,} of them mean something else in its "
            f"tokenizer. {_CURE}"
        )
    return network.origin
