from collections import Counter
from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.data.stream import Cursor, Part, Stream


def global_batches(stream, steps):
    ranks, micro = range(stream.ranks), range(stream.accumulation)
    for step in range(steps):
        requests = [stream.request(step * stream.accumulation + m, rank) for m in micro for rank in ranks]
        yield [(request.bucket, draw) for request in requests for draw in request.draws]


LAYOUTS = st.sampled_from([(12, 1, 1), (3, 2, 2), (1, 3, 4), (2, 1, 6)])


@given(
    LAYOUTS, LAYOUTS, st.integers(1, 40), st.integers(1, 40), st.fractions(0, 1, max_denominator=9), st.integers(0, 9)
)
def test_no_layout_or_restart_changes_the_stream(first, second, images, videos, fraction, stop):
    common = (3, {"image": images, "video": videos}, {"image": fraction, "video": 1 - fraction})
    expected = list(global_batches(Stream(*common, 12), 10))
    before = Stream(*common, *first)
    after = Stream(*common, *second, before.cursor(stop))
    assert [*global_batches(before, stop), *global_batches(after, 10 - stop)] == expected
    assert all(len({kind for kind, _ in batch}) == 1 for batch in expected)
    assert sum(batch[0][0] == "image" for batch in expected) == int(10 * fraction)


def test_each_epoch_is_a_new_order_even_when_the_batch_changes():
    common = (0, {"image": 0, "video": 10}, {"image": Fraction(0), "video": Fraction(1)})
    before = Stream(*common, 3)
    batches = [*global_batches(before, 2), *global_batches(Stream(*common, 4, 1, 2, before.cursor(2)), 3)]
    draws = [draw for batch in batches for _, draw in batch]
    epochs = [tuple(draw.number for draw in draws[start : start + 10]) for start in (0, 10, 20)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs) and len(set(epochs)) == 3
    assert len({draw.seed for draw in draws}) == 30


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any))
def test_any_number_of_buckets_get_their_shares_evenly(weights):
    shares = {str(number): Fraction(weight, sum(weights)) for number, weight in enumerate(weights)}
    read = Counter()
    for step, ((bucket, _),) in enumerate(global_batches(Stream(0, dict.fromkeys(shares, 3), shares, 1), 60), 1):
        read[bucket] += 1
        assert all(abs(read[name] - step * share) < len(shares) for name, share in shares.items())
        assert step % sum(weights) or all(read[name] == step * share for name, share in shares.items())


@given(st.integers(0, 99), st.integers(1, 9), st.integers(1, 9), st.fractions(0, 1, max_denominator=9))
def test_images_and_clips_follow_the_formula_in_the_manual(seed, images, videos, fraction):
    sizes, positions = {"image": images, "video": videos}, Counter()
    stream = Stream(seed, sizes, {"image": fraction, "video": 1 - fraction}, 3)
    for step, batch in enumerate(global_batches(stream, 12)):
        kind = "image" if int((step + 1) * fraction) > int(step * fraction) else "video"
        for bucket, draw in batch:
            epoch, place = divmod(position := positions[kind], sizes[kind])
            order = np.random.RandomState(derive_seed(seed, kind, "epoch", epoch) % 2**32).permutation(sizes[kind])
            assert (bucket, *draw) == (kind, order[place], derive_seed(seed, kind, position))
            positions[kind] += 1


@given(LAYOUTS, LAYOUTS, st.lists(st.integers(1, 4), min_size=3, max_size=3), st.integers(0, 9))
def test_batch_sizes_and_weighted_parts_are_the_same_in_any_layout(first, second, multiples, stop):
    def stream(layout, start):
        shares = {"a": Fraction(1, 2), "b": Fraction(1, 3), "c": Fraction(1, 6)}
        batch_sizes = {name: layout[0] * multiple for name, multiple in zip(shares, multiples, strict=True)}
        parts = {"a": [Part(2, Fraction(5, 7)), Part(3, Fraction(2, 7))]}
        return Stream(1, dict.fromkeys(shares, 5), shares, *layout, start, batch_sizes=batch_sizes, parts=parts)

    expected, before = list(global_batches(stream((12, 1, 1), Cursor()), 12)), stream(first, Cursor())
    assert [*global_batches(before, stop), *global_batches(stream(second, before.cursor(stop)), 12 - stop)] == expected
    assert {(batch[0][0], len(batch) // 12) for batch in expected} == set(zip("abc", multiples, strict=True))
    seeds = [draw.seed for batch in expected for _, draw in batch]
    assert len(set(seeds)) == len(seeds)


def test_a_pass_ends_when_the_lightest_part_has_been_read():
    parts = {"a": [Part(2, Fraction(3, 4)), Part(2, Fraction(1, 4))]}
    stream = Stream(0, {"a": 4}, {"a": Fraction(1)}, 1, parts=parts)
    numbers = [draw.number for ((_, draw),) in global_batches(stream, stream.steps_for(3))]
    assert min(Counter(numbers).values()) == 3 and len(set(numbers)) == 4
    assert min(Counter(numbers[:-1]).values()) == 2
