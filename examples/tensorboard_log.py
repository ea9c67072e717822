"""Logs each round to TensorBoard, which needs `pip install tensorboard`.

A callback sees only noised scores and the private model. The log still shows how many sites took
part in each round, so it is for the analyst.
"""

from torch.utils.tensorboard import SummaryWriter

import fedsim


def logger(writer):
    def log(record):
        scores = {"epsilon": record.epsilon, "loss": record.loss, **record.metrics}
        for name, value in {**scores, "sites": record.participants}.items():
            if value is not None:
                writer.add_scalar(name, value, record.round)
        for name, weights in record.model.module.named_parameters():
            writer.add_histogram(name, weights, record.round)

    return log


def study(writer, rows=4000):
    return {"scenario": {"data": {"generate": {"rows": rows}}}, "callback": logger(writer)}


if __name__ == "__main__":
    with SummaryWriter("tensorboard") as writer:
        fedsim.run(**study(writer))
    print("Now run: tensorboard --logdir tensorboard")
