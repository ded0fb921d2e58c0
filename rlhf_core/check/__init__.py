"""`rlhf check`: a tiny job on the real cluster, which tries once everything that a large job relies on."""
