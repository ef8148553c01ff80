"""`hachimi hardware`."""

from typing import Annotated

import typer


def command(
    as_json: Annotated[bool, typer.Option("--json", help="Print the hardware and settings as JSON.")] = False,
) -> None:
    """Show this machine's hardware and the settings chosen for it."""
    import json
    import os
    from dataclasses import asdict

    from hachimi_ray import hardware
    from hachimi_ray.hardware import probe
    from hachimi_ray.hardware.profile import default_batch_size

    profile = hardware.detect_hardware_profile()
    gpu_count = probe.cuda_device_count()
    chosen = hardware.resolve_gpu_indices(
        gpu_count,
        os.environ.get("HACHIMIMT_GPU_INDICES"),
        auto_all=hardware.auto_all_gpus_by_default(),
    )
    memory_gb = round(probe.available_memory() / 2**30, 1)
    native_bf16 = probe.native_bf16()
    advice = probe.unusable_gpu_advice()
    if as_json:
        machine = {
            "available_memory_gb": memory_gb,
            "native_bf16": native_bf16,
            "gpu_count": gpu_count,
            "gpu_indices": chosen,
            "advice": advice,
        }
        typer.echo(json.dumps(asdict(profile) | machine, indent=2))
        return
    typer.echo(profile.summary)
    if (batch_size := default_batch_size(profile)) != profile.batch_size:
        typer.echo(f"Default --batch-size of the encoder: {batch_size} windows, divided among its threads")
    typer.echo(f"Memory available: {memory_gb} GiB")
    typer.echo(f"Native bf16 on the CPU: {'yes' if native_bf16 else 'no'}")
    if gpu_count:
        typer.echo(f"GPUs chosen: {','.join(map(str, chosen))} ({len(chosen)} of {gpu_count})")
    if len(chosen) < gpu_count:
        typer.echo("To use other GPUs, set HACHIMIMT_GPU_INDICES or HACHIMIMT_AUTO_ALL_GPUS=1.", err=True)
    if advice:
        typer.echo(advice, err=True)
