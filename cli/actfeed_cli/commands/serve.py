"""`actfeed serve`."""

import os
from typing import Annotated, Any

import typer

# Values stay text here: the daemon checks them, as it does variables and the config file.
_Text = str | None


def _option(metavar: str, meaning: str) -> Any:
    return typer.Option(metavar=metavar, help=meaning, show_default=False)


def command(
    context: typer.Context,
    stores: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]STORE...",
            help="Paths or URLs of stores, or folders of stores.",
            show_default=False,
        ),
    ] = None,
    config: Annotated[_Text, _option("FILE", "A TOML file of these settings.")] = None,
    listen: Annotated[
        _Text, _option("ADDRESS", "HOST:PORT or unix:PATH. Default: 127.0.0.1:7440.")
    ] = None,
    metrics: Annotated[
        _Text, _option("ADDRESS", "HOST:PORT or 'off'. Default: 127.0.0.1:7441.")
    ] = None,
    health: Annotated[
        _Text, _option("ADDRESS", "Also answer health checks here, without TLS.")
    ] = None,
    bulk_port: Annotated[
        _Text, _option("PORT", "For rows over plain TCP, or 'off'. Default: any free port.")
    ] = None,
    address_file: Annotated[
        _Text, _option("FILE", "Write the address here once it serves; for port 0.")
    ] = None,
    memory: Annotated[
        _Text, _option("SIZE", "The budget, such as 8GiB. Default: a quarter of what is available.")
    ] = None,
    threads: Annotated[_Text, _option("N", "Threads that gather. Default: usable cores.")] = None,
    tls_cert: Annotated[_Text, _option("FILE", "The daemon's certificate chain, as PEM.")] = None,
    tls_key: Annotated[_Text, _option("FILE", "That certificate's private key.")] = None,
    tls_client_ca: Annotated[
        _Text, _option("FILE", "Admit only clients with a certificate that these signed.")
    ] = None,
    tokens: Annotated[_Text, _option("FILE", "Admit only the tokens in this TOML file.")] = None,
    insecure: Annotated[
        bool | None,
        typer.Option("--insecure", help="Listen beyond loopback without TLS and authentication."),
    ] = None,
    missing_chunks: Annotated[
        _Text, _option("error|fill", "What an absent chunk of another program's store means.")
    ] = None,
    disk_cache: Annotated[
        _Text, _option("FOLDER", "Keep what is read from object stores here.")
    ] = None,
    disk_cache_size: Annotated[_Text, _option("SIZE", "Its limit. Default: 64GiB.")] = None,
    direct_io: Annotated[
        bool | None,
        typer.Option(help="Read with O_DIRECT what the page cache lacks. Default: on."),
    ] = None,
    max_streams: Annotated[_Text, _option("N", "Streams open at once. Default: 512.")] = None,
    idle_seconds: Annotated[
        _Text, _option("N", "End a stream that asks for nothing this long. Default: 600.")
    ] = None,
    drain_seconds: Annotated[
        _Text, _option("N", "How long calls may go on after SIGTERM. Default: 20.")
    ] = None,
    log_format: Annotated[_Text, _option("json|text", "Default: json.")] = None,
) -> None:
    """Serve stores to feeds.

    Each flag is also a variable, such as ACTFEED_TLS_CERT, and a key of the config file, such as
    tls_cert. Flags beat variables, which beat the file. SIGTERM drains, and SIGHUP reloads
    stores, tokens and certificates.
    """
    # gRPC's own lines, one for each failed handshake, would break the log's format.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from actfeed_server.app.lifecycle import serve

    serve({**context.params, "stores": stores or None, "insecure": insecure or None})
