"""The report of `rlhf report`, which shows a workspace's results on one HTML page."""
