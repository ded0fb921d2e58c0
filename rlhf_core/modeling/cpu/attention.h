// Causal attention, 64 queries at a time, so that memory is linear in length. The backward pass computes the weights
// again. Queries are [tokens][heads][dim], and keys and values [tokens][key heads][dim].
#pragma once

#include "panels.h"

namespace {

// One head's keys or values, arranged as the right operand of either kind of product.
struct Operand {
    Index keys, dim;
    Scratch for_rows, for_comparing, for_mixing;
    const bf16* rows;
    Words *compared, *mixed;

    Operand& view(const bf16* from, Index count, Index width) {
        rows = from, keys = count, dim = width;
        return *this;
    }

    Operand& gather(const bf16* from, Index stride, const Index* sources, Index count, Index width) {
        bf16* to = for_rows.of<bf16>(count * width);
        for (Index i = 0; i < count; i++) std::copy_n(from + sources[i] * stride, width, to + i * width);
        return view(to, count, width);
    }

    Operand& to_compare() {
        compared = for_comparing.of<Words>(pieces(keys, PANEL) * panel_size(dim));
        for (Index at = 0; at < keys; at += PANEL)
            panel_of_columns(rows + at * dim, dim, dim, keys - at, compared + at / PANEL * panel_size(dim));
        return *this;
    }

    Operand& to_mix() {
        mixed = for_mixing.of<Words>(pieces(dim, PANEL) * panel_size(keys));
        for (Index at = 0; at < dim; at += PANEL)
            panel_of_rows(rows + at, dim, keys, dim - at, mixed + at / PANEL * panel_size(keys));
        return *this;
    }
};

// A run of queries with the same keys. Its matrices are [rows][stride], over the keys from `first` to `end`.
struct Run {
    Index rows, last, growth, window, first, end, stride;

    // The first query sees the keys before `last`, and each later one `growth` more. `window` is 0 for none.
    Run(Index rows, Index last, Index growth, Index window) : rows(rows), last(last), growth(growth), window(window) {
        end = latest(rows - 1);
        first = earliest(0) / PANEL * PANEL;
        stride = pieces(end - first, PANEL) * PANEL + LANES;  // not a power of two, which would crowd the cache
    }

    Index latest(Index row) const { return last + row * growth; }
    Index earliest(Index row) const { return window ? std::max<Index>(0, latest(row) - window) : 0; }

    // x times the operand's transpose.
    float* compare(Left x, const Operand& with, Scratch& memory) const {
        float* out = memory.of<float>(rows * stride);
        for (Index at = first; at < end; at += PANEL)
            multiply(x, rows, with.compared + at / PANEL * panel_size(with.dim), with.dim, {out + at - first, stride});
        return out;
    }

    // Scores become weights, in place and rounded into `out`.
    void weigh(float* scores, float scale, bf16* out) const {
        for (Index row = 0; row < rows; row++, scores += stride, out += stride) {
            const Index from = earliest(row) - first, count = latest(row) - earliest(row);
            float* seen = scores + from;
            Floats peaks = filled(-INFINITY), sums = {};
            for (Index at = 0; at < count; at += LANES)
                peaks = larger(peaks, only(load(seen + at, LANES), count - at, -INFINITY));
            const float peak = largest(peaks);
            for (Index at = 0; at < count; at += LANES) {
                const Floats x = only(exponential((load(seen + at, LANES) - peak) * scale), count - at);
                store(seen + at, x, LANES);
                sums += x;
            }
            std::fill_n(scores, from, 0.f);
            const float share = 1 / sum(sums);
            for (Index at = 0; at < end - first; at += LANES) {
                const Floats x = only(load(scores + at, LANES) * share, from + count - at);
                store(scores + at, x, LANES);
                store(out + at, x, LANES);
            }
        }
    }

    // The gradient of the scores, from that of the weights.
    void unweigh(const float* weights, const float* grads, float scale, bf16* out) const {
        for (Index row = 0; row < rows; row++, weights += stride, grads += stride, out += stride) {
            Floats sums = {};
            for (Index at = 0; at < end - first; at += LANES)
                sums += load(weights + at, LANES) * load(grads + at, LANES);
            const float mean = sum(sums);
            for (Index at = 0; at < end - first; at += LANES)
                store(out + at, load(weights + at, LANES) * (load(grads + at, LANES) - mean) * scale, LANES);
        }
    }

    // weights times the operand.
    void mix(const bf16* weights, const Operand& with, bf16* out, Index out_stride) const {
        alignas(64) float sums[PANEL * PANEL];
        for (Index at = 0; at < with.dim; at += PANEL) {
            const Words* panel = with.mixed + at / PANEL * panel_size(with.keys) + panel_size(first);
            multiply({weights, stride}, rows, panel, end - first, {sums});
            round_into(out + at, out_stride, sums, rows, with.dim - at);
        }
    }

    // Add the transpose of weights, times x, to `out`, whose rows are whole panels wide.
    void spread(const bf16* weights, Left x, Index dim, float* out) const {
        Words right[PANEL / 2 * VECTORS], turned[PANEL / 2 * VECTORS];
        const Index width = pieces(dim, PANEL) * PANEL;
        for (Index at = 0; at < dim; at += PANEL) {
            panel_of_rows(x.numbers + at, x.row, rows, dim - at, right);
            for (Index key = first; key < end; key += PANEL) {
                panel_of_rows(weights + key - first, stride, rows, end - key, turned);
                multiply(Left::transposed(turned), std::min(PANEL, end - key), right, rows,
                         {out + key * width + at, width, true});
            }
        }
    }
};

// A row of the table that describes a pack: a span's tokens, and its part of `sources`, which lists its keys.
struct Span {
    Index start, tokens, source, keys;

    Run run(Index row, Index window) const {
        return {std::min(PANEL, tokens - row), keys - tokens + row + 1, 1, window};
    }
};

struct Memory {
    Operand keys, values;
    Scratch scores, weights, grads, sums;
};

thread_local Memory memory;

void attend_run(const Run& run, Left q, float scale, Memory& own, bf16* out) {
    bf16* weights = own.weights.of<bf16>(run.rows * run.stride);
    run.weigh(run.compare(q, own.keys, own.scores), scale, weights);
    run.mix(weights, own.values, out, q.row);
}

}  // namespace

KERNEL attend(const bf16* q, const bf16* k, const bf16* v, const Index* table, Index spans, const Index* sources,
              Index heads, Index key_heads, Index dim, float scale, Index window, bf16* out) {
#pragma omp parallel for schedule(dynamic)
    for (Index task = 0; task < spans * heads; task++) {
        Memory& own = memory;
        const Span& span = reinterpret_cast<const Span*>(table)[task / heads];
        const Index head = task % heads, shared = head / (heads / key_heads) * dim;
        own.keys.gather(k + shared, key_heads * dim, sources + span.source, span.keys, dim).to_compare();
        own.values.gather(v + shared, key_heads * dim, sources + span.source, span.keys, dim).to_mix();
        for (Index row = 0; row < span.tokens; row += PANEL) {
            const Index at = ((span.start + row) * heads + head) * dim;
            attend_run(span.run(row, window), {q + at, heads * dim}, scale, own, out + at);
        }
    }
}

// `grad_k` and `grad_v` are added to, in the same order every time.
KERNEL attend_backward(const bf16* q, const bf16* k, const bf16* v, const Index* table, Index spans,
                       const Index* sources, Index heads, Index key_heads, Index dim, float scale, Index window,
                       const bf16* upstream, bf16* grad_q, float* grad_k, float* grad_v) {
    const Index width = pieces(dim, PANEL) * PANEL;
#pragma omp parallel for schedule(dynamic) ordered
    for (Index task = 0; task < spans * heads; task++) {
        Memory& own = memory;
        const Span& span = reinterpret_cast<const Span*>(table)[task / heads];
        const Index head = task % heads, shared = head / (heads / key_heads) * dim, size = span.keys * width;
        own.keys.gather(k + shared, key_heads * dim, sources + span.source, span.keys, dim).to_compare().to_mix();
        own.values.gather(v + shared, key_heads * dim, sources + span.source, span.keys, dim).to_compare();
        float* sums = own.sums.of<float>(2 * size);
        std::fill_n(sums, 2 * size, 0.f);
        for (Index row = 0; row < span.tokens; row += PANEL) {
            const Run run = span.run(row, window);
            const Index at = ((span.start + row) * heads + head) * dim;
            const Left queries = {q + at, heads * dim}, given = {upstream + at, heads * dim};
            bf16* rounded = own.weights.of<bf16>(run.rows * run.stride);
            float* weights = run.compare(queries, own.keys, own.scores);
            run.weigh(weights, scale, rounded);
            run.spread(rounded, given, dim, sums + size);
            run.unweigh(weights, run.compare(given, own.values, own.grads), scale, rounded);
            run.spread(rounded, queries, dim, sums);
            run.mix(rounded, own.keys, grad_q + at, heads * dim);
        }
#pragma omp ordered
        for (Index key = 0; key < span.keys; key++) {
            const Index to = sources[span.source + key] * key_heads * dim + shared;
            for (Index at = 0; at < dim; at += LANES) {
                const float* from = sums + key * width + at;
                store(grad_k + to + at, load(grad_k + to + at, dim - at) + load(from, LANES), dim - at);
                store(grad_v + to + at, load(grad_v + to + at, dim - at) + load(from + size, LANES), dim - at);
            }
        }
    }
}

// One new token for each row. Its key and value go into the slot before `end` of caches that are
// [rows][key heads][slots][dim], and it sees the slots from `firsts[row]`, or from `start` if that is later.
KERNEL attend_cached(const bf16* q, const bf16* k, const bf16* v, bf16* keys, bf16* values, const Index* firsts,
                     Index start, Index end, Index rows, Index heads, Index key_heads, Index slots, Index dim,
                     float scale, bf16* out) {
    const Index sharing = heads / key_heads;
#pragma omp parallel for schedule(dynamic)
    for (Index task = 0; task < rows * key_heads; task++) {
        Memory& own = memory;
        const Index first = std::max(start, firsts[task / key_heads]), cache = task * slots * dim;
        std::copy_n(k + task * dim, dim, keys + cache + (end - 1) * dim);
        std::copy_n(v + task * dim, dim, values + cache + (end - 1) * dim);
        own.values.view(values + cache + first * dim, end - first, dim).to_mix();
        own.keys.view(keys + cache + first * dim, end - first, dim).to_compare();
        for (Index head = task * sharing, stop = head + sharing; head < stop; head += PANEL)
            attend_run({std::min(PANEL, stop - head), end - first, 0, 0}, {q + head * dim, dim}, scale, own,
                       out + head * dim);
    }
}
