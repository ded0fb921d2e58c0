"""The steps of a round of iterative DPO that are not stages."""
