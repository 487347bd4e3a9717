"""Post-stratification: a survey's model averaged over each area of a census."""

from functools import partial

import numpy as np
import polars as pl
from scipy.special import expit

import linbayes as lb
from benchmarks.harness import header, row, seconds

_CELLS = 24  # in each area: six ages by four levels of education
_AREAS = 10_000


def run() -> None:
    rng = np.random.default_rng(0)
    area, cell = np.divmod(np.arange(_AREAS * _CELLS), _CELLS)
    income = rng.normal(size=_AREAS)[area]
    eta = 0.4 * income + rng.normal(0, 0.5, _AREAS)[area] + rng.normal(0, 0.4, 6)[cell // 4]
    census = pl.DataFrame(
        {
            "area": area,
            "income": income,
            "age": cell // 4,
            "education": np.array(list("abcd"))[cell % 4],
            "people": rng.integers(1, 400, len(area)),
        }
    )
    asked = rng.integers(len(census), size=20_000)
    survey = census[asked].with_columns(
        yes=rng.random(len(asked)) < expit(eta[asked]),
        score=eta[asked] + rng.normal(size=len(asked)),
    )
    header()
    for response, name in (("yes", "bayes-logistic"), ("score", "bayes-linear")):
        model = lb.fit(f"{response} ~ income + education + (1 | age) + (1 | area)", survey, name)
        by_area = partial(model.means, None, by="area", weights="people")
        ours = seconds(partial(by_area, census))
        work = f"`means` of {_AREAS:,} areas, {len(census):,} cells, `{name}`"
        theirs = seconds(partial(model.predict, census, level=0.95))
        row(work, ours, "`predict` with `level`", theirs)
        quarter = seconds(partial(by_area, census[: len(census) // 4]))
        row(work, ours, "Four times that of a quarter of the areas", 4 * quarter, 0.8)
