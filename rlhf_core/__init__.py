"""The trainers, workers and workspace behind the `rlhf` command. The supported Python API is in `rlhf_flows`."""

__version__ = "0.3.0"
