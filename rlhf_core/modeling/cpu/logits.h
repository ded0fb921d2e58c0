// The softmax over the vocabulary, of `scale` times logits that stay in bf16.
#pragma once

#include "vectors.h"

static INLINE float number(const bf16* x) { return load(x, 1)[0]; }

// Each row's log-prob of its target.
KERNEL pick(const bf16* logits, const Index* targets, Index rows, Index width, float scale, float* out) {
#pragma omp parallel for
    for (Index row = 0; row < rows; row++) {
        const bf16* x = logits + row * width;
        Floats peaks = filled(-INFINITY), sums = {};
        for (Index at = 0; at < width; at += LANES)
            peaks = larger(peaks, only(load(x + at, width - at), width - at, -INFINITY));
        const float peak = largest(peaks);
        for (Index at = 0; at < width; at += LANES)
            sums += only(exponential((load(x + at, width - at) - peak) * scale), width - at);
        out[row] = (number(x + targets[row]) - peak) * scale - std::log(sum(sums));
    }
}

// The logits become their gradient. `picked` is what `pick` gave for them.
KERNEL pick_backward(bf16* logits, const Index* targets, Index rows, Index width, float scale, const float* picked,
                     const float* upstream) {
#pragma omp parallel for
    for (Index row = 0; row < rows; row++) {
        bf16* x = logits + row * width;
        const float own = number(x + targets[row]), log_prob = picked[row], factor = -upstream[row] * scale;
        for (Index at = 0; at < width; at += LANES)
            store(x + at, exponential((load(x + at, width - at) - own) * scale + log_prob) * factor, width - at);
        store(x + targets[row], filled(std::expm1(log_prob) * factor), 1);
    }
}
