"""Only a few listed files know of the AR(1) process. All others ask for what they need."""

import re
from pathlib import Path

import linbayes

SOURCE = Path(linbayes.__file__).parent
KNOW_ITS_CODE = {"core/priors/ar1.py", "core/priors/registry.py"}
# It was the only process that a file of format 3 could hold.
MIGRATE_IT = {"model/storage/migrations/format_3.py"}
# Their messages advise users to add it to a formula.
ADVISE_IT = {"model/diagnostics/serial.py", "model/fitting/growth.py"}
ADVISE_IT |= {"formula/factor_parser.py", "model/diagnostics/remedies.py"}
ADVISE_IT |= {"model/fitting/levels.py"}
# It writes the formula that a forecast's series has.
ADVISE_IT |= {"model/forecasting/as_model.py"}


def files_with(pattern):
    paths = SOURCE.rglob("*.py")
    matching = (path for path in paths if re.search(pattern, path.read_text(encoding="utf-8")))
    return {path.relative_to(SOURCE).as_posix() for path in matching}


def test_only_the_registry_imports_it():
    assert files_with(r"Autoregression|priors\.ar1|import ar1") == KNOW_ITS_CODE


def test_no_other_file_names_it():
    assert files_with(r"\bar1\b") == KNOW_ITS_CODE | MIGRATE_IT | ADVISE_IT
    assert files_with(r"\bar1\b(?!\()") == KNOW_ITS_CODE | MIGRATE_IT
