"""A subject counts once, however its follow-up is split into spans."""

import re

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from polars.testing import assert_frame_equal

import linbayes as lb
from linbayes.display.evaluation import describe_evaluation
from linbayes.model.diagnostics import diagnosis
from tests.support import TIMES, close, run, same_tables

WHOLE, SPANS = "Surv(t, e) ~ ", "Surv(a, b, e) ~ "


def patients(n=120, seed=0):
    rng = np.random.default_rng(seed)
    z, arm = rng.normal(size=n), rng.choice(["p", "q"], n)
    life = 4 * np.exp(-0.6 * z + 0.4 * (arm == "q")) * rng.weibull(1.3, n)
    watched = rng.uniform(2, 9, n)
    columns = {"z": z, "arm": arm, "t": np.minimum(life, watched), "e": life < watched}
    return pl.DataFrame({"id": [f"p{at}" for at in rng.permutation(n)], **columns})


def split(data, cuts=(0.7, 1.5, 2.5, 4, 6)):
    """Cut every row at these times. The first spans come first, in the order of the rows."""
    data = data if "a" in data.columns else data.rename({"t": "b"}).with_columns(a=0.0)
    a, b = pl.col("a"), pl.col("b")
    parts = [
        data.filter(a < stop, b > start).with_columns(
            a=a.clip(start), b=b.clip(None, stop), e=pl.col("e") & (b <= stop)
        )
        for start, stop in zip([0, *cuts], [*cuts, np.inf], strict=True)
    ]
    return pl.concat(parts)


def treated_later(n=120, seed=0):
    """Each patient starts a treatment at a time of their own, if they last until then."""
    rng = np.random.default_rng(seed)
    z, begun, spent = rng.normal(size=n), rng.uniform(0.2, 4, n), rng.exponential(size=n)
    rate = 0.3 * np.exp(0.7 * z)
    life = np.where(spent < rate * begun, spent / rate, begun + (spent / rate - begun) / 0.4)
    end = np.minimum(life, rng.uniform(3, 9, n))
    rows = pl.DataFrame({"id": np.arange(n), "z": z, "e": life == end, "b": end, "at": begun})
    late = pl.col("b") > pl.col("at")
    before = rows.with_columns(a=0.0, on=0.0, b=pl.min_horizontal("b", "at"), e=pl.col("e") & ~late)
    return pl.concat([before, rows.filter(late).with_columns(a="at", on=1.0)]).drop("at")


def same_scores(actual, expected):
    for name, value in expected.items():
        wanted = pytest.approx(value, rel=1e-6) if isinstance(value, float) else value
        assert actual[name] == wanted, name


def drawn(plot, *arguments, **options):
    ax = plot(*arguments, ax=Figure().subplots(), **options)
    lines = [np.ravel(line.get_xydata()) for line in ax.lines]
    return np.concatenate(lines), [text.get_text() for text in ax.texts]


def same_answers(model, rows, other, other_rows):
    same_tables(model.coefficients(), other.coefficients(), 1e-6)
    for ask in (
        lambda m, d: m.means("z", d, at=[-1, 1], time=3),
        lambda m, d: m.effects("z", d, within=3),
    ):
        same_tables(ask(model, rows), ask(other, other_rows), 1e-5)
    for score in (
        lambda m, d: m.evaluate(d, times=[3]),
        lambda m, d: m.validate(d, folds=3, times=[3]),
    ):
        same_scores(score(model, rows), score(other, other_rows))
    unnamed = pl.col("finding").str.replace_all(r"Surv\(.*?\)", "the time")
    findings = (
        m.diagnose(d).with_columns(unnamed) for m, d in [(model, rows), (other, other_rows)]
    )
    assert_frame_equal(*findings, rel_tol=1e-6)
    for plot in lb.plot.survival, lb.plot.quantile_residuals:
        (lines, texts), expected = drawn(plot, model, rows), drawn(plot, other, other_rows)
        close(lines, expected[0], 1e-6, 1e-8)
        assert texts == expected[1]


@pytest.mark.parametrize("name", [*TIMES, "tobit", "bayes-linear", "bayes-student"])
def test_splitting_changes_no_fit_mean_score_or_plot(name):
    whole = patients()
    if name not in TIMES:  # of a number, for which an entry at 0 is a late one
        whole = whole.with_columns(a=0.0, b="t")
        rows = split(whole.drop("t"))
        each = lb.fit(SPANS + "z", rows, name, subject="id"), lb.fit(SPANS + "z", whole, name)
        same_tables(each[0].means("z", rows, at=[0]), each[1].means("z", whole, at=[0]), 1e-6)
        same_scores(each[0].evaluate(rows), each[1].evaluate(whole))
        return
    spans = split(whole)
    model = lb.fit(SPANS + "arm + scale(z)", spans, name, subject="id")
    plain = lb.fit(WHOLE + "arm + scale(z)", whole, name)
    same_answers(model, spans, plain, whole)
    assert (model.stats["n_subjects"], model.stats["n_spans"]) == (len(whole), len(spans))
    for key in {"bic", "log_evidence", "n_events"} & plain.stats.keys():
        assert model.stats[key] == pytest.approx(plain.stats[key], rel=1e-7)


@pytest.mark.parametrize("name", ["cox", "bayes-hazard", "weibull"])
def test_further_splitting_changes_nothing_where_columns_change(name):
    rows = treated_later()
    finer = pl.concat([split(rows.filter(on=0.0)), split(rows.filter(on=1.0))])
    model, other = (lb.fit(SPANS + "z + on", d, name, subject="id") for d in (rows, finer))
    same_answers(model, rows, other, finer)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cox", "bayes-weibull"])
def test_leaving_one_out_and_comparing_count_subjects(name):
    whole = patients(40)
    spans = split(whole)
    model, plain = lb.fit(SPANS + "z", spans, name, subject="id"), lb.fit(WHOLE + "z", whole, name)
    same_scores(model.validate(spans, times=[3]), plain.validate(whole, times=[3]))
    if name != "cox":
        found = lb.compare([SPANS + "z", SPANS + "arm"], spans, name, subject="id", times=[3])
        expected = lb.compare([WHOLE + "z", WHOLE + "arm"], whole, name, times=[3])
        same_tables(found.drop("formula"), expected.drop("formula"), 1e-6)


@pytest.mark.slow
def test_a_subject_is_left_out_whole():
    rows = treated_later(25)
    fit = lambda data: lb.fit(SPANS + "z + on", data, "weibull", subject="id")  # noqa: E731
    logs = [
        fit(rows.filter(pl.col("id") != own)).evaluate(rows.filter(id=own))["log_score"]
        for own in range(25)
    ]
    scores = fit(rows).validate(rows)
    assert scores["n_subjects"] == 25
    close(scores["log_score"], np.mean(logs), 1e-6)
    table = lb.compare([SPANS + "z + on", SPANS + "z"], rows, "weibull", subject="id")
    close(table["loo_log_score"][0], np.mean(logs), 1e-6)
    assert table["n_rows"].to_list() == [25, 25]
    assert table["loo_difference_se"].is_not_null().all()
    close(table["bic"][0] - table["aic"][0], 4 * (np.log(25) - 2))


def test_a_column_that_changes_parts_no_subject_between_folds():
    rows = treated_later(60).with_columns(ward=pl.col("id") % 3, day=pl.col("id") * 1.0)
    moved = rows.with_columns(
        ward=pl.col("ward") + pl.col("on"), day=pl.col("day") + 99 * pl.col("on")
    )
    model = lb.fit(SPANS + "z + on", rows, "weibull", subject="id")
    for how in {"by": "ward"}, {"after": "day", "folds": 2}:
        same_scores(model.validate(moved, **how), model.validate(rows, **how))


def test_averages_and_the_brier_score_are_as_at_the_first_span():
    rows = treated_later().sample(fraction=1, shuffle=True, seed=0)
    model, first = lb.fit(SPANS + "z + on", rows, "weibull", subject="id"), rows.filter(a=0.0)
    chances = model.predict(first.with_columns(z=1.0), times=[2])["p_after_2"]
    close(model.means("z", rows, at=[1], time=2)["estimate"][0], chances.mean(), 1e-6)
    # Nobody is censored before time 3, so the score needs no weights.
    ends = rows.group_by("id").agg(end=pl.col("b").max())
    alive = first.join(ends, on="id", how="left", maintain_order="left")["end"] > 2
    errors = (model.predict(first, times=[2])["p_after_2"] - alive) ** 2
    scores = model.evaluate(rows, times=[2])
    close(scores["brier_2"], errors.mean())
    close(scores["log_score"] * len(first), model.stats["log_likelihood"], 1e-7)
    assert "Scored on 120 subjects" in str(describe_evaluation(scores))
    assert drawn(lb.plot.survival, model, rows)[1][0] == "120"
    # A table of baselines needs neither labels nor times.
    same_tables(
        model.means("on", first.select("z"), at=[0], time=2),
        model.means("on", rows, at=[0], time=2),
    )


@pytest.mark.parametrize("kind", ["count", "sampling"])
def test_weights_are_of_subjects(kind):
    whole = patients(60).with_columns(w=pl.int_range(60) % 3 + 1)
    spans, options = split(whole), {"weights": "w", "weight_type": kind}
    model = lb.fit(SPANS + "z", spans, "weibull", subject="id", **options)
    same_answers(model, spans, lb.fit(WHOLE + "z", whole, "weibull", **options), whole)


@pytest.mark.slow
def test_a_hole_is_filled_once_for_each_subject():
    whole = patients(60).with_columns(z=pl.when(pl.int_range(60) % 6 > 0).then("z"))
    model = lb.fit(SPANS + "z + arm", split(whole), "cox", subject="id", impute=True)
    plain = lb.fit(WHOLE + "z + arm", whole, "cox", impute=True)
    same_tables(model.coefficients(), plain.coefficients(), 1e-6)


@pytest.mark.slow
def test_a_sample_holds_whole_subjects(monkeypatch, tmp_path):
    monkeypatch.setattr(diagnosis, "MOST_ROWS", 70)
    spans, pages = split(patients()), []
    for rows in spans, split(patients(), [1, 3]):
        lb.fit(SPANS + "z", rows, "weibull", subject="id").report(rows, tmp_path / "page.html")
        pages.append((tmp_path / "page.html").read_text())
    for pattern in r"Where z is [^<]*", r"Given two rows[^<]*":
        assert re.search(pattern, pages[0])[0] == re.search(pattern, pages[1])[0]
    assert f"learned from 120 subjects in {len(spans)} spans" in pages[0]


def test_every_source_and_a_saved_model_agree(tmp_path):
    dask = pytest.importorskip("dask.dataframe")
    rows = split(treated_later(60))
    model = lb.fit(SPANS + "z + on", rows, "cox", subject="id")
    for at, part in enumerate(rows.iter_slices(70)):
        part.write_csv(tmp_path / f"part{at}.csv")
    files, saved = tmp_path / "part*.csv", tmp_path / "model.json"
    run("fit", files, SPANS + "z + on", "--model", "cox", "--subject", "id", "-o", saved)
    remote = dask.from_pandas(rows.to_pandas(), npartitions=3)
    for other, data in (
        (lb.load(saved), files),
        (lb.fit(SPANS + "z + on", remote, "cox", subject="id"), remote),
    ):
        same_scores(
            other.validate(data, folds=2, times=[3]), model.validate(rows, folds=2, times=[3])
        )
        close(
            other.effects("z", data, time=3)["estimate"],
            model.effects("z", rows, time=3)["estimate"],
        )
        assert f"{len(rows)} spans of 60 subjects" in str(other.summary())


def test_questions_of_unlabelled_spans_are_refused(tmp_path):
    spans = split(patients())
    model = lb.fit(SPANS + "z + arm", spans, "cox")
    assert len(model.predict(spans)) == len(spans)
    for ask in (
        lambda: model.means("arm", spans, time=3),
        lambda: model.effects("arm", spans, time=3),
        lambda: model.evaluate(spans),
        lambda: model.validate(spans, folds=3),
        lambda: model.diagnose(spans),
        lambda: model.report(spans, tmp_path / "page.html"),
        lambda: lb.plot.survival(model, spans),
        lambda: lb.compare([SPANS + "z"], spans, "weibull"),
    ):
        with pytest.raises(lb.InputError, match=r'subject="id" \(--subject id\).*subject=False'):
            ask()
    with pytest.raises(lb.InputError, match="Add the subject's column, id"):
        lb.fit(SPANS + "z", spans, "cox", subject="id").evaluate(spans.drop("id"))
    spans.write_csv(file := tmp_path / "spans.csv")
    run("fit", file, SPANS + "z", "--model", "cox", "--subject", "false", "-o", tmp_path / "m.json")
    assert lb.load(tmp_path / "m.json").evaluate(spans)["n_rows"] == len(spans)


def late_entries(seed, n, share_late=1.0, longest=10, scale=6):
    """One row for each subject, in whole years."""
    rng = np.random.default_rng(seed)
    a = rng.integers(1, longest, n) * (rng.random(n) < share_late)
    columns = {"a": a, "b": a + np.ceil(rng.exponential(scale, n)), "e": rng.random(n) < 0.5}
    others = {"z": rng.normal(size=n).round(2), "on": rng.integers(2, size=n), "id": np.arange(n)}
    return pl.DataFrame(columns | others)


@pytest.mark.parametrize("n", [12, 60, 2000])
@pytest.mark.parametrize(
    ("share_late", "longest", "scale"), [(1, 10, 6), (0.2, 5, 3), (1, 300, 400)]
)
def test_late_entries_that_meet_exits_by_chance_are_not_spans(n, share_late, longest, scale):
    model = lb.fit(SPANS + "on", late_entries(0, 200), "cox")
    for seed in range(10):
        assert model.evaluate(late_entries(seed, n, share_late, longest, scale))["n_rows"] == n


@pytest.mark.parametrize(
    "rows",
    [
        split(late_entries(0, 200).cast({"a": float}), [5, 10, 15]).drop("z"),  # by the label alone
        split(late_entries(0, 200).cast({"a": float}), [5, 10, 15]).drop("id"),  # by a trait
        treated_later().drop("id", "z"),  # as every late row goes on from another
        treated_later().drop("id", "z").with_columns(a=pl.col("a").clip(pl.col("b") / 1e3)),
        split(treated_later(5)),
    ],
)
def test_spans_are_told_in_any_shape(rows):
    with pytest.raises(lb.InputError, match="look like spans"):
        lb.fit(SPANS + "on", late_entries(0, 200), "cox").evaluate(rows)


def test_bad_subjects_are_refused():
    whole = patients(30)
    with pytest.raises(lb.InputError, match=r'the arm "p" are at risk at once.*cluster="arm"'):
        lb.fit(WHOLE + "z", whole, "cox", subject="arm")
    with pytest.raises(lb.InputError, match='give cluster="id"'):
        lb.fit("t ~ z", whole, subject="id")
    with pytest.raises(lb.InputError, match="name of one column"):
        lb.fit(WHOLE + "z", whole, "cox", subject=True)
    rows = treated_later(30)
    with pytest.raises(lb.InputError, match="nothing says which is the first"):
        lb.fit(SPANS + "z + on", rows, "cox", subject="id").means(
            "z", rows.drop("a"), at=[0], time=1
        )
