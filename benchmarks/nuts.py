"""The reference models with groups and smooths, beside NUTS on the same columns and priors."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import linbayes as lb
from benchmarks.harness import header, optional, row, seconds
from linbayes.common.row_design import RowDesign
from linbayes.core.methods.latent_prior import summarise_columns
from linbayes.core.methods.response_summary import response_size
from linbayes.core.priors.learned import PredictorPrior, weak_prior
from linbayes.model.data.complete_rows import UsableRows
from tests.references import reference_rows
from tests.support import SHARED


def sampler(model: Callable[[], None]) -> Callable[[], list[Any]]:
    """4 chains of 1,000 draws after 1,000 of warm-up, on two threads."""
    import jax
    from numpyro.infer import MCMC, NUTS

    @jax.jit  # one compiled function, since MCMC.run by itself compiles again on every call
    def chain(key: Any) -> Any:
        mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()

    def finished(seed: int) -> Any:
        return jax.block_until_ready(chain(jax.random.PRNGKey(seed)))

    def sample() -> list[Any]:
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(finished, range(4)))

    finished(0)
    return sample


def same_model(fitted: lb.Model, data: Any) -> tuple[Callable[[], None], Callable[[Any], Any]]:
    """In the non-centred form. Also what turns its draws into the reported coefficients."""
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions as laws

    state, gaussian = fitted._state, fitted._state.name == "bayes-linear"
    layout, usable = state.layout, UsableRows(state.table(data), state.design.kinds, RowDesign())
    source = usable.source(state.design, state.method.response_family)
    (rows,), column_summary = source.parts, summarise_columns(source)
    centre, level = (
        column_summary.means(layout),
        column_summary.moments.mean[-1] if gaussian else 0.0,
    )
    size = response_size(column_summary, layout) if gaussian else 1.0
    flat = 10.0 if layout.outcomes[1:] else np.inf
    dense = weak_prior(column_summary.moments, layout.plain, None, size=size, intercept_sd=flat)
    prior = PredictorPrior(dense.completed(layout, 0 * centre), layout, column_summary, centre)
    x, y = np.column_stack([np.ones(len(rows)), rows.x - centre]), (rows.y.ravel() - level) / size
    root = prior.dense.basis / np.where([bool(o) for o in prior.dense.owners], 1.0, size)
    root[0, 0] *= size  # the intercept, whose scale is the response's
    owners = np.array([prior.dense.scale_names.index(o) if o else -1 for o in prior.dense.owners])

    def half_t(name: str, count: int) -> Any:
        return numpyro.sample(name, laws.FoldedDistribution(laws.StudentT(3.0)).expand([count]))

    def model() -> None:
        scales = (
            jnp.append(half_t("tau", len(prior.dense.scale_names)), 1.0)
            if layout.smooths
            else jnp.ones(1)
        )
        z = numpyro.sample("z", laws.Normal(0, np.where(prior.dense.precision, 1.0, 100.0)))
        score = (x @ root) @ numpyro.deterministic("u", z * scales[owners])
        parts = zip(
            layout.groups, rows.groups, (each._standardiser for each in prior.groups), strict=True
        )
        for group, own, standardiser in parts:
            width = len(group.terms)
            effects = numpyro.sample(group.name, laws.Normal().expand([len(group.levels), width]))
            if width > 1:
                effects @= numpyro.sample(f"cor {group.name}", laws.LKJCholesky(width, 2.0)).T
            effects *= half_t(f"sd {group.name}", width)
            score += (effects[own.codes] * (own.z @ standardiser)).sum(axis=1)
        if gaussian:
            law = laws.Normal(score, jnp.exp(numpyro.sample("log sigma", laws.Normal(0, 100))))
        else:
            law = (
                laws.Bernoulli(logits=score)
                if layout.outcomes[1:]
                else laws.Poisson(jnp.exp(score))
            )
        numpyro.factor("y", (law.log_prob(y) * (1.0 if rows.weight is None else rows.weight)).sum())

    def coefficients(chains: Any) -> Any:
        centred = size * root @ np.concatenate([chain["u"] for chain in chains]).mean(axis=0)
        centred[0] += level
        return layout.raw(centred, centre)[layout.reported]

    return model, coefficients


def run() -> None:
    header()
    if not (SHARED.is_dir() and optional("numpyro")):
        return
    ratios, gaps = [], []
    for case in json.loads((SHARED / "structured" / "posterior.json").read_text()):
        data = reference_rows(case)
        # The default would add to the model where the rows vary more than its family allows.
        fit = partial(lb.fit, case["formula"], data, case["model"], errors="classical")
        if not (fitted := fit())._state.layout.has_scales:
            continue
        model, coefficients = same_model(fitted, data)
        sample, table = sampler(model), fitted.coefficients()
        ours, theirs = seconds(fit, 1.5), seconds(sample, 4)
        row(case["id"], ours, "NUTS", theirs)
        ratios.append(theirs / ours)
        gaps.append(((table["estimate"] - coefficients(sample())) / table["std_error"]).abs().max())
    print(
        f"\nThe median speed-up is {np.median(ratios):.0f} (target: 50). The two sides' "
        "coefficient "
        f"means differ by at most {max(gaps):.2f} sd."
    )
