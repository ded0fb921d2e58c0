// Matrix products. A number of the result depends neither on the other rows nor on the number of threads.
#pragma once

#include "panels.h"
#include "shares.h"

// A panel this deep, with 64 rows of the left operand, stays in the L2 cache.
constexpr Index DEPTH = 2048;
// Panels whose sums are held at one time, where the depth comes in several parts.
constexpr Index HELD = 16;

// `from` is [depth][columns], or its transpose. `to` is [panels][depth / 2][64][2].
KERNEL arrange(const bf16* from, Index depth, Index columns, Index transposed, bf16* to) {
    Words* panels = reinterpret_cast<Words*>(to);
    const Index size = panel_size(depth);
    if (transposed) {
#pragma omp parallel for
        for (Index at = 0; at < columns; at += PANEL)
            panel_of_columns(from + at * depth, depth, depth, columns - at, panels + at / PANEL * size);
        return;
    }
#pragma omp parallel for
    for (Index k = 0; k < depth; k += 8)
        for (Index at = 0; at < columns; at += PANEL)
            panel_of_rows(from + k * columns + at, columns, std::min<Index>(8, depth - k), columns - at,
                          panels + at / PANEL * size + panel_size(k));
}

// out = left x right + addend. `left` is [rows][depth], or its transpose, and `right` is arranged.
KERNEL product(const bf16* left, Index transposed, const bf16* right, Index rows, Index depth, Index columns,
               const bf16* addend, Index addend_stride, bf16* out) {
    const Index panels = pieces(columns, PANEL), size = panel_size(depth);
    const Words* arranged = reinterpret_cast<const Words*>(right);
    const bool in_parts = depth > DEPTH;
    Shares blocks(pieces(rows, PANEL) * panels);
#pragma omp parallel
    {
        static thread_local Scratch for_sums, for_left;
        float* sums = for_sums.of<float>(HELD * PANEL * PANEL);
        Words* turned = for_left.of<Words>(panel_size(DEPTH));
        for (Index block = 0, end = 0; block < end || blocks.take(block, end);) {
            const Index top = block / panels * PANEL, height = std::min(PANEL, rows - top), start = block % panels;
            const Index count = std::min({panels - start, end - block, in_parts ? HELD : panels});
            for (Index k = 0; k < std::max<Index>(depth, 1); k += DEPTH) {
                const Index part = std::min(DEPTH, depth - k);
                if (transposed) panel_of_rows(left + k * rows + top, rows, part, height, turned);
                const Left a = transposed ? Left::transposed(turned) : Left{left + top * depth + k, depth};
                for (Index i = 0; i < count; i++) {
                    const Index at = (start + i) * PANEL;
                    const Words* panel = arranged + (start + i) * size + panel_size(k);
                    float* own = sums + in_parts * i * PANEL * PANEL;
                    multiply(a, height, panel, part, {own, PANEL, k > 0},
                             at + PANEL < columns ? panel + size : nullptr);
                    if (k + part == depth)
                        round_into(out + top * columns + at, columns, own, height, columns - at,
                                   addend ? addend + top * addend_stride + at : nullptr, addend_stride);
                }
            }
            block += count;
        }
    }
}
