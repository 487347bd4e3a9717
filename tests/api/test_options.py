"""Each option is declared once: Python, its help and the command line all have the same."""

import inspect

import pandas as pd
import polars as pl
import pytest

import linbayes as lb
from linbayes.api.options import QUESTIONS
from linbayes.cli.app import commands
from linbayes.common.flags import flags_of
from tests.support import run, same_tables, table

DATA = table(60)["y", "a", "c", "g"].with_columns(site=pl.int_range(60) % 6 + 8)
PANDAS = pd.DataFrame(DATA.to_dict(as_series=False))
# These say where the rows are, how to print or save, or spell a UnitLoss.
OF_THE_TERMINAL = {"as_json", "workers", "scheduler", "under", "over"}
OF_ONE_COMMAND = {"report": {"output"}, "update": {"output", "level"}, "plan": {"copies"}}


@pytest.mark.parametrize("name", sorted(QUESTIONS.keys() & commands.commands.keys()))
def test_python_and_the_command_line_have_the_same_options(name):
    parameters = inspect.signature(getattr(lb.Model, name)).parameters.values()
    in_python = {p.name for p in parameters if p.default is not p.empty} - {"data", "a", "b"}
    flags = {p.name for p in commands.commands[name].params if p.param_type_name == "option"}
    flags -= {"data"} | OF_THE_TERMINAL | OF_ONE_COMMAND.get(name, set())
    assert flags == in_python - {"batches", "blanks", "flags"}


def test_every_command_about_a_model_is_a_declared_question():
    assert commands.commands.keys() - QUESTIONS.keys() == {
        "fit",
        "search",
        "compare",
        "demo",
        "forecast",
        "backtest",
        "export",  # which has the options of to_sql and to_python
    }


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_help_shows_each_option_with_its_declared_default(name):
    method = getattr(lb.Model, name)
    for option, flag in flags_of(*QUESTIONS[name]).items():
        assert option in method.__doc__
        assert inspect.signature(method).parameters[option].default == flag.default


def test_a_misspelt_option_gets_the_nearest_right_one():
    model = lb.fit("y ~ a + g", DATA)
    with pytest.raises(lb.InputError, match=r'no option "ratios"\. Did you mean "ratio"'):
        model.effects("g", DATA, ratios=True)
    with pytest.raises(lb.InputError, match='Did you mean "separator"'):
        model.predict(DATA, seperator=";")
    with pytest.raises(lb.InputError, match="sheet can have no effect"):
        model.predict(DATA, sheet=2)


def test_batches_make_up_the_whole_answer(tmp_path):
    model, many = lb.fit("y ~ a + g", DATA), pl.concat([DATA] * 3)
    for number in range(2):
        many.write_parquet(tmp_path / f"{number}.parquet")
    for ask in model.predict, model.explain:
        batches = list(ask(tmp_path, batches=True, keep=["c"]))
        assert len(batches) > 1
        same_tables(pl.concat(batches), ask(pl.concat([many, many]), keep=["c"]))


def test_evaluate_finds_the_threshold_for_a_recall():
    model = lb.fit("c ~ a", DATA)
    threshold = model.threshold(DATA, recall=0.8)
    assert model.evaluate(DATA, recall=0.8) == model.evaluate(DATA, threshold=threshold)


@pytest.mark.parametrize("trained, asked", [(DATA, PANDAS), (PANDAS, DATA)])
def test_a_call_answers_in_its_own_data_s_kind_or_else_in_the_training_data_s(
    trained, asked, tmp_path
):
    lb.fit("y ~ a + g + (1 | site)", trained).save(tmp_path / "m.json")
    model = lb.load(tmp_path / "m.json")
    with_data = [
        *(ask(asked) for ask in (model.predict, model.explain, model.diagnose, model.best)),
        *(ask("g", asked) for ask in (model.means, model.effects)),
        model.predict(asked, total=True),
        model.sample(2, data=asked),
    ]
    without = model.coefficients(), model.groups(), model.best({"a": [0, 1], "g": ["east"]})
    assert {type(frame) for frame in with_data} == {type(asked)}
    assert {type(frame) for frame in without} == {type(trained)}
    assert list(model.groups()["level"]) == list(range(8, 14))
    assert run("groups", tmp_path / "m.json").stdout.splitlines()[1].startswith("site,8,Intercept")


def test_totals_go_to_batches_or_to_a_file(tmp_path):
    rows = {"x": [1, 2, 3, 4], "y": [2.0, 3.9, 6.1, 8.0]}
    with pytest.raises(lb.InputError, match="batches or output"):
        lb.fit("y ~ x", rows).predict(rows, total=True, batches=True, output=tmp_path / "a.csv")
