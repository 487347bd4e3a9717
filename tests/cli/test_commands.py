import io
import json
import subprocess
import sys

import polars as pl
import pytest

import linbayes as lb
from tests.support import close, run, same_tables, shared, table

DATA = table()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.with_columns(one=pl.lit("same"), far=1 / (pl.col("w") - 1)).write_csv("data.csv")
    (tmp_path / "loss.csv").write_text("true,wait,act\nno,0,1\nyes,4,1\n")
    (tmp_path / "other.csv").write_text("true,wait,act\nNo,0,1\nMaybe,4,1\n")
    run("fit", "data.csv", "c ~ a + g", "-o", "m.json")


def test_the_main_job_on_pima(tmp_path):
    (tmp_path / "loss.csv").write_text(",home,test\nNo,0,1\nYes,5,1\n")
    run("fit", shared("real/pima_tr.csv"), "type ~ .", "-o", "m.json")
    found = pl.read_csv(
        io.StringIO(
            run("predict", "m.json", shared("real/pima_te.csv"), "--loss", "loss.csv").stdout
        )
    )
    assert (found.columns, found.height) == (["predicted", "p_No", "p_Yes", "action", "risk"], 332)
    assert (found["action"] == "test").equals(found["p_Yes"] > 0.2)
    scores = json.loads(
        run("evaluate", "m.json", shared("real/pima_te.csv"), "--loss", "loss.csv", "--json").stdout
    )
    assert scores["loss_threshold"] == 0.2
    assert scores["loss"] < min(scores["loss_most_probable"], scores["loss_best_constant"])


@pytest.mark.parametrize(
    ("formula", "flags", "options"),
    [
        (
            "y ~ a + g",
            "--prior a=3,0.5 --sigma 2 --baseline g=south",
            {"prior": lb.Prior({"a": (3, 0.5)}), "sigma": 2, "baseline": {"g": "south"}},
        ),
        (
            "y ~ a + b",
            "--model lasso --alpha cv --l1-ratio 0.5 --cv 3",
            {"model": "lasso", "alpha": "cv", "l1_ratio": 0.5, "cv": 3},
        ),
        (
            "y ~ a",
            "--model ridge --alpha 0 --weights w --weight-type precision --loo",
            {"model": "ridge", "alpha": 0, "weights": "w", "weight_type": "precision", "loo": True},
        ),
        (
            "c ~ a",
            "--model logistic --C 0.1 --event no",
            {"model": "logistic", "C": 0.1, "event": "no"},
        ),
        ("k ~ a", "--method laplace --check", {"method": "laplace", "check": True}),
        (
            "k ~ a + b",
            "--model qda --shrinkage 0.2 --class-priors p=0.2,q=0.3,r=0.5",
            {"model": "qda", "shrinkage": 0.2, "priors": [0.2, 0.3, 0.5]},
        ),
    ],
)
def test_flags_are_the_python_options(formula, flags, options):
    found = json.loads(
        run("fit", "data.csv", formula, "--json", "-o", "m.json", *flags.split()).stdout
    )
    model = lb.fit(formula, DATA, **options)
    assert (found["model"], found["formula"], found["stats"]) == (model.kind, formula, model.stats)
    same_tables(
        pl.DataFrame(found["coefficients"]).cast(model.coefficients().schema), model.coefficients()
    )
    assert run("summary", "m.json").stdout == model.summary() + "\n"


def test_boolean_classes_are_spelled_as_in_the_header():
    run("fit", "data.csv", "I(y > 0) ~ a", "-o", "m.json")
    header, *rows = run("predict", "m.json", "data.csv").stdout.splitlines()
    assert {f"p_{row.split(',')[0]}" for row in rows} == set(header.split(",")[1:])


def test_update_compare_evaluate_and_demo():
    table(seed=1).write_csv("more.csv")
    assert "Fitted on 300 rows" in run("update", "m.json", "more.csv", "-o", "m.json").stdout
    assert lb.load("m.json").stats["n_rows"] == 300
    compared = json.loads(run("compare", "data.csv", "y ~ a", "y ~ a + b", "--json").stdout)
    close(compared[1]["probability"], 1)
    assert "responses differ" in run("compare", "data.csv", "y ~ a", "w ~ a").stdout
    assert "at a probability of" in run("evaluate", "m.json", "data.csv", "--recall", 0.9).stdout
    assert 'Always "act"' in run("evaluate", "m.json", "data.csv", "--loss", "loss.csv").stdout
    shown = run("demo").stdout
    assert all(
        word in shown for word in ("lower", "discharge", "treat", "(1 | panda)", "The order")
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["fit", "dat.csv", "y ~ a"], 'no file "dat.csv". Did you mean "data.csv"?'),
        (["fit", "data.csv", "y ~ fra"], 'Did you mean "far"?'),
        (["fit", "data.csv", "y ~ a + * b"], "\n  y ~ a + * b\n          ^"),
        (["fit", "data.csv", "y ~ far"], "far is infinite in row"),
        (["fit", "data.csv", "one ~ a"], 'only one class, "same"'),
        (["fit", "data.csv", "y ~ a", "--prior", "a=3"], "speed=3,0.5"),
        (["predict", "m.json", "data.csv", "--loss", "other.csv"], 'names "Maybe" and lacks "yes"'),
        (["predict", "m.json", "data.csv", "--class-priors", "no=0.5,yes=0.6"], "sum to 1"),
        (["predict", "m.json", "loss.csv"], 'no column "a"'),
        (["predict", "data.csv", "data.csv"], "not a linbayes model"),
        (["predict", "m.json", "data.csv", "--level", "95"], "between 0 and 1"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_the_output_alone(command, message, tmp_path):
    (tmp_path / "out.csv").write_text("precious")
    before = sorted(tmp_path.iterdir())
    result = run(*command, "-o", "out.csv", status=2)
    assert message in result.stderr
    assert (result.stderr.count("Error:"), result.stdout) == (1, "")
    assert ((tmp_path / "out.csv").read_text(), sorted(tmp_path.iterdir())) == ("precious", before)


@pytest.mark.parametrize("target", ["data.csv", "./link.csv", "m.json", "loss.csv"])
def test_output_never_overwrites_an_input(target, tmp_path):
    (tmp_path / "link.csv").symlink_to("data.csv")
    assert (
        "also an input"
        in run("predict", "m.json", "data.csv", "--loss", "loss.csv", "-o", target, status=2).stderr
    )


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        (["--help"], "numpy scipy polars"),
        (["fit", "--help"], "numpy scipy polars"),
        (
            ["fit", "-", "k ~ a + g"],
            "sklearn scipy.stats scipy.optimize pandas matplotlib rich dask "
            "linbayes.core.fits.curves linbayes.formula.curves.design linbayes.formula.competing",
        ),
        (["predict", "m.json", "-", "--loss", "loss.csv"], "sklearn scipy.stats pandas matplotlib"),
    ],
)
def test_commands_import_only_what_they_need(command, unwanted):
    # The command silences the interpreter's own standard error, so -X importtime would miss most.
    script = (
        "import atexit, sys; from linbayes.cli import main; "
        "atexit.register(lambda: print('\\n', *sys.modules)); main()"
    )
    arguments = [sys.executable, "-c", script, *command]
    done = subprocess.run(
        arguments, input=DATA.write_csv(), text=True, capture_output=True, check=True
    )
    imported = set(done.stdout.splitlines()[-1].split())
    assert ("click" if "--help" in command else "polars") in imported
    assert not imported & set(unwanted.split())
