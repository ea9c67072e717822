from dataclasses import replace

import numpy as np
import pandas as pd
import pytest


@pytest.mark.parametrize(
    "labels",
    [(0, 1), (-1, 1), (False, True), (0.5, 1.5), (1, 2, 3), ("no", "yes"), ("1", "2a")],
    ids=str,
)
def test_predictions_have_the_targets_own_type(simulate, labels):
    level = np.random.default_rng(0).integers(len(labels), size=1500)
    rows = pd.DataFrame({"x": (level - 0.5) * 4, "y": np.array(labels)[level]})
    model = simulate(rows, data={"target": "y"}, privacy={"epsilon": 8}).model
    predicted = model.predict(rows)
    assert predicted.dtype.kind == np.array(labels).dtype.kind
    assert (predicted == rows["y"]).mean() > 0.6
    assert [(type(each), each) for each in model.classes] == [(type(each), each) for each in labels]


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (("01", "02"), ("01", "02")),
        (("1", "1.0"), ("1", "1.0")),
        (("1", "1.5"), (1.0, 1.5)),
        (("7", "(other)"), (7, "(other)")),
    ],
)
def test_a_class_is_a_number_only_if_nothing_is_lost(simulate, names, classes):
    model = simulate(rounds=1).model
    layout = model.encoder.layout.model_copy(update={"classes": names})
    assert (
        replace(model, encoder=model.encoder.model_copy(update={"layout": layout})).classes
        == classes
    )
