"""Each bundled study's finding, as the manual states it, against the study's own figures."""

import json
import math

import numpy as np
import pytest
from pytest import approx

from fedsim.errors import MissingDataError
from fedsim.scenarios import catalogue

pytestmark = pytest.mark.end_to_end


def noisy_counts(found):
    epsilons = np.array(found["epsilon"], float)
    assert found["real_error"] == approx(1 / epsilons, rel=0.02)
    assert found["integer_error"] == approx(1 / np.sinh(epsilons), rel=0.02)
    assert found["odds"] == approx(np.exp(epsilons), rel=0.03)
    assert min(found["within"]) > 0.948


def laplace_or_gaussian(found):
    assert found["crossing"] == 7
    wins = np.less(found["gaussian"], found["laplace"])
    assert wins.tolist() == [length >= 7 for length in found["lengths"]]


def close_scores(found):
    for epsilon, exact in found["exact"].items():
        assert found["drawn"][epsilon] == approx(exact, abs=0.05)
    chances = dict(zip(found["gaps"], found["exact"]["1.0"], strict=True))
    assert (chances[1], chances[10]) == approx((0.38, 0.007), rel=0.05)


def clamping_bound(found):
    assert found["best"] == 16
    assert found["measured"] == approx(found["expected"], rel=0.1)
    assert min(found["measured"][0], found["measured"][-1]) > 3 * min(found["measured"])


def private_regression(found):
    gaps = list(found["gap"].values())
    assert gaps == sorted(gaps, reverse=True) and gaps[0] > 1
    assert (found["gap"]["1.0"], found["gap"]["3.0"]) == approx((0.035, 0.014), rel=0.3)
    assert found["best_split_gap"] > 0.7 * found["gap"]["1.0"]


def feature_selection(found):
    few, some, many = np.subtract(found["chosen"], found["all"])
    assert max(few, some) < -0.05 and 0.005 < many < 0.02
    assert found["informative_found"][-1] == 15


def one_budget(found):
    assert 9.9 < found["spent"] <= 10 and found["refused"]
    results = found["results"]
    for private, exact, bound in results.values():
        assert bound is None or abs(private - exact) <= bound
    model, guessing, _ = results["Accuracy in predicting readmission"]
    assert model > guessing + 0.01
    private, exact, _ = results["Correlation of age and pressure in synthetic rows"]
    assert private == approx(exact, abs=0.06)


def gradient_norms(found):
    assert found["proposed"] == approx(found["median"], rel=0.1)
    accuracy = found["accuracy"]
    proposed = accuracy[found["clip_norms"].index(found["proposed"])]
    assert max(accuracy[0], accuracy[-1]) + 0.1 < proposed > max(accuracy) - 0.04


def normalisation(found):
    assert found["most_influence"] == {"BatchNorm": approx(15, abs=1), "GroupNorm": approx(1, 1e-3)}
    batch, group, private = found["accuracy"].values()
    assert group == approx(batch, abs=0.01) and private == approx(0.93, abs=0.02)


def warmup(found):
    low, high = found.values()
    assert np.ptp(list(low.values())) < 0.03
    assert high["Warm-up"] == approx(high["Constant"], rel=0.1)
    assert high["Warm-up, cosine decay"] == approx(high["Constant"] / 3, rel=0.2)


def linkage(found):
    assert found["named"]["Birth date, postcode"] == approx(0.68, abs=0.02)
    assert found["named"]["Birth year, district"] < 0.005
    assert found["k"]["Birth year, district"] == 1


def floating_point(found):
    assert found["by_bits"]["Textbook"] > 9
    assert found["by_bits"]["fedsim"] < 1
    assert found["by_size"]["fedsim"] == approx(1, abs=0.03)


def reconstruction(found):
    assert found["rebuilt"][found["deviations"].index(1)] > 0.999
    for epsilon, rebuilt, bound in zip(
        found["epsilons"], found["rebuilt"], found["bound"], strict=True
    ):
        assert rebuilt <= (bound if epsilon > 1 else min(bound, 0.56))


def membership(found):
    plain, private = found["without_dp"], found["with_dp"]
    assert plain["loss_auc"] + 0.1 < plain["ratio_auc"] == approx(0.79, abs=0.03)
    assert private["ratio_auc"] == approx(0.52, abs=0.03)
    assert private["epsilon_at_least"] < 3 < plain["epsilon_at_least"]


def onion(found):
    _, hoped, got, _ = found["found"]["Without DP"]
    assert (hoped, got) == approx((0.024, 0.061), abs=0.012)
    assert max(found["found"]["Epsilon 3"]) < 0.03


def inversion(found):
    for errors in found["errors"].values():
        assert errors["bare"] < 0.01
        assert min(errors["masked"], errors["noised"]) > 1


def synthetic_methods(found):
    distances = found["two_way_tvd"]
    assert set(sorted(distances, key=distances.get)[:2]) == {"aim", "mst"}
    assert (distances["aim"], distances["independent"]) == approx((0.04, 0.08), abs=0.008)


def synthetic_tvae(found):
    assert found["two_way_tvd"] == approx({"plain": 0.044, "private": 0.06}, abs=0.007)


def synthetic_outlier(found):
    plain, (present, absent) = found["found_when_present_and_absent"].values()
    assert plain == [found["fits"], 0]
    assert present <= 0.1 * found["fits"] and present <= math.e * absent + 3


def vertical_banks(found):
    assert (found["alone"], found["pooled"]) == approx((0.789, 0.869), abs=0.003)
    stated = {"3.0": 0.795, "6.0": 0.816, "9.0": 0.834, "24.0": 0.856}
    assert {epsilon: found["vertical"][epsilon] for epsilon in stated} == approx(stated, abs=0.006)


def five_hospitals(found):
    for privacy in ("no DP", "epsilon 3"):
        everyone, rural = found[privacy]["all"], found[privacy]["rural"]
        assert max(everyone.values()) - 0.001 < everyone["size"] == approx(0.89, abs=0.005)
        assert max(rural, key=rural.get) == "uniform"
        assert (rural["size"], rural["uniform"]) == approx((0.73, 0.77), abs=0.01)
        assert 0.005 < everyone["size"] - everyone["uniform"] < 0.025


def small_hospitals(found):
    methods = ("Local noise", "Local, inverse variance", "Shared noise", "Pooled, no DP")
    local, weighted, shared, pooled = (found["All hospitals"][name] for name in methods)
    assert (local, weighted, shared, pooled) == approx((0.851, 0.851, 0.855, 0.857), abs=0.002)
    smallest = found["The smallest fifth"]
    assert smallest["Each site alone, no DP"] == approx(0.63, abs=0.02)
    assert smallest["Shared noise"] == approx(0.85, abs=0.01)


def label_sorted(found):
    iid, skewed = found["accuracy"]["IID"], found["accuracy"]["Label-sorted"]
    assert (iid["FedAvg"], skewed["FedAvg"]) == approx((0.96, 0.83), abs=0.015)
    assert skewed["Pooled, no DP"] == approx(0.96, abs=0.015)
    assert max(skewed["FedProx, mu 0.01"], skewed["FedProx, mu 0.1"]) < skewed["FedAvg"] + 0.01


def dirichlet(found):
    skewed, rounds = found["accuracy"]["0.1"], found["rounds_to_goal"]
    assert (skewed["SCAFFOLD"], skewed["FedAvg"]) == approx((0.93, 0.85), abs=0.015)
    assert [int(rounds[name]["0.1"]) for name in ("SCAFFOLD", "FedAvg")] == approx([8, 24], abs=2)


def privacy_by_size(found):
    costs = {rows: auc["none"] - auc["0.5"] for rows, auc in found["auc"].items()}
    assert costs["5000"] == approx(0.016, abs=0.005)
    assert max(abs(costs["50000"]), abs(costs["500000"])) < 0.001
    assert found["auc"]["5000"]["none"] - found["auc"]["5000"]["3"] < 0.003


def fifty_hospitals(found):
    assert found["auc"] == approx(dict.fromkeys(["0.0", "0.1", "0.3"], found["pooled"]), abs=0.001)
    aborted = found["aborted_rounds"]
    assert aborted == {"0.0": 0, "0.1": 0, "0.3": approx(10, abs=3), "0.5": 30}


def three_banks(found):
    banks = found["banks"]
    assert banks["local"]["gain"] == approx(0.02, abs=0.005)
    assert banks["regional"]["gain"] == approx(0.003, abs=0.002)
    assert -0.002 < banks["national"]["gain"] < 0


def stroke_aspirin(found):
    assert max(gap for name, gap in found["gaps"].items() if "RXASP" in name or ":" not in name) < 2
    assert max(gap for name, gap in found["gaps"].items() if "odds" in name) < 2
    assert max(found["aspirin_widths"]) < 1.3 and found["curve_error"] < 0.005
    for ratios in (found["private"], found["pooled"]):
        estimate, _, upper = ratios["Recurrence, risk ratio"]
        assert 0.55 < estimate < 0.8 and upper < 1
        estimate, _, upper = ratios["Death, risk ratio"]
        assert 0.94 < estimate < 0.98 and upper > 1


# Their full size takes a second or less.
QUICK = {
    "noisy-counts",
    "floating-point",
    "linkage",
    "reconstruction",
    "normalisation",
    "one-budget",
}
# Their small version must find the same.
ALIKE_WHEN_SMALL = {"inversion", "laplace-or-gaussian", "synthetic-outlier", "stroke-aspirin"}


def figures(name, out, *, quick):
    try:
        page = catalogue.run_study(name, out=out, quick=quick).read_text()
    except MissingDataError as missing:
        pytest.skip(str(missing))
    assert "<svg" in page or "<table" in page
    return json.loads((out / "figures.json").read_text())


def finding_of(name):
    return globals()[name.replace("-", "_")]


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in catalogue.studies()
    ],
)
def test_a_study_finds_what_the_manual_says(name, tmp_path):
    finding_of(name)(figures(name, tmp_path, quick=False))


@pytest.mark.parametrize("name", catalogue.studies())
def test_a_studys_small_version_ends_in_a_page_and_figures(name, tmp_path):
    finding, found = finding_of(name), figures(name, tmp_path, quick=True)
    assert found
    if name in ALIKE_WHEN_SMALL:
        finding(found)
