from collections import Counter
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from lightning_cosmos.data.stream import Stream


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
