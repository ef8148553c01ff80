"""`hachimi extract` from a checkout that need not be installed, for `ray job submit`.

ray job submit --runtime-env jobs/runtime_env.yaml -- python jobs/extract.py INPUT... --out STORE
"""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    checkout = str(Path(__file__).resolve().parent.parent)
    sys.path.insert(0, checkout)
    # The workers of an embedded Ray find the package here; a job's workers, in its working_dir.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [checkout, os.environ.get("PYTHONPATH")]))

    from hachimi_ray.cli import main

    main(["extract", *sys.argv[1:]])
