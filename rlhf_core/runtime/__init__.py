"""What every process needs: its environment, heartbeats, events, timing and the patches of libraries."""
