// Llama's decoder layer for one new token of each row. With so few rows, a call from Python for each of its steps
// would take half as long again.
#pragma once

#include "attention.h"
#include "products.h"
#include "rows.h"

// Addresses, in the order in which decoding.py lists them. A bias, or a norm on queries and keys, can be null.
struct Layer {
    struct Linear {
        const bf16 *panels, *bias;

        void operator()(const bf16* x, Index rows, Index depth, Index columns, bf16* out) const {
            product(x, false, panels, rows, depth, columns, bias, 0, out);
        }
    } q, k, v, o, gate, up, down;
    const bf16 *first_norm, *second_norm, *q_norm, *k_norm;
};

inline void add_to(bf16* out, const bf16* x, Index count) {
    for (Index at = 0; at < count; at += LANES)
        store(out + at, load(out + at, count - at) + load(x + at, count - at), count - at);
}

// The cache's arguments are those of `attend_cached`.
KERNEL decode(const Index* addresses, Index hidden, Index inner, Index heads, Index key_heads, Index dim, float scale,
              float epsilon, const bf16* x, const bf16* cos, const bf16* sin, bf16* keys, bf16* values,
              const Index* firsts, Index start, Index end, Index rows, Index slots, bf16* out) {
    const Layer& layer = *reinterpret_cast<const Layer*>(addresses);
    static thread_local Scratch scratch;
    const Index size = rows * std::max({hidden, inner, heads * dim});
    bf16 *h = scratch.of<bf16>(4 * size), *q = h + size, *k = q + size, *v = k + size;
    auto turned = [&](const Layer::Linear& linear, const bf16* norm, Index count, bf16* to) {
        linear(h, rows, hidden, count * dim, to);
        if (norm) normalise(to, norm, rows * count, dim, epsilon, to);
        rotate(to, cos, sin, rows, count, dim, 1, to);
    };
    normalise(x, layer.first_norm, rows, hidden, epsilon, h);
    turned(layer.q, layer.q_norm, heads, q);
    turned(layer.k, layer.k_norm, key_heads, k);
    layer.v(h, rows, hidden, key_heads * dim, v);
    attend_cached(q, k, v, keys, values, firsts, start, end, rows, heads, key_heads, slots, dim, scale, h);
    layer.o(h, rows, heads * dim, hidden, out);
    add_to(out, x, rows * hidden);

    bf16 *opening = q, *up = k;
    normalise(out, layer.second_norm, rows, hidden, epsilon, h);
    layer.gate(h, rows, hidden, inner, opening);
    layer.up(h, rows, hidden, inner, up);
    gate(opening, up, rows * inner, up);
    layer.down(up, rows, inner, hidden, h);
    add_to(out, h, rows * hidden);
}
