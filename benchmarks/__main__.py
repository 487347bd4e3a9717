import argparse
import warnings
from importlib import import_module

from benchmarks import earlier, versions

GROUPS = [
    "linear",
    "logistic",
    "counts",
    "multilevel",
    "scales",
    "crossed",
    "visits",
    "survival",
    "over_time",
    "causes",
    "several",
    "curves",
    "series",
    "forecasts",
    "search",
    "impute",
    "next_steps",
    "tenfold",
    "prediction",
    "scorer",
    "nuts",
    "growth",
    "questions",
    "areas",
    "every_question",
    "gaussian",
    "classes",
    "shapes",
    "cliffs",
    "sweep",
    "small",
    "wide",
    "files",
    "accuracy",
]


def main() -> None:
    parser = argparse.ArgumentParser(description="Print ratios beside the peers, from one run.")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    parser.add_argument(
        "--beside",
        metavar="COMMIT",
        help="time each route beside an earlier commit, in place of the peers. A GROUP is then any "
        "word in the work's name, such as start-up, small, question, estimator or large.",
    )
    arguments = parser.parse_args()
    if arguments.beside:
        earlier.run(arguments.beside, arguments.groups)
        return
    groups = arguments.groups or GROUPS
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"there is no group {min(unknown)}")
    versions.show()
    warnings.simplefilter("ignore")
    for group in groups:
        print(f"\n## {group}\n")
        import_module(f"benchmarks.{group}").run()


main()
