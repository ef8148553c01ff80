# For `ray job submit --runtime-env jobs/runtime_env.yaml`, run at the top of the checkout.
# Ray uploads the checkout, less these folders and what .gitignore names, to every node.
working_dir: .
excludes: [/.git, /.venv, /benchmarks, /docs, /testbed, /tests]

# The nodes of cluster.yaml have the dependencies already. On nodes that have only Ray, add this line:
# pip: jobs/requirements.txt

# Anyone who can see the cluster can read these: give credentials to the nodes instead.
env_vars:
  HF_HUB_DISABLE_PROGRESS_BARS: "1"
  PYTHONUNBUFFERED: "1"
