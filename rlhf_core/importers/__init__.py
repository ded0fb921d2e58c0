"""Translates the launch commands of other RLHF tools into settings."""
