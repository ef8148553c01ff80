"""`hachimi serve`."""

from typing import Annotated

import typer

from hachimi_ray.cli.console import stop_signals_interrupt
from hachimi_ray.cli.flags import with_options
from hachimi_ray.options import ModelOptions
from hachimi_ray.serve.options import ServeOptions


@with_options
def command(
    context: typer.Context,
    model: ModelOptions,
    serving: ServeOptions,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs HACHIMIMT_API_KEY or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on, or 0 for any free port.")] = 8000,
) -> None:
    """Serve embeddings over HTTP from this machine.

    If HACHIMIMT_API_KEY is set, requests must send it as a bearer token. After Ctrl-C or SIGTERM, the server
    finishes the requests that it has accepted, and then exits.
    """
    from hachimi_ray.client import API_KEY_VARIABLE
    from hachimi_ray.serve.http.gate import api_key_digest
    from hachimi_ray.serve.local import serve_until_stopped
    from hachimi_ray.serve.options import without_model

    if (source := context.get_parameter_source("model")) and source.name == "DEFAULT":
        model = without_model(model, serving)

    def announce(url: str, served: str) -> None:
        key = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if api_key_digest() else ""
        body = '{"prompts": ["a red fox"]}'
        print(f"Ready at {url} with {served}. The API docs are at {url}/docs. Try:")
        print(
            f"  curl {url}/v1/encode{key} -H 'Content-Type: application/json' -d '{body}' -o fox.safetensors",
            flush=True,
        )

    with stop_signals_interrupt():
        serve_until_stopped(model, serving, host, port, announce)
