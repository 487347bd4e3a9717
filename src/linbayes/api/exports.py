"""The methods of a model that give its answer in a form that needs nothing of linbayes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Unpack

from linbayes.api import options as declared
from linbayes.api.declared import question
from linbayes.model.fitted import Fitted


class Exports(Fitted):
    """A model's mean or probability for one row, as SQL or as Python."""

    @question
    def scorer(
        self, **options: Unpack[declared.Export]
    ) -> Callable[[Mapping[str, Any]], float | None]:
        """Return a quick function from one row, as a dict, to its mean or its event's probability.

        That is what `predict` gives, but for the coefficients' own uncertainty. A new or empty
        group is averaged over. A row that is incomplete, or has an unseen level, gives None.

        Examples
        --------
        >>> from linbayes import fit
        >>> score = fit("y ~ x", {"x": [1, 2, 3, 4], "y": [3, 5, 7, 9.4]}, "ols").scorer()
        >>> round(score({"x": 2.5}), 6), score({"x": None})
        (6.1, None)
        """
        from linbayes.export import python
        from linbayes.model.exporting.means import exported

        return python.scorer(exported(self._state, **options).or_null)

    @question
    def to_sql(self, dialect: str, **options: Unpack[declared.Export]) -> str:
        """Return one SQL expression over the model's columns, which gives what `scorer` does.

        `dialect` is "sqlite", "duckdb", "postgres", "mysql", "tsql", "bigquery", "snowflake",
        "redshift", "spark" or "trino".

        Examples
        --------
        >>> import sqlite3
        >>> from linbayes import fit
        >>> sql = fit("y ~ x", {"x": [1, 2, 3, 4], "y": [3, 5, 7, 9.4]}, "ols").to_sql("sqlite")
        >>> query = f"SELECT ROUND({sql}, 6) FROM (SELECT 2.5 AS x)"
        >>> sqlite3.connect(":memory:").execute(query).fetchall()
        [(6.1,)]
        """
        from linbayes.export import sql
        from linbayes.export.dialects import dialect_named
        from linbayes.model.exporting.means import exported

        language = dialect_named(dialect)
        return sql.expression_text(*exported(self._state, **options), language)

    @question
    def to_python(self, **options: Unpack[declared.Export]) -> str:
        """Return the text of a module whose ``score(row)`` gives what `scorer` does.

        It imports only from the standard library.
        """
        from linbayes.export import python
        from linbayes.model.exporting.means import exported

        state = self._state
        asked = {name: str(value) for name, value in options.items() if value not in (None, False)}
        about = {"model": state.name, "formula": state.design.text, **asked}
        return python.module_text(exported(state, **options).or_null, about)
