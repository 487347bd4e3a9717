"""The route from a specification that asks for a search to an ordinary fitted model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from linbayes.common.notices import Notice
from linbayes.core.selection.confounding import is_confounded_by, predictors_of, stand_ins
from linbayes.core.selection.responses import WorkingResponse, sizes_of
from linbayes.core.selection.stepwise import Inputs, Stepwise
from linbayes.core.selection.working import WorkingModel
from linbayes.errors import InputError, listing
from linbayes.io.tables import Table
from linbayes.model.fitting.fit import fit_table
from linbayes.model.searching.candidates import Candidates
from linbayes.model.searching.examples import Examples
from linbayes.model.searching.findings import giveaways, ranked_terms, reasons_left_out
from linbayes.model.searching.writing import Selection
from linbayes.model.spec import Spec
from linbayes.model.state import Findings, State
from linbayes.parallel.threads import threaded_pass

_ROWS_FOR_A_STAND_IN = 50  # so that, unshrunk, they add at most 2% to a prediction's variance
_STRICTER = 2.5  # in log evidence, for a column that is to say nothing of the mean


def search_table(spec: Spec, table: Table) -> State:
    """Find the formula that `spec.search` asks for, and fit it as `fit` would."""
    examples, notices = _examples(spec, table)
    candidates = examples.candidates
    with threaded_pass():
        selection = _selected(examples)
        notices += [Notice("data", text) for text in giveaways(examples)]
    state = fit_table(replace(spec, formula=selection.formula(examples)), table)
    usable = examples.columns_but_identifiers
    findings = Findings(
        candidates.expanded(usable),
        {name: candidates.bound.kinds[name] for name in usable},
        ranked_terms(state, examples),
        reasons_left_out(examples, state.design),
    )
    return replace(state, findings=findings, notices=(*state.notices, *notices))


def _examples(spec: Spec, table: Table) -> tuple[Examples, list[Notice]]:
    """Read the rows. A column of numbers that turns out to hold words too is read as labels."""
    candidates = Candidates.of(spec, table)
    try:
        return Examples.of(candidates), []
    except InputError:
        if not (mixed := candidates.unreadable()):
            raise
    text = (
        f"There are words among the numbers of {listing(mixed)}, so each value is taken as a "
        "label. If those words mean that a cell is empty, list them in missing (--missing)."
    )
    return Examples.of(Candidates.of(spec, table, mixed)), [Notice("data", text)]


def _stepwise(response: WorkingResponse, selection: Selection, examples: Examples) -> Stepwise:
    model = examples.working_model(response)
    search = Stepwise(model, examples.variables, examples.most_columns, examples.pairs)
    for term, size in selection.fixed.items():
        search.hold(term, size)
    return search


def _require_adjustable(number: int, predictors: Iterable[Inputs], examples: Examples) -> None:
    """Refuse a confounder whose term is shrunk or held to a shape, as that adjusts only in part."""
    name = examples.nodes[number].name
    for other in (examples.nodes[at].name for term in predictors for at in term):
        if other in examples.candidates.search.shapes:
            raise InputError(
                f"{other} predicts {name}, which is in focus, and a curve that is held to a shape "
                f"adjusts for it only in part. For the effect of {name}, search without that shape."
            )
    for grouping, codes in examples.groupings.items():
        if is_confounded_by(examples.variables[number], codes):
            raise InputError(
                f"{name} is in focus, and differs between the groups of {grouping}. A group term "
                f"adjusts for that only in part. Write C({grouping}) in its place."
            )


def _with_stand_ins(selection: Selection, examples: Examples) -> Selection:
    """Add the columns that the rows can hardly tell from one that was chosen.

    To shrink such a column is nearly to leave it out, so it is fixed where the rows can afford it.
    """
    variables, rows = examples.variables, examples.responses[0]
    terms = stand_ins(variables, selection.used, rows)
    is_affordable = rows.n >= _ROWS_FOR_A_STAND_IN * len(terms)
    fixed: dict[Inputs, int] = {
        (number,): size
        for (number,), size in terms.items()
        if is_affordable and variables[number].in_products and not variables[number].margin.labels
    }
    shrunk = {term: size for term, size in terms.items() if term not in fixed}
    return selection.with_fixed(fixed, examples).with_shrunk(shrunk)


def _selected(examples: Examples) -> Selection:
    """Adjust for whatever predicts a column in focus, and then search for the response's terms."""
    variables, most = examples.variables, examples.most_columns
    selection = Selection({}, {})
    for number in examples.focus:
        found = predictors_of(number, variables, examples.responses[0], most // 2, examples.pairs)
        _require_adjustable(number, found, examples)
        selection = selection.with_fixed({(number,): 1} | found, examples)
    for response in examples.responses:
        # A missing term leaves amounts with wild residuals, which hide it. Their logs show it.
        logs = response.logged()
        start = _stepwise(logs, selection, examples).run() if logs else []
        search = _stepwise(response, selection, examples)
        selection = selection.with_shrunk({term.inputs: term.size for term in search.run(start)})
    selection = _with_stand_ins(selection, examples)
    if not examples.learns_noise:
        return selection
    # A column that only the noise follows must be in the formula, for the intervals to follow it.
    model = search.model
    spread = WorkingModel(sizes_of(model.standardised_residuals, model.response.copies))
    optional = [replace(variable, is_kept=False) for variable in variables]
    of_noise = Stepwise(spread, optional, most // 4, products=False, leniency=-_STRICTER).run()
    return selection.with_shrunk(
        {term.inputs: term.size for term in of_noise if term.inputs[0] not in selection.used}
    )
