"""A sum that is asked for twice tells nothing more than it did once, or is paid for again."""

import shutil

from flwr.app import ConfigRecord

from fedsim.clients import site as site_module
from fedsim.clients.messages import ARRAYS, ENCODER, SCALES, SCORE, VALUES
from fedsim.clients.requests import Request
from fedsim.clients.training.learner import Learner
from fedsim.deploy.site.site import FAILED
from fedsim.dp.queries import Counts

UNMASKED = {"data.columns": None, "secure_aggregation.enabled": False}


def score_with_ages_cut_at(asker, highest):
    (question,) = asker.questions(0, purpose=SCORE, cohort=[0])
    age, *others = asker.encoder.columns
    age = age.model_copy(update={"scale": age.scale.model_copy(update={"bounds": (0, highest)})})
    encoder = asker.encoder.model_copy(update={"columns": (age, *others)})
    question.content[ENCODER] = ConfigRecord({"json": encoder.model_dump_json()})
    (reply,) = asker.send([question])
    return reply.error.reason if reply.has_error() else reply.content[ARRAYS][VALUES].data


def test_whether_a_sum_is_given_again_follows_from_the_request_alone(federate, coordinator):
    local = federate(runs=2, **UNMASKED)
    asker = coordinator(local.cast, local)
    first = score_with_ages_cut_at(asker, 200)
    local.restart(0)
    assert score_with_ages_cut_at(asker, 200) == first
    # No one is over 150, so the exact sum is the same. That must not show.
    assert "never answers again" in score_with_ages_cut_at(asker, 150)
    shutil.rmtree(local.cast.sites[0].runs)
    local.restart(0)
    again = score_with_ages_cut_at(asker, 150)
    assert isinstance(again, bytes) and again != first


def test_a_sum_that_runs_a_users_model_is_never_asked_twice(
    federate, coordinator, tmp_path, monkeypatch
):
    """Whether its second value equals its first could depend on one row, with no noise."""
    (tmp_path / "moody_net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def forward(self, rows):\n"
        "        return super().forward(nn.functional.dropout(rows))\n"
        "def build(inputs, outputs):\n"
        "    return Net(inputs, outputs)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    local = federate(model={"factory": "moody_net:build"}, **UNMASKED)
    asker, read, steps = coordinator(local.cast, local), [], Learner.steps
    monkeypatch.setattr(Learner, "steps", lambda *given: read.append(1) or steps(*given))
    assert isinstance(first := score_with_ages_cut_at(asker, 200), bytes)
    assert score_with_ages_cut_at(asker, 200) == first  # as it was sealed
    # A lost count, which runs no such code, can still be had again.
    (question,) = asker.questions(0, purpose=SCALES, cohort=[0])
    question.content = Request([Counts()], [0.5]).content()
    first, second = (asker.send([question])[0].content[ARRAYS][VALUES].data for _ in range(2))
    assert first == second
    assert "never answers again" in score_with_ages_cut_at(asker, 200)  # the seal is gone
    assert len(read) == 1


def test_after_a_crash_no_row_is_read_again_in_that_stage(federate, coordinator, monkeypatch):
    local = federate(**UNMASKED)
    asker = coordinator(local.cast, local)

    def reason(number, share):
        (question,) = asker.questions(number, purpose=SCALES, cohort=[0])
        question.content = Request([Counts()], [share]).content()
        return asker.reason(question)

    monkeypatch.setattr(Counts, "per_row", lambda *_: 1 / 0)
    assert reason(0, 0.5) == FAILED
    assert "never answers again" in reason(0, 0.5)
    assert "costs more than the plan leaves" in reason(1, 1e-10)


def test_shared_noise_is_never_drawn_twice(federate, coordinator, monkeypatch):
    """Two sums with the same shares of noise, over different survivors, would bare a site."""
    local = federate(runs=2, **{"privacy.noise": "shared"})
    asker, drawn, add_noise = coordinator(local.cast, local), [], site_module.add_noise

    def watched(*arguments, **options):
        drawn.append(add_noise(*arguments, **options))
        return drawn[-1]

    monkeypatch.setattr(site_module, "add_noise", watched)
    for _ in range(2):
        asker.send(asker.play_until("input", asker.questions(0, purpose=SCORE))[:1])
        shutil.rmtree(local.cast.sites[0].runs)
        local.restart(0)
    assert (drawn[0] != drawn[1]).all()
