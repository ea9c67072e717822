import numpy as np
import pandas as pd
import pytest
import torch

import fedsim
from fedsim.data.encoding import BinnedEncoding, Encoder
from fedsim.data.encoding.binned import JUST_ABOVE_ZERO
from fedsim.data.population import Layout
from fedsim.errors import InputError
from fedsim.federation.model import Model, ModelCard
from fedsim.models import BoostedModel

GAIN = BinnedEncoding(
    source={"kind": "number", "column": "gain", "scale": {}},
    edges=(0, JUST_ABOVE_ZERO, 5000),
    shares=(0, 0.8, 0.1, 0.1, 0),
)
JOB = BinnedEncoding(
    source={
        "kind": "categories",
        "axis": {"kind": "categories", "column": "job", "values": ("cook", "nurse")},
        "cells": (0, 1),
        "shares": (0.5, 0.5),
    },
    groups=(0, 1, 2, 2),
    shares=(0.5, 0.5, 0),
)


def random_arrays(trees=70, depth=3):
    random = np.random.default_rng(0)
    return {
        "bins": [5, 3],
        "intercept": random.normal(size=2),
        "tables": random.normal(size=(8, 2)),
        "orders": [0, 1, 2, 3, 4, 2, 0, 1],
        "tree_columns": random.integers(2, size=(trees, depth)),
        "tree_cuts": random.integers(3, size=(trees, depth)),
        "leaves": random.normal(size=(trees, 2**depth, 2)) / 10,
    }


def test_bins_are_labelled_in_the_columns_own_units():
    assert GAIN.labels == ("under 0", "0", "over 0 to under 5,000", "5,000 or more", "missing")
    assert JOB.labels == ("cook", "nurse", "other values or missing")


def test_the_outputs_are_the_intercept_the_tables_and_a_leaf_of_each_tree():
    arrays = random_arrays()
    model = BoostedModel.from_arrays(arrays)
    for row in np.ndindex(5, 3):
        expected = arrays["intercept"] + model.table(0)[row[0]] + model.table(1)[row[1]]
        for columns, cuts, leaves in zip(
            arrays["tree_columns"], arrays["tree_cuts"], arrays["leaves"], strict=True
        ):
            answers = [model.order(j)[row[j]] > cut for j, cut in zip(columns, cuts, strict=True)]
            expected += leaves[np.dot(answers, [1, 2, 4])]
        assert model(torch.tensor([row]).float())[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_saved_model_predicts_the_same_on_missing_and_unseen_values(tmp_path):
    layout = Layout(
        columns={"gain": "number", "job": "text"},
        target="y",
        task="classification",
        classes=("no", "yes"),
    )
    card = ModelCard(
        model={"kind": "boosted"},
        private=True,
        not_private_because="",
        epsilon=1,
        delta=1e-5,
        unit="record",
    )
    encoder = Encoder(layout=layout, columns=(GAIN, JOB))
    model = Model(BoostedModel.from_arrays(random_arrays()), encoder, card)
    rows = pd.DataFrame({"job": ["Cook", "pilot", None, "nurse"], "gain": [0, 1e-9, None, 5000]})
    assert encoder.features(rows).tolist() == [[1, 0], [2, 2], [4, 2], [3, 1]]
    model.save(tmp_path)
    assert (fedsim.load_model(tmp_path).predict_proba(rows) == model.predict_proba(rows)).all()


@pytest.mark.parametrize(
    "damage",
    [
        {"bins": [5, 4]},
        {"tree_columns": np.full((70, 3), 2)},
        {"intercept": [0, np.nan]},
        {"leaves": np.zeros((70, 4, 2))},
        {"other": [1]},
    ],
)
def test_weights_that_do_not_fit_together_are_refused(damage):
    with pytest.raises(InputError, match="boosted"):
        BoostedModel.from_arrays(random_arrays() | damage)
