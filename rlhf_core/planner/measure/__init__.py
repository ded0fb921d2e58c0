"""Step 1 of planning: measure the models and the machine.

`model_builder` builds a model on torch's meta device, which allocates nothing, and returns its `ModelShape`. For an
architecture that is not like Llama, `tracing` also runs the layers there to count the memory that they would take.
`hardware` describes this machine.
"""
