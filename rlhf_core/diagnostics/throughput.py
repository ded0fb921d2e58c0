"""How fast a step was: tokens a second for each device, and the share of a GPU's peak that it used."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

#: Dense 16-bit TFLOP/s with sums in fp32, from the makers' data sheets. The first pattern in a GPU's name counts.
PEAK_TFLOPS = {
    r"GB200": 2500,
    r"B200": 2250,
    r"H(100|200) NVL": 835,
    r"H(100|800) PCIe": 756,
    r"G?H(100|200|800)": 989,
    r"H20": 148,
    r"A(100|800)": 312,
    r"L40S": 362,
    r"L40": 181,
    r"L4": 121,
    r"RTX A6000": 155,
    r"A40": 150,
    r"A10": 125,
    r"RTX 4090": 165,
    r"V100": 125,
    r"T4": 65,
}


@dataclass
class Effort:
    """What one rank has computed in its optimiser steps."""

    #: The GPU's name. None where the tables of peaks do not apply: on a CPU, or in fp32.
    gpu: str | None = None
    #: A prompt counts once for each of its answers, as it does in other tools.
    tokens: int = 0
    #: Those that the model needs for the tokens that it computed. Activations that are computed again do not count.
    flops: float = 0.0
    seconds: float = 0.0


def peak_flops(gpu: str | None) -> float | None:
    """Look up a GPU's peak. One that is not in the table, or that is a slice of another, has none."""
    if gpu is None or "MIG" in gpu:
        return None
    for pattern, tflops in PEAK_TFLOPS.items():
        if re.search(rf"\b{pattern}\b", gpu):
            return tflops * 1e12
    return None


def learning_speed(efforts: Sequence[Effort]) -> dict[str, float]:
    """Sum up the ranks' efforts: the tokens that each device learnt from in a second and, on a known GPU, the MFU."""
    seconds = max(effort.seconds for effort in efforts)
    if not seconds:
        return {}
    speed = {"tokens_per_device_second": sum(effort.tokens for effort in efforts) / len(efforts) / seconds}
    peaks = [peak for effort in efforts if (peak := peak_flops(effort.gpu))]
    if len(peaks) == len(efforts):
        speed["mfu"] = sum(effort.flops for effort in efforts) / sum(peaks) / seconds
    return speed


def shown(speed: dict[str, float]) -> dict[str, float]:
    """Give the figures of a speed the short names that a progress line has."""
    names = {"tokens_per_device_second": "tokens/s/device", "mfu": "MFU"}
    return {short: speed[name] for name, short in names.items() if name in speed}
