"""Standard errors and intervals against SciPy's."""

import math

import numpy as np
import pytest
from scipy import stats

from lightning_cosmos.evaluation.statistics import mean_of, student_t


@pytest.mark.parametrize("degrees", [1, 2, 3, 15, 63, 100_000])
def test_the_critical_value(degrees):
    assert student_t(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-5)


def test_a_difference_of_means_has_the_interval_of_a_paired_t_test():
    generator = np.random.default_rng(0)
    before = 10 * generator.normal(size=9)
    after = before + generator.normal(0.5, 0.3, 9)
    first, second = (mean_of(zip("abcdefghi", scores, strict=True)) for scores in (before, after))
    assert (first.value, first.stderr) == pytest.approx((before.mean(), stats.sem(before)))
    assert second.minus(first).interval == pytest.approx(stats.ttest_rel(after, before).confidence_interval(), rel=1e-5)


def test_more_samples_of_the_same_files_claim_no_more_certainty():
    scores = list(zip("abcd", [1.0, 4.0, 2.0, 8.0], strict=True))
    assert mean_of(scores * 50).stderr == pytest.approx(stats.sem([1, 4, 2, 8]))


def test_one_file_has_no_standard_error():
    estimate = mean_of([("a", 1.0), ("a", 3.0)])
    assert estimate.value == 2 and math.isnan(estimate.stderr)
