"""Runs the main job on examples/prompts.txt and shows the result: `make demo`, or `make demo MODEL=...`."""

import argparse
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from hachimi_ray.checkpoint.fetch.hub import HubUnavailableError
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cli.console import run_guarded
from hachimi_ray.options import DEFAULT_MODEL, ModelOptions

PROMPTS = Path(__file__).with_name("prompts.txt")
RANDOM_NOTE = (
    "The demo will use generated RANDOM weights of SDXL's size instead. The shapes, speed and files are real,\n"
    "but the embeddings are meaningless, and the store is marked as random. To use real weights, run\n"
    "make demo MODEL=<folder or file>"
)


def hub_or_random_model(folder: Path) -> str:
    print(f"Opening SDXL's text encoders from {DEFAULT_MODEL} (a 1.6 GB download the first time).", flush=True)
    try:
        open_checkpoint(ModelOptions())
    except HubUnavailableError as error:
        print(f"\nSDXL could not be downloaded. {error}\n\n{RANDOM_NOTE}", flush=True)
        return str(random_checkpoint(folder))
    return DEFAULT_MODEL


def random_checkpoint(folder: Path) -> Path:
    from hachimi_ray.checkpoint.generate import generate_checkpoint

    if not folder.exists():
        print(f"Writing the random weights to {folder} (1.6 GB).", flush=True)
        # Rename the folder only when it is complete, so that the next run never uses a half-written one.
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        generate_checkpoint(partial, size="full").rename(folder)
    return folder


def hachimi(*arguments: object) -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ hachimi {shlex.join(words)}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "hachimi_ray", *words]):
        sys.exit(status)


def show_rows(path: Path) -> None:
    from hachimi_ray import Store

    print(f"\n>>> store = hachimi_ray.Store({str(path)!r})")
    store = Store(path)
    for number in (0, 1, len(store) - 1):
        row = store[number]
        print(f">>> store[{number}]\n    prompt              {textwrap.shorten(row['prompt'], 70)!r}")
        for name in ("text_embeds", "pooled_text_embeds"):
            last = " ".join(f"{value:+.3f}" for value in row[name].flatten()[-4:].tolist())
            print(f"    {name:<19} {list(row[name].shape)!s:<11} {row[name].dtype}  ... {last}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a Hub id, a diffusers folder or a single file (default: {DEFAULT_MODEL})")
    parser.add_argument("--out", type=Path, default=Path("demo-output"), help="where to write (default: %(default)s)")
    arguments = parser.parse_args()
    store, report = arguments.out / "store", arguments.out / "report.html"

    model = arguments.model or hub_or_random_model(arguments.out / "random-checkpoint")
    # --overwrite is needed if the previous demo used another model. Without --address, so small a job needs no Ray.
    hachimi("extract", PROMPTS, "--out", store, "--model", model, "--overwrite", "--address", "local")
    hachimi("inspect", store, "--html", report)
    show_rows(store)
    print(f"\nThe store is in {store}. Open {report} in a browser to see its report.")


if __name__ == "__main__":
    run_guarded(main)
