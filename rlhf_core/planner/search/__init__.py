"""Searches for the fastest layout that fits, and for the settings that would make a job fit."""
