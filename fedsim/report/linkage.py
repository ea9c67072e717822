"""A table's linkage risk in words, and as blocks of a page. Neither shows a row."""

from collections.abc import Mapping
from itertools import pairwise

from fedsim.dp.attacks.anonymity import Anonymity
from fedsim.dp.attacks.linkage import Linkage
from fedsim.report.markup import show
from fedsim.report.page import BarChart, Block, Facts
from fedsim.report.wording import percent

_BANDS = {"1": 2, "2": 3, "3 to 4": 5, "5 to 9": 10, "10 to 99": 100, "100 or more": 2**63}


def linkage_facts(found: Anonymity, linked: Linkage | None, *, k: int) -> dict[str, str]:
    def of_rows(count: int) -> str:
        return f"{count:,} of {found.rows:,} rows ({percent(count / found.rows)})"

    facts = {
        "Quasi-identifiers": ", ".join(found.quasi_identifiers),
        "k-anonymity": f"{found.k:,}, over {found.classes:,} classes",
        "Unique": of_rows(found.unique_rows),
        f"In classes below {k:,}": of_rows(found.rows_below(k)),
    }
    if diversity := found.diversity:
        entropy = show(diversity.entropy)
        facts["l-diversity"] = (
            f"{diversity.distinct:,} ({entropy} by entropy) in {diversity.column}"
        )
        facts["Disclosed by their class"] = of_rows(diversity.disclosed_rows)
    if linked:
        facts["With an outside match"] = of_rows(linked.matched)
        facts["Uniquely found"] = of_rows(linked.found)
        if linked.correct is not None:
            facts["Found and named rightly"] = of_rows(linked.correct)
    return facts


def linkage_blocks(
    found: Anonymity, linked: Linkage | None, unique_without: Mapping[str, int], *, k: int
) -> list[Block]:
    below = [0, *map(found.rows_below, _BANDS.values())]
    rows = [high - low for low, high in pairwise(below)]
    blocks: list[Block] = [
        Facts(linkage_facts(found, linked, k=k)),
        BarChart("Rows by the size of their class", list(_BANDS), {"Rows": rows}, "Rows"),
    ]
    if unique_without:
        counts = {"Rows": list(unique_without.values())}
        blocks.append(
            BarChart("Still unique without one column", [*unique_without], counts, "Rows")
        )
    return blocks
