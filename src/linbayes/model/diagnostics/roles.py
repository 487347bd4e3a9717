"""Guessing from its name and values whether a column of numbers is a time or an id."""

from __future__ import annotations

import re

import numpy as np

from linbayes.common.arrays import Vector

_TIMELIKE = re.compile(
    r"(?i)(^|[^a-z])(t|time|date|year|yr|quarter|month|week|day|hour|minute|second|period|season|"
    r"visit|wave|order|run|step|sequence|timestamp)s?($|[^a-z])|[年月日周]|时间"
)
_NAMES_A_ROW = re.compile(
    r"(?i)^(|x\.?|unnamed.*|_*index.*|row.?(names?|labels?|num(ber)?|no)?|obs|case|#|column_?\d*)$|"
    r"(^|[^a-z])(id|no|nr|num|number|code|key)\.?$|(?-i:[a-z]I[dD])$|^id($|[^a-z])|编号|序号"
)
_NAMES_A_UNIT = re.compile(
    r"(?i)^(subject|subj|patient|person|participant|individual|animal|household|family|school|"
    r"class|classroom|site|cent(er|re)|clinic|hospital|firm|company|store|shop|state|county|"
    r"district|region|village|herd|litter|plot|block|batch|judge|rater|cluster|group|team|study)$"
)
_FEWEST_GROUPS, _MANY_GROUPS = 4, 20
_FEWEST_UNNAMED = 8  # groups, as fewer may be the grades of a scale that the rows are sorted by


def is_named_as_time(name: str) -> bool:
    return bool(_TIMELIKE.search(name)) and not re.search(r"(?i)(^|[^a-z])id($|[^a-z])", name)


def is_named_as_id(name: str) -> bool:
    return bool(_NAMES_A_ROW.search(name))


def numbers_groups(name: str, values: Vector) -> bool:
    """Say whether a column of numbers gives the ids of groups of rows.

    They are whole, and repeat. Unless the name says "id", the values must bear that out, since
    `school` may be years of schooling: many groups, or each one's rows together.
    """
    known = values[np.isfinite(values)]
    ids, sizes = np.unique(known, return_counts=True)
    if not _FEWEST_GROUPS <= len(ids) <= len(known) / 2 or (ids % 1).any():
        return False
    # Only the columns that a fit adds for its own use have names that start with a space.
    if name.startswith(" ") or is_named_as_time(name):
        return False
    if is_named_as_id(name):
        return True
    lie_together = np.count_nonzero(np.diff(known)) < len(ids)
    is_balanced = sizes.min() == sizes.max()
    if _NAMES_A_UNIT.match(name):
        is_many = len(ids) >= _MANY_GROUPS and sizes.max() < len(known) / 4
        return bool(lie_together or is_balanced or is_many)
    counts_groups = ids[0] in (0, 1) and ids[-1] <= 1.2 * len(ids)
    is_panel = is_balanced and len(ids) >= _MANY_GROUPS
    return bool(lie_together and len(ids) >= _FEWEST_UNNAMED and (counts_groups or is_panel))
