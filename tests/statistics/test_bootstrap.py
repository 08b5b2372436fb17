"""The cluster bootstrap and its confidence intervals."""

import numpy as np
import pytest

from ffkit.statistics.bootstrap import Bootstrap


def test_samples_keep_groups_whole_and_strata_constant():
    labels, groups = np.array([0] * 3 + [1] * 4 + [0, 1] * 5), [*"abcdefg", *"hhiijjkkll"]
    bootstrap = Bootstrap(labels, groups)
    weights = bootstrap.draws[:, bootstrap.block_indices]
    assert np.array_equal(weights[:, 7::2], weights[:, 8::2])
    assert {tuple(map(sum, np.split(row, [3, 7]))) for row in weights} == {(3, 4, 10)}
    assert weights.std(axis=0).min() > 0.5
    assert np.array_equal(bootstrap.draws, Bootstrap(labels, groups).draws)


@pytest.mark.parametrize(("real_count", "expected"), [(4, False), (5, True)])
def test_intervals_require_five_groups_per_class(real_count, expected):
    labels = np.repeat([0, 1], [real_count, 50])
    assert Bootstrap(labels, range(len(labels))).has_intervals is expected


def test_difference_at_the_tabulated_critical_t_has_p_of_five_percent():
    bootstrap = Bootstrap(np.zeros(10, int), range(10))
    samples = np.array([-0.01, 0.01]) * np.sqrt(9 / 10)  # a standard error of 0.01
    interval, p_value = bootstrap.compute_t_test(0.02262, samples)
    assert (*interval, p_value) == pytest.approx((0, 0.04524, 0.05), abs=1e-4)


def test_constant_difference_uses_the_sign_test():
    bootstrap = Bootstrap(np.zeros(6, int), range(6))
    assert bootstrap.compute_t_test(0.1, np.full(9, 0.1))[1] == 2 / 2**6
    assert bootstrap.compute_t_test(0, np.zeros(9))[1] == 1
