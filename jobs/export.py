"""Runs `hachimi export` on the cluster from a checkout without installing it, for `ray job submit`.

ray job submit --runtime-env jobs/runtime_env.yaml -- python jobs/export.py STORE --format FORMAT [--out DIR]
"""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    checkout = str(Path(__file__).resolve().parent.parent)
    sys.path.insert(0, checkout)
    # An embedded Ray's workers find the package through this variable. A job's workers use its working_dir.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [checkout, os.environ.get("PYTHONPATH")]))

    from hachimi_ray.cli import main

    # Ray gives a job its cluster's address. An --address among the arguments comes later, and so takes precedence.
    cluster = ["--address", os.environ["RAY_ADDRESS"]] if os.environ.get("RAY_ADDRESS") else []
    main(["export", *cluster, *sys.argv[1:]])
