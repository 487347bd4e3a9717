"""Format 4. The keys here are the format, and never change; the attributes behind them may.

docs/model-file.md gives their meaning, and docs/model-file.schema.json is `json_schema()`.
"""

from __future__ import annotations

import math
from dataclasses import is_dataclass, replace
from types import SimpleNamespace
from typing import Any, get_args

from linbayes.core.common.columns import Kind
from linbayes.core.common.labels import label_of
from linbayes.core.common.notices import CATEGORIES, Notice
from linbayes.core.common.row_design import RowDesign
from linbayes.core.factors.level_sums import LevelSums
from linbayes.core.families.predictor_levels import GroupMeans, SeriesEnds
from linbayes.core.families.predictors import PredictorLaw
from linbayes.core.fits.classes import Normal, TwoClasses
from linbayes.core.fits.densities import STRUCTURES, FourthMoments, GaussianFit, Student
from linbayes.core.fits.distributional import Distributional
from linbayes.core.fits.fit import NewRows, VarianceTest
from linbayes.core.fits.hazards import CoxBaseline, PiecewiseBaseline
from linbayes.core.fits.history import History
from linbayes.core.fits.logistic import raw_coefficients
from linbayes.core.fits.many_classes import ManyClasses
from linbayes.core.fits.numbers import Numbers
from linbayes.core.fits.ordered_classes import OrderedClasses
from linbayes.core.fits.regression import PenaltyPath, RegressionFit, ResponseFit
from linbayes.core.fits.repeats import Repeats
from linbayes.core.fits.separate_noise import SeparateNoise
from linbayes.core.fits.tuning import Scorecard, Tuning
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.inference.drift import Drift
from linbayes.core.inference.own_means import Cells, OwnMeans
from linbayes.core.linalg.arrays import Matrix
from linbayes.core.methods import registry
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.levels import LevelSpread
from linbayes.core.posterior.scales import Scales
from linbayes.core.posterior.shared_basis import NullSpace, SharedBasis
from linbayes.core.predictive.cox import StepBaseline
from linbayes.core.predictive.residuals import ResidualLaw
from linbayes.core.predictive.row_effects import Narrowing, RowEffects
from linbayes.core.priors.marginals import MarginalPriors
from linbayes.core.priors.stated import NormalInverseGamma, Prior
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.clock import Clock
from linbayes.core.summaries.fingerprints import Fingerprints
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.core.summaries.levels import LevelMoments
from linbayes.core.summaries.moments import Moments
from linbayes.core.summaries.scatter import Reach
from linbayes.core.summaries.stacking import Stacking
from linbayes.core.summaries.timeline import Timeline
from linbayes.display.results import plain
from linbayes.formula.censoring import Statuses
from linbayes.formula.design import Design
from linbayes.formula.evaluate import Extent
from linbayes.formula.fillable import Fillable
from linbayes.model.batches import Batches
from linbayes.model.file.factors import CROSS_PRODUCTS, STRUCTURE
from linbayes.model.file.posteriors import IMPUTATIONS, MIXTURES
from linbayes.model.file.shapes import (
    ARRAY,
    COUNT,
    DEFINITIONS,
    FLAG,
    INDICES,
    NUMBER,
    TEXT,
    Key,
    Shape,
    by_name,
    listed,
    one_of,
    optional,
    record,
    viewed,
    word,
)
from linbayes.model.file.strategy import STRATEGY
from linbayes.model.imputation.missing_values import Imputation
from linbayes.model.spec import Spec
from linbayes.model.state import State
from linbayes.sources.reading import Habits

FORMAT, VERSION = "linbayes-model", 4

_NAMES, _NUMBERS, _REASON = listed(TEXT), by_name(NUMBER), optional(TEXT)
_NOTICES = Key("notices", listed(record("warning", Notice, kind=word(*CATEGORIES), text=TEXT)))


def _conjugate(_root: Matrix | None, **stated: Any) -> NormalInverseGamma:
    prior = NormalInverseGamma(**stated)
    object.__setattr__(prior, "_root", _root)
    return prior


_CONJUGATE = record(
    "normal_inverse_gamma",
    _conjugate,
    mean=ARRAY,
    precision=ARRAY,
    shape=NUMBER,
    scale=NUMBER,
    precision_factor=Key("_root", optional(ARRAY)),
)
_STATED = record("prior", Prior.from_covariance, terms=_NAMES, mean=ARRAY, covariance=ARRAY)
_PRIOR = one_of({Prior: _STATED, NormalInverseGamma: _CONJUGATE})
_OPTION = Shape(
    lambda value: (_PRIOR if is_dataclass(value) else NUMBER).write(value),
    lambda value: (
        _PRIOR.read(value) if type(value) is dict else math.inf if value == "inf" else value
    ),
    {"anyOf": [{"type": ["string", "number", "boolean", "array", "null"]}, _PRIOR.schema]},
)


def _with_whole_numbers(options: dict[str, Any]) -> dict[str, Any]:
    """Read the options that are counts as such, since a JSON tool may write 5 as 5.0."""
    declared = (option for entry in registry.MODELS.values() for option in entry.options)
    whole = {option.name for option in declared if option.typed is int}
    return options | {
        key: COUNT.read(options[key]) for key in whole if options.get(key) is not None
    }


def _of_spec(spec: Spec) -> SimpleNamespace:
    """Put the classes that a specification's options name as labels, whatever their type was."""
    options, priors_by_class = dict(spec.options), None
    if spec.order is not None:
        options["order"] = list(map(label_of, spec.order))
    if (priors := options.get("priors")) is not None and hasattr(priors, "items"):
        priors_by_class = {label_of(label): float(share) for label, share in priors.items()}
        del options["priors"]
    elif priors is not None:
        options["priors"] = list(map(float, priors))
    return SimpleNamespace(**vars(spec) | {"options": options}, priors_by_class=priors_by_class)


def _spec(options: dict[str, Any], priors_by_class: dict[str, float] | None, **keys: Any) -> Spec:
    priors = {} if priors_by_class is None else {"priors": priors_by_class}
    return Spec(options=_with_whole_numbers(options) | priors, **keys)


_SPEC = viewed(
    record(
        "spec",
        _spec,
        formula=TEXT,
        model=TEXT,
        weights=optional(TEXT),
        options=by_name(_OPTION),
        priors_by_class=optional(_NUMBERS),
        fit_intercept=FLAG,
        baseline=by_name(TEXT),
        event=optional(TEXT),
        censored=optional(_NAMES),
        impute=FLAG,
        loo=FLAG,
        check=FLAG,
    ),
    _of_spec,
)

_DESIGN = record(
    "design",
    Design,
    formula=Key("text", TEXT),
    columns=_NAMES,
    not_in_dot=_NAMES,
    column_kinds=Key("kinds", by_name(word(*get_args(Kind)))),
    levels=by_name(_NAMES),
    extents=by_name(
        record(
            "extent",
            Extent,
            mean=NUMBER,
            sd=NUMBER,
            low=NUMBER,
            high=NUMBER,
            distinct=Key("distinct", COUNT, False),
            quantiles=Key("quantiles", listed(NUMBER), False),
        )
    ),
    classes=_NAMES,
    centred_powers=Key("centre_powers", FLAG),
    origins=Key("origins", by_name(NUMBER), False),
    further_formulas=Key("further", by_name(TEXT), False),
    proportion=Key("proportion", FLAG, False),
    redundant_groupings=Key("redundant", _NAMES, False),
    relative=Key("relative", FLAG, False),
    timelines=Key(
        "timelines",
        by_name(record("timeline", Timeline, series=INDICES, times=ARRAY, step=NUMBER)),
        False,
    ),
    baseline_breaks=Key("breaks", optional(listed(NUMBER)), False),
    basis_sizes=Key("basis_sizes", by_name(COUNT), False),
    rough_smooths=Key("rough_smooths", by_name(NUMBER), False),
    continuations=Key("continuations", by_name(listed(NUMBER)), False),
    statuses=Key(
        "statuses",
        optional(record("statuses", Statuses, column=TEXT, censored=_NAMES, events=_NAMES)),
        False,
    ),
)

_moments = record(
    "moments",
    Moments,
    n_rows=COUNT,
    total_weight=Key("weight", NUMBER),
    log_weights=NUMBER,
    mean=ARRAY,
    mean_low=ARRAY,
    factor=ARRAY,
)
# A wide summary is as good as the rows themselves until it is made triangular.
_MOMENTS = viewed(_moments, Moments.triangular)

_LEVELS = record(
    "level_moments",
    LevelMoments,
    start=COUNT,
    weights=ARRAY,
    shift=ARRAY,
    means=ARRAY,
    within=_MOMENTS,
)
_OWN = Key("own", optional(ARRAY), False)
_UNSEEN = optional(record("unseen", NullSpace, scale=ARRAY, seen=ARRAY, variances=optional(ARRAY)))
_SHARED_BASIS = record(
    "shared_basis",
    SharedBasis,
    basis=ARRAY,
    weights=ARRAY,
    offsets=ARRAY,
    variances=ARRAY,
    dispersions=ARRAY,
    degrees_of_freedom=Key("dof", NUMBER),
    unseen=Key("null_space", _UNSEEN),
    imputations=IMPUTATIONS,
)
_POSTERIORS = {
    SharedBasis: _SHARED_BASIS,
    LevelSpread: record(
        "level_spread",
        LevelSpread,
        weights=ARRAY,
        dispersions=ARRAY,
        offsets=ARRAY,
        roots=ARRAY,
        own=ARRAY,
        degrees_of_freedom=Key("dof", NUMBER),
    ),
    **MIXTURES,
}
_RESPONSE = record(
    "response",
    ResponseFit,
    centred=ARRAY,
    coefficients=optional(ARRAY),
    statistics=Key("stats", _NUMBERS),
    posterior=optional(one_of(_POSTERIORS)),
    path=optional(
        record("path", PenaltyPath, alphas=ARRAY, slopes=optional(ARRAY), errors=optional(ARRAY))
    ),
    conjugate=optional(_CONJUGATE),
    marginal_priors=Key(
        "prior", optional(record("marginal_priors", MarginalPriors, mean=ARRAY, sd=ARRAY)), False
    ),
)

_COLUMNS = record("column_summary", ColumnSummary, moments=_MOMENTS, totals=ARRAY)
_SUMS = record(
    "level_sums",
    LevelSums,
    column_summary=_COLUMNS,
    shift=ARRAY,
    structure=STRUCTURE,
    cross_products=Key("cross", CROSS_PRODUCTS),
    reweighted_moments=Key("reweighted", listed(_MOMENTS), False),
)
_SUMMARY = Shape(
    lambda value: (_MOMENTS if isinstance(value, Moments) else _SUMS).write(value),
    lambda value: (_MOMENTS if "factor" in value else _SUMS).read(value),
    {"oneOf": [_MOMENTS.schema, _SUMS.schema]},
)
_REPEATS = record(
    "repeats",
    Repeats,
    fingerprints=record(
        "fingerprints",
        Fingerprints.in_any_order,
        columns=ARRAY,
        responses=ARRAY,
        weights=ARRAY,
        copies=ARRAY,
    ),
    all_rows=optional(_SUMMARY),
    distinct_rows=optional(_SUMMARY),
)

_CLOCK = record("clock", Clock, steps=ARRAY, lengths=ARRAY, continuous=FLAG, unwatched=ARRAY)
_NEW_ROWS = record(
    "new_rows",
    NewRows,
    root=optional(ARRAY),
    cluster_sd=NUMBER,
    share=NUMBER,
    new_clusters=FLAG,
    largest_cluster=NUMBER,
)
_VARIANCE_TEST = record("variance_test", VarianceTest, weight=NUMBER, ratio=NUMBER, variance=NUMBER)
_NARROWING = record("narrowing", Narrowing, power=NUMBER, log_start=NUMBER)
_ROW_EFFECTS = record(
    "row_effects",
    RowEffects,
    log_factors=ARRAY,
    chances=ARRAY,
    dispersion=NUMBER,
    narrowing=_NARROWING,
)
_ANY_FIT: dict[str, Shape | Key] = {
    "n_rows": COUNT,
    "total_weight": Key("weight", NUMBER),
    "warnings": _NOTICES,
    "no_intervals": Key("no_intervals", _REASON, False),
    "no_evidence": Key("no_evidence", _REASON, False),
    "improper": Key("improper", TEXT, False),
    "classical": FLAG,
    "weights_are_precisions": Key("precisions", FLAG),
    "new_rows": Key("new_rows", optional(_NEW_ROWS), False),
}
_ANY_REGRESSION: dict[str, Shape | Key] = {
    **_ANY_FIT,
    "centre": ARRAY,
    "responses": listed(_RESPONSE),
    "moments": optional(_MOMENTS),
    "known_errors": Key("known_errors", FLAG, False),
    "spans_constant": Key("spans_constant", FLAG, False),
    "method": Key("method", TEXT, False),
    "strategy": Key("strategy", optional(STRATEGY), False),
    "level_moments": Key("levels", optional(_LEVELS), False),
    "dispersion_root": Key("dispersion_root", optional(ARRAY), False),
    "repeats": Key("repeats", optional(_REPEATS), False),
    "periods": Key("periods", optional(_CLOCK), False),
    "median_of_mean": Key("median_of_mean", FLAG, False),
    "variance_test": Key("variance_test", optional(_VARIANCE_TEST), False),
    "row_effects": Key("row_effects", optional(_ROW_EFFECTS), False),
    "weight_unit": Key("weight_unit", NUMBER, False),
}
_SCALES = record(
    "scales",
    Scales,
    estimates=ARRAY,
    values=ARRAY,
    weights=ARRAY,
    edf=_NUMBERS,
    variance_shares=Key("shares", _NUMBERS),
    test_ranks=Key("test_ranks", _NUMBERS, False),
)


def _with_information(fit: RegressionFit, information: Any) -> RegressionFit:
    nodes = fit.posterior.nodes
    if not isinstance(nodes, Conditionals):
        return fit
    return fit.with_posterior(replace(fit.posterior, nodes=replace(nodes, information=information)))


def _regression(**fields: Any) -> RegressionFit:
    fit = RegressionFit(**fields)
    return fit if fit.sums is None else _with_information(fit, fit.sums.without_response())


def _of_regression(fit: RegressionFit) -> RegressionFit:
    """Leave out the rows' information where the fit's sums hold it already."""
    return fit if fit.sums is None else _with_information(fit, None)


_BASELINE = record(
    "baseline",
    StepBaseline,
    times=ARRAY,
    hazards=ARRAY,
    variances=ARRAY,
    slopes=ARRAY,
    last_time=Key("last", NUMBER),
    rounding=Key("rounding", NUMBER, False),
)
_ANY_CLASSES: dict[str, Shape | Key] = {
    "class_weights": ARRAY,
    "predictive": word("quadrature", "probit", "plugin"),
}
_HISTORY = record(
    "history", History, objective=listed(NUMBER, list), decrement=listed(NUMBER, list)
)
_NORMAL = record("normal", Normal, mean=ARRAY, root=ARRAY, own=_OWN)
_UNORDERED: dict[str, Shape | Key] = {
    **_ANY_CLASSES,
    "prior": Key("prior", optional(_NORMAL), False),
    "history": Key("history", _HISTORY, False),
    "converged": Key("converged", optional(FLAG), False),
    "undetermined": Key("undetermined", INDICES, False),
}
_NOISE = record("noise", RegressionFit, **_ANY_REGRESSION, scales=_SCALES)
_OUTCOMES: dict[type, Shape] = {
    Numbers: record("numbers", Numbers),
    SeparateNoise: record(
        "separate_noise", SeparateNoise, log_sd=_NOISE, in_nodes=Key("in_nodes", FLAG, False)
    ),
    Distributional: record("distributional", Distributional, response_unit=NUMBER),
    TwoClasses: record("two_classes", TwoClasses, **_UNORDERED),
    ManyClasses: record(
        "many_classes",
        ManyClasses,
        **_UNORDERED,
        coding=ARRAY,
        n_points=COUNT,
        quantile_rule=word("hazen", "linear"),
        full_rule_variance=Key("full_rule_variance", NUMBER, False),
    ),
    OrderedClasses: record("ordered_classes", OrderedClasses, **_ANY_CLASSES),
    PiecewiseBaseline: record(
        "piecewise_hazard",
        PiecewiseBaseline,
        breaks=ARRAY,
        last_times=Key("longest", ARRAY),
        clock=Key("clock", _CLOCK, False),
    ),
    CoxBaseline: record("cox", CoxBaseline, baselines=listed(_BASELINE)),
}
_PREDICTORS = record(
    "predictors",
    Stacking,
    further=Key("names", _NAMES),
    n_slopes=Key("widths", listed(COUNT)),
    of_group_terms=Key("of_terms", listed(INDICES)),
    one_formula=Key("shared", FLAG),
    n_cut_points=Key("n_cuts", COUNT),
)
_REGRESSION = record(
    "regression",
    _regression,
    **_ANY_REGRESSION,
    outcome=one_of(_OUTCOMES),
    predictors=Key("several", optional(_PREDICTORS), False),
    scales=Key("scales", optional(_SCALES), False),
    level_sums=Key("sums", optional(_SUMS), False),
    unseen=Key("null_space", _UNSEEN, False),
)
_TUNING = record(
    "tuning",
    Tuning,
    pooling=NUMBER,
    shrinkage=NUMBER,
    power=NUMBER,
    offsets=ARRAY,
    tail_degrees_of_freedom=Key("tail_dof", NUMBER),
    nearest_kind=word(*STRUCTURES),
    scorecard=optional(
        record("scorecard", Scorecard, weights=ARRAY, losses=ARRAY, missed=ARRAY, claimed=ARRAY)
    ),
)
_DENSITIES = record(
    "class_densities",
    GaussianFit,
    **_ANY_FIT,
    covariance=word(*STRUCTURES),
    means=ARRAY,
    factors=ARRAY,
    own=_OWN,
    class_priors=ARRAY,
    tuning=Key("tuning", optional(_TUNING), False),
    observed=Key("observed", optional(ARRAY), False),
    student=optional(
        record("student", Student, degrees_of_freedom=Key("dof", ARRAY), stretch=ARRAY)
    ),
    class_moments=Key("groups", listed(optional(_MOMENTS))),
    tails=listed(optional(record("tails", FourthMoments, origin=ARRAY, moments=_MOMENTS))),
    statistics=Key("stats", _NUMBERS),
)

_FIGURES = dict.fromkeys(
    ["pareto_k", "effective_draws", "log_evidence", "mean_shift", "sd_error"], NUMBER
)
_REACH = record("reach", Reach, low=NUMBER, high=NUMBER, far_below=NUMBER, far_above=NUMBER)
_DRIFT = record("drift", Drift, gradient=ARRAY, strain=NUMBER, by_chance=NUMBER)
_BATCHES = record(
    "batches",
    Batches,
    sizes=listed(COUNT),
    checksums=listed(COUNT),
    n_beyond=COUNT,
    drift=optional(_DRIFT),
    sketch=optional(INDICES),
)
_AVERAGE = record(
    "average_row",
    Average,
    total_weight=Key("weight", NUMBER),
    slopes=ARRAY,
    offset=NUMBER,
    responses=ARRAY,
    groups=listed(ARRAY),
)
_OWN_MEANS = record(
    "own_means",
    OwnMeans,
    residuals=record("residual_law", ResidualLaw, values=ARRAY, weights=ARRAY),
    columns=by_name(record("cells", Cells, labels=_NAMES, edges=ARRAY, sums=ARRAY)),
    shift=NUMBER,
    least=NUMBER,
    level_variance=NUMBER,
    gaussian_fit=FLAG,
    centred=FLAG,
    can_smear=FLAG,
)
_HABITS = record(
    "reading",
    Habits,
    decimal=optional(word(".", ",")),
    date_formats=by_name(TEXT),
    missing=_NAMES,
    spelled_codes=Key("spelled", _NAMES),
)
_FILLABLE = record(
    "fillable",
    Fillable,
    name=TEXT,
    labels=_NAMES,
    values=listed(NUMBER),
    origin=NUMBER,
    side=NUMBER,
    mean=NUMBER,
    sd=NUMBER,
    width=Key("width", NUMBER, False),
    low=Key("low", NUMBER, False),
    high=Key("high", NUMBER, False),
    whole=Key("whole", FLAG, False),
    heap=Key("heap", optional(NUMBER), False),
)
_GROUP_MEANS = record(
    "group_means",
    GroupMeans,
    between=ARRAY,
    within=ARRAY,
    counts=ARRAY,
    means=ARRAY,
    tilts=listed(ARRAY),
)
_SERIES_ENDS = record(
    "series_ends", SeriesEnds, covariance=ARRAY, correlations=ARRAY, times=ARRAY, means=ARRAY
)
_IMPUTATION = record(
    "imputation",
    Imputation,
    columns=listed(_FILLABLE),
    law=record("predictor_law", PredictorLaw, logits=listed(ARRAY), slopes=ARRAY, covariance=ARRAY),
    n_filled=by_name(COUNT),
    n_imputations=COUNT,
    missing_information=_NUMBERS,
    groups=Key("groups", by_name(_GROUP_MEANS), False),
    series=Key("series", by_name(_SERIES_ENDS), False),
    traits=Key("traits", by_name(listed(TEXT)), False),
    n_shared=Key("n_shared", by_name(COUNT), False),
)
_CELL = Shape(plain, plain, {"type": ["string", "number", "null"]})


def _with_raw_coefficients(fit: Any, design: Design) -> Any:
    """Compute a fit's raw coefficients from its centred ones, where the file lacks them."""
    if fit.regression is None or (response := fit.responses[0]).coefficients is not None:
        return fit
    raw = raw_coefficients(design.layout, fit.centre, response.centred)
    return replace(fit, responses=(replace(response, coefficients=raw),))


def _state(
    name: str, options: dict[str, Any], family: object = (), estimates: object = (), **parts: Any
) -> State:
    options = _with_whole_numbers(options)
    method = registry.make_method(name, options, RowDesign.of(parts.pop("weights"), options))
    if parts["design"].censored:
        method = method.for_censored(parts["design"].censored)
    method = method.for_terms(parts["design"].layout)
    # The model's name and options say which family and link it has.
    fit = parts["fit"].with_family(method.response_family)
    parts["fit"] = _with_raw_coefficients(fit, parts["design"])
    return State(method=method, **parts)


MODEL = record(
    "model",
    _state,
    spec=_SPEC,
    name=TEXT,
    options=by_name(_OPTION),
    family=Key("family", by_name(TEXT), False),
    estimates=Key("estimates", listed(by_name(_CELL)), False),
    design=_DESIGN,
    weights=optional(TEXT),
    n_dropped=COUNT,
    missing=Key("missing", by_name(COUNT), False),
    reach=Key("reach", by_name(_REACH), False),
    average_row=Key("average", optional(_AVERAGE), False),
    own_means=Key("own_means", optional(_OWN_MEANS), False),
    batches=Key("batches", _BATCHES, False),
    reading=Key("habits", _HABITS, False),
    fitted_on_pandas=Key("fitted_on_pandas", FLAG, False),
    imputation=Key("imputation", optional(_IMPUTATION), False),
    warnings=_NOTICES,
    check=optional(record("check", PosteriorCheck, **_FIGURES, reliable=FLAG)),
    fit=one_of({RegressionFit: viewed(_REGRESSION, _of_regression), GaussianFit: _DENSITIES}),
)


def json_schema() -> dict[str, Any]:
    envelope = {
        "format": {"const": FORMAT},
        "version": {"const": VERSION},
        "written_by": TEXT.schema,
        "checksum": TEXT.schema,
        "model": MODEL.schema,
    }
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object"}
    return {**head, "properties": envelope, "required": list(envelope), "$defs": DEFINITIONS}
