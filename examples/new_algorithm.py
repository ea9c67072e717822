"""An algorithm in two halves: FedCM (Xu et al. 2021), whose sites steer by the server's momentum.

The halves see only noised and public values, so the guarantee is that of any other run. Masking,
dropouts and resuming need nothing more.
"""

import fedsim
from fedsim.strategies import ClientAlgorithm, GradientTerms, ServerAlgorithm, SiteReply

CARRIED = 0.5  # the share of the last round's mean gradient that is added to every step's


class Steered(ClientAlgorithm):
    vectors, reports = ("direction",), ("length",)

    def before(self, site):
        return GradientTerms(offset=CARRIED * site.vectors["direction"])

    def after(self, site, update):
        return SiteReply(update, reported={"length": site.learning_rates.sum()})


class FedCM(ServerAlgorithm):
    client, server_state = Steered, ("direction",)
    direction = 0.0

    def broadcast(self, number):
        return {"direction": self.direction}

    def combine(self, replies):
        self.direction = (replies.weights - replies.mean) / replies.reported["length"]
        return replies.mean


def study(rows=4000):
    skewed = {"kind": "dirichlet", "sites": 6, "alpha": 0.3}
    return {
        "scenario": {"data": {"generate": {"rows": rows, "classes": 3}}, "partition": skewed},
        "strategy": FedCM(),
    }


if __name__ == "__main__":
    print(fedsim.run(**study()).metrics["accuracy"])
