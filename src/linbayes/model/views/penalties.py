"""How a penalty moves the slopes: their path, and its contour against the squared error's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.methods.method import Penalised, penalised
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.errors import InputError
from linbayes.model.fitted import Fitted
from linbayes.model.views import plane
from linbayes.model.views.classifier import Estimator
from linbayes.model.views.coefficients import method_fit_and_layout

_MOST_PATHS = 200
_ANGLES = np.linspace(0, 2 * np.pi, 721)  # with the four corners of the L1 contour among them
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])


@dataclass(frozen=True)
class RegularisationPath:
    """The standardised slopes at each penalty, those that grow largest coming first."""

    penalty_name: str
    penalties: Vector
    names: list[str]
    slopes: Matrix  # (penalties, names)
    fitted_penalty: float


def regularisation_path(model: Fitted | Estimator) -> RegularisationPath:
    """Return the largest standardised slopes at each penalty, and the penalty that was chosen."""
    method, fit, layout = method_fit_and_layout(model)
    path, sds = penalised(method).path(fit, layout)
    slopes = np.asarray(path.slopes) * sds
    order = np.argsort(-np.abs(slopes).max(axis=0))[:_MOST_PATHS]
    penalty_name = penalised(method).alpha_name
    return RegularisationPath(
        penalty_name,
        np.asarray(path.alphas),
        [layout.names[column] for column in order],
        slopes[:, order],
        fit.statistics(layout)[0][penalty_name],
    )


@dataclass(frozen=True, kw_only=True)
class PenaltyContours:
    """Contours in the plane of two slopes, each of shape (points, 2)."""

    names: tuple[str, ...]
    least_squares: Vector
    slopes: Vector
    error_contour: Matrix  # through the slopes
    other_error_contours: list[Matrix]
    penalty_contour: Matrix  # through the slopes
    l1_ratio: float
    equal_units: bool


def penalty_contours(model: Fitted | Estimator) -> PenaltyContours:
    """Return the contours of a ridge, lasso or elastic-net fit with two slopes."""
    method, fitted, layout = method_fit_and_layout(model)
    if not isinstance(method, Penalised) or (fit := fitted.regression) is None:
        raise InputError("This plot needs a ridge or lasso fit.")
    if layout.n_slopes != 2 or len(fit.responses) != 1:
        raise InputError(
            f"This plot needs one response and two slopes, and the fit has {len(fit.responses)} "
            f"and {layout.n_slopes}. For more slopes, use plot.path."
        )
    problem = LeastSquaresProblem(fit.require_moments("has no contours"), layout)
    column_norms = np.linalg.norm(problem.root, axis=0)
    if not column_norms.all() or np.linalg.matrix_rank(problem.root / column_norms, 1e-8) < 2:
        raise InputError(
            "A column is constant, or a multiple of the other, so the error's contours don't close."
        )
    rotation, root = np.linalg.qr(problem.root)
    least_squares = np.linalg.solve(root, rotation.T @ problem.targets[:, 0])
    slopes, stats = fit.responses[0].centred[1:], fit.responses[0].stats

    # RSS is its least value plus |root @ (slopes - least_squares)|², so its contours are ellipses.
    ellipse = np.linalg.solve(root, _CIRCLE.T).T
    to_fit = float(np.linalg.norm(root @ (slopes - least_squares)))
    to_origin = float(np.linalg.norm(root @ least_squares))
    radius = to_fit if to_fit > 1e-6 * to_origin else to_origin / 2

    units = np.ones(2)
    if "standardized_alpha" in stats:  # the penalty is then on slopes in sds of x and of y
        response_sd = np.linalg.norm(problem.targets) / np.sqrt(problem.moments.weight)
        units = problem.moments.sd[:2] / (response_sd or 1.0)
    l1_ratio = stats.get("l1_ratio", 0.0)
    return PenaltyContours(
        names=tuple(layout.names),
        least_squares=least_squares,
        slopes=slopes,
        error_contour=least_squares + to_fit * ellipse,
        other_error_contours=[
            least_squares + share * radius * ellipse for share in (1 / 3, 2 / 3, 4 / 3)
        ],
        penalty_contour=_penalty_contour(slopes * units, l1_ratio) / units,
        l1_ratio=l1_ratio,
        equal_units=plane.share_units(column_norms),
    )


def _penalty_contour(slopes: Vector, l1_ratio: float) -> Matrix:
    """Trace where l1_ratio |b|₁ + (1 - l1_ratio) |b|² / 2 has the value that it has at `slopes`."""
    level = l1_ratio * np.abs(slopes).sum() + (1 - l1_ratio) * (slopes @ slopes) / 2
    if level == 0:
        return 0 * _CIRCLE
    # Along each direction that is a quadratic in the radius.
    linear = l1_ratio * np.abs(_CIRCLE).sum(axis=1)
    radii = 2 * level / (linear + np.sqrt(linear**2 + 2 * (1 - l1_ratio) * level))
    return np.asarray(radii[:, None] * _CIRCLE)
