"""A user's own model, loss and strategy in a federated run."""

import json

import numpy as np
import pytest
from torch import nn
from torch.nn import functional

SECRET = {"privacy__unit": "site", "privacy__noise": "central", "strategy__fraction": 0.5}


def test_a_loss_is_given_one_row_at_a_time(simulate, weights_of):
    def plain(outputs, targets):
        return functional.cross_entropy(outputs, targets, reduction="none")

    def large_batches_count_double(outputs, targets):
        return plain(outputs, targets) * (2 if len(targets) > 10 else 1)

    first, second = (
        weights_of(simulate(training__loss=loss, reproducible=True))
        for loss in (plain, large_batches_count_double)
    )
    np.testing.assert_array_equal(first, second)


def test_held_out_rows_are_scored_one_at_a_time(simulate):
    class Contrary(nn.Linear):
        def forward(self, rows):
            return super().forward(rows) * (-1 if len(rows) > 10 else 1)

    first, second = (
        simulate(model__factory=lambda inputs, kind=kind: kind(inputs, 2), reproducible=True)
        for kind in (nn.Linear, Contrary)
    )
    assert first.noised_score.metrics == pytest.approx(second.noised_score.metrics, abs=0.02)


def test_no_file_has_the_time_that_a_secret_cohort_took(simulate, tmp_path):
    simulate(**SECRET, out=tmp_path / "run")
    logged = [json.loads(line) for line in (tmp_path / "run/rounds.jsonl").read_text().splitlines()]
    assert logged == json.loads((tmp_path / "run/result.json").read_text())["rounds"]
    hints = ("seconds", "participants", "dropped", "bytes")
    assert [record[name] for record in logged for name in hints] == [None] * 12
    for page in ("report.html", "model/statement.html"):
        assert " seconds" not in (tmp_path / "run" / page).read_text()
