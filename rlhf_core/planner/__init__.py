"""Whether a job fits in memory, and with which layouts. It uses neither torch nor Ray."""
