"""Each site rounds its update to a few levels, and carries the error into its next round.

The rounding comes after the noise, so it costs no privacy. A masked value always travels in 64
bits: this shows what so few bits would do to the model.
"""

import numpy as np

import fedsim
from fedsim.strategies import ClientAlgorithm, SiteReply

BITS = 3


class Quantised(ClientAlgorithm):
    state = ("error",)

    def after(self, site, update):
        wanted = update + site.state["error"]
        step = np.abs(wanted).max() / (2 ** (BITS - 1) - 1) or 1.0
        rounded = np.round(wanted / step) * step
        return SiteReply(rounded, state={"error": wanted - rounded})


def study(rows=4000):
    return {
        "scenario": {"data": {"generate": {"rows": rows, "features": 20}}},
        "overrides": {"strategy.client": Quantised},
    }


if __name__ == "__main__":
    print(fedsim.run(**study()).metrics["auc"])
