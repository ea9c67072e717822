"""The bundle's `ClientApp`: it passes each envelope to the site's process, and the reply back.

It needs the socket and nothing else, so it can run as a user who cannot read the data.
"""

from logging import getLogger
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from fedsim.deploy.flower.records import unwrap, wrap
from fedsim.deploy.sockets import ask

logger = getLogger(__name__)

app = ClientApp()


@app.query()
def _query(message: Message, context: Context) -> Message:
    path = Path(str(context.node_config["socket"]))
    try:
        reply = ask(path, unwrap(message.content))
    except OSError as error:
        logger.warning("The site's process does not answer at %s: %s", path, error)
        return Message(Error(0, "The site's process does not answer."), reply_to=message)
    return Message(wrap(reply), reply_to=message)
