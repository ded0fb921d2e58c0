// Vectors of 16 numbers. A load or a store touches only the first `count` of them, and a load gives zeros for the rest.
// Only the first part depends on the processor. Its portable half is correct anywhere, and slower.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

// library.py reads each kernel's signature from its source.
#define KERNEL extern "C" __attribute__((visibility("default"))) void
#define INLINE inline __attribute__((always_inline))

using bf16 = uint16_t;
using Index = int64_t;
typedef float Floats __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));

constexpr Index LANES = 16;
constexpr Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

#if defined(__AVX512BF16__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#include <immintrin.h>

INLINE uint32_t first(Index count, Index of = LANES) { return count >= of ? ~0u : count > 0 ? (1u << count) - 1 : 0; }
INLINE Words load_pairs(const bf16* from, Index count) {
    return (Words)_mm512_maskz_loadu_epi16(first(count, 2 * LANES), from);
}
INLINE Words load_bits(const bf16* from, Index count) {
    return (Words)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first(count), from));
}
INLINE Floats load(const float* from, Index count) { return _mm512_maskz_loadu_ps(first(count), from); }
INLINE void store(float* to, Floats x, Index count) { _mm512_mask_storeu_ps(to, first(count), x); }
INLINE void store(bf16* to, Floats x, Index count) {
    _mm256_mask_storeu_epi16(to, first(count), (__m256i)_mm512_cvtneps_pbh(x));
}
INLINE Floats add_products(Floats sums, Words a, Words b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }
INLINE Floats root(Floats x) { return _mm512_sqrt_ps(x); }

#else
typedef uint16_t Halves __attribute__((vector_size(32)));

template <class Vector, class Number>
INLINE Vector fetch(const Number* from, Index count) {
    Vector x = {};
    if (count > 0) std::memcpy(&x, from, std::min(sizeof x, count * sizeof *from));
    return x;
}
INLINE Words load_pairs(const bf16* from, Index count) { return fetch<Words>(from, count); }
INLINE Words load_bits(const bf16* from, Index count) {
    return __builtin_convertvector(fetch<Halves>(from, count), Words);
}
INLINE Floats load(const float* from, Index count) { return fetch<Floats>(from, count); }
INLINE void store(float* to, Floats x, Index count) {
    if (count > 0) std::memcpy(to, &x, std::min(count, LANES) * sizeof *to);
}
INLINE void store(bf16* to, Floats x, Index count) {
    Words bits = (Words)x, to_even = bits + 0x7fff + (bits >> 16 & 1);
    Halves rounded = __builtin_convertvector((x == x ? to_even : bits | 0x400000) >> 16, Halves);
    if (count > 0) std::memcpy(to, &rounded, std::min(count, LANES) * sizeof *to);
}
INLINE Floats add_products(Floats sums, Words a, Words b) {
    return sums + (Floats)(a & 0xffff0000) * (Floats)(b & 0xffff0000) + (Floats)(a << 16) * (Floats)(b << 16);
}
INLINE Floats root(Floats x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = std::sqrt(x[lane]);
    return x;
}
#endif

INLINE Floats load(const bf16* from, Index count) { return (Floats)(load_bits(from, count) << 16); }
INLINE Floats filled(float x) { return x - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats only(Floats x, Index count, float rest = 0) {
    return LANE < int(std::min(count, LANES)) ? x : filled(rest);
}
INLINE Index pieces(Index count, Index size) { return (count + size - 1) / size; }

INLINE float sum(Floats x) {
    for (int apart : {8, 4, 2, 1}) x += __builtin_shuffle(x, LANE ^ apart);
    return x[0];
}

INLINE float largest(Floats x) {
    for (int apart : {8, 4, 2, 1}) x = larger(x, __builtin_shuffle(x, LANE ^ apart));
    return x[0];
}

// Within 4e-6 from -87 to 88, where it levels off. NaN stays NaN.
INLINE Floats exponential(Floats x) {
    constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    x = x < -87.f ? filled(-87) : x;
    x = x > 88.f ? filled(88) : x;
    Floats rounded = x * 1.44269504f + ROUNDER, twos = rounded - ROUNDER;
    Floats r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
    Floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120)))));
    return series * (Floats)(((Words)rounded + 127) << 23);
}

// Memory that a thread keeps between calls, aligned for vectors.
class Scratch {
    struct alignas(64) Line {
        char bytes[64];
    };
    std::vector<Line> lines;

   public:
    template <class Number>
    Number* of(Index count) {
        lines.resize(std::max<size_t>(lines.size(), pieces(count * sizeof(Number), sizeof(Line))));
        return reinterpret_cast<Number*>(lines.data());
    }
};
