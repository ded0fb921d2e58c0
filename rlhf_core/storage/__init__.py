"""What a run stores: the file store, checkpoints, the journal and lineage."""
