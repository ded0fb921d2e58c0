"""What the training stages share: the supervised loop, the order of the data, feedback as data, and model export."""
