import random
import warnings

import formulaic
import numpy as np
import polars as pl
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import linbayes as lb
from linbayes.io.open import open_table
from linbayes.io.options import Reading
from tests import support
from tests.support import close, quick_and_long, same_tables, table

RNG = np.random.default_rng(0)
DATA = pl.DataFrame(
    {
        **{name: RNG.uniform(1, 3, 300) for name in ("y", "a", "b")},
        "f": RNG.choice(list("uvw"), 300),
        "g": RNG.choice(list("pq"), 300),
        "n": RNG.choice([2, 10, 5], 300),
    }
)
FACTORS = st.sampled_from(["a", "b", "f", "g", "C(n)", "log(a)", "I(b**2)", "scale(n)"])
TERMS = st.recursive(
    FACTORS,
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from([" + ", " * ", ":"]), inner).map("".join),
        st.tuples(inner, st.sampled_from([" + ", " - "]), inner).map(lambda p: f"({''.join(p)})"),
        st.just("(a + f + g)**2"),
    ),
    max_leaves=5,
)


def design(formula, data=DATA):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = lb.fit(formula, data, "ridge")
    found = model._state.design
    x = found.encode(open_table(data, Reading()).head(found.kinds)).x
    x = x if isinstance(x, np.ndarray) else x.toarray()
    x = np.column_stack([np.ones(len(x))] * found.layout.intercept + [x])
    return dict(zip(found.layout.terms, x.T, strict=True))


@pytest.mark.slow
@settings(max_examples=200)
@given(TERMS, st.sampled_from(["{}", "{} - 1", "0 + {}"]))
def test_designs_match_formulaic(terms, template):
    formula = "y ~ " + template.format(f"b + {terms}")
    theirs = formulaic.model_matrix(formula, DATA.to_pandas()).rhs
    try:
        ours = design(formula)
    except lb.InputError as error:  # formulaic lets a term be removed that isn't there
        assume("is not among those before it" not in str(error))
        raise
    x, rank = np.column_stack(list(ours.values())), np.linalg.matrix_rank
    assert x.shape == theirs.shape
    assert rank(x) == rank(theirs) == rank(np.hstack([x, theirs]))
    for name in ours.keys() & set(theirs):
        close(ours[name], theirs[name], 1e-12, 1e-14)


@pytest.mark.parametrize(
    "terms",
    [
        "a * f",
        "f:g",
        "0 + f:g",
        "a:f",
        "f + f:g",
        "f * g * a",
        "(a + b + f)**2 - a:b",
        "C(n) + I(a**2) - 1",
        "center(a) + exp(-b) + sqrt(abs(a - 2))",
    ],
)
def test_names_and_order_match_formulaic(terms):
    theirs = formulaic.model_matrix(f"y ~ {terms}", DATA.to_pandas(), context={"sqrt": np.sqrt}).rhs
    ours = design(f"y ~ {terms}")
    assert list(ours) == list(theirs)
    close(np.column_stack(list(ours.values())), theirs, 1e-12, 1e-14)


def test_arithmetic_follows_the_usual_precedence():
    a, b = DATA["a"].to_numpy(), DATA["b"].to_numpy()
    found = design(
        'y ~ 0 + I(-a**2 + 2^-b / 3 * (a - b - 1)) + I((a > 2) * b) + I(b * (f == "v")) + '
        "I(center(log(a))**2)"
    )
    expected = [
        -(a**2) + 2**-b / 3 * (a - b - 1),
        (a > 2) * b,
        b * (DATA["f"] == "v").to_numpy(),
        (np.log(a) - np.log(a).mean()) ** 2,
    ]
    close(list(found.values()), expected, 1e-12)


def test_names_in_any_script_and_case():
    data = DATA.rename(
        {"y": "体重", "a": "Sepal.Length", "b": "dose (mg)", "f": "^x$", "g": "X", "n": "x"}
    )
    names = list(design("体重 ～ sepal.length ＋ `dose (mg)` + `^x$` + X + x", data))
    assert names == [
        "Intercept",
        "Sepal.Length",
        "dose (mg)",
        "^x$[T.v]",
        "^x$[T.w]",
        "X[T.q]",
        "x",
    ]
    with pytest.raises(lb.InputError, match='could be "Ab" or "aB"'):
        lb.fit("y ~ ab", DATA.rename({"a": "Ab", "b": "aB"}))


@pytest.mark.parametrize("model", ["bayes-linear", "bayes-logistic", "ols"])
@pytest.mark.parametrize("terms", ["g", "a * g", "g * h", "g:h", "a + a:g:h", "poly(a, 2) * g"])
def test_the_baseline_changes_nothing(model, terms):
    data = table().with_columns(h=pl.col("w") > 1)
    formula = f"{'c' if model == 'bayes-logistic' else 'y'} ~ {terms}"
    baseline = {"g": "south"} | ({"h": True} if "h" in terms else {})
    usual, other = lb.fit(formula, data, model), lb.fit(formula, data, model, baseline=baseline)
    assert usual.coefficients()["term"].to_list() != other.coefficients()["term"].to_list()
    same_tables(other.predict(data), usual.predict(data))
    close(other.stats.get("log_evidence", 0), usual.stats.get("log_evidence", 0))


@pytest.mark.parametrize("model", ["bayes-linear", "bayes-logistic", "ols", "logistic"])
def test_shifting_x_changes_no_polynomial(model):
    data = table().with_columns(a=(pl.col("a") * 64).round() / 64)
    moved, formula = (
        data.with_columns(pl.col("a") + 1e6),
        f"{'c' if 'log' in model else 'y'} ~ poly(a, 5)",
    )
    same_tables(
        lb.fit(formula, moved, model).predict(moved), lb.fit(formula, data, model).predict(data)
    )


def test_the_event_and_a_declared_order():
    data = table()
    usual = lb.fit("c ~ a", data, "logistic").coefficients()["estimate"]
    close(lb.fit("c ~ a", data, "logistic", event="no").coefficients()["estimate"], -usual)
    declared = data.with_columns(pl.col("g").cast(pl.Enum(["south", "unused", "north", "east"])))
    for frame in (declared, declared.to_pandas()):
        assert list(lb.fit("y ~ g", frame).coefficients()["term"])[1:] == [
            "g[T.north]",
            "g[T.east]",
        ]
    assert list(design('y ~ C(f, baseline="w")'))[1] == "C(f, baseline='w')[T.u]"


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ a + + ", r"character 9.*\n  y ~ a \+ \+ \n {10}\^"),
        ("y ~ a * (b + f", r'expected "\)"'),
        ("y a", 'no "~"'),
        ("y ~ a**2", r"I\(x \*\* 2\)"),
        ("y ~ a / 2", r"write I\("),
        ("y ~ lg(a)", 'Did you mean "log"'),
        ("y ~ __import__('os')", "no function"),
        ("y ~ log(a - 2)", r"log\(a - 2\) is infinite or undefined in row \d+, where a is 1\."),
        ("y ~ log(f)", r'f has "[uvw]" \(row 1\)'),
        ("y ~ y + a", "both sides"),
        ("y ~ poly(a, 1000)", "from 0 to 30"),
        ("y ~ " + "(" * 500 + "a" + ")" * 500, "nesting is limited"),
        ("y ~ " + "a + " * 30_000 + "a", "limited to 100,000 characters"),
        ("y ~ I(" + "a + " * 3000 + "a)", "limited to 200 operations"),
        ("y ~ (" + " + ".join(f"I(a + {k})" for k in range(60)) + ")**6", "too many terms"),
        ("y ~ gauss(a, 900):gauss(b, 900)", "limit of 50,000 columns"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_formulas_get_a_message(formula, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, DATA)


@pytest.mark.filterwarnings("ignore::UserWarning")
@quick_and_long("repeats", (400,), (2000,))
def test_fuzzed_formulas_fit_or_raise_input_error(repeats):
    pieces = [
        *"yabfgn+-*:()()~.,01`'\"[]=<^ \x00中",
        "**",
        "==",
        "1e999",
        "2",
        "99",
        "0.5",
        "width=",
        "centres=[1,2]",
        "baseline=",
        '"u"',
        "C(n)",
        "a + ",
        " + b",
    ]
    pieces += [f"{name}(" for name in ("I", "C", "log", "exp", "poly", "gauss", "sigmoid", "scale")]
    seeds = [
        "y ~ a * f + poly(b, 2)",
        "g ~ gauss(a, 3, width=1) + C(n, 5)",
        "log(y) + a ~ (. - g)**2 - 1",
        'I(y > 2) ~ I(a / (b - 1)) : I(f == "u")',
    ]
    rng, fitted = random.Random(0), 0
    for _ in range(repeats):
        text = rng.choice(seeds)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *pieces]) + text[at + rng.choice([0, 0, 1, 3]) :]
        try:
            lb.fit(text, DATA.head(60)).predict(DATA.head(3))
            fitted += 1
        except lb.InputError:
            pass
    assert fitted > repeats / 40


@pytest.mark.parametrize(
    "nested, spelled",
    [
        ("g/a", "g + g:a"),
        ("g/k/a", "g + g:k + g:k:a"),
        ("(g + k)/a", "g + k + g:k:a"),
        ("g/(a + b)", "g + g:a + g:b"),
        ("b + g/a + (1 | g/h)", "b + g + g:a + (1 | g) + (1 | g:h)"),
    ],
)
@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
def test_a_slash_nests_as_in_r(nested, spelled):
    found, expected = (lb.fit(f"y ~ {terms}", support.table()) for terms in (nested, spelled))
    assert found.coefficients().equals(expected.coefficients())


def test_a_slash_after_a_number_may_have_been_meant_as_a_ratio():
    with pytest.warns(lb.DataWarning, match=r"For a ratio write I\(a / x\)"):
        lb.fit("y ~ a / b", support.table())
