// What the kernels share: vectors of eight floats, on AVX2 with FMA.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <vector>

#define UNROLL _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))

typedef float Vec __attribute__((vector_size(32), may_alias));

// The calling thread's own memory for this type, kept from call to call.
template <class T>
T* scratch(long count) {
  thread_local std::vector<T> memory;
  if (long(memory.size()) < count) memory.resize(count);
  return memory.data();
}

inline long ceil_div(long a, long b) { return (a + b - 1) / b; }
inline long round_up(long a, long b) { return ceil_div(a, b) * b; }
inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec load(const float* from) { return _mm256_loadu_ps(from); }
inline void store(float* to, Vec v) { _mm256_storeu_ps(to, v); }
inline Vec fused(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline float total(Vec v) { return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])); }
inline float largest(Vec v) { return std::max({v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]}); }

// These touch only the first `count` lanes, which may be none or all. The other lanes load as zero.
inline __m256i first_lanes(long count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(std::clamp(count, 0L, 8L)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
inline Vec load(const float* from, long count) {
  return count >= 8 ? load(from) : count > 0 ? Vec(_mm256_maskload_ps(from, first_lanes(count))) : Vec{};
}
inline void store(float* to, Vec v, long count) {
  if (count >= 8) store(to, v);
  else if (count > 0) _mm256_maskstore_ps(to, first_lanes(count), v);
}

// Eight rows of eight, with zeros past `rows` and `columns`.
INLINE void load_square(Vec (&square)[8], const float* from, long stride, long rows, long columns) {
  if (rows >= 8 && columns >= 8) UNROLL for (int i = 0; i < 8; i++) square[i] = load(from + i * stride);
  else UNROLL for (int i = 0; i < 8; i++) square[i] = load(from + i * stride, i < rows ? columns : 0);
}

INLINE void transpose(Vec (&v)[8]) {
  Vec pairs[8], fours[8];
  UNROLL for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
  }
  UNROLL for (int i = 0; i < 8; i += 2) {
    int from = i / 4 * 4 + i % 4 / 2;
    fours[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    fours[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
  }
  UNROLL for (int i = 0; i < 4; i++) {
    v[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
    v[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
  }
}

// e^x for x < 88, to about one unit in the last place. Below -87 it is zero, and NaN stays NaN.
inline Vec exponential(Vec x) {
  const Vec rounder = splat(0x1.8p23f + 127);  // Adding it leaves a power of two's exponent field in the low bits.
  Vec shifted = fused(x, splat(1.44269504f), rounder), twos = shifted - rounder;
  Vec rest = fused(twos, splat(1.90465430e-9f), fused(twos, splat(-0.693147182f), x));
  Vec series = splat(1.f / 5040);
  UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f})
    series = fused(series, rest, splat(term));
  Vec power = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(shifted), 23));
  return x < -87.f ? Vec{} : series * power;
}
