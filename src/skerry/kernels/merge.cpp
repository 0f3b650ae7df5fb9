// The usual merge in two passes over a lane: quantising for the entropy codec, and decoding with the outer step.
// diloco/merge has the same arithmetic in NumPy. Decoding and the step must give its bits, so each product and sum is
// rounded by itself, in the same order. The loops are plain, for the compiler to vectorise on any CPU.

#include <algorithm>
#include <cmath>
#include <cstdint>

#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

constexpr int BLOCK = 128;
constexpr int HALF = BLOCK / 2;  // A stretch's length, and its middle, are multiples of this.
constexpr int WIDTH = 16;        // Sums are kept in this many parts, since the compiler may not reorder one.
constexpr int STEP_OF_ONE = 160;
constexpr float LARGEST_CODE = 7;
constexpr float LARGEST = 1e15f;
constexpr float ROUNDER = 12582912.0f;  // 1.5 * 2^23. Adding it leaves no bits for a fraction.

static int64_t padded(int64_t count) { return (count + BLOCK - 1) / BLOCK * BLOCK; }

static inline float sum_of_squares(const float* values, int count) {
    float parts[WIDTH] = {};
    for (int start = 0; start < count; start += WIDTH)
        for (int i = 0; i < WIDTH; i++) parts[i] += values[start + i] * values[start + i];
    for (int width = WIDTH / 2; width; width /= 2)
        for (int i = 0; i < width; i++) parts[i] += parts[i + width];
    return parts[0];
}

// Floats without their sign order as integers do, and those reduce in vectors.
static inline float largest_size(const float* values) {
    int32_t largest = 0;
    for (int i = 0; i < BLOCK; i++) largest = std::max(largest, __builtin_bit_cast(int32_t, values[i]) & 0x7FFFFFFF);
    return __builtin_bit_cast(float, largest);
}

// Fills `steps` and `pairs` for the update `weights - sent`. Returns its squared norm, or infinity.
extern "C" VECTORISED double quantise(int64_t count, const float* weights, const float* sent, float coarseness,
                                      const float* step_sizes, uint8_t* steps, int8_t* __restrict pairs) {
    const int64_t middle = padded(count) / 2;
    double squared_norm = 0;
    for (int64_t start = 0; start < count; start += BLOCK) {
        float values[BLOCK];
        const int filled = std::min<int64_t>(BLOCK, count - start);
        for (int i = 0; i < filled; i++) values[i] = weights[start + i] - sent[start + i];
        std::fill(values + filled, values + BLOCK, 0.0f);
        const float squares = sum_of_squares(values, BLOCK);
        if (!(squares < LARGEST)) return INFINITY;
        squared_norm += squares;

        const float wanted = std::min(coarseness * std::sqrt(squares / BLOCK), 1.5f * largest_size(values));
        const float quarters = std::rint(4 * std::log2(std::max(wanted, step_sizes[0])));
        const int step = std::min<int>(quarters + STEP_OF_ONE, 255);
        steps[start / BLOCK] = step;

        const float inverse = 1 / step_sizes[step];
        int8_t codes[BLOCK];
        for (int i = 0; i < BLOCK; i++) {
            const int code = (values[i] * inverse + ROUNDER) - ROUNDER;
            codes[i] = std::clamp<int>(code, -LARGEST_CODE, LARGEST_CODE);
        }
        for (int offset : {0, HALF}) {
            const int64_t at = start + offset;
            if (at < middle)
                for (int i = 0; i < HALF; i++) pairs[at + i] = codes[offset + i] & 15;
            else
                for (int i = 0; i < HALF; i++) pairs[at - middle + i] |= codes[offset + i] * 16;
        }
    }
    return squared_norm;
}

// Nesterov's step with the mean of some updates. Returns that mean's squared norm.
// `carried` multiplies the momentum so far.
// If `own` numbers one of them, `change` becomes the new weights, less the old ones without that update.
extern "C" VECTORISED double step(int64_t count, float* __restrict weights, float* __restrict moment, float lr,
                                  float momentum, float carried, int64_t updates, const int8_t* const* pairs,
                                  const uint8_t* const* steps, const float* shares, const float* step_sizes,
                                  int64_t own, float* __restrict change) {
    const int64_t middle = padded(count) / 2;
    double squared_norm = 0;
    for (int64_t start = 0; start < count; start += HALF) {
        const bool is_low = start < middle;
        const int shift = is_low ? 28 : 24;  // Puts the code at the top, from where it comes down with its sign.
        float mean[HALF] = {};
        float base[HALF];
        for (int64_t update = 0; update < updates; update++) {
            const int8_t* codes = pairs[update] + (is_low ? start : start - middle);
            const float size = step_sizes[steps[update][start / BLOCK]];
            const float share = shares[update];
            float values[HALF];
            for (int i = 0; i < HALF; i++) {
                values[i] = float((int32_t(codes[i]) << shift) >> 28) * size;
                mean[i] += values[i] * share;
            }
            if (update == own)
                for (int i = 0; i < HALF; i++) base[i] = weights[start + i] - values[i];
        }
        squared_norm += sum_of_squares(mean, HALF);
        for (int i = 0; i < HALF; i++) {
            const float moved = moment[start + i] * carried + mean[i];
            moment[start + i] = moved;
            weights[start + i] -= (mean[i] + moved * momentum) * lr;
        }
        if (own >= 0)
            for (int i = 0; i < HALF; i++) change[start + i] = weights[start + i] - base[i];
    }
    return squared_norm;
}
