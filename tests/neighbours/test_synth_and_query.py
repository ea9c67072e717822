"""One row either stops `synth` and `query`, or changes no public fact and no other row."""

import json

import numpy as np
import pandas as pd
from click.testing import CliRunner

from fedsim.cli.main import main
from fedsim.dp import synthetic

IDS = ",".join(map(str, range(1201)))
SCHEMA = f"""[columns]
procedure = {{ categories = ["Partial", "Total"] }}
ward = {{ categories = ["Cardiac", "General", "Stroke"] }}
age = {{ categories = {list(range(18, 90))} }}
"""


def outputs(pair, command, words, *, named=True):
    """What the command prints for each file, or None if either stops it."""
    names = ["--names", ",".join(pair.names)] if pair.names and named else []
    printed = []
    for path in pair.files:
        line = [
            *command.split(),
            str(path),
            *names,
            *words.replace("HERE", str(path.parent)).split(),
        ]
        result = CliRunner().invoke(main, line, catch_exceptions=False)
        assert result.exit_code in (0, 2), result.output
        if result.exit_code:
            return None
        printed.append(result.stdout)
    return printed


def generators(pair, words, **options):
    words += " --method independent --reproducible --out HERE/made.csv --save HERE/generator"
    if outputs(pair, "synth", words, **options) is None:
        return None
    for path in pair.files:
        for name in ("made.csv", "generator"):
            assert pair.odd.encode() not in (path.parent / name).read_bytes()
    return [synthetic.load(path.parent / "generator").card.domain for path in pair.files]


def test_one_row_changes_no_name_or_kind_in_a_synthetic_table(neighbours):
    compared = 0
    for seed in range(20):
        if domains := generators(neighbours(seed), "--epsilon 5", named=seed % 2):
            compared += 1
            first, second = ([(c.name, c.kind) for c in each.columns] for each in domains)
            assert first == second, seed
    assert compared >= 14


def test_one_row_moves_a_generators_counts_by_that_row_alone(neighbours, tmp_path):
    (tmp_path / "schema.toml").write_text(SCHEMA)
    ignored = "--ignore id --ignore lab --ignore sparse --ignore y"
    compared = 0
    for seed in range(12):
        words = f"--epsilon inf --schema {tmp_path / 'schema.toml'} {ignored}"
        if domains := generators(neighbours(seed), words):
            compared += 1
            for first, second in zip(*(each.columns for each in domains), strict=True):
                assert np.abs(np.subtract(first.weights, second.weights)).sum() < 2.01, seed
    assert compared >= 9


def answers(pair, statistic, words):
    printed = outputs(pair, f"query {statistic}", f"{words} --json")
    return printed and [json.loads(each)["results"] for each in printed]


def test_a_query_reads_every_other_row_as_before(neighbours):
    compared = 0
    for seed in range(16):
        pair = neighbours(seed)
        column = ["lab", "age", "sparse"][seed % 3]
        for statistic, words in (
            ("sum", f"--column {column} --bounds 0 100"),
            ("count", "--where procedure=Total --where y=yes,0,1,mild"),
        ):
            if results := answers(pair, statistic, f"{words} --by id={IDS} --epsilon 1e8"):
                compared += 1
                first, second = (pd.Series([row["value"] for row in each]) for each in results)
                assert (first - second).drop(pair.changed).abs().max() < 1e-3, seed
    assert compared >= 26


def test_one_row_changes_neither_an_answers_form_nor_its_keys(neighbours):
    compared = 0
    for seed in range(16):
        pair = neighbours(seed)
        for statistic, words in (
            ("count", "--by age --epsilon 20"),
            ("histogram", "--column sparse --epsilon 1"),
        ):
            if results := answers(pair, statistic, f"{words} --delta 1e-9"):
                compared += 1
                first, second = ([row["key"] for row in each] for each in results)
                assert first == second, seed
    assert compared >= 26
