"""Every call of DVC."""
