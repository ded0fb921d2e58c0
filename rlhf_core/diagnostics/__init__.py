"""Why a stage died or stalled, and whether it is learning. It uses neither torch nor Ray."""
