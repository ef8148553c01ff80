"""Write one .safetensors file for each line of a text file: 00000.safetensors, 00001.safetensors and so on.

Each holds fp16 `text_embeds` [1, 77, 2048] and `pooled_text_embeds` [1, 1280]. For large sets of prompts,
`hachimi extract` is faster, and encodes only what has changed since its last run.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# A fixed name, so that the next run resumes an interrupted one and then deletes it.
STORE_NAME = ".hachimi-store"


def whole_number(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"takes a whole number of at least 1, not {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sdxl_checkpoint", required=True, help="a .safetensors or .ckpt file, a diffusers folder or a hub id")
    add("--prompts_txt", required=True, help="a text file with one prompt per line; a blank line is an empty prompt")
    add("--out_dir", default="output_embeddings", help="numbered embeddings there are replaced (default: %(default)s)")
    add("--batch_size", type=whole_number, help="prompts per batch (default: from the hardware profile)")
    add(
        "--precision",
        choices=("fp16", "bf16"),
        help="compute precision; files are always fp16 (default: fp16 on a GPU; on a CPU, bf16 if native, else fp32)",
    )
    add("--pad_width", type=whole_number, default=5, help="digits in a file's name (default: %(default)s)")
    add("--tokenizer", help="a folder or hub id with tokenizer/ and tokenizer_2/, for a single-file checkpoint")
    return parser.parse_args()


@contextlib.contextmanager
def as_text(prompts: str) -> Iterator[str]:
    """Yields a path under which the file is read as plain text, because the extension decides the format."""
    from hachimi_ray.errors import InputError
    from hachimi_ray.prompts.formats.registry import kind_of

    path = Path(prompts).expanduser()
    if path.is_dir():
        raise InputError(f"--prompts_txt takes a text file, and {path} is a folder. `hachimi extract` reads folders.")
    if kind_of(path.name) == "text" or not path.is_file():
        yield prompts
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder) / f"{path.name}.txt"
        link.symlink_to(path.resolve())
        yield str(link)


def run(arguments: argparse.Namespace) -> None:
    from hachimi_ray.batch.run import run_extract
    from hachimi_ray.cli.console import show_progress
    from hachimi_ray.exports.formats.files import other_numbered_files, refuse_other_numbered_files, write_numbered
    from hachimi_ray.location import Location
    from hachimi_ray.options import InputOptions, ModelOptions, RunOptions

    model = ModelOptions(
        model=arguments.sdxl_checkpoint,
        tokenizer=arguments.tokenizer,
        batch_size=arguments.batch_size,
        precision=arguments.precision or "auto",
    )
    store = os.path.join(arguments.out_dir, STORE_NAME)
    with as_text(arguments.prompts_txt) as prompts, show_progress() as on_progress:
        job = [prompts], store, model, InputOptions(no_header=True)  # even if it looks like a table
        if other_numbered_files(arguments.out_dir, arguments.pad_width):
            rows = run_extract(*job, RunOptions(overwrite=True, dry_run=True)).rows
            refuse_other_numbered_files(arguments.out_dir, arguments.pad_width, rows)
        summary = run_extract(*job, RunOptions(overwrite=True), on_progress=on_progress)
    count = write_numbered(store, arguments.out_dir, arguments.pad_width)
    Location(store).delete_folder()
    print(f"Wrote {count:,} file(s) to {arguments.out_dir}; {summary.truncated:,} prompt(s) were cut at 75 tokens.")


if __name__ == "__main__":
    checkout = str(Path(__file__).resolve().parent.parent)
    sys.path.insert(0, checkout)
    # An embedded Ray's workers find the package through this variable. A job's workers use its working_dir.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [checkout, os.environ.get("PYTHONPATH")]))

    from hachimi_ray.cli.console import run_guarded

    run_guarded(lambda: run(parse_arguments()))
