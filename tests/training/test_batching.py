import math

from hypothesis import given
from hypothesis import strategies as st

from alignment.recipe.schema import Train
from alignment.training.batching import Schedule, deal


@given(rows=st.integers(2, 60), batch=st.integers(1, 20), seed=st.integers(0, 99), reshuffle=st.booleans())
def test_each_epoch_has_each_row_once_and_no_row_is_its_own_partner(rows, batch, seed, reshuffle):
    schedule = Schedule(rows, Train(global_batch=batch, epochs=2, seed=seed), reshuffle)
    steps = [schedule.rows_of(step) for step in range(schedule.steps)]
    half = math.ceil(rows / batch)
    assert sorted(sum(steps[:half], [])) == sorted(sum(steps[half:], [])) == list(range(rows))
    for step, own in enumerate(steps):
        partners = schedule.partners_of(step)
        assert all(row != partner for row, partner in zip(own, partners, strict=True))
        if len(own) > 1:
            assert sorted(partners) == sorted(own)
        elif step % half:
            assert partners == steps[step - 1][-1:]


def test_the_order_of_rows_never_changes_between_releases():
    schedule = Schedule(10, Train(global_batch=4, epochs=2))
    assert [schedule.rows_of(step) for step in (0, 2, 3)] == [[5, 0, 6, 4], [8, 9], [3, 1, 2, 9]]


@given(
    lengths=st.lists(st.integers(1, 500), min_size=1, max_size=128),
    spare=st.integers(0, 20),
    micro_batch=st.integers(1, 9),
    ranks=st.integers(1, 7),
)
def test_every_row_is_dealt_once_and_every_rank_makes_the_same_passes(lengths, spare, micro_batch, ranks):
    passes = math.ceil((len(lengths) + spare) / (micro_batch * ranks))
    hands = deal(lengths, micro_batch, ranks, passes)
    assert [len(hand) for hand in hands] == [passes] * ranks
    assert max(len(rows) for hand in hands for rows in hand) <= micro_batch
    assert sorted(row for hand in hands for rows in hand for row in rows) == list(range(len(lengths)))
