"""From a table to a posterior, to predictions with honest uncertainty, to the cheapest decision.

The names in `__all__` and the functions of `linbayes.plot` are the public interface. They load
on first use, so importing the package is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from linbayes import plot as plot
    from linbayes.core.decision.loss import Loss
    from linbayes.core.priors import NormalInverseGamma, Prior
    from linbayes.errors import (
        ConvergenceWarning,
        DataWarning,
        InputError,
        RankWarning,
        SeparationError,
    )
    from linbayes.estimators.bases import GaussianBasis, PolynomialBasis, SigmoidBasis
    from linbayes.estimators.density import DensityClassifier
    from linbayes.estimators.gaussian import GaussianClassifier
    from linbayes.estimators.logistic import BayesianLogisticRegression, LogisticRegression
    from linbayes.estimators.regression import (
        BayesianLinearRegression,
        Lasso,
        LinearRegression,
        Ridge,
    )
    from linbayes.estimators.risk import MinimumRiskClassifier
    from linbayes.model.comparison import compare
    from linbayes.model.fitting import fit
    from linbayes.model.model import Model, load

_HOMES = {
    "core.decision.loss": "Loss",
    "core.priors": "NormalInverseGamma Prior",
    "errors": "ConvergenceWarning DataWarning InputError RankWarning SeparationError",
    "estimators.bases": "GaussianBasis PolynomialBasis SigmoidBasis",
    "estimators.density": "DensityClassifier",
    "estimators.gaussian": "GaussianClassifier",
    "estimators.logistic": "BayesianLogisticRegression LogisticRegression",
    "estimators.regression": "BayesianLinearRegression Lasso LinearRegression Ridge",
    "estimators.risk": "MinimumRiskClassifier",
    "model.comparison": "compare",
    "model.fitting": "fit",
    "model.model": "Model load",
}

__all__ = [
    "BayesianLinearRegression",
    "BayesianLogisticRegression",
    "ConvergenceWarning",
    "DataWarning",
    "DensityClassifier",
    "GaussianBasis",
    "GaussianClassifier",
    "InputError",
    "Lasso",
    "LinearRegression",
    "LogisticRegression",
    "Loss",
    "MinimumRiskClassifier",
    "Model",
    "NormalInverseGamma",
    "PolynomialBasis",
    "Prior",
    "RankWarning",
    "Ridge",
    "SeparationError",
    "SigmoidBasis",
    "compare",
    "fit",
    "load",
]


def __getattr__(name: str) -> object:
    if name == "plot":
        return import_module("linbayes.plot")
    for home, names in _HOMES.items():
        if name in names.split():
            globals()[name] = getattr(import_module(f"linbayes.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'linbayes' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "plot"]
