"""An encoder as a job or a server runs it: its identity, its sizing, its back ends and its quantization."""
