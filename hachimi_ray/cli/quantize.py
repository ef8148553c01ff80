"""`hachimi quantize`."""

from typing import Annotated, Any

import typer

from hachimi_ray.cli.flags import one_of
from hachimi_ray.options import InputOptions, ModelOptions

_DEFAULTS = ModelOptions()
_METHODS = ModelOptions.__dataclass_fields__["quantize"].metadata["choices"]


def _model_flag(name: str) -> Any:
    about = ModelOptions.__dataclass_fields__[name].metadata
    shown = one_of(about["choices"]) if about["choices"] else {"metavar": about["metavar"]}
    return typer.Option(help=about["help"], **shown)


def command(
    out: Annotated[str, typer.Option(help="The folder to write. Pass it as --model to other commands.", metavar="DIR")],
    method: Annotated[str, typer.Option(help="The quantization method.", **one_of(_METHODS))] = "int8",
    model: Annotated[str, _model_flag("model")] = _DEFAULTS.model,
    calibration: Annotated[
        list[str] | None,
        typer.Option(
            help="Typical prompts to calibrate on, in any format that extract reads. You can repeat this option. The "
            "default is a built-in set.",
            metavar="PROMPTS",
        ),
    ] = None,
    column: Annotated[
        str | None, typer.Option(help="The column of --calibration that holds the prompts.", metavar="NAME")
    ] = None,
    encoding: Annotated[
        str, typer.Option(help="The character encoding of --calibration.", metavar="NAME")
    ] = "utf-8-sig",
    max_error: Annotated[float | None, _model_flag("max_error")] = None,
    tokenizer: Annotated[str | None, _model_flag("tokenizer")] = None,
    layer: Annotated[int | None, _model_flag("layer")] = _DEFAULTS.layer,
    lora: Annotated[list[str] | None, _model_flag("lora")] = None,
    embedding: Annotated[list[str] | None, _model_flag("embedding")] = None,
    family: Annotated[str | None, _model_flag("family")] = None,
    encoder_file: Annotated[list[str] | None, _model_flag("encoder_file")] = None,
    max_length: Annotated[int | None, _model_flag("max_length")] = None,
) -> None:
    """Save quantized encoders to a folder, and report their error.

    The folder can be loaded without the original checkpoint.
    """
    import os
    from pathlib import Path

    from hachimi_ray.checkpoint.opening import open_checkpoint
    from hachimi_ray.errors import InputError
    from hachimi_ray.location import is_uri, redact

    if method not in _METHODS:
        raise InputError(f"--method takes one of {', '.join(_METHODS)}, not {method!r}.")
    if is_uri(out):
        raise InputError(f"--out takes a local folder, not {redact(out)}. Write it here and upload it afterwards.")
    folder = Path(out).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder. Choose another --out, or remove it.")
    if folder.is_mount() or folder.resolve() == Path.cwd():
        raise InputError(
            f"--out can't replace {folder}, because it is a mount point or the current folder. "
            f"Name a folder inside it, such as {folder / method}."
        )
    parent = next(path for path in folder.resolve().parents if path.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise InputError(f"Can't write in {parent}. Choose another --out.")
    options = ModelOptions(
        model=model,
        tokenizer=tokenizer,
        layer=layer,
        quantize=method,
        max_error=max_error,
        lora=tuple(lora or ()),
        embedding=tuple(embedding or ()),
        family=family,
        encoder_file=tuple(encoder_file or ()),
        max_length=max_length,
    )
    prompts = _first_prompts(calibration, InputOptions(column=column, encoding=encoding)) if calibration else []
    checkpoint = open_checkpoint(options)

    from hachimi_ray.encoder.calibrate import quantize_to_folder

    spec = quantize_to_folder(options, checkpoint, prompts, folder)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    typer.echo(
        f"Wrote {spec.method} encoders of {redact(model)} ({spec.family.name}) to {folder} ({size / 1e6:,.1f} MB). "
        "Load them with --model."
    )


def _first_prompts(inputs: list[str], options: InputOptions, most: int = 512) -> list[str]:
    from hachimi_ray.prompts.read import read_source
    from hachimi_ray.prompts.sources import find_sources

    found: dict[str, None] = {}
    for source in find_sources(inputs, options):
        for batch in read_source(source, options):
            found |= dict.fromkeys(variants[0] for variants in batch["prompts"].to_pylist())
            if len(found) >= most:
                return list(found)[:most]
    return list(found)
