"""Keeps `data/links` up to date, so that DVC sees every input of a stage."""
