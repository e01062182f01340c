"""The `fedsieve certs` commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Make, add and revoke certificates.", no_args_is_help=True, rich_markup_mode=None
)

Folder = Annotated[Path, Argument(metavar="DIR", help="The CA's folder.")]
Hosts = Annotated[
    list[str] | None, Option(help="A name or IP address at which clients reach the server.")
]
Names = Annotated[list[str], Argument(metavar="NAME...", help="Clients' names.")]
Days = Annotated[int, Option(min=1, max=3650, help="How long a certificate is valid.")]


@app.command()
def init(
    folder: Folder,
    host: Hosts = None,
    client: Annotated[list[str] | None, Option(help="A client to make a bundle for.")] = None,
    days: Days = 365,
) -> None:
    """Make a CA, the server's bundle, and a bundle for each --client."""
    from fedsieve.common.transport.authority import Authority, check_client_name

    for name in client or []:
        check_client_name(name)
    Authority.create(folder, hosts=host or [], days=days)
    typer.echo(f"The CA is in {folder / 'ca'}: keep it to yourself.")
    typer.echo(f"The server's bundle is {folder / 'server'}")
    add(folder, client or [], days)


@app.command()
def add(folder: Folder, names: Names, days: Days = 365) -> None:
    """Make a bundle for each client, or renew it. A running server accepts it at once."""
    from fedsieve.common.transport.authority import Authority

    for name in names:
        typer.echo(f"The bundle for {name} is {Authority(folder).issue_client(name, days=days)}")


@app.command()
def server(folder: Folder, host: Hosts = None, days: Days = 365) -> None:
    """Make the server's bundle again, to renew it or to change its hosts."""
    from fedsieve.common.transport.authority import Authority

    Authority(folder).issue_server(host or [], days=days)
    typer.echo(f"The server's bundle is {folder / 'server'}")


@app.command()
def revoke(folder: Folder, names: Names) -> None:
    """Revoke every certificate of these clients."""
    from fedsieve.common.transport.authority import Authority

    for name in names:
        Authority(folder).revoke(name)
    typer.echo(f"Revoked. If the server runs elsewhere, copy {folder}/server/revoked.pem to it.")
