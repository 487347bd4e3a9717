"""The fitting methods by name, and the one way in which they are all run."""

from __future__ import annotations

from typing import Any

from linbayes.core.blocks import Source
from linbayes.core.gaussian.estimate import GaussianClasses
from linbayes.core.gaussian.fit import GaussianFit
from linbayes.core.linear.bayes import BayesLinear
from linbayes.core.linear.fit import LinearFit
from linbayes.core.linear.lasso import LassoPenalty
from linbayes.core.linear.least_squares import LeastSquares
from linbayes.core.linear.leave_one_out import with_leave_one_out
from linbayes.core.linear.ridge import RidgePenalty
from linbayes.core.logistic.bayes import BayesLogistic
from linbayes.core.logistic.fit import LogisticFit
from linbayes.core.logistic.frequentist import Logistic
from linbayes.errors import InputError

Regression = LeastSquares | RidgePenalty | LassoPenalty | BayesLinear
Method = Regression | Logistic | BayesLogistic | GaussianClasses
Fit = LinearFit | LogisticFit | GaussianFit


def run(
    method: Method, source: Source, previous: Any = None, *, loo: bool = False, **how: Any
) -> Any:
    if loo and not isinstance(method, LeastSquares | RidgePenalty | BayesLinear):
        raise InputError("Exact leave-one-out exists for ols, ridge and bayes-linear only.")
    with source.blas_threads():
        fit = method.fit(source, previous, **how)
        if not (loo and isinstance(fit, LinearFit) and isinstance(method, Regression)):
            return fit

        return with_leave_one_out(fit, source, method.weight_type)
