"""Each release of calibrated training keeps its bound on one unit, and has the booked noise."""

import numpy as np
import pandas as pd
import pytest
from flwr.app import Message
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedsim.calibrated.basis import Basis
from fedsim.calibrated.row_sums import FUNCTIONS, Block, RowSum, Seen
from fedsim.calibrated.whitening import Whitening
from fedsim.clients import messages as wire
from fedsim.clients.ledger import Entries
from fedsim.clients.requests import Request
from fedsim.clients.site import Sites
from fedsim.core import Aggregator
from fedsim.dp import accounting
from fedsim.dp.queries.sums import STEPS_PER_UNIT
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import Job, Shard, StepPlan, Trainer, cross_entropy, get_weights
from fedsim.dp.sgd.losses import rescaled
from fedsim.engines.flower_internals import adopt_run
from fedsim.engines.grid import WrappedGrid
from fedsim.errors import ProtocolError
from fedsim.models import builtin
from fedsim.plan.model_queries import BASIS, CalibrationSum
from fedsim.plan.units import planned_epsilon

OPEN = {"rounds": None, "training": {}, "privacy__clip_norm": None}
WIDTHS = {"classes": [1], "moments": [3], "errors": [1], "phases": [2, 1], "residuals": [2, 1]}
PUBLIC = {name: np.ones(1) for name in ("shift", "constant", "spread", "level", "slope")}
PUBLIC |= {"chosen": np.arange(2), "centre": np.zeros(2), "matrix": np.eye(2)}
OWN = {
    "phases": {"outputs": np.array([0, 1.0])},
    "residuals": {"outputs": np.array([0, 1, 1, 0, 9.0]), "trained": [5, 0.5], "fitted": [3, 1]},
}


@pytest.mark.parametrize("function", FUNCTIONS)
@given(
    cells=arrays(float, (5, 4), elements=st.floats(width=32)),
    bound=st.floats(1e-3, 1e3),
    share=st.floats(0.1, 50),  # a request may claim more than the whole
    own=st.integers(1, 3),
)
def test_a_unit_moves_a_sum_by_at_most_one(function, cells, bound, share, own):
    blocks = tuple(Block(width, bound, share) for width in WIDTHS.get(function, [1, 1]))
    query = RowSum(function, blocks, PUBLIC | OWN.get(function, {}))
    shares = np.r_[np.full(own, 1 / own), np.ones(5 - own)]

    def total(rows):
        seen = Seen(cells[rows, :2].astype("f"), cells[rows, 2:3], cells[rows, 3:])
        return query.steps(seen, shares[rows], bounded=True)

    moved = total(slice(None)) - total(slice(own, None))
    assert sum(int(step) ** 2 for step in moved) <= STEPS_PER_UNIT**2


def request(query, number=0, share=0.01, **public):
    asked = CalibrationSum.model_construct(
        **vars(CalibrationSum.of(RowSum("classes", query.blocks)))
    )
    asked = asked.model_copy(update={"function": query.function})
    content = Request([asked], [share], public).content()
    adopt_run()
    return Message(content, 0, wire.ROW_SUM, group_id=str(number))


def host_of(study):
    sites, rows = range(len(study.plan.sites)), study.population
    return Sites(study.plan, sites, rows.train, rows.test, b"k" * 32, study.encoder).host(Entries())


def values(reply):
    return wire.unpack(reply.content[wire.ARRAYS][wire.VALUES])


def test_all_of_a_persons_rows_count_as_one(small_study):
    rows = pd.DataFrame({"x": np.arange(60.0), "who": np.arange(60) // 6, "y": [0, 1] * 30})
    data = {"target": "y", "person_column": "who", "test_fraction": 0, "classes": ["0", "1"]}
    study = small_study(rows, data=data, partition={"sites": 1}, privacy__epsilon=100, **OPEN)
    (reply,), _ = host_of(study).handle([request(RowSum("classes", (Block(2, 1.0),)), share=1)])
    assert values(reply) == pytest.approx([5, 5], abs=2)  # by rows, it would be 30 each


@pytest.mark.parametrize("noise", ["local", "shared", "central"])
def test_every_sum_has_the_noise_that_is_booked(small_study, monkeypatch, noise):
    from fedsim.workflows.study import execute

    study = small_study(reproducible=True, privacy__noise=noise, **OPEN)
    plan, ratios, answer = study.plan, [], Aggregator.sum
    # Rows add to one corner of this sum alone, so the rest is noise.
    idle = Whitening(np.zeros(40, np.int64), np.zeros(40), np.zeros((40, 40))).moments(square=1)

    def overheard(self, stage, queries, **terms):
        if stage != "rows":
            return answer(self, stage, queries, **terms)
        asked = {"public": idle.public, "shares": terms["shares"]}
        (found,) = answer(self, stage, [CalibrationSum.of(idle)], **asked)
        booked = plan.sites[0].costs.row_sums[len(ratios)].noise_multiplier
        # Four sites' own noise; shares of which any two make the whole; or the server's.
        due = booked * {"local": 2, "shared": 2**0.5, "central": 1}[noise]
        ratios.append((found.values[1:-1].std() / due, found.deviation / due))
        raise ProtocolError("Lost.")

    monkeypatch.setattr(Aggregator, "sum", overheard)
    result = execute(study, save=False)
    assert np.array(ratios) == pytest.approx(np.ones((len(plan.method.shares), 2)), abs=0.07)
    assert "got no answer" in result.notes[0]


@pytest.mark.parametrize("settings", [{}, {"strategy__fraction": 0.5}, {"model__kind": "mlp"}])
def test_the_ledger_holds_what_was_planned_and_meets_the_target(small_study, settings):
    from fedsim.workflows.study import execute

    study, asked = small_study(secure_aggregation__enabled=False, **OPEN, **settings), []

    class Counting(WrappedGrid):
        def exchange(self, messages, timeout):
            asked.append(messages[0].metadata.message_type)
            return self.forward(messages, timeout)

    result, plan = execute(study, save=False, tap=Counting), study.plan
    assert asked.count(wire.ROW_SUM) == len(plan.sites[0].costs.row_sums) > 0
    assert 2.97 < result.privacy.epsilon == pytest.approx(planned_epsilon(plan))
    assert result.rounds[-1].epsilon <= result.privacy.epsilon <= 3
    assert result.rounds[-1].epsilon > 2.97
    rounds_alone = plan.sites[0].costs.training_events(plan.sites[0].rounds, discovery=True)
    assert accounting.epsilon(rounds_alone, delta=plan.delta) < 2.8


def test_a_site_answers_each_planned_sum_once_and_no_other(small_study):
    study = small_study(secure_aggregation__enabled=False, **OPEN)
    plan, host = study.plan, host_of(study)
    counts = RowSum("classes", (Block(2, 1.0),))

    def refusal(message):
        (reply,), entries = host.handle([message])
        assert reply.error.code == wire.Failure.REFUSED and not entries.releases
        return reply.error.reason

    assert "The plan has no" in refusal(request(counts, number=len(plan.method.shares)))
    assert "malformed" in refusal(request(RowSum("rows", counts.blocks)))
    assert "malformed" in refusal(request(RowSum("moments", (Block(5000, 1.0),))))
    assert "does not fit" in refusal(request(RowSum("classes", (Block(3, 1.0),))))
    assert "does not fit" in refusal(request(RowSum("errors", counts.blocks)))
    beyond = Basis(Whitening.of_nothing(np.array([4]))).arrays()
    assert "basis" in refusal(request(counts, **{BASIS + n: a for n, a in beyond.items()}))
    assert "costs more" in refusal(request(counts, share=1.01))
    (first,), entries = host.handle([request(counts, share=0.6)])
    assert [release.events for release in entries.releases] == [plan.row_sums(0)]
    (again,), entries = host.handle([request(counts, share=0.6)])
    assert (values(again) == values(first)).all() and not entries.releases
    assert "never answers again" in refusal(request(counts, share=0.3))
    assert "costs more" in refusal(request(counts, number=1, share=0.5))


@pytest.mark.parametrize("hidden", [(), (8,)])
@pytest.mark.parametrize("rows_a_unit", [1, 3])
def test_label_free_clipping_keeps_the_bound_and_weighs_both_labels_alike(hidden, rows_a_unit):
    module, rng = builtin.mlp([3], 2, hidden=hidden), np.random.default_rng(0)
    weights = rng.normal(0, 0.4, get_weights(module).size).astype("f")
    loss = rescaled(cross_entropy(), scale=2.0, label_free_norm=0.1)
    units = None if rows_a_unit == 1 else np.zeros(rows_a_unit, int)
    features = rng.normal(0, 2, (20, 1, 3)).repeat(rows_a_unit, axis=1)

    def gradients(trainer, clip_norm, label):
        plan = StepPlan(sampling_rate=1.0, steps=1, clip_norm=clip_norm)
        shards = [Shard(rows, np.full(rows_a_unit, label), units) for rows in features]
        sums = trainer.noisy_sums(weights, [Job(each, plan, SecretStream()) for each in shards])
        return np.linalg.norm(sums, axis=1)

    clipped, whole = (
        np.array([gradients(trainer, norm, label) for label in (0, 1)])
        for trainer, norm in (
            (Trainer(module, loss), 0.1),
            (Trainer(module, cross_entropy()), None),
        )
    )
    assert clipped.max(axis=0) == pytest.approx(0.1, rel=1e-4)
    assert clipped[0] / whole[0] == pytest.approx(clipped[1] / whole[1], rel=0.01)
