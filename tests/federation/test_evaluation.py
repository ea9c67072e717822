"""Held-out scores of a convolutional model, which is run with its channels last if it can be."""

import numpy as np
import pytest
from torch import nn

from fedsim.models import outputs_of


class Viewing(nn.Flatten):
    def forward(self, maps):
        return maps.view(len(maps), -1)


@pytest.mark.parametrize("flatten", [nn.Flatten, Viewing])
def test_the_scores_are_the_models_own(small_study, simulate, flatten):
    maps = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 3, padding=1)
    settings = {
        "model__factory": nn.Sequential(*maps, flatten(), nn.Linear(12, 2)),
        "data__generate__features": 8,
        "privacy__epsilon": float("inf"),
        "reproducible": True,
    }
    result, rows = simulate(**settings), small_study(**settings).population.test
    encoder = result.model.encoder
    outputs = outputs_of(result.model.module, encoder.features(rows.features), classes=2)
    np.testing.assert_allclose(result.held_out.predictions, encoder.predictions(outputs), atol=1e-6)
