"""All calls into DVC. No module outside this package imports it, or reaches into its objects."""
