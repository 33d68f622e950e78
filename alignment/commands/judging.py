"""The commands that sample and judge."""

from alignment.commands.arguments import Commands


def register(commands: Commands) -> None:
    pass
