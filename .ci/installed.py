"""Run the demo, a forecast and a search with an installed linbayes, and fail on any warning.

Start it in an empty folder, with the Python of the environment to try. The command line hides the
warnings of dependencies, so each job is done both in this process and as a command.
"""

import math
import subprocess
import sys
import warnings
from pathlib import Path


def in_python() -> None:
    """Do the jobs through the library, with its imports, files and plots."""
    import polars as pl

    import linbayes as lb
    from linbayes.cli.demo import run_demo, save_data

    assert Path(lb.__file__).is_relative_to(sys.prefix), f"{lb.__file__} is not an installed copy"
    assert Path(lb.__file__).with_name("py.typed").is_file()
    run_demo()
    save_data(".")

    # Four years of a rising cycle, whose next value would be 124.
    months = [f"{2020 + at // 12}-{at % 12 + 1:02}-01" for at in range(48)]
    sold = [100 + at / 2 + 20 * math.sin(math.tau * at / 12) + math.sin(at**2) for at in range(48)]
    pl.DataFrame({"month": months, "sold": sold}).write_excel("sales.xlsx")
    series = lb.Forecaster("sales.xlsx", "sold", time="month")
    assert abs(series.predict(3)["mean"][0] - 124) < 4
    series.report("forecast.html", 3)

    model = lb.search("status ~ .", "patients.csv")
    assert "marker" in model.formula
    model.report("patients.csv", "search.html")
    assert "CASE" in model.to_sql("sqlite")


def command(line: str, expected: str) -> None:
    """Run a command, which must print the expected text and no warning."""
    program = Path(sys.executable).with_name("linbayes")
    done = subprocess.run([program, *line.split()], capture_output=True, text=True)
    assert not done.returncode and "Warning" not in done.stderr, f"linbayes {line}: {done.stderr}"
    assert expected in done.stdout, f"linbayes {line}: {done.stdout}"


if __name__ == "__main__":
    # Warnings are recorded and not raised, since a dependency may catch its own exceptions.
    with warnings.catch_warnings(record=True, action="always") as caught:
        in_python()
    if caught:
        said = {f"{each.filename}: {each.category.__name__}: {each.message}" for each in caught}
        sys.exit("\n".join(sorted(said)))
    command("demo", "The order (action)")
    command("forecast sales.xlsx sold --time month --ahead 3", "2024-03-01")
    command("search patients.csv status", "marker")
