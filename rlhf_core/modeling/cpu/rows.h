// The work between a layer's products, each in one pass over its rows: RMSNorm, rotary positions and the gate.
#pragma once

#include "vectors.h"

// Below this many numbers, waking the other threads costs more than they save.
constexpr Index SMALL = 1 << 14;

static INLINE float norm_scale(const bf16* x, Index width, float epsilon) {
    Floats squares = {};
    for (Index at = 0; at < width; at += LANES) squares += load(x + at, width - at) * load(x + at, width - at);
    return 1 / std::sqrt(sum(squares) / width + epsilon);
}

KERNEL normalise(const bf16* x, const bf16* weight, Index rows, Index width, float epsilon, bf16* out) {
#pragma omp parallel for if (rows * width > SMALL)
    for (Index row = 0; row < rows * width; row += width) {
        const float scale = norm_scale(x + row, width, epsilon);
        for (Index at = 0; at < width; at += LANES)
            store(out + row + at, load(x + row + at, width - at) * scale * load(weight + at, width - at), width - at);
    }
}

// Each of `parts` runs of rows adds its share of the weight's gradient to its own row of `shares`.
KERNEL normalise_backward(const bf16* x, const bf16* weight, Index rows, Index width, float epsilon,
                          const bf16* upstream, bf16* grad, Index parts, float* shares) {
#pragma omp parallel for if (rows * width > SMALL)
    for (Index part = 0; part < parts; part++)
        for (Index row = rows * part / parts * width; row < rows * (part + 1) / parts * width; row += width) {
            const float scale = norm_scale(x + row, width, epsilon);
            float* share = shares + part * width;
            Floats along = {};
            for (Index at = 0, left = width; left > 0; at += LANES, left -= LANES) {
                const Floats both = load(upstream + row + at, left) * load(x + row + at, left) * scale;
                store(share + at, load(share + at, left) + both, left);
                along += both * load(weight + at, left);
            }
            const float pull = sum(along) / width * scale;
            for (Index at = 0, left = width; left > 0; at += LANES, left -= LANES) {
                const Floats given = load(upstream + row + at, left) * load(weight + at, left);
                store(grad + row + at, (given - load(x + row + at, left) * pull) * scale, left);
            }
        }
}

// `x` is [tokens][heads][dim], and `cos` and `sin` are [tokens][dim] with equal halves. A `sign` of -1 turns back.
KERNEL rotate(const bf16* x, const bf16* cos, const bf16* sin, Index tokens, Index heads, Index dim, float sign,
              bf16* out) {
    const Index half = dim / 2;
#pragma omp parallel for if (tokens * heads * dim > SMALL)
    for (Index token = 0; token < tokens; token++)
        for (Index at = 0, left = half; left > 0; at += LANES, left -= LANES) {
            const Floats c = load(cos + token * dim + at, left), s = load(sin + token * dim + at, left) * sign;
            for (Index i = token * heads * dim + at; i < (token + 1) * heads * dim; i += dim) {
                const Floats a = load(x + i, left), b = load(x + i + half, left);
                store(out + i, a * c - b * s, left);
                store(out + i + half, b * c + a * s, left);
            }
        }
}

// silu(gate) * up
KERNEL gate(const bf16* gate, const bf16* up, Index count, bf16* out) {
#pragma omp parallel for if (count > SMALL)
    for (Index at = 0; at < count; at += LANES) {
        const Floats g = load(gate + at, count - at);
        store(out + at, g / (1 + exponential(-g)) * load(up + at, count - at), count - at);
    }
}

KERNEL gate_backward(const bf16* gate, const bf16* up, Index count, const bf16* upstream, bf16* grad_gate,
                     bf16* grad_up) {
#pragma omp parallel for if (count > SMALL)
    for (Index at = 0; at < count; at += LANES) {
        const Floats g = load(gate + at, count - at), open = 1 / (1 + exponential(-g));
        const Floats passed = load(upstream + at, count - at) * open;
        store(grad_up + at, passed * g, count - at);
        store(grad_gate + at, passed * load(up + at, count - at) * (1 + g * (1 - open)), count - at);
    }
}
