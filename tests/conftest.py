import gc
import os

import pytest
from hypothesis import settings

from linbayes.model.imputation import imputer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture
def few_imputations(monkeypatch):
    """Six in place of forty, for tests that don't judge an estimate's last tenth of an error."""
    monkeypatch.setattr(imputer.Imputer.fitted, "__defaults__", (6,))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI nothing may be skipped: a missing data set or browser is a failure there."""
    report = yield
    if report.skipped and os.environ.get("LINBAYES_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipping is not allowed: {report.longrepr}"
    return report


def pytest_collection_finish():
    """Spare the garbage collector from walking every module and test, again and again."""
    gc.collect()
    gc.freeze()
