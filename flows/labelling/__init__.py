"""The labelling page, on which labellers compare pairs of answers."""
