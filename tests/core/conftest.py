import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

MANUAL = Path(__file__).parents[2] / "docs" / "computations.md"


@pytest.fixture
def clustering(tmp_path, monkeypatch):
    """The manual's computation as a module outside the package, and a scenario for it."""
    source = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    assert len(source.splitlines()) < 100
    (tmp_path / "clustering.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "clustering", raising=False)
    rng = np.random.default_rng(0)
    points = rng.normal(rng.choice([30, 70], (6000, 1)), 5, (6000, 2))
    pd.DataFrame(points, columns=["a", "b"]).to_csv(tmp_path / "points.csv", index=False)
    columns = {name: {"bounds": [0, 100]} for name in "ab"}
    return {
        "name": "centres",
        "data": {"files": [str(tmp_path / "points.csv")], "columns": columns},
        "partition": {"sites": 3},
        "privacy": {"epsilon": 4},
        "engine": {"name": "local"},
        "computation": {"kind": "clustering:KMeans", "features": ["a", "b"], "steps": 8},
    }


@pytest.fixture
def check_centres():
    def check(result):
        centres = result.tables["centres"].sort_values("a")
        assert centres[["a", "b"]].to_numpy() == pytest.approx(
            np.array([[30] * 2, [70] * 2]), abs=2
        )
        assert 3.99 < result.privacy.epsilon <= 4

    return check


@pytest.fixture
def patients():
    rng = np.random.default_rng(1)
    ward = rng.choice(["A", "B"], 6000)
    age = rng.normal(np.where(ward == "A", 40, 60), 8).round().clip(18, 100)
    return pd.DataFrame({"age": age, "ward": ward, "who": np.arange(6000) // 3})


@pytest.fixture
def declared():
    return {"age": {"bounds": [18, 100]}, "ward": {"categories": ["A", "B"]}}
