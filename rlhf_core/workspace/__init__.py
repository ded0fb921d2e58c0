"""Manages a workspace, which is a folder under git and DVC. This package is the only caller of either."""
