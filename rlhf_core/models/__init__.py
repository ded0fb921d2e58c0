"""A model's files: finding and downloading them, reading their weights, and building the model that they describe."""
