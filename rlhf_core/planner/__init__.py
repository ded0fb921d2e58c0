"""Works out whether a stage fits in memory and on disk, and chooses the layouts that it runs with.

A stage lists the models that it loads (`model_uses`). Planning them takes three steps, each in a subpackage:

1. `measure` finds the sizes: it builds each model without weights, and looks at the machine. `workload` adds the
   lengths of the stage's batches.
2. `memory` counts bytes. For one layout, it says what each worker holds in each phase of the stage, and adds the
   workers up for each node and GPU. `pools` and `placement` say which workers share a device or a node.
3. `search` tries layouts for all that the user left on `auto`, and takes the fastest that fits. If none fits, it looks
   for changes of settings that would.

Start reading at `plan.plan_stages`, which runs the steps and returns a `MemoryPlan` for each stage. `disk` adds what
the stage writes. `notes`, `causes` and `plan_tables` put the result into words and tables.

The planner never starts Ray, and imports torch only when it measures a model.
"""
