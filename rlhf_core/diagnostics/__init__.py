"""Explains why a stage died or stalled, and watches whether it is learning. It uses neither torch nor Ray.

- Failures: the nodes' monitors report `observations`, the `watchdog` notices a stall in them, `diagnosis` finds the
  cause, and `failures` stores it for `rlhf explain`.
- Learning: `training` checks any run's metrics, `collapse` watches an RL run's, and `throughput` measures speed.
"""
