// The inner part of every matrix product, on one thread.
//
// The right operand is first copied into panels. A panel holds 64 of its columns, as [depth / 2][64] pairs of numbers
// that are neighbours in depth, which is the order that the bf16 dot-product instruction reads.
#pragma once

#include "vectors.h"

constexpr Index PANEL = 64, VECTORS = PANEL / LANES;

INLINE Index panel_size(Index depth) { return pieces(depth, 2) * VECTORS; }

// From [depth][columns].
inline void panel_of_rows(const bf16* from, Index stride, Index depth, Index columns, Words* to) {
    for (Index k = 0; k < depth; k += 2, from += 2 * stride)
        for (Index at = 0; at < PANEL; at += LANES)
            *to++ = load_bits(from + at, columns - at) | load_bits(from + stride + at, k + 1 < depth ? columns - at : 0)
                                                             << 16;
}

// From [columns][depth], by transposing squares of 16 x 16 pairs.
inline void panel_of_columns(const bf16* from, Index stride, Index depth, Index columns, Words* to) {
    const Ints low = LANE / 2 + LANE % 2 * 16, high = low + 8;
    for (Index at = 0; at < PANEL; at += LANES)
        for (Index k = 0; k < depth; k += 2 * LANES) {
            Words square[2][LANES];
            for (Index i = 0; i < LANES; i++)
                square[0][i] = load_pairs(from + (at + i) * stride + k, at + i < columns ? depth - k : 0);
#pragma GCC unroll 4
            for (int round = 0; round < 4; round++)
                for (int i = 0; i < 8; i++) {
                    Words a = square[round % 2][i], b = square[round % 2][i + 8];
                    square[1 - round % 2][2 * i] = __builtin_shuffle(a, b, low);
                    square[1 - round % 2][2 * i + 1] = __builtin_shuffle(a, b, high);
                }
            for (Index i = 0; i < LANES; i++)
                if (k + 2 * i < depth) to[(k / 2 + i) * VECTORS + at / LANES] = square[0][i];
        }
}

// The left operand, with the distances from a pair to the next row's and to the next in depth.
struct Left {
    const bf16* numbers;
    Index row, pair = 2;

    static Left transposed(const Words* panel) { return {reinterpret_cast<const bf16*>(panel), 2, 2 * PANEL}; }
};

// Up to 64 rows of a result, in fp32.
struct Sums {
    float* numbers;
    Index row = PANEL;
    bool onto = false;  // add to what is there
};

// `ahead` is fetched into the cache meanwhile, `pace` bytes for each pair.
template <int ROWS>
void multiply_tile(Left left, const Words* panel, Index depth, Sums out, const char* ahead, Index pace) {
    Floats sums[ROWS][VECTORS];
    const bf16* a = left.numbers;
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * VECTORS; i++)
        sums[i / VECTORS][i % VECTORS] =
            load(out.numbers + i / VECTORS * out.row + i % VECTORS * LANES, out.onto * LANES);
    auto step = [&](size_t bytes) __attribute__((always_inline)) {
#pragma GCC unroll 6
        for (int row = 0; row < ROWS; row++) {
            uint32_t pair = 0;
            std::memcpy(&pair, a + row * left.row, bytes);
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) sums[row][v] = add_products(sums[row][v], Words{} + pair, panel[v]);
        }
    };
    for (Index pairs = depth / 2; pairs; pairs--, a += left.pair, panel += VECTORS, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        __builtin_prefetch(ahead + pace / 2, 0, 2);
        step(2 * sizeof(bf16));
    }
    if (depth % 2) step(sizeof(bf16));
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * VECTORS; i++)
        store(out.numbers + i / VECTORS * out.row + i % VECTORS * LANES, sums[i / VECTORS][i % VECTORS], LANES);
}

// Six rows at a time, whose sums take 24 of the 32 registers. `next` is the panel that will be used next, if any.
inline void multiply(Left left, Index rows, const Words* panel, Index depth, Sums out, const Words* next = nullptr) {
    static constexpr decltype(&multiply_tile<1>) TILES[] = {multiply_tile<1>, multiply_tile<2>, multiply_tile<3>,
                                                            multiply_tile<4>, multiply_tile<5>, multiply_tile<6>};
    const char* ahead = reinterpret_cast<const char*>(next ? next : panel);
    const Index pace = next ? pieces(VECTORS * sizeof(Words), pieces(rows, 6)) : 0;
    for (; rows > 0; rows -= 6, left.numbers += 6 * left.row, out.numbers += 6 * out.row, ahead += depth / 2 * pace)
        TILES[std::min<Index>(rows, 6) - 1](left, panel, depth, out, ahead, pace);
}

// Round a panel's width of sums into the result, after adding `addend`, if there is one.
INLINE void round_into(bf16* to, Index stride, const float* sums, Index rows, Index columns,
                       const bf16* addend = nullptr, Index addend_stride = 0) {
    for (Index row = 0; row < rows; row++)
        for (Index at = 0; at < std::min(columns, PANEL); at += LANES) {
            Floats x = load(sums + row * PANEL + at, LANES);
            if (addend) x += load(addend + row * addend_stride + at, columns - at);
            store(to + row * stride + at, x, columns - at);
        }
}
