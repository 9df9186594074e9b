"""`weir keys`: make a key, and tell which key a record names."""

import secrets
from pathlib import Path

import click

from gateway.access.keys import HASHED, digest, key_id
from gateway.config.reader import read_config


@click.group()
def command() -> None:
    """Make keys for clients, and list the ids that records know them by."""


@command.command()
def new() -> None:
    """Print a random key, and the line for the configuration, which holds only its hash."""
    key = "weir-" + secrets.token_hex(24)
    click.echo("The key, which is stored nowhere, and the line for its tenant in the configuration:", err=True)
    click.echo(key)
    click.echo(f'api_keys: ["{HASHED}{digest(key.encode()).hex()}"]')


@command.command("list")
@click.argument("config", type=click.Path(path_type=Path))
def list_ids(config: Path) -> None:
    """Print the key_id of each client key in CONFIG, and its place there."""
    settings = read_config(config)
    for tenant in settings.callers():
        place = f"tenants.{tenant.name}.api_keys" if tenant.name else "api_keys"
        for index, entry in enumerate(tenant.keys):
            click.echo(f"{key_id(entry, settings.prefix_hash_key)}  {place}[{index}]")
