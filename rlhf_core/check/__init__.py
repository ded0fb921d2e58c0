"""`rlhf check`: a tiny job on the real cluster, which does once all that a large one relies on."""
