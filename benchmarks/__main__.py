import argparse
import warnings
from importlib import import_module

from benchmarks import versions

GROUPS = [
    "linear",
    "logistic",
    "counts",
    "multilevel",
    "scales",
    "survival",
    "several",
    "series",
    "impute",
    "next_steps",
    "tenfold",
    "prediction",
    "nuts",
    "growth",
    "questions",
    "gaussian",
    "classes",
    "shapes",
    "small",
    "wide",
    "files",
    "accuracy",
]


def main() -> None:
    parser = argparse.ArgumentParser(description="Print ratios beside the peers, from one run.")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    groups = parser.parse_args().groups or GROUPS
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"there is no group {min(unknown)}")
    versions.show()
    warnings.simplefilter("ignore")
    for group in groups:
        print(f"\n## {group}\n")
        import_module(f"benchmarks.{group}").run()


main()
