import json
import math

import linbayes as lb
from tests.support import close, run

DATA = {"x": [-1, 1, 1, 3, 7, 9.0], "y": list("aabbcc")}


def test_the_threshold_under_a_loss(tmp_path):
    lb.fit("y ~ x", {name: values[:4] for name, values in DATA.items()}, "lda").save(
        path := tmp_path / "m.json"
    )
    (loss := tmp_path / "loss.csv").write_text("true,wait,act\na,0,1\nb,4,0\n")
    shown = json.loads(run("boundary", path, "--loss", loss, "--json").stdout)
    assert (shown["classes"], shown["kind"], shown["columns"]) == (["b", "a"], "point", ["x"])
    close(shown["roots"], [1 - math.log(4) / 2])


def test_more_classes_need_a_pair(tmp_path):
    lb.fit("y ~ x", DATA, "lda").save(path := tmp_path / "m.json")
    assert "Thresholds of x: 5\n" in run("boundary", path, "b", "c").stdout
    assert "two of the classes" in run("boundary", path, status=2).stderr
    assert "two classes" in run("boundary", path, "a", status=2).stderr
