"""An example of a Ray Data pipeline: read Parquet files, drop rows without a caption, encode, and write Parquet.

ray job submit --runtime-env jobs/runtime_env.yaml -- python jobs/pipeline.py INPUT OUTPUT

Copy it, and add your own stages. INPUT and OUTPUT are URIs, or absolute paths that every node shares.
"""

import argparse
import os
import sys
from pathlib import Path


def main() -> None:
    import ray.data
    from ray.data.expressions import col

    from hachimi_ray import HachimiError, encode_dataset

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input", help="a Parquet file, or a folder of them")
    parser.add_argument("output", type=lasting, help="a new folder")
    parser.add_argument("--column", default="caption")
    parser.add_argument("--model", default="stabilityai/stable-diffusion-xl-base-1.0")
    parser.add_argument("--max-windows", type=int, default=1)
    parser.add_argument("--actors", metavar="N|MIN:MAX")
    args = parser.parse_args()

    try:
        dataset = ray.data.read_parquet(args.input).filter(expr=col(args.column).is_not_null())
        dataset = encode_dataset(
            dataset, column=args.column, model=args.model, max_windows=args.max_windows, actors=args.actors
        )
        dataset.write_parquet(args.output, mode=ray.data.SaveMode.ERROR)  # appending would repeat the rows
    except (HachimiError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    print(f"Wrote {args.output}")


def lasting(path: str) -> str:
    if "://" not in path and not os.path.isabs(path):
        raise argparse.ArgumentTypeError("a job runs in a temporary folder, so give an absolute path or a URI")
    return path


if __name__ == "__main__":
    # The package need not be installed. A job's workers find it in the job's working_dir.
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    main()
