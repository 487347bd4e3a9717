import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from linbayes.core.integration.mixture import Mixture, Satterthwaite


def test_rows_taken_from_satterthwaite_keep_their_own_t():
    squares, dof = np.array([4.0, 1.0, 9.0]), np.array([5.0, 1.5, 30.0])
    errors = Satterthwaite.of(squares, (squares * np.sqrt(2 / dof))[:, None], np.zeros(1))
    rows, offsets = np.array([2, 0, 1]), np.array([0.3, -5.0, 2.0])
    taken, expected = errors.take(rows), stats.t(dof[rows], scale=np.sqrt(squares[rows]))
    assert_allclose(taken.log_density(offsets), expected.logpdf(offsets))
    assert_allclose(taken.std(), [*expected.std()[:2], np.nan])


def test_a_row_may_be_gaussian_among_rows_of_t():
    errors = Mixture.single(np.array([4.0, 4.0]), np.array([np.inf, 6.0]))
    expected = stats.norm(scale=2), stats.t(6, scale=2)
    assert_allclose(errors.log_density(np.ones(2)), [law.logpdf(1.0) for law in expected])
    assert_allclose(errors.std(), [law.std() for law in expected])
