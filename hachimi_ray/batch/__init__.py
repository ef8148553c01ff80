"""The batch job: planning, the Ray Data pipeline and the cluster that runs it."""
