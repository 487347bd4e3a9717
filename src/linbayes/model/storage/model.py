"""The record of a whole model."""

from dataclasses import replace
from typing import Any, Self

from linbayes.common.columns import Kind
from linbayes.common.row_design import RowDesign
from linbayes.core.fits.fit import Fit
from linbayes.core.fits.logistic import raw_coefficients
from linbayes.core.methods import registry
from linbayes.core.methods.method import Method
from linbayes.core.summaries.layout import Layout
from linbayes.display.results import plain
from linbayes.formula.design import Design
from linbayes.model.state import Findings, State, competing
from linbayes.model.storage.curves import CurveRecord
from linbayes.model.storage.densities import ClassDensitiesRecord
from linbayes.model.storage.design import DesignRecord, ParsingRecord
from linbayes.model.storage.fits import FitRecord, WarningRecord
from linbayes.model.storage.imputation import ImputationRecord
from linbayes.model.storage.records import Floats, Record, Scalar, to_value
from linbayes.model.storage.regression import RegressionRecord
from linbayes.model.storage.spec import SavedOptions, SpecRecord, option_values
from linbayes.model.storage.training import (
    AverageRowRecord,
    BatchesRecord,
    PosteriorCheckRecord,
    RetransformationRecord,
    TrainingRangeRecord,
)

_FOR_READERS = ("family", "link", "estimates")  # loading doesn't use these keys


class FindingsRecord(Record):
    """What a search chose among, and what it found beside its formula.

    `expanded` is the formula that was searched, with its columns written out. `sds` has the sd of
    each term's part of the linear predictor, and `left_out` says why a candidate is in no term.
    """

    holds = Findings

    expanded: str
    candidates: dict[str, Kind]
    sds: dict[str, float]
    left_out: dict[str, str]


class CausesRecord(FitRecord, tag="causes", kw_only=True):
    """Competing risks: a whole model for each cause's hazard, from which loading takes all else.

    With clusters, `coupling` is the covariance of all the causes' errors in each stratum's log
    hazard and in the plain slopes. Only its blocks between different causes are used.
    """

    causes: tuple["ModelRecord", ...]
    coupling: Floats | None = None


class ModelRecord(Record, kw_only=True):
    """A fitted model. Its `name` and `options` are those of `spec`, with every default filled in.

    `family`, `link` and `estimates`, which is the coefficient table, are for readers: loading
    doesn't use them. A Gaussian classifier has no family or link.
    """

    holds = State
    attributes = {
        "dropped_by_column": "missing",
        "warnings": "notices",
        "average_row": "average",
    }

    spec: SpecRecord
    name: str
    family: str | None = None
    link: str | None = None
    options: SavedOptions
    weights: str | None
    estimates: list[dict[str, Scalar]] = []
    design: DesignRecord
    n_dropped: int
    dropped_by_column: dict[str, int] = {}
    warnings: tuple[WarningRecord, ...]
    check: PosteriorCheckRecord | None
    training_ranges: dict[str, TrainingRangeRecord] = {}
    average_row: AverageRowRecord | None = None
    retransformation: RetransformationRecord | None = None
    batches: BatchesRecord
    parsing: ParsingRecord
    fitted_on_pandas: bool = False
    imputation: ImputationRecord | None = None
    findings: FindingsRecord | None = None
    fit: RegressionRecord | ClassDensitiesRecord | CausesRecord
    curve: CurveRecord | None = None

    @classmethod
    def of(cls, state: State) -> Self:
        estimates = [{name: plain(cell) for name, cell in row.items()} for row in state.estimates]
        design, fit = state.design, state.fit
        parts: dict[str, object] = {"curve": None}
        if fit.curve is not None:
            from linbayes.formula.curves.design import CurveDesign

            assert isinstance(design, CurveDesign)
            curve = CurveRecord.copy_of(
                design,
                start=list(design.start.items()),
                parameters=list(design.parameters.items()),
                prior_moments=fit.curve.prior_moments,
                sample=fit.curve.drawn,
            )
            parts = {
                "design": DesignRecord.of(design),
                "fit": RegressionRecord.of(fit.curve),
                "curve": curve,
            }
        if state.causes:
            causes = CausesRecord.copy_of(fit, causes=tuple(map(cls.of, state.causes)))
            parts |= {"design": DesignRecord.of(design), "fit": causes}
        return cls.copy_of(
            state,
            **parts,
            family=state.family.get("name"),
            link=state.family.get("link"),
            estimates=estimates,
        )

    def value(self) -> State:
        if isinstance(self.fit, CausesRecord):
            state = competing(to_value(self.fit.causes), to_value(self.fit.coupling))
            return replace(state, fitted_on_pandas=self.fitted_on_pandas)
        design, fit = self.design.value(), self.fit.value()
        if (curve := self.curve) is not None:
            from linbayes.core.fits.curves import CurveFit
            from linbayes.formula.curves.design import CurveDesign

            start, parameters, point = (
                dict(curve.start),
                dict(curve.parameters),
                curve.point.value(),
            )
            design = CurveDesign.of(design, start=start, parameters=parameters, point=point)
            moments, sample = to_value((curve.prior_moments, curve.sample))
            fit = CurveFit.of(fit, prior_moments=moments, drawn=sample)
        method = self._method(design)
        fit = fit.with_family(method.response_family)
        return State(
            design=design,
            method=method,
            fit=_with_raw_coefficients(fit, design.layout),
            **self.arguments("name", "options", "weights", "design", "fit", "curve", *_FOR_READERS),
        )

    def _method(self, design: Design) -> Method[Any]:
        """Build the method that the model's name and options give for this design."""
        options = option_values(self.options)
        method = registry.make_method(self.name, options, RowDesign.of(self.weights, options))
        if design.censored:
            method = method.for_censored(design.censored)
        return method.for_terms(design.layout)


def _with_raw_coefficients(fit: Fit, layout: Layout) -> Fit:
    """Compute a fit's raw coefficients from its centred ones, where its record has null."""
    regression = fit.regression
    if regression is None or regression.responses[0].coefficients is not None:
        return fit
    (response,) = regression.responses
    raw = raw_coefficients(layout, regression.centre, response.centred)
    return replace(regression, responses=(replace(response, coefficients=raw),))
