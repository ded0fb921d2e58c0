// The optimiser step for bf16 weights with fp32 masters, in one pass over memory.
#pragma once

#include "vectors.h"

// One sum for each run of `run` numbers, so that the total does not depend on the number of threads.
KERNEL squares(const bf16* x, Index count, Index run, float* out) {
#pragma omp parallel for if (count > run)
    for (Index start = 0; start < count; start += run) {
        const Index end = std::min(count, start + run);
        Floats sums = {};
        for (Index at = start; at < end; at += LANES) sums += load(x + at, end - at) * load(x + at, end - at);
        out[start / run] = sum(sums);
    }
}

// torch's AdamW on `grad / divisor`. `step` counts this one.
KERNEL adamw(bf16* weight, const bf16* grad, float* master, float* first, float* second, Index count, double divisor,
             double step, double rate, double decay, double beta1, double beta2, float epsilon) {
    const float shrink = 1 / divisor, kept = 1 - rate * decay, new1 = 1 - beta1, old2 = beta2, new2 = 1 - beta2;
    const float size = rate / (1 - std::pow(beta1, step)), unbias = 1 / std::sqrt(1 - std::pow(beta2, step));
#pragma omp parallel for if (count > 1 << 14)
    for (Index at = 0; at < count; at += LANES) {
        const Index left = count - at;
        const Floats g = load(grad + at, left) * shrink, before = load(first + at, left);
        const Floats m = before + (g - before) * new1, v = load(second + at, left) * old2 + g * g * new2;
        const Floats w = load(master + at, left) * kept - size * m / (root(v) * unbias + epsilon);
        store(first + at, m, left);
        store(second + at, v, left);
        store(master + at, w, left);
        store(weight + at, w, left);
    }
}
