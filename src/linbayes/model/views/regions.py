"""The regions of a plane in which a classifier takes each action."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Indices, Matrix
from linbayes.common.labels import label_of
from linbayes.core.decision.loss import cost_table
from linbayes.model.views import plane
from linbayes.model.views.classifier import ClassifierSlice

_STEPS = 250
_ELLIPSE_RADIUS = float(np.sqrt(-2 * np.log(0.05)))  # holds 95% of a Gaussian in the plane
GREATEST_LEAD = 1e6


@dataclass(frozen=True)
class Region:
    """Where one action is taken: the points of the grid at which its `lead` is positive.

    The lead is the best other action's log regret less its own. That is smooth, so its zero
    contour is the boundary itself.
    """

    action: str | None  # None if there is no loss, so that the action is to name a class
    colour_index: int  # that of the class which it suits, or one past the classes'
    lead: Matrix


@dataclass(frozen=True, kw_only=True)
class DecisionRegions:
    """The regions on a grid whose coordinates are `across` and `up`, and the rows among them."""

    names: list[str]
    across: Matrix
    up: Matrix
    equal_units: bool
    regions: list[Region]
    classes: list[str]
    points: Matrix
    point_classes: Indices  # -1 where the class is unknown
    ellipses: list[Matrix]  # one of shape (points, 2) for each class, if they are Gaussian
    note: str


def decision_regions(classifier: ClassifierSlice, equal_units: bool | None) -> DecisionRegions:
    """Return the regions, in a view that holds the rows and any closed boundary near them."""
    limits = classifier.limits(n_sds=3.5)
    if not (classifier.is_slow or classifier.has_straight_boundaries):
        farthest = 4 if len(classifier.points) else 12  # or the classes would shrink to a speck
        limits = plane.around_closed_regions(
            classifier.actions, limits, farthest, anywhere=classifier.gaussian is not None
        )
    if equal_units is None:
        equal_units = plane.share_units(classifier.sds())
    if equal_units:
        limits = plane.nearly_square(limits)
    n_steps = _STEPS // 4 if classifier.is_slow else _STEPS
    across, up = np.meshgrid(*np.linspace(limits[0], limits[1], n_steps).T)
    regrets = classifier.log_regrets(np.column_stack([across.ravel(), up.ravel()]))
    regions = []
    for action in np.unique(regrets.argmin(axis=1)):
        lead = np.delete(regrets, action, axis=1).min(axis=1, initial=1e300) - regrets[:, action]
        lead = lead.reshape(across.shape).clip(-GREATEST_LEAD, GREATEST_LEAD)
        regions.append(_region(classifier, int(action), lead))
    return DecisionRegions(
        names=classifier.names,
        across=across,
        up=up,
        equal_units=equal_units,
        regions=regions,
        classes=classifier.classes,
        points=classifier.points,
        point_classes=classifier.point_classes,
        ellipses=_ellipses(classifier),
        note=classifier.note,
    )


def _region(classifier: ClassifierSlice, action: int, lead: Matrix) -> Region:
    loss, classes = classifier.loss, classifier.classes
    if loss is None:
        return Region(None, action, lead)
    name = label_of(loss.actions[action])
    if name in classes:
        return Region(name, classes.index(name), lead)
    suited = np.flatnonzero(cost_table(loss, classes).argmin(axis=1) == action)
    return Region(name, int(suited[0]) if len(suited) else len(classes) + max(action - 1, 0), lead)


def _ellipses(classifier: ClassifierSlice) -> list[Matrix]:
    if (gaussian := classifier.gaussian) is None:
        return []
    angles = np.linspace(0, 2 * np.pi, 200)
    circle = _ELLIPSE_RADIUS * np.column_stack([np.cos(angles), np.sin(angles)])
    return [mean + circle @ gaussian.factor(index) for index, mean in enumerate(gaussian.means)]
