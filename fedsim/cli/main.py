"""The `fedsim` command."""

import atexit
import gc
import importlib
import pkgutil
import sqlite3
from typing import Any

import click

from fedsim.cli import commands
from fedsim.errors import FedsimError


class Refusal(click.ClickException):
    exit_code = 2


def _as_text(message: str) -> str:
    """A message may quote a user's file, whose control characters must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message)


class Commands(click.Group):
    """Finds commands in `fedsim.cli.commands`, and turns our errors into one message."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FedsimError as error:
            raise Refusal(_as_text(str(error))) from None
        except BrokenPipeError:
            raise  # click ends quietly
        except (OSError, sqlite3.Error) as error:  # such as a full disk
            raise Refusal(_as_text(f"Cannot go on: {error}")) from None
        except click.ClickException as error:
            if type(error) is not click.ClickException:  # a misuse, which quotes only arguments
                raise
            raise click.ClickException(_as_text(error.message)) from None
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fedsim-dp")
def main() -> None:
    """Private federated learning. Start with: fedsim run hospitals"""
    gc.set_threshold(10_000)  # or imports spend half a second in collections that free nothing
    atexit.register(gc.freeze)  # collecting torch's objects on the way out takes half a second
