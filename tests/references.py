"""Yardsticks that the tests and the accuracy benchmark share."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import polars as pl
from scipy import optimize, stats
from scipy.special import log_softmax, logit, logsumexp, softmax

import linbayes as lb
from tests.rates import holds
from tests.support import SHARED


def digits(found, certified):
    errors = [
        abs(a - float(b)) / (abs(float(b)) or 1) for a, b in zip(found, certified, strict=True)
    ]
    return -np.log10(max(*errors, 1e-15))


def nist_formula(case):
    terms = f"poly(x, {case['degree']})" if case["degree"] else "."
    return f"y ~ {terms}{'' if case['intercept'] else ' - 1'}"


def simulated_coverage(n, p, repeats, rng):
    covered = []
    for _ in range(repeats):
        x = rng.normal(size=(n + 20, p))
        y = 2 + x @ rng.normal(size=p) + rng.normal(size=n + 20)
        lower, upper = lb.BayesianLinearRegression().fit(x[:n], y[:n]).predict_interval(x[n:]).T
        covered.append((lower <= y[n:]) & (y[n:] <= upper))
    return np.mean(covered, axis=1)


def as_table(x, y):
    return {"y": y, **{f"x{at}": column for at, column in enumerate(x.T)}}


def default_coverage(n, p, repeats, rng):
    """Return, for each fit by `lb.fit`, the share of new rows that its intervals hold."""
    covered = []
    for _ in range(repeats):
        x = rng.normal(size=(n + 20, p))
        y = 2 + x @ rng.normal(size=p) + rng.normal(size=n + 20)
        model = lb.fit("y ~ .", as_table(x[:n], y[:n]))
        covered.append(model.evaluate(as_table(x[n:], y[n:]))["coverage"])
    return np.array(covered)


def treatment_coverage(n_unrelated, repeats, rng):
    """Return each estimate of an effect of 0.6 in 100 rows, and whether its interval holds it."""
    found = []
    for _ in range(repeats):
        x = np.column_stack([rng.integers(0, 2, 100), rng.normal(size=(100, n_unrelated))])
        row = lb.fit("y ~ .", as_table(x, 0.6 * x[:, 0] + rng.normal(size=100))).coefficients()[1]
        found.append([row["estimate"][0], row["lower"][0] < 0.6 < row["upper"][0]])
    return np.transpose(found)


def spread_rows(x):
    return np.linspace(0, len(x) - 1, 20).astype(int)


def sampled_posterior(x, y, draws, seed=0):
    """Adaptive importance sampling under the default logistic prior, with none of our code.

    Coefficients are against class 0.
    """
    z = np.column_stack([np.ones(len(x)), (x - x.mean(axis=0)) / x.std(axis=0)])
    others, size = y.max(), z.shape[1]
    variances = np.diag(np.append(10.0, np.full(size - 1, 2.5)) ** 2)
    prior = stats.multivariate_normal(cov=np.kron((np.eye(others) + 1) / 2, variances))

    def log_proba(points, rows):
        scores = points.reshape(-1, others, size) @ rows.T
        return log_softmax(np.pad(scores, ((0, 0), (1, 0), (0, 0))), axis=1)

    def log_joint(points):
        parts = np.array_split(points, len(points) // 2000 + 1)
        fits = [log_proba(part, z)[:, y, np.arange(len(y))].sum(axis=1) for part in parts]
        return np.concatenate(fits) + prior.logpdf(points)

    start = optimize.minimize(lambda point: -log_joint(point[None])[0], np.zeros(others * size))
    centre, shape, rng = start.x, start.hess_inv, np.random.default_rng(seed)
    for count in (draws // 6, draws // 6, draws // 6, draws):
        proposal = stats.multivariate_t(centre, shape, df=12)
        points = proposal.rvs(count, random_state=rng).reshape(count, -1)
        logs = log_joint(points) - proposal.logpdf(points)
        weights = softmax(logs)
        centre, shape = weights @ points, np.cov(points.T, aweights=weights)
    raw = points.reshape(draws, others, size) / np.append(1.0, x.std(axis=0))
    raw[:, :, 0] -= raw[:, :, 1:] @ x.mean(axis=0)
    raw = raw.reshape(draws, -1)
    return SimpleNamespace(
        mean=weights @ raw,
        sd=np.sqrt(weights @ (raw - weights @ raw) ** 2),
        proba=np.tensordot(weights, np.exp(log_proba(points, z[spread_rows(x)])), 1).T,
        log_evidence=logsumexp(logs) - np.log(draws),
    )


def reference_rows(case):
    return pl.read_csv(SHARED / "structured" / case["file"], infer_schema_length=None)


def _link_ends(model, rows):
    """Of each row's mean, on the link's scale, and that link."""
    found = model.predict(rows, level=0.95)
    if model.classes:
        return logit(found[f"lower_{model.classes[1]}", f"upper_{model.classes[1]}"]), logit
    link = np.log if "ratio" in model.coefficients() else np.asarray
    return link(found["mean_lower", "mean_upper"].to_numpy()), link


def posterior_errors(case, model, data):
    """The worst of each kind against NUTS. Errors of ends are shares of the interval's width."""
    truth, errors = case["posterior"], defaultdict(list)

    def missed(ends, true, link=np.asarray):
        low, high = link([true["q025"], true["q975"]])
        return np.abs(np.subtract(ends, [low, high])).max() / (high - low)

    for term, true in truth.get("coef", {}).items():
        row = model.coefficients().filter(term=term).row(0, named=True)
        errors["mean"].append(abs(row["estimate"] - true["mean"]) / true["sd"])
        errors["ends"].append(missed([row["lower"], row["upper"]], true))
    groups = {name for each in model.stats.get("n_groups", ()) for name in each.split(":")[:1]}
    unseen = data.with_columns(pl.lit("new").alias(name) for name in groups)
    for key, rows in (("mean", data), ("mean_for_new_levels", unseen)):
        for at, true in truth.get(key, {}).items():
            ends, link = _link_ends(model, rows[int(at)])
            errors["row" if key == "mean" else "new"].append(missed(np.ravel(ends), true, link))
    for key, true in truth.get("scale", {}).items():
        group, term = key.split("/")
        sd = model.scales().filter(pl.col("with").is_null(), group=group, term=term)
        errors["sd"].append(abs(sd["estimate"].item() / true["median"] - 1))
    for name, true in truth.get("noise", {}).items():
        errors["dispersion"].append(abs(model.stats[name] / true["median"] - 1))
    return {kind: max(values) for kind, values in errors.items()}


RESPONSES = {
    "poisson": lambda score, rng: rng.poisson(np.exp(score)),
    "negbin": lambda score, rng: rng.poisson(np.exp(score) * rng.gamma(3, 1 / 3, len(score))),
    "gamma": lambda score, rng: np.exp(score) * rng.gamma(3, 1 / 3, len(score)),
    "student": lambda score, rng: score + rng.standard_t(4, len(score)),
}


def family_coverage(model, repeats, rng):
    """Return the shares held by each fit: of coefficients, new rows, and those without the ends."""
    truth, found = np.array([1.5, 0.5, -0.3]), []
    for _ in range(repeats):
        x = rng.normal(size=(60, 2))
        y = RESPONSES[model.removeprefix("bayes-")](truth[0] + x @ truth[1:], rng)
        fitted = lb.fit("y ~ .", as_table(x[:40], y[:40]), model)
        new = fitted.predict(as_table(x[40:], y[40:]))
        held = [holds(fitted.coefficients(), truth)]
        held += [holds(new, y[40:], closed=closed) for closed in (True, False)]
        found.append([each.mean() for each in held])
    return np.transpose(found)


def noise_coverage(repeats, rng):
    """In each third of x, where the sd grows fivefold in a straight line."""
    found = []
    for _ in range(repeats):
        x = np.append(rng.random(150), (np.arange(90) + 0.5) / 90)
        y = 2 * x + (1 + 4 * x) * rng.normal(size=240)
        model = lb.fit("y ~ x", {"x": x[:150], "y": y[:150]}, noise="~ x")
        lower, upper = model.predict({"x": x[150:]})["lower", "upper"].to_numpy().T
        found.append(((lower < y[150:]) & (y[150:] < upper)).reshape(3, 30).mean(axis=1))
    return np.mean(found, axis=0)


def group_coverage(model, repeats, rng):
    """With 6 groups of 8 rows: of an effect between groups, and of rows of new groups."""
    group, found = np.append(np.repeat(np.arange(6), 8), np.arange(6, 26)), []
    for _ in range(repeats):
        y = 0.7 * (group % 2) + rng.normal(size=26)[group] + rng.normal(size=68)
        rows = pl.DataFrame({"y": y, "x": group % 2, "g": group})
        fitted = lb.fit("y ~ x + (1 | g)", rows[:48], model)
        lower, upper = fitted.coefficients()["lower", "upper"].row(1)
        found.append([lower < 0.7 < upper, fitted.evaluate(rows[48:])["coverage"]])
    return np.transpose(found)


def false_alarms(model, n, repeats, rng):
    """How often `diagnose` faults a model that is true."""
    draw = RESPONSES.get(model.removeprefix("bayes-"), lambda s, rng: s + rng.normal(size=n))
    found = []
    for _ in range(repeats):
        x = rng.normal(size=(n, 3))
        score = 0.5 + x @ [0.8, -0.4, 0]
        y = score + rng.logistic(size=n) > 0 if model.endswith("logistic") else draw(score, rng)
        rows = as_table(x, y) | {"site": rng.choice(list("abcdef"), n)}
        found.append(not lb.fit("y ~ . - site", rows, model).diagnose(rows)["passed"].all())
    return np.mean(found)


def averaged_softmax(model, x, draws=2**16):
    """A Bayesian classifier's probabilities, over scrambled Sobol draws of each row's scores."""
    n_classes, size = len(model.classes_), x.shape[1] + 1
    covariance = model.covariance_.reshape(n_classes, size, n_classes, size)
    z = stats.qmc.MultivariateNormalQMC(np.zeros(n_classes), seed=0).random(draws)
    found = []
    for row in np.column_stack([np.ones(len(x)), x]):
        values, axes = np.linalg.eigh(np.einsum("i,aibj,j->ab", row, covariance, row))
        scores = model.intercept_ + model.coef_ @ row[1:] + z @ (axes * np.abs(values) ** 0.5).T
        found.append(softmax(scores, axis=1).mean(axis=0))
    return np.array(found)


def wider_fit(case, **more):
    data = pl.read_csv(SHARED / "wider" / case["file"], infer_schema_length=None)
    options = (case["options"] or {}) | more
    options |= {"weight_type": "count"} if "weights" in options else {}
    return lb.fit(case["formula"], data, case["model"], **options), data


def by_key(model, key):
    """The row of a coefficient, where a key such as noise:x is of another formula."""
    part, _, term = key.partition(":")
    if part in ("noise", "zeros", "hurdle"):
        return model.coefficients(part=part).filter(term=term).row(0, named=True)
    return model.coefficients().filter(term=key).row(0, named=True)


def wider_errors(case, model, data):
    """The worst of each kind against NUTS: means in sds, ends and scales in interval widths."""
    truth, errors = case["posterior"], defaultdict(list)
    for key, true in truth.get("coef", {}).items():
        row, width = by_key(model, key), true["q975"] - true["q025"]
        errors["mean"].append(abs(row["estimate"] - true["mean"]) / true["sd"])
        errors["ends"] += [abs(row["lower"] - true["q025"]) / width]
        errors["ends"] += [abs(row["upper"] - true["q975"]) / width]
    for key, true in (truth.get("scale", {}) | truth.get("noise", {})).items():
        group, _, term = key.rpartition("/")
        found = model.scales().filter(group=group, term=term)["estimate"][0] if group else None
        found = model.stats[key] if found is None else found
        errors["scale"].append(abs(found - true["median"]) / (true["q975"] - true["q025"]))
    for at, true in truth["p_below"].items():
        row = data[-1].with_columns(**case["forecast"]) if at == "forecast" else data[int(at)]
        if model.classes:
            below = [f"p_{label}" for label in model.classes if label <= case["cut"]]
            found = sum(model.predict(row)[below].row(0))
        else:
            found = model.predict(row, cuts=[case["cut"]], labels=["low", "high"])["p_low"][0]
        errors["p_below"].append(abs(found - true))
    return {kind: max(values) for kind, values in errors.items()}
