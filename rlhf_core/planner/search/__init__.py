"""Step 3 of planning: search for the fastest layouts that fit, or for the settings that would make a job fit.

`scenario` runs the search for one stage, and returns a `Forecast`:

- `gpu_allocation` lists the ways to divide the GPUs among the roles.
- `model_options` and `sampler_options` list each role's layouts, each with its cost in speed and its footprint.
- `layout_search` picks one option for each role.

`remedies` repeats that search with other settings for a job that does not fit. `smaller_layout` repeats it after a
worker has run out of memory.
"""
