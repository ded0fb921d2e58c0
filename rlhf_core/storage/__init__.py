"""What a run stores: files in the store, checkpoints, sampled answers, the journal and a model's lineage."""
