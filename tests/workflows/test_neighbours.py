"""Replays a run on neighbouring data, giving the server the same noised answers."""

import numpy as np
import pandas as pd
import pytest

from fedsim.dp.discovery import TableCounts
from fedsim.dp.queries.noisy_sum import add_noise
from fedsim.dp.queries.sums import STEPS_PER_UNIT
from fedsim.engines.grid import WrappedGrid


def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": rng.normal(60, 10, 300),
            "ward": rng.choice(["A", "B"], 300),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=300), "D"),
            "stay": rng.exponential(5, 300),
            "back": rng.choice(["no", "yes"], 300),
        }
    )


@pytest.mark.parametrize("target", ["back", "stay"])
@pytest.mark.parametrize("noise", ["local", "central"])
def test_a_row_reaches_the_model_folder_only_through_charged_answers(
    simulate, tmp_path, monkeypatch, target, noise
):
    recorded, released = [], []

    def recording(steps, **terms):
        released.append((steps, terms["deviation"], add_noise(steps, **terms)))
        return released[-1][2]

    def replaying(steps, **terms):
        before, deviation, answer = next(to_replay)
        assert terms["deviation"] == deviation
        assert np.abs(steps - before).sum(axis=-1).max() <= 2 * STEPS_PER_UNIT
        return answer

    def common(counts, axis, share):
        counts.filter.pay([share])
        return {} if axis.numeric else {"A": 120.0, "B": 120.0}

    monkeypatch.setattr(TableCounts, "above_threshold", common)

    def discover_by(noise):
        for module in ("privacy_filter", "queries.noisy_sum"):
            monkeypatch.setattr(f"fedsim.dp.{module}.add_noise", noise)

    class Record(WrappedGrid):
        def exchange(self, messages, timeout):
            recorded.append((messages, self.forward(messages, timeout)))
            return recorded[-1][1]

    class Replay(WrappedGrid):
        def exchange(self, messages, timeout):
            asked, answers = recorded.pop(0)
            assert [each.content.object_id for each in messages] == [
                each.content.object_id for each in asked
            ]
            assert len(self.forward(messages, timeout)) == len(answers)
            return answers

    def model_files(rows, tap, out):
        simulate(
            rows,
            tap=tap,
            out=out,
            reproducible=True,
            data__target=target,
            training={},
            privacy={"noise": noise},
            secure_aggregation__enabled=False,
        )
        return {path.name: path.read_bytes() for path in (out / "model").iterdir()}

    discover_by(recording)
    original = model_files(table(), Record, tmp_path / "original")
    replies = list(recorded)
    for row, (age, seen) in enumerate([(1e30, "1850-01-01"), (np.nan, None)]):
        neighbour = table()
        neighbour.loc[row, ["age", "ward", "seen", "stay"]] = [
            age,
            "Unique",
            pd.Timestamp(seen),
            1e12,
        ]
        recorded[:], to_replay = replies, iter(released)
        discover_by(replaying)
        assert model_files(neighbour, Replay, tmp_path / str(row)) == original
