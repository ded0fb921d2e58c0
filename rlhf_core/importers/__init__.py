"""Translates the launch commands of other RLHF tools into settings, for `rlhf import`.

`translation.translate` runs these steps:

1. `shell` follows the script without running it, and lists its commands.
2. `launch` finds the training command and its tool, and `flags` parses the arguments.
3. The tool's module (`openrlhf`, `llama_factory`, `deepspeed_chat`) puts settings into a `Draft`.
4. `leftovers` lists what was not carried over, and `summary` prints it.
"""
