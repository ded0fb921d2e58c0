"""Brings all that the stages depend on, and that follows from the settings, in line with them."""

from collections.abc import Callable
from pathlib import Path

from ...config.files import Settings, update_settings
from ...datasets.io.fingerprints import refresh_fingerprints
from .judgement_snapshots import update_snapshots
from .link_targets import pin_hub_models
from .links import refresh_links
from .start_link import link_start_if_found


def refresh_inputs(root: Path, say: Callable[[str], None]) -> Settings:
    """Refresh the links, the hub commits, the data's fingerprints and the judgements. `say` gets any news."""
    settings = update_settings(root, {})
    refresh_links(root, settings.params)
    for line in pin_hub_models(root, settings.params):
        say(line)
    link_start_if_found(root, settings.params)
    refresh_fingerprints(root, settings.params)
    update_snapshots(root, settings.params)
    return settings
