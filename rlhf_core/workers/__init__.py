"""What runs inside the Ray actors (models under DeepSpeed, classifiers and samplers), and the driver's handles on it.

Start at `remote.py`, the driver's side, and at `model.py`, one rank of a model. The driver calls a worker's methods by
name, as strings.
"""
