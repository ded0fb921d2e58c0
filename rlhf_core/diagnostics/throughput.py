"""Measures a step's speed: tokens a second for each device, and the share of a GPU's peak that it used (MFU)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

#: Dense 16-bit TFLOP/s with sums in fp32, from the makers' data sheets. The first pattern that matches counts.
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
    #: The operations that its tokens needed. Those spent on computing activations again do not count.
    flops: float = 0.0
    seconds: float = 0.0


def peak_flops(gpu: str | None) -> float | None:
    """Look up a GPU's peak FLOP/s. Return None if it is not in the table, or is a MIG slice of a GPU."""
    if gpu is None or "MIG" in gpu:
        return None
    for pattern, tflops in PEAK_TFLOPS.items():
        if re.search(rf"\b{pattern}\b", gpu):
            return tflops * 1e12
    return None


def learning_speed(efforts: Sequence[Effort]) -> dict[str, float]:
    """Return the tokens that each device learnt from in a second and, on known GPUs, the MFU, given all ranks' work."""
    seconds = max(effort.seconds for effort in efforts)
    if not seconds:
        return {}

    tokens_per_device = sum(effort.tokens for effort in efforts) / len(efforts)
    speed = {"tokens_per_device_second": tokens_per_device / seconds}

    peaks = [peak_flops(effort.gpu) for effort in efforts]
    known_peaks = [peak for peak in peaks if peak]
    if len(known_peaks) == len(efforts):
        seconds_at_peak = sum(effort.flops for effort in efforts) / sum(known_peaks)
        speed["mfu"] = seconds_at_peak / seconds
    return speed


def progress_figures(speed: dict[str, float]) -> dict[str, float]:
    """Return the result of `learning_speed` under the short names that a progress line uses."""
    short_names = {"tokens_per_device_second": "tokens/s/device", "mfu": "MFU"}
    return {short_name: speed[name] for name, short_name in short_names.items() if name in speed}
