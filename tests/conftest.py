import os
import re

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI nothing may be skipped: a missing data set or browser is a failure there."""
    report = yield
    if report.skipped and os.environ.get("LINBAYES_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipping is not allowed: {report.longrepr}"
    return report


# In the files that take every model through every route, these repeat another model's.
TWINS = re.compile(r"[\[-](bayes-beta|bayes-gamma|bayes-weibull|(?<!bayes-)lognormal)\b")
EVERY_ROUTE = ("answers", "any_size", "groups", "page", "rules", "validation")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """They wait for `make calibrate`."""
    for item in items:
        if item.path.stem.removeprefix("test_") in EVERY_ROUTE and TWINS.search(item.name):
            item.add_marker(pytest.mark.calibration)
