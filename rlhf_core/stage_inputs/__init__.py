"""What a stage is given: its context, the models that it loads and where they are, and snapshots of live data."""
