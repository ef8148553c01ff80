"""The launcher's command line."""

import argparse
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from hachimi_ray.errors import HachimiError, InputError


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="accelerate launch -m hachimi_ray.integrations.kohya",
        description="Train with kohya's sd-scripts on a store's caption variants, drawn anew in each epoch.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--skip-encoder-check",
        action="store_true",
        help="Train even if the store was not made with the text encoders that kohya is given.",
    )
    parser.add_argument("store", metavar="STORE", help="The folder or URI that was the --out of `hachimi extract`.")
    parser.add_argument("script", metavar="SCRIPT", help="kohya's training script, such as sdxl_train_network.py.")
    parser.add_argument("rest", metavar="...", nargs=argparse.REMAINDER, help="The script's own arguments.")
    given = parser.parse_args(arguments)
    try:
        _launch(given.store, Path(given.script), given.rest, check_encoder=not given.skip_encoder_check)
    except HachimiError as error:
        print(f"hachimi: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


def _launch(store: str, script: Path, arguments: list[str], *, check_encoder: bool) -> None:
    from hachimi_ray.integrations.kohya.hooks import Hooks  # --help need not wait for numpy and pyarrow
    from hachimi_ray.integrations.kohya.matching import StoredCaptions

    if not script.is_file():
        raise InputError(f"There is no script at {script}. Give the store, and then the path of kohya's script.")
    captions = StoredCaptions(store)
    # What Python itself does when it runs a script. Spawned DataLoader workers inherit both.
    sys.path.insert(0, str(script.resolve().parent))
    sys.argv = [str(script), *arguments]
    Hooks(captions, check_encoder=check_encoder).install()
    runpy.run_path(str(script.absolute()), run_name="__main__")


if __name__ == "__main__":
    main()
