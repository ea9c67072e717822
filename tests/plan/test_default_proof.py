"""The glue between the five files that prove a default run's epsilon changes no number."""

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.clients import site
from fedsim.dp import accounting
from fedsim.dp.discovery import counts
from fedsim.dp.events import ApproximateDP, Gaussian
from fedsim.dp.sgd import Trainer

ROOT = Path(__file__).parents[2]


def test_the_manual_names_five_files():
    page = (ROOT / "docs" / "architecture.md").read_text()
    section = page.split("## Five files")[1].split("\n## ")[0]
    named = re.findall(r"^\| `(\S+\.py)` \|", section, re.MULTILINE)
    assert len(named) == 5
    assert all((ROOT / "fedsim" / name).exists() or (ROOT / name).exists() for name in named)


def test_the_noise_that_those_files_are_asked_for_meets_the_target(monkeypatch, tmp_path):
    """Epsilon from what the three places that add noise were told, and from no plan or ledger."""
    trained, scored = [], []

    def watch(owner, name, note):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (note(*a, **k), real(*a, **k))[1])

    def steps(_, weights, jobs, **options):
        plan = jobs[0].plan
        assert len(jobs) == 3 and {job.plan for job in jobs} == {plan} and plan.clip_norm
        trained.append(plan.event())

    def sums(exact, request, *, noise, stream):
        is_score = type(request.queries[0]).__name__ == "HeldOutScore"
        events = [Gaussian(noise_multiplier=noise / math.sqrt(each)) for each in request.shares]
        (scored if is_score else summed).append(events)

    def discovery(_, table, privacy_filter, stream):
        filters.add(privacy_filter)

    summed, filters = [], set()
    watch(Trainer, "each_update", steps)
    watch(site, "noised_in_shares", sums)
    watch(counts.TableCounts, "__init__", discovery)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(60, 9, 3000), "ward": rng.choice([*"AB"], 3000)})
    table["y"] = np.where(table.age + rng.normal(0, 9, 3000) > 60, "yes", "no")
    pages = {"report.pages": False}
    result = fedsim.run(table, target="y", sites=3, engine="local", out=tmp_path, overrides=pages)

    (found,) = filters
    assert found.left >= -1e-9 and len(summed) % 3 == 0
    trained += [event for events in summed[::3] for event in events]  # one site's of the three
    trained += [Gaussian(noise_multiplier=found.noise_multiplier(1))]
    trained += [ApproximateDP(epsilon=0, delta=found.threshold_delta)]
    assert 2.9 < accounting.epsilon(trained, delta=1e-5) <= 3
    assert accounting.epsilon(trained, delta=1e-5) <= result.privacy.epsilon + 1e-6
    assert accounting.epsilon(scored[0], delta=1e-5) == pytest.approx(1.5, abs=0.01)
