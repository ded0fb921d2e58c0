"""The steps of an upgrade. Each `format_N` module converts from the format before it, and can safely be repeated."""

from . import format_2, format_3

#: In order. Each has `migrate_entry` for a stage in `dvc.yaml`, and `migrate_inputs` for the inputs of one of its runs.
MIGRATIONS = (format_2, format_3)
