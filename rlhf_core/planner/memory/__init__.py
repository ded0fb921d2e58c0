"""Step 2 of planning: count the bytes that a stage needs under one layout.

`model_memory` and `sampler_memory` list what one worker holds in each phase, which is its footprint (`footprints`).
They take the cost of a forward pass from `activations`, and measured constants from `overheads`. `driver_memory` counts
the sampled answers that the driver holds. `usage` adds all of that up for each node and GPU.

Sizes are in bytes, unless their name says elements or tokens. A bare 4 in a formula is the bytes of an fp32 number.
"""
