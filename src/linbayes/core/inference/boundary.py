"""This module finds the decision boundary, the surface on which two classes tie.

It is a hyperplane in a logistic model, and a quadric between Gaussian classes. The discriminant g
of a class is the log of its density times its prior and the cost of missing it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from linbayes.common import markup
from linbayes.common.arrays import EPS, Matrix, Vector, column_norms, finite_array
from linbayes.common.labels import find_label, label_of
from linbayes.common.notices import Notice, announce
from linbayes.core.decision.loss import Loss, as_loss, switching_costs
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.classes import link_of
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.linalg.factor import log_determinant, singular_decomposition, solve
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import check_square_fits
from linbayes.errors import InputError, listing, quoted

if TYPE_CHECKING:
    from linbayes.core.fits.densities import GaussianFit

Label: TypeAlias = Any
"""A class as the user knows it, which may be a value of any type."""

_NIL = 1e-10  # a coefficient that counts as 0. It is in whitened coordinates, so free of units.


@dataclass(frozen=True)
class Canonical:
    """The difference of two discriminants, in coordinates that make both covariances diagonal.

    g_a - g_b = Σ squares z² + Σ linear z + constant, where z is standard normal in class a.
    """

    squares: Vector
    linear: Vector
    constant: float
    to_z: Matrix  # z = (x - mean of a) @ to_z
    rounding: float  # the size below which a coefficient is only rounding

    def times(self, factor: float) -> Canonical:
        """Return this difference multiplied by a positive factor."""
        return Canonical(
            squares=factor * self.squares,
            linear=factor * self.linear,
            constant=factor * self.constant,
            to_z=self.to_z,
            rounding=factor * self.rounding,
        )

    def at(self, origin: Vector, x: ArrayLike) -> Vector:
        """Evaluate g_a - g_b at the rows of x, given the mean of class a."""
        z = (finite_array("x", x).reshape(-1, len(origin)) - origin) @ self.to_z
        return z**2 @ self.squares + z @ self.linear + self.constant


def canonical(fit: GaussianFit, a: int, b: int, log_odds: float) -> Canonical:
    """Return g_a - g_b for two Gaussian classes, whose priors and costs add `log_odds`.

    One SVD diagonalises both. Its singular values s are class a's sds in the units of class b's,
    and the coefficients of z² are (s² - 1) / 2.
    """
    if fit.student is not None:
        raise InputError('Boundaries and Bayes errors are for Gaussians: use predictive="plugin".')
    factor_a, factor_b = fit.factor(a), fit.factor(b)
    gap = solve(factor_b, fit.means[a] - fit.means[b], transposed=True)
    left, values, right = singular_decomposition(solve(factor_b, factor_a.T, transposed=True))
    squares = (values**2 - 1) / 2
    linear = values * (gap @ left)
    constant = (gap @ gap + log_determinant(factor_b) - log_determinant(factor_a)) / 2 + log_odds
    rounding = _NIL + 100 * EPS * float((np.abs(fit.means[a]) / column_norms(factor_a)).max())
    squares[np.abs(squares) < rounding] = 0.0
    linear[np.abs(linear) < rounding * (1 + np.abs(linear).max())] = 0.0
    return Canonical(squares, linear, float(constant), solve(factor_a, right), rounding)


@dataclass(frozen=True, eq=False)
class Boundary:
    """The quadric ``x @ quadratic @ x + linear @ x + constant = 0`` between two classes.

    The left side is positive where the first class wins. Calling a boundary on rows evaluates it.
    That of a `DensityClassifier` is the log odds, and has None for the quadric's coefficients.

    Attributes
    ----------
    kind : str
        In one dimension: "point", "two points", "several points". In two: "line", "ellipse",
        "hyperbola", "parabola", "parallel lines", "intersecting lines", "point". In more:
        "hyperplane", "ellipsoid", "hyperboloid", "paraboloid", "cone", "cylinder",
        "parallel hyperplanes".
        In any: "empty" (one class always wins) and "everywhere" (the classes always tie).
    equation : str
        The equation, in the column names.
    w, x0 : array or None
        For a hyperplane, ``w @ (x - x0) = 0``.
    roots : array or None
        In one dimension, the thresholds in rising order.
    """

    classes: tuple[Label, Label]
    kind: str
    equation: str
    quadratic: Matrix | None
    linear: Vector | None
    constant: float | None
    w: Vector | None
    x0: Vector | None
    roots: Vector | None
    _left_side: Callable[[ArrayLike], Vector]

    def __call__(self, x: ArrayLike) -> Vector:
        return self._left_side(x)

    def __repr__(self) -> str:
        return f"Boundary({self.kind}: {self.equation})"

    def _repr_html_(self) -> str:
        first, second = map(quoted, self.classes)
        return markup.for_notebook(
            markup.element("h3", f"The boundary between {first} and {second}: {self.kind}"),
            markup.element("code", self.equation),
            markup.element("p", f"The left side is positive where {first} wins."),
        )


def pair_and_stakes(
    classes: Sequence[Label], pair: tuple[Label, Label], loss: Loss | None
) -> tuple[int, int, Vector]:
    """Find the places of a pair of classes, and what it costs to miss each class.

    Of two classes the pair may be left out, and the event then comes first.
    """
    labels = [label_of(label) for label in classes]
    pair = (labels[1], labels[0]) if pair == (None, None) and len(labels) == 2 else pair
    a, b = (find_label(label, labels) for label in pair)
    if a is None or b is None or a == b:
        raise InputError(
            f"A boundary lies between two of the classes {listing(map(quoted, labels))}."
        )
    stakes = np.ones(len(labels)) if loss is None else switching_costs(as_loss(loss), classes)
    return a, b, stakes


def boundary_of(
    fit: Fit, layout: Layout, classes: Sequence[Label], pair: tuple[Label, Label], loss: Loss | None
) -> Boundary:
    """Return the boundary on which a pair of classes have the same expected loss."""
    a, b, stakes = pair_and_stakes(classes, pair, loss)
    if fit.densities is not None:
        return _quadric(fit.densities, classes, layout.names, a, b, stakes)
    if layout.offset or layout.has_scales:
        raise InputError("With an offset, groups or smooths, a boundary has no equation. Plot it.")
    (predictor,) = linear(fit).predictors()
    link = link_of(linear(fit))
    is_symmetric = stakes[a] == stakes[b] and link.mirrored is link
    if not is_symmetric and linear(fit).classes.predictive != "plugin":
        text = (
            "This boundary is at the posterior mean. Decisions average over the posterior, so "
            "their own boundary bends away from it where the model is unsure."
        )
        announce([Notice("data", text)])
    coding = cast(Softmax, predictor.family).coding
    raw = layout.raw((coding[a] - coding[b]) @ predictor.centred, predictor.centre)
    sign = 1 if a > b else -1  # the link is of the later class's probability
    raw[0] -= sign * link.from_log_odds(sign * math.log(stakes[b] / stakes[a]))
    return _hyperplane((classes[a], classes[b]), layout.names, raw[1:], float(raw[0]))


def _hyperplane(
    pair: tuple[Label, Label], names: Sequence[str], w: Vector, constant: float
) -> Boundary:
    """Return the boundary w @ x + constant = 0."""
    check_square_fits(size := len(w), "A boundary")
    form = Canonical(np.zeros(size), w, constant, np.eye(size), _NIL)
    quadratic = np.zeros((size, size))
    x0 = -constant * w / (w @ w) if w.any() else None
    roots = None
    if size == 1:
        roots = np.zeros(0) if x0 is None else x0
    return Boundary(
        classes=pair,
        kind="point" if size == 1 and w.any() else _kind(form),
        equation=_equation(names, quadratic, w, constant),
        quadratic=quadratic,
        linear=w,
        constant=constant,
        w=w if w.any() else None,
        x0=x0,
        roots=roots,
        _left_side=partial(form.at, 0 * w),
    )


def _quadric(
    fit: GaussianFit, classes: Sequence[Label], names: Sequence[str], a: int, b: int, stakes: Vector
) -> Boundary:
    """Return the boundary between the Gaussian classes a and b, in the user's columns."""
    stakes = fit.class_priors * stakes
    if not (stakes[a] and stakes[b]):
        raise InputError("A class with a prior of 0 never wins, so it has no boundary.")
    log_odds = math.log(stakes[a] / stakes[b]) + fit.offsets[a] - fit.offsets[b]
    form = canonical(fit, a, b, log_odds / fit.power).times(fit.power)
    origin = fit.means[a]
    quadratic = (form.to_z * form.squares) @ form.to_z.T
    scale = column_norms(form.to_z.T)
    rounding = 10 * EPS * np.outer(scale, scale) * np.abs(form.squares).max()
    quadratic[np.abs(quadratic) < rounding] = 0
    slope = form.to_z @ form.linear
    linear = slope - 2 * quadratic @ origin
    linear[np.abs(linear) < 10 * EPS * (np.abs(slope) + scale * np.abs(form.linear).max())] = 0
    constant = float(form.constant - slope @ origin + origin @ quadratic @ origin)
    w = x0 = roots = None
    if form.linear.any() and not form.squares.any():
        gap = origin - fit.means[b]
        w, x0 = linear, origin - form.constant * gap / (gap @ slope)
    if len(origin) == 1:
        z = quadratic_roots(form.squares[0], form.linear[0], form.constant)
        roots = np.unique(origin[0] + z / form.to_z[0, 0])
    if roots is None or not len(roots):
        kind = _kind(form)
    else:
        kind = "point" if len(roots) == 1 else "two points"
    equation = _equation(names, quadratic, linear, constant)
    pair = classes[a], classes[b]
    left_side = partial(form.at, origin)
    return Boundary(pair, kind, equation, quadratic, linear, constant, w, x0, roots, left_side)


def quadratic_roots(a: float, b: float, c: float) -> Vector:
    """Return the real roots of a x² + b x + c, in rising order and without cancellation."""
    if a == 0:
        return np.array([-c / b] if b else [])
    discriminant = b * b - 4 * a * c
    if discriminant < 0:
        return np.zeros(0)
    half = -(b + math.copysign(math.sqrt(discriminant), b)) / 2
    return np.sort([half / a, c / half] if half else [0.0, 0.0])


def _kind(form: Canonical) -> str:
    """Name the quadric on which a canonical form is 0, by the signs of its coefficients."""
    curved = form.squares != 0
    in_plane = len(form.squares) == 2
    flat = "line" if in_plane else "hyperplane"
    if not curved.any():
        is_zero = abs(form.constant) < form.rounding
        return flat if form.linear.any() else "everywhere" if is_zero else "empty"
    if form.linear[~curved].any():
        return "parabola" if in_plane else "paraboloid"
    # Completing the squares leaves Σ squares z² = level.
    completions = form.linear[curved] ** 2 / (4 * form.squares[curved])
    level = completions.sum() - form.constant
    is_zero = abs(level) < form.rounding * (1 + np.abs(completions).sum())
    signs = np.sign(form.squares[curved])
    if signs.min() < signs.max():
        if in_plane:
            return "intersecting lines" if is_zero else "hyperbola"
        return "cylinder" if not curved.all() else "cone" if is_zero else "hyperboloid"
    if is_zero:
        return "point" if curved.all() else flat if curved.sum() == 1 else "cylinder"
    if level * signs[0] < 0:
        return "empty"
    if curved.all():
        return "ellipse" if in_plane else "ellipsoid"
    return f"parallel {flat}s" if curved.sum() == 1 else "cylinder"


def _equation(names: Sequence[str], quadratic: Matrix, linear: Vector, constant: float) -> str:
    """Write xᵀ quadratic x + linear @ x + constant = 0 in the columns' names, without zeros."""
    terms = [(quadratic[i, i], f"*{name}^2") for i, name in enumerate(names)]
    pairs = zip(*np.nonzero(np.triu(quadratic, 1)), strict=True)
    terms += [(2 * quadratic[i, j], f"*{names[i]}*{names[j]}") for i, j in pairs]
    terms += [(value, f"*{name}") for value, name in zip(linear, names, strict=True)]
    text = "".join(
        f" {'-' if value < 0 else '+'} {abs(value):.6g}{name}"
        for value, name in [*terms, (constant, "")]
        if value
    )
    sign = "-" if text.startswith(" -") else ""
    return f"{sign}{text[3:] or '0'} = 0"
