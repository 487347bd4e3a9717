"""Every option of every question, declared once.

The command line's help loads this file, so it imports nothing that is slow.
"""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, TypedDict

from linbayes.common.flags import Flag
from linbayes.io.declared_options import ReadingOptions

if TYPE_CHECKING:
    from linbayes.core.decision.loss import ClassPriors
    from linbayes.io.interop import Data
    from linbayes.model.predicting.request import LossLike

Path = str | os.PathLike[str]
Numbers = Sequence[float] | None
Columns = str | Sequence[str] | None


class Level(TypedDict, total=False):
    """The option for the probability of intervals."""

    level: Annotated[float, Flag("The probability of each interval.", float, 0.95)]


class Units(TypedDict, total=False):
    """The option for the units of a transformed response."""

    units: Annotated[
        str | None,
        Flag('"original" answers a model of log(y) in the units of y.', metavar="original"),
    ]


class Horizon(TypedDict, total=False):
    """The options that say what is asked of a time until an event."""

    time: Annotated[
        float | None,
        Flag("For times: ask of the chance to outlast this one, or of each cause by then.", float),
    ]
    within: Annotated[
        float | None,
        Flag("For times: ask of the mean time lived up to this one, or lost to each cause.", float),
    ]


class LossOption(TypedDict, total=False):
    """The option for the costs of each action."""

    loss: Annotated[
        "LossLike | None",
        Flag(
            "The costs of each action. A loss file has the true classes down its first column, and "
            "the actions across its header.",
            metavar="FILE",
        ),
    ]


class Frequencies(TypedDict, total=False):
    """The option for class frequencies other than those of the training rows."""

    priors: Annotated[
        "ClassPriors | None",
        Flag("The class frequencies where the model is used.", metavar="A=P,B=P"),
    ]


class GivenThreshold(TypedDict, total=False):
    """The option for a threshold that the caller has chosen."""

    threshold: Annotated[
        float | None, Flag("Predict the event at this probability or more.", float)
    ]


class Target(TypedDict, total=False):
    """The options that say what a threshold should achieve."""

    precision: Annotated[
        float | None, Flag("Find the threshold that has this precision on new rows.", float)
    ]
    recall: Annotated[
        float | None, Flag("Find the threshold that catches this share of new events.", float)
    ]
    confidence: Annotated[
        float | None,
        Flag("The chance with which that is to hold. By default it holds on average.", float),
    ]


class Times(TypedDict, total=False):
    """The option for the times at which survival is predicted or scored."""

    times: Annotated[
        Numbers,
        Flag(
            "The times at which to give or score the chance of lasting, and of each cause.",
            float,
            many=True,
        ),
    ]


class Outcomes(Frequencies, Units, Times, total=False):
    """The outcomes that a prediction or a score is of."""

    cuts: Annotated[
        Numbers,
        Flag("Where to split a number into ranges. A cut is in the one below.", float, many=True),
    ]
    labels: Annotated[
        Sequence[Hashable] | None, Flag("A name for each of those ranges.", many=True)
    ]


class Output(TypedDict, total=False):
    """The option for writing a result to a file."""

    output: Annotated[
        Path | None, Flag("Write the result to this CSV, Parquet or Excel file.", metavar="FILE")
    ]


class Batches(TypedDict, total=False):
    """The option for getting a long result in pieces."""

    batches: Annotated[
        bool,
        Flag("Yield the result in frames, as they are made.", bool, False, python_only=True),
    ]


class Explain(ReadingOptions, total=False):
    """The options of `explain`, which `predict` has too."""

    keep: Annotated[
        Sequence[str], Flag("Columns to copy to the result.", str, (), "COLUMNS", many=True)
    ]


class Predict(LossOption, Outcomes, GivenThreshold, Explain, total=False):
    """The options of `predict`."""

    level: Annotated[
        float | None,
        Flag("The probability of each interval: 0.95 in regression, none for classes.", float),
    ]
    quantiles: Annotated[
        Numbers, Flag("Quantiles of a new row, such as 0.1 and 0.9.", float, many=True)
    ]
    since: Annotated[
        str | None,
        Flag("The column of times that the rows have already lasted.", metavar="COLUMN"),
    ]
    history: Annotated[
        "Data",
        Flag(
            "With us(visit | id): the subjects' visits so far, from which their others are "
            "predicted.",
            metavar="FILE",
        ),
    ]
    worth: Annotated[
        Sequence[str] | None,
        Flag(
            "With a loss, and a model that imputes: how far measuring each of these would lower "
            "the row's risk.",
            metavar="COLUMNS",
            many=True,
        ),
    ]
    unseen: Annotated[
        str | None,
        Flag(
            'For a level of a category that the model never saw: "null", or the "average" over the '
            "levels that it knows. By default such a row is an error.",
            metavar="null|average",
        ),
    ]
    total: Annotated[
        bool, Flag("One row, for the sum of the rows' responses or events.", bool, False)
    ]
    by: Annotated[
        Columns,
        Flag("With total, a row for each value of these columns.", metavar="COLUMN", many=True),
    ]
    weights: Annotated[
        str | None,
        Flag("With total, the column that counts each row's copies or trials.", metavar="COLUMN"),
    ]


class Evaluate(Level, Outcomes, GivenThreshold, Target, ReadingOptions, total=False):
    """The options of `evaluate`, besides its loss."""


class Validate(Level, LossOption, Outcomes, GivenThreshold, ReadingOptions, total=False):
    """The options of `validate`."""

    folds: Annotated[
        int | str, Flag('A number of folds, or "loo" to leave out each row.', object, "loo", "K")
    ]
    by: Annotated[
        str | None,
        Flag(
            'A column whose levels are never split. With "loo", one level is left out at a time.',
            metavar="COLUMN",
        ),
    ]
    after: Annotated[
        str | None,
        Flag(
            "A column of times. The later half of the rows is scored, in five folds unless their "
            "number is given, and each is predicted from earlier rows alone.",
            metavar="COLUMN",
        ),
    ]
    seed: Annotated[int | None, Flag("The seed of the split.", int, 0)]


class Diagnose(ReadingOptions, total=False):
    """The options of `diagnose`, which `report` has too."""

    flags: Annotated[
        bool,
        Flag("Write each remedy's options as the command line's.", bool, False, python_only=True),
    ]


class Report(Level, LossOption, Outcomes, Diagnose, total=False):
    """The options of `report`."""

    title: Annotated[str | None, Flag("The page's heading.")]
    of: Annotated[
        str | None, Flag("Open with this column's effect, and rank no others.", metavar="COLUMN")
    ]
    time: Annotated[
        float | str | None,
        Flag("The time or the visit at which that effect is wanted.", metavar="TIME|VISIT"),
    ]
    at: Annotated[
        object, Flag("Its levels or values to compare, each with the first.", metavar="VALUES")
    ]
    given: Annotated[
        Mapping[str, object] | None,
        Flag("Values at which to set other columns for that effect.", metavar="COLUMN=VALUE"),
    ]
    part: Annotated[
        str | None,
        Flag("Tell its effect on this parameter of a curve, or on this cause.", metavar="NAME"),
    ]
    by: Annotated[str | None, Flag("Also score for a new level of this column.", metavar="COLUMN")]
    after: Annotated[str | None, Flag("Also score for later rows, by this time.", metavar="COLUMN")]


class Coefficients(Level, total=False):
    """The options of `coefficients`."""

    part: Annotated[str | None, Flag("Another of the model's formulas, such as noise, or a cause.")]
    times: Annotated[
        Numbers, Flag("The times at which to give ratios that vary with time.", float, many=True)
    ]


class FindThreshold(LossOption, Target, Frequencies, ReadingOptions, total=False):
    """The options of `threshold`."""


class Average(Level, Units, Horizon, ReadingOptions, total=False):
    """The options that say which average of the predictions a question is about."""

    by: Annotated[
        Columns, Flag("Average within each value of these columns.", metavar="COLUMN", many=True)
    ]
    given: Annotated[
        Mapping[str, object] | None,
        Flag("Values at which to set other columns first.", metavar="COLUMN=VALUE"),
    ]
    groups: Annotated[
        str | None,
        Flag(
            'Groups stand for their "population", as they do by default where a column is set, or '
            'are "known" and keep their own effects.',
            metavar="known",
        ),
    ]
    weights: Annotated[
        str | None,
        Flag(
            "The column that says how much each row counts, such as a census's counts. By default "
            "rows count by the model's own weights and trials, if they have those.",
            metavar="COLUMN",
        ),
    ]


class Part(TypedDict, total=False):
    """The option that asks about one parameter of a curve, or one of several causes."""

    part: Annotated[
        str | None,
        Flag("Ask about this parameter of a curve, such as ed50, or this cause.", metavar="NAME"),
    ]


class Means(Average, Part, total=False):
    """The options of `means`, which `effects` has too."""

    at: Annotated[
        object,
        Flag(
            "The levels or values to set. With several columns, give them by column.",
            metavar="[COLUMN=]VALUES",
        ),
    ]
    simultaneous: Annotated[
        bool,
        Flag(
            "Intervals and tests that hold for the whole table: Tukey's for all pairs, and "
            "otherwise Dunnett's.",
            bool,
            False,
        ),
    ]


class Effects(Means, total=False):
    """The options of `effects`."""

    ratio: Annotated[
        bool, Flag("Divide the means, where otherwise they are subtracted.", bool, False)
    ]
    pairs: Annotated[
        bool, Flag("Compare all pairs, with Holm's adjustment of the p-values.", bool, False)
    ]


class Inverse(Average, total=False):
    """The options of `inverse`."""

    part: Annotated[str | None, Flag("Of several causes, solve for this one.", metavar="CAUSE")]
    readings: Annotated[
        int | None,
        Flag(
            "Each value is the average of this many new readings, whose noise the interval then "
            "includes. By default a value is an exact mean.",
            int,
            metavar="N",
        ),
    ]
    between: Annotated[
        Sequence[object] | None,
        Flag("Look only between these two values of the column.", metavar="LOW,HIGH", many=True),
    ]


class Aim(Horizon, ReadingOptions, total=False):
    """The options that say what `best`, `suggest` and `plan` aim at."""

    goal: Annotated[
        str | float | None,
        Flag(
            '"max", "min" or a target, for the mean response in its own units or for the event\'s '
            "probability.",
            object,
            metavar="max|min|TARGET",
        ),
    ]
    cost: Annotated[
        str | None,
        Flag(
            "A column of the options, or arithmetic of them, that counts against the goal.",
            metavar="COLUMN",
        ),
    ]
    value: Annotated[
        str | None,
        Flag(
            'What the goal is about, as arithmetic of the columns and the mean response: "(price - '
            '40) * sales". With it, the default goal is "max".',
            metavar="EXPRESSION",
        ),
    ]
    data: Annotated[
        "Data",
        Flag("Rows to average over, for the columns that the options don't set.", metavar="FILE"),
    ]


class Best(Level, Aim, total=False):
    """The options of `best`."""


class Count(TypedDict, total=False):
    """The option for the number of rows that `suggest` gives."""

    n: Annotated[int, Flag("How many rows to suggest.", int, 1)]


class Suggest(Aim, Output, total=False):
    """The options of `suggest`, besides its count."""

    blanks: Annotated[
        bool,
        Flag(
            "Add an empty column for all else that update will read. A file always has them.",
            bool,
            False,
            python_only=True,
        ),
    ]


class Plan(Aim, total=False):
    """The options of `plan`."""

    term: Annotated[
        str | None,
        Flag("A coefficient, for its error afterwards and the chance that it will be clear of 0."),
    ]
    options: Annotated[
        "Data", Flag("The options to choose among, for the gain.", metavar="FILE|COLUMN=VALUES")
    ]


class Export(Units, total=False):
    """The options of `scorer`, `to_sql` and `to_python`."""

    outcome: Annotated[
        Hashable, Flag("The class or the response to score, where there are several.")
    ]
    link: Annotated[
        bool, Flag("Give the linear predictor, such as the log odds, and no mean.", bool, False)
    ]


QUESTIONS: dict[str, tuple[type, ...]] = {
    "predict": (Output, Batches, Predict),
    "explain": (Output, Batches, Explain),
    "evaluate": (LossOption, Evaluate),
    "validate": (Validate,),
    "diagnose": (Diagnose,),
    "coefficients": (Coefficients,),
    "report": (Report,),
    "threshold": (FindThreshold,),
    "update": (ReadingOptions,),
    "summary": (Level,),
    "scales": (Level,),
    "groups": (Level,),
    "contrast": (Level, Part),
    "covariance": (),
    "anova": (),
    "means": (Means,),
    "effects": (Effects,),
    "inverse": (Inverse,),
    "best": (Best,),
    "suggest": (Count, Suggest),
    "plan": (Plan,),
    "boundary": (LossOption,),
    "check": (ReadingOptions,),
    "sample": (ReadingOptions,),
    "to_arviz": (ReadingOptions,),
    "scorer": (Export,),
    "to_sql": (Export,),
    "to_python": (Export,),
}
"""The options of each method of `Model`. Its command, where it has one, takes the same."""
