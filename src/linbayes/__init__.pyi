from . import plot as plot
from .api.comparison import compare as compare
from .api.fitting import fit as fit
from .api.forecasting import Forecaster as Forecaster
from .api.forecasting import backtest as backtest
from .api.forecasting import forecast as forecast
from .api.model import Model as Model
from .api.model import load as load
from .api.searching import search as search
from .core.decision.amounts import UnitLoss as UnitLoss
from .core.decision.loss import Loss as Loss
from .core.decision.thresholds import Threshold as Threshold
from .core.inference.boundary import Boundary as Boundary
from .core.inference.check import PosteriorCheck as PosteriorCheck
from .core.priors.stated import NormalInverseGamma as NormalInverseGamma
from .core.priors.stated import Prior as Prior
from .display.evaluation import Scores as Scores
from .display.summary import Summary as Summary
from .errors import ConvergenceWarning as ConvergenceWarning
from .errors import DataWarning as DataWarning
from .errors import InputError as InputError
from .errors import RankWarning as RankWarning
from .errors import SeparationError as SeparationError
from .estimators.bases import GaussianBasis as GaussianBasis
from .estimators.bases import PolynomialBasis as PolynomialBasis
from .estimators.bases import SigmoidBasis as SigmoidBasis
from .estimators.density import DensityClassifier as DensityClassifier
from .estimators.families import BayesianBetaRegression as BayesianBetaRegression
from .estimators.families import BayesianGammaRegression as BayesianGammaRegression
from .estimators.families import (
    BayesianNegativeBinomialRegression as BayesianNegativeBinomialRegression,
)
from .estimators.families import BayesianPoissonRegression as BayesianPoissonRegression
from .estimators.families import BayesianStudentRegression as BayesianStudentRegression
from .estimators.families import BayesianTweedieRegression as BayesianTweedieRegression
from .estimators.families import BetaRegression as BetaRegression
from .estimators.families import GammaRegression as GammaRegression
from .estimators.families import NegativeBinomialRegression as NegativeBinomialRegression
from .estimators.families import PoissonRegression as PoissonRegression
from .estimators.families import TweedieRegression as TweedieRegression
from .estimators.formulas import FormulaClassifier as FormulaClassifier
from .estimators.formulas import FormulaRegressor as FormulaRegressor
from .estimators.gaussian import GaussianClassifier as GaussianClassifier
from .estimators.logistic import BayesianLogisticRegression as BayesianLogisticRegression
from .estimators.logistic import LogisticRegression as LogisticRegression
from .estimators.ordinal import BayesianOrdinalRegression as BayesianOrdinalRegression
from .estimators.ordinal import OrdinalRegression as OrdinalRegression
from .estimators.regression import BayesianLinearRegression as BayesianLinearRegression
from .estimators.regression import Lasso as Lasso
from .estimators.regression import LinearRegression as LinearRegression
from .estimators.regression import Ridge as Ridge
from .estimators.risk import Decision as Decision
from .estimators.risk import MinimumRiskClassifier as MinimumRiskClassifier

__version__: str
