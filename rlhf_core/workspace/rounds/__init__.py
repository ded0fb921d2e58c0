"""The steps of a round that are not stages: its checks, the promotion gate, the commit, the tag and rollbacks."""
