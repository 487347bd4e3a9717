"""What the commands share in showing and writing their results."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from linbayes.cli.console import print_json
from linbayes.cli.options import listed
from linbayes.display.progress import progress_bar


def protect(output: str | None, data: str, *others: str | None) -> None:
    """Refuse a bad output before any work is done."""
    from linbayes.sources.files import find_files
    from linbayes.sources.output import check_output

    if output is not None:
        check_output(output, [*find_files(data), *filter(None, others)])


def plain_rows(table: Any) -> list[dict[str, Any]]:
    from linbayes.display.results import plain

    return [{name: plain(value) for name, value in row.items()} for row in table.to_dicts()]


def show_table(table: Any, as_json: bool) -> None:
    from linbayes.sources.output import write_csv

    if as_json:
        print_json(plain_rows(table))
    else:
        write_csv(iter([table]), sys.stdout.buffer)


def write_rows(request: Any, table: Any, keep: Sequence[str], output: str | None) -> None:
    """One row for each row of the table, to a file or to standard output."""
    from linbayes.model.predicting.prediction import predicted_frames

    write_frames(predicted_frames(request, table, listed(keep, table.schema.kinds)), output)


def write_frames(frames: Any, output: str | None) -> None:
    from linbayes.engine.threads import threaded_pass
    from linbayes.sources.output import write_csv, write_table

    with progress_bar(), threaded_pass():
        if output is None:
            write_csv(frames, sys.stdout.buffer)
        else:
            write_table(frames, output)
