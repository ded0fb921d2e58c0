"""Finding a model's files, and checking that they can be loaded."""
