"""What each picture shows, as frozen values of arrays and labels. Nothing here draws.

The two types below are those of arguments that the plots pass on without reading them.
"""

from linbayes.core.decision.loss import ClassPriors
from linbayes.model.predicting.request import LossLike

__all__ = ["ClassPriors", "LossLike"]
