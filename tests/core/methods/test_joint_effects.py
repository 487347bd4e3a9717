"""The joint draw of missing values and effects, against dense Gaussian conditioning."""

import numpy as np
import pytest
from scipy.linalg import block_diag

from linbayes.core.methods.joint_effects import (
    CovariateRegression,
    ResponseRegression,
    draw_with_effects,
)
from linbayes.core.methods.level_index import LevelIndex
from tests.support import close


class Normals:
    """Stands for a generator, and hands out the given values in turn."""

    def __init__(self, values):
        self.left = values

    def standard_normal(self, size):
        taken, self.left = self.left[:size], self.left[size:]
        return taken


@pytest.mark.parametrize("has_effects", [True, False])
@pytest.mark.parametrize("gaps", [[np.inf, 1, 2, np.inf, 1], [np.inf] * 5])
def test_the_draw_has_the_dense_conditional_mean_and_covariance(has_effects, gaps):
    rng, sd = np.random.default_rng(0), 0.4
    units = LevelIndex.of_groups(np.resize(np.arange(8), 13))
    levels = LevelIndex(np.resize(np.arange(5), 8), np.array(gaps), True)
    prior_a, prior_b = levels.precision(-0.5, 1.0), levels.precision(0.2, -0.4)
    missing = np.arange(8) % 3 != 1
    deviations, (residuals, slopes) = rng.normal(size=8), rng.normal(size=(2, 13))
    precisions = rng.uniform(1, 9, 13)
    predictor = CovariateRegression(deviations, missing, sd, prior_a if has_effects else None)
    response = ResponseRegression(residuals, slopes, precisions, prior_b)

    # The unknowns (d, a, b) are linear in the independent (ε, a, b).
    by_level, by_unit = np.eye(5)[levels.codes], np.eye(8)[units.codes]
    covariance_a = prior_a.solve(np.eye(5)) if has_effects else np.zeros((5, 5))
    mixing = np.eye(18)
    mixing[:8, 8:13] = by_level
    prior = (
        mixing @ block_diag(sd**2 * np.eye(8), covariance_a, prior_b.solve(np.eye(5))) @ mixing.T
    )
    of_rows = np.hstack([slopes[:, None] * by_unit, np.zeros((13, 5)), by_unit @ by_level])
    observing = np.vstack([np.eye(18)[:8][~missing], of_rows])
    observed = np.append(deviations[~missing], residuals + slopes * deviations[units.codes])
    noise = np.diag(np.append(np.zeros(3), 1 / precisions))
    gain = np.linalg.solve(observing @ prior @ observing.T + noise, observing @ prior).T

    def drawn(normals):
        return np.concatenate(
            draw_with_effects(predictor, response, units, levels, Normals(normals))
        )

    mean = drawn(np.zeros(18))
    root = np.array([drawn(normals) - mean for normals in np.eye(18)])
    close(mean, gain @ observed, 0, 1e-9)
    close(root.T @ root, prior - gain @ observing @ prior, 0, 1e-9)
