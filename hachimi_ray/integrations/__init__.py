"""Code that runs inside another tool, in that tool's environment."""
