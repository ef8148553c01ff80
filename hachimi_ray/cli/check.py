"""`hachimi check`."""

import typer

from hachimi_ray.cli.flags import with_options
from hachimi_ray.options import ModelOptions


@with_options
def command(options: ModelOptions) -> None:
    """Compare accuracy and speed with diffusers on your checkpoint.

    The exit status is 1 if the error is too large. In fp32, the limit is a relative error of 0.002 on any row.
    In fp16 or bf16, it is 1.1 times diffusers' own error, plus a margin for sampling noise in the pooled vector.
    --max-error sets a different limit. A quantized encoder has no limit unless you pass --max-error.
    """
    from hachimi_ray.encoder.check.comparison import compare
    from hachimi_ray.errors import HachimiError
    from hachimi_ray.location import redact

    result = compare(options)
    typer.echo(f"Model: {redact(options.model)}{' (random weights)' if result.random_weights else ''}")
    typer.echo(f"Family: {result.family}")
    typer.echo(f"Hardware: {result.hardware}")
    typer.echo(f"Precision: {result.precision}{f', with hachimi in {result.method}' if result.method else ''}")
    typer.echo(f"\nError against diffusers in fp32 on the CPU ({result.measure}, {result.prompts} prompts):")
    typer.echo(f"  {'':11}{'hachimi':>10}{'diffusers':>11}{'limit':>10}")
    for error in result.errors:
        limit = "none" if error.limit is None else f"{error.limit:.2e}"
        verdict = "  too large" if error.too_large else ""
        typer.echo(f"  {error.part:11}{error.ours:10.2e}{error.theirs:11.2e}{limit:>10}{verdict}")
    theirs = "" if result.their_batch_size == result.batch_size else f" ({result.their_batch_size} for diffusers)"
    typer.echo(f"\nPrompts per second, in batches of {result.batch_size}{theirs}:")
    typer.echo(f"  {'hachimi':10}{result.our_rate:10,.2f}  ({result.our_rate / result.their_rate:.2f} times)")
    typer.echo(f"  {'diffusers':10}{result.their_rate:10,.2f}")
    if failed := [error.part for error in result.errors if error.too_large]:
        if result.method:
            fix = "Raise --max-error, or run without quantization."
        elif result.precision != "fp32":
            fix = "Use --precision fp32 with this checkpoint."
        else:
            fix = "Do not rely on hachimi with this checkpoint, and please report this output."
        raise HachimiError(f"The error is too large in: {', '.join(failed)}. {fix}")
    unjudged = any(error.limit is None for error in result.errors)
    typer.echo(
        "\nQuantization adds error. Pass --max-error to set a limit."
        if unjudged
        else "\nThe error is within the limit."
    )
