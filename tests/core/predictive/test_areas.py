import numpy as np
import pytest

import linbayes as lb
from linbayes.core.predictive.areas import SteppedHazard
from tests.support import close, table, with_bounds


@pytest.mark.parametrize(("n_steps", "error"), [(1, 1e-12), (40, 1e-9), (5000, 3e-5)])
def test_areas_are_the_sums_over_every_step(n_steps, error):
    rng = np.random.default_rng(0)
    times = np.append(0.0, rng.exponential(size=n_steps).cumsum())
    hazards = np.append(
        0.0, (rng.exponential(size=n_steps - 1) / np.arange(n_steps, 1, -1)).cumsum()
    )
    risks, amounts = np.geomspace(0.01, 100, 60), times[-1] * rng.uniform(size=60) ** 3
    amounts[:3] = 0.0, times[1], times[-1]
    survival = np.exp(-np.outer(risks, hazards))
    before = np.clip(amounts[:, None] - times[:-1], 0.0, np.diff(times))
    below, above = SteppedHazard(times, hazards).areas(risks, amounts)
    close(below, ((1 - survival) * before).sum(axis=1), 10 * error, 1e-12)
    close(above, (survival * (np.diff(times) - before)).sum(axis=1), 0, error * times[-1] / 10)


@pytest.mark.parametrize("n_rows", [80, 4000])
@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("model", ["cox", "bayes-hazard"])
def test_expected_shortfalls_are_the_areas_under_the_models_own_curve(model, rounded, n_rows):
    data = with_bounds(table(n_rows))
    data = data.with_columns(data["u"].ceil()) if rounded else data
    state = lb.fit("Surv(u, e) ~ a + b + strata(g)", data, model)._state
    (chunk,) = state.table(data.sort(data["a"] - data["b"])[:4]).chunks(state.design.predictors)
    shares = (np.arange(4000) + 0.5) / 4000
    (few,) = state.fit.predictives(state.design.encode(chunk))
    (many,) = state.fit.predictives(state.design.encode(chunk.take(np.tile(range(4), 4000))))
    amount = np.minimum(np.array([0.5, 1.2, 1.9, 0.8]), few.last / 2)

    def area(side, start, stop):
        tails = many.cdf_and_sf((start + shares[:, None] * (stop - start)).ravel())
        return tails[side].reshape(-1, 4).mean(axis=0) * (stop - start)

    below, above = few.partial_expectations(amount)
    close(below, area(0, 0.0, amount), 2e-3, 1e-4)
    is_known = few.cdf_and_sf(few.last)[1] < 1e-3
    assert (np.isfinite(above) == is_known).all()
    assert is_known.any() or n_rows < 100
    of_reference = 1.5e-3 if rounded else 1e-4  # its own error, which is largest at jumps
    expected = area(1, amount, few.last)[is_known]
    close(above[is_known], expected, 2e-3 if n_rows < 100 else 2e-4, of_reference)


@pytest.mark.parametrize("n_rows", [40, 3000])
def test_a_cox_medians_interval_is_where_the_ends_of_survivals_first_pass_a_half(n_rows):
    data = with_bounds(table(n_rows))
    state = lb.fit("Surv(u, e) ~ a + b", data, "cox")._state
    (chunk,) = state.table(data[:8]).chunks(state.design.predictors)
    times = data.filter("e")["u"].sort().to_numpy()
    (few,) = state.fit.predictives(state.design.encode(chunk))
    (many,) = state.fit.predictives(state.design.encode(chunk.take(np.tile(range(8), len(times)))))
    at = np.repeat(times, 8)
    is_past = many._log_hazard_interval(0 * at, at, 0.9).reshape(2, -1, 8) >= np.log(np.log(2))
    first = np.where(is_past.any(axis=1), times[is_past.argmax(axis=1)], np.nan)
    close(few.mean_interval(0.9), first[::-1])


@pytest.mark.parametrize("n_rows", [40, 600])
def test_survivals_interval_ends_at_a_half_at_the_ends_of_the_medians(n_rows):
    data = with_bounds(table(n_rows))
    state = lb.fit("Surv(u, e) ~ s(a) + (1 | h)", data, "bayes-hazard")._state
    (chunk,) = state.table(data[:20]).chunks(state.design.predictors)
    (predictive,) = state.fit.predictives(state.design.encode(chunk))
    for side, times in zip((1, 0), predictive.mean_interval(0.9), strict=True):
        ends = predictive._log_hazard_interval(np.zeros(20), np.nan_to_num(times, nan=1.0), 0.9)
        assert np.isfinite(times).sum() > 5
        close(ends[side][np.isfinite(times)], np.log(np.log(2)), 1e-6)
