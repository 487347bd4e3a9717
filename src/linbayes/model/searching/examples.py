"""The rows that a search looks at, held in memory as variables and working responses."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, dense
from linbayes.common.columns import Chunk
from linbayes.core.methods.method import Method
from linbayes.core.selection.copies import evidence_of
from linbayes.core.selection.responses import WorkingResponse, for_family
from linbayes.core.selection.stepwise import Variable
from linbayes.core.selection.working import WIDE_SD, WorkingModel
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.margin import MOST_LEVELS
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node
from linbayes.formula.terms.flex import Axis, labels_with_holes
from linbayes.formula.tokens import tokenise
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.data.subsample import concatenated, sample_rows
from linbayes.model.fitting.first_fit import open_rows
from linbayes.model.fitting.residual_noise import learns_noise
from linbayes.model.searching.candidates import Candidates, formula_of
from linbayes.parallel.parts import Parts

_MOST_ROWS = 30_000  # that are searched. The final fit reads them all.
# The columns are limited, and so is the work of the final fit: rows x columns², for each pass.
_MOST_COLUMNS, _FEWEST_COLUMNS = 1000, 200
_MOST_WORK, _PASSES = 4e11, 4
_MOST_CLASSES = 8
_LEVELS_HELD = 200  # of a written grouping, which stand for it in the search
_FEWEST_FOR_ID = 20  # rows, with fewer of which any column may look like an identifier
_SURE_REPEATS = 9  # that chance would give. It then gives none 1 time in 8,000.
_IDENTIFIER = "identifier"


@dataclass(frozen=True)
class Examples:
    """A sample of the rows, with a variable for each input that can tell any of them apart."""

    candidates: Candidates
    design: Design  # of the formula that has every input
    rows: Chunk
    shares: Vector  # how much of the table each of those stands for
    nodes: list[Node]  # of the variables
    variables: list[Variable]
    set_aside: dict[str, str]  # why a column is no variable, by its name
    responses: list[WorkingResponse]  # one, or for many classes each against the rest
    written: list[tuple[Matrix, bool]]  # the columns of the terms that stay, and if they are shrunk
    groupings: dict[str, Indices]  # each row's level in those terms' groups, by their names
    most_columns: int
    learns_noise: bool

    @staticmethod
    def of(candidates: Candidates) -> Examples:
        """Learn every input's margin from all the rows, and take a sample of those."""
        rows, start = open_rows(candidates.bound)
        rows.keep()
        problem = start.learn(rows)
        design, method = problem.design, problem.method
        _require_suitable(method, design)
        sample, stands_for = _sample(design, rows.pieces(design, method.response_family), rows)
        n_rows = round(stands_for.sum())
        text = formula_of(candidates.response, candidates.written)
        written = replace(design, text=text, further={})
        block = written.encode(sample, rows.weights, labelled=True)
        responses = list(_responses(block, design, method, rows))

        search, nodes, variables = candidates.search, [], []
        set_aside: dict[str, str] = {}
        spelled = {token.value for token in tokenise(search.formula)}
        for term in candidates.terms:
            axis = cast(Axis, design.factors[term].parts()[0])
            name, values = axis.node.name, axis.values(sample)
            _require_usable(axis, candidates)
            is_named = name in (*search.focus, *search.shapes)
            reason = "" if is_named else _why_useless(axis, values, sample, n_rows)
            # A number that was asked for by name may be a year, or an area, that never repeats.
            if reason and (reason != _IDENTIFIER or axis.is_category or name not in spelled):
                set_aside.setdefault(axis.node.columns()[0], reason)
                continue
            is_shaped = name in search.shapes
            nodes.append(axis.node)
            variables.append(Variable(axis.margin, values, is_shaped, not is_shaped))
        shares = stands_for * responses[0].weights
        if rows.row_design.copies and not design.has_trials:
            counts = _evidence(variables, block)
            responses = [replace(one, weights=counts, copies=counts) for one in responses]
        work = n_rows * (1 if responses[0].is_gaussian else _PASSES)
        most = min(max(math.sqrt(_MOST_WORK / work), _FEWEST_COLUMNS), _MOST_COLUMNS)
        return Examples(
            candidates,
            design,
            sample,
            shares,
            nodes,
            variables,
            set_aside,
            responses,
            list(_written_columns(written, block)),
            {
                grouping.name: levels.codes
                for grouping, levels in zip(written.layout.groups, block.groups, strict=True)
                if not grouping.timeline
            },
            int(most / len(responses)),
            learns_noise(method, design),
        )

    @property
    def columns_but_identifiers(self) -> list[str]:
        return [name for name in self.candidates.columns if self.set_aside.get(name) != _IDENTIFIER]

    @property
    def pairs(self) -> bool:
        return self.candidates.search.pairs

    @property
    def focus(self) -> list[int]:
        """The numbers of the variables in focus."""
        names = [node.name for node in self.nodes]
        return [names.index(name) for name in self.candidates.search.focus]

    def working_model(self, response: WorkingResponse) -> WorkingModel:
        """Return a model of this response with only the terms that were written out."""
        model = WorkingModel(response)
        for number, (columns, is_shrunk) in enumerate(self.written):
            model.add(
                ("written", number), columns, 0.3 if is_shrunk else WIDE_SD, is_learned=is_shrunk
            )
        return model


def _require_suitable(method: Method[Any], design: Design) -> None:
    if not method.bayesian:
        raise InputError(
            f"search weighs the evidence of a Bayesian model, and {method.name} is not one. Leave "
            "the model to auto, or name one that starts with bayes-."
        )
    if len(design.classes) > _MOST_CLASSES and not method.is_ordinal:
        raise InputError(
            f"search takes at most {_MOST_CLASSES} classes, and there are {len(design.classes)}. "
            'Join some, or use fit with prior="shrink".'
        )


def _sample(design: Design, pieces: Parts[Chunk], rows: UsableRows) -> tuple[Chunk, Vector]:
    """Sample the rows, and say how many each stands for.

    Classes give shares that are as equal as can be. That keeps a rare class's rows, and changes
    only the intercept of a logistic model.
    """
    if not design.classes:
        if (sampled := sample_rows(pieces, _MOST_ROWS)) is None:
            raise rows.none_left()
        return sampled[0], np.full(len(sampled[0]), sampled[1] / len(sampled[0]))
    count = partial(_class_counts, design)
    if (counts := pieces.fold(count, operator.add)) is None:
        raise rows.none_left()
    quota = _MOST_ROWS
    while np.minimum(counts, quota).sum() > _MOST_ROWS:
        quota = quota * 15 // 16
    by_class = (
        pieces.map(partial(_of_class, design, code)) for code in np.flatnonzero(counts).tolist()
    )
    samples = list(filter(None, (sample_rows(parts, quota) for parts in by_class)))
    stands_for = np.concatenate([np.full(len(chunk), n / len(chunk)) for chunk, n in samples])
    return concatenated([chunk for chunk, _ in samples]), stands_for


def _class_counts(design: Design, chunk: Chunk) -> Any:
    return np.bincount(design.response(chunk), minlength=len(design.classes))


def _of_class(design: Design, code: int, chunk: Chunk) -> Chunk | None:
    rows = chunk.filter(design.response(chunk) == code)
    return rows if len(rows) else None


def _responses(
    block: Block, design: Design, method: Method[Any], rows: UsableRows
) -> Iterator[WorkingResponse]:
    """Yield the working response. Ordered classes go by their ranks, and others one at a time."""
    weights = block.weighted(np.ones(len(block)))
    copies = weights if rows.row_design.copies else np.full(len(block), rows.effective_share())
    offset = np.zeros(len(block)) if block.offset is None else block.offset
    response = WorkingResponse(np.ravel(block.y).astype(np.float64), weights, copies, offset)
    if not design.classes:
        yield for_family(response, method.response_family)
    elif method.is_ordinal and len(design.classes) > 2:
        yield replace(response, offset=0 * offset)
    else:
        for code in range(len(design.classes) == 2, len(design.classes)):
            is_event = (response.y == code).astype(np.float64)
            yield replace(response, y=is_event, link="logit", learns_dispersion=False)


def _evidence(variables: list[Variable], block: Block) -> Vector:
    """Return the rows' counts, with a row and its copies counted once."""
    groups = [group.codes for group in block.groups]
    offsets = [] if block.offset is None else [block.offset]
    inputs = [*(variable.values for variable in variables), *dense(block.x).T, *groups, *offsets]
    sizes = [len(variable.margin.labels) for variable in variables]
    n_levels = max([*sizes, *(len(np.unique(codes)) for codes in groups)], default=0)
    y = np.ravel(block.y).astype(np.float64)
    return evidence_of(inputs, y, block.weighted(np.ones(len(block))), n_levels)


def _written_columns(design: Design, block: Block) -> Iterator[tuple[Matrix, bool]]:
    """Yield the standardised columns of the plain terms, and then of each smooth and grouping."""
    layout, x = design.layout, dense(block.x)
    plain = x[:, : layout.n_plain].T
    plain = plain[np.ptp(plain, axis=1) > 0]
    if len(plain):
        yield (plain - plain.mean(axis=1, keepdims=True)) / plain.std(axis=1, keepdims=True), False
    for smooth in (smooth for smooth in layout.smooths if smooth.root.size):
        yield (x[:, smooth.columns] @ smooth.root).T, True
    for grouping, rows in zip(layout.groups, block.groups, strict=True):
        if not grouping.timeline:
            commonest = np.argsort(-np.bincount(rows.codes), kind="stable")[:_LEVELS_HELD]
            yield (rows.codes == commonest[:, None]).astype(np.float64), True


def _require_usable(axis: Axis, candidates: Candidates) -> None:
    """Refuse a focus or a shape that its column can't have."""
    name, search = axis.node.name, candidates.search
    if name in search.shapes and axis.is_category:
        raise InputError(f"shapes is for numbers, and {name} is a category.")
    if name in (*search.focus, *search.shapes) and axis.margin.n_values < 2:
        raise InputError(f"{name} has only one value, so it has no effect to find. Leave it out.")
    if name in search.focus and axis.is_category and axis.margin.shares[-2]:
        raise InputError(
            f"{name} has over {MOST_LEVELS:,} levels, too many for focus. Write (1 | {name})."
        )


def _why_useless(axis: Axis, values: Vector, rows: Chunk, n_rows: int) -> str:
    """Say why an input can tell nothing of a new row, or return "" if it might."""
    margin = axis.margin
    if not margin.varies:
        return "empty" if margin.has_holes else "constant"
    present = values[~np.isnan(values)]
    if len(present) < _FEWEST_FOR_ID:
        return ""
    if axis.is_category:
        codes = labels_with_holes(axis.node, rows, axis.learned).codes
        n_alone = np.count_nonzero(np.bincount(codes[codes >= 0]) == 1)
        # In a sample, a level that comes twice in the table is alone more often.
        is_identifier = bool(n_alone > len(present) * (1 - 0.1 * len(rows) / n_rows))
    elif axis.learned.kinds.get(axis.node.name) == "number" and not margin.has_holes:
        # Whole numbers that never repeat, though they fill much of their range, count the rows.
        is_dense = np.ptp(present) < 10 * n_rows and not (present % 1).any()
        expected_repeats = len(present) ** 2 / (2 * np.ptp(present) + 2)
        should_repeat = bool(is_dense and expected_repeats > _SURE_REPEATS)
        is_identifier = should_repeat and len(set(present)) == len(present)
    else:
        is_identifier = False
    return _IDENTIFIER if is_identifier else ""
