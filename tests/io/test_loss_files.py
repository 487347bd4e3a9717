"""Which way round a loss file is written."""

import pytest

import linbayes as lb

MODEL = lb.fit("y ~ x", {"x": [1, 2, 3, 4.0], "y": ["bad", "good"] * 2})
SIDEWAYS = [
    "predicted", "Prediction", "ACTION", "decision", "pred\\true", "predicted / actual", "y_pred",
    "Predicted class", "predictedClass", "Action taken", "cost: decision vs truth", "预测\\真实",
    "true → / predicted ↓", "columns: actual; rows: guess",
]  # fmt: skip
UPRIGHT = [
    "", "true", "class", "true\\predicted", "Actual / Predicted", "truth vs decision", "y_true",
    "predicted → / true ↓", "cost of each action", "transaction", "predator",
]  # fmt: skip


@pytest.mark.parametrize("corner", SIDEWAYS)
def test_rows_of_predictions_are_refused_with_the_right_layout(corner, tmp_path):
    (path := tmp_path / "loss.csv").write_text(f"{corner},bad,good\nbad,0,1\ngood,5,0\n", "utf-8")
    with pytest.raises(lb.InputError, match="rows are predictions") as refusal:
        MODEL.threshold(loss=path)
    path.write_text("\n".join(line.strip() for line in str(refusal.value).splitlines()[1:-1]))
    assert MODEL.threshold(loss=path) == pytest.approx(5 / 6)


@pytest.mark.parametrize("corner", UPRIGHT)
def test_rows_of_true_classes_are_read(corner, tmp_path):
    (path := tmp_path / "loss.csv").write_text(f"{corner},bad,good\nbad,0,1\ngood,5,0\n", "utf-8")
    assert MODEL.threshold(loss=path) == pytest.approx(1 / 6)


def test_columns_of_true_classes_are_refused(tmp_path):
    (path := tmp_path / "loss.csv").write_text("cost,true bad,true good\nbad,0,1\ngood,5,0\n")
    with pytest.raises(lb.InputError, match="rows are predictions"):
        MODEL.threshold(loss=path)
