"""This module turns the classes' scatters into the covariances of a Gaussian classifier.

A scatter is a sum of squares and products about the class means. Its kind is "full" or "diagonal",
which have one for each class, or "shared" or "spherical", which have one for all.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from linbayes.common.notices import Notice
from linbayes.core.fits.densities import Student
from linbayes.core.solvers.blends import Blends
from linbayes.core.solvers.class_scatters import BY_CLASS, ClassScatters
from linbayes.core.solvers.covariance import Scatter, ledoit_wolf, pooled
from linbayes.errors import InputError, counted, listing

Shrinkage = float | str | None
"""The option `shrinkage` is an amount from 0 to 1, "auto", "if-singular" or None."""


def divisor(scatter: Scatter, ddof: float) -> float:
    """Return what divides a scatter to give a covariance: its weight less `ddof` for each mean."""
    degrees_of_freedom = scatter.weight - ddof * scatter.n_means
    if degrees_of_freedom <= 0:
        raise InputError(
            f"ddof={ddof:g} leaves no degrees of freedom in a class of "
            f"{counted(scatter.weight / scatter.n_means, 'row')}. Weights are counts."
        )
    return degrees_of_freedom


def shrunk_scatters(classes: ClassScatters, kind: str, shrinkage: Shrinkage) -> list[Scatter]:
    """Return the scatters of one kind, after the shrinkage that the user asked for.

    "auto" shrinks each class towards its own diagonal, by Ledoit and Wolf's amount. A number a
    turns a scatter W of p columns into (1 - a) W + a (tr W / p) I.
    """
    if shrinkage == "auto" and kind in ("full", "shared"):
        by_class = [
            scatter.shrunk(ledoit_wolf(moments, fourth_moments), scatter.norms)
            for scatter, moments, fourth_moments in zip(
                classes.scatters("full"), classes.groups, classes.tails, strict=True
            )
        ]
        return by_class if kind == "full" else [pooled(by_class)]
    scatters = classes.scatters(kind)
    if not shrinkage or isinstance(shrinkage, str):
        return scatters
    return [
        scatter.shrunk(shrinkage, np.full(len(scatter.offset), np.sqrt(np.mean(scatter.norms**2))))
        for scatter in scatters
    ]


def blends_of(classes: ClassScatters, shrinkage: Shrinkage, ddof: float) -> Blends:
    """Return the pooled and shrunk covariances to tune among, without the constant columns."""
    raw, shrunk = classes.scatters("full"), shrunk_scatters(classes, "full", shrinkage)
    pooled_sd, constant = classes.shrinkage_target
    divisor(classes.scatters("shared")[0], ddof)  # refuses a ddof that is too large
    means = np.array([group.mean for group in classes.groups])
    means[:, constant] = means[0, constant]  # their differences are rounding
    unshrunk_shares = [
        np.sum(after.root**2) / (np.sum(before.root**2) or 1.0)
        for after, before in zip(shrunk, raw, strict=True)
    ]
    varying = [scatter.scaled(np.where(constant, 0.0, 1.0)) for scatter in shrunk]
    n_varying = max(int((~constant).sum()), 1)
    return Blends(means, varying, np.array(unshrunk_shares), pooled_sd, ddof, n_varying)


def made_regular(
    covariances: list[Scatter],
    scatters: list[Scatter],
    classes: ClassScatters,
    kind: str,
    shrinkage: Shrinkage,
) -> tuple[list[Scatter], list[Notice]]:
    """Make each covariance positive definite, and return them with notices of what was done.

    `scatters` are the same matrices on any scale, and say which columns are singular. A singular
    covariance of n rows and p columns is shrunk towards the pooled variances by p / (p + n), or
    refused if there is to be no shrinkage. A column that is constant in every row gets the same
    variance in each class, and no correlations.
    """
    target_sd, constant = classes.shrinkage_target
    regular, notices = [], []
    for number, (covariance, scatter) in enumerate(zip(covariances, scatters, strict=True)):
        singular = scatter.singular_columns
        if singular.any() and not shrinkage:
            fault = classes.fault(kind, number, scatter)
            raise InputError(f'{fault} Drop a column, or use shrinkage="if-singular".')
        covariance = covariance.scaled(np.where(constant, 0.0, 1.0))
        if (singular & ~constant).any():
            amount = len(constant) / (len(constant) + scatter.weight)
            covariance = covariance.shrunk(amount, np.where(constant, 0.0, target_sd))
            fault = classes.fault(kind, number, scatter)
            notices.append(Notice("rank", f"{fault} It was shrunk by {amount:.2g}."))
        diagonal = 0.0 if covariance.independent_sds is None else covariance.independent_sds
        regular.append(replace(covariance, independent_sds=np.where(constant, target_sd, diagonal)))
    if constant.any():
        text = (
            "Constant in every row, and so of no use to the classifier: "
            f"{listing(np.array(classes.columns)[constant])}."
        )
        notices.append(Notice("rank", text))
    return regular, notices


def posterior_predictive(
    classes: ClassScatters, kind: str, slots: list[int], ddof: float
) -> Student:
    """Return the Student t of a new row, under flat means and Jeffreys's prior on covariances.

    For a class of n rows, and a scatter W with m degrees of freedom in p columns, the t has the
    scale matrix (1 + 1/n) W / ν. Its degrees of freedom are ν = m - p + 1, and at least 1. A
    diagonal or spherical W has ν = m, and the spherical t has p ν, as it pools the columns. `slots`
    has each class's place in `classes`.
    """
    n_columns = len(classes.columns)
    dofs, stretches = [], []
    for slot in slots:
        scatter = classes.scatters(kind)[slot if kind in BY_CLASS else 0]
        free = scatter.weight - scatter.n_means
        dof = max(free if kind in ("diagonal", "spherical") else free - n_columns + 1, 1.0)
        stretches.append((1 + 1 / classes.groups[slot].weight) * divisor(scatter, ddof) / dof)
        dofs.append(dof * n_columns if kind == "spherical" else dof)
    return Student(np.array(dofs), np.array(stretches))
