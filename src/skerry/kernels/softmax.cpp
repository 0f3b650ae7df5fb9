// The loss's pass over its logits.
#include "simd.h"

// Sets each row to exp(row - its top), and gives the rows' sums.
extern "C" void exponentiate(long threads, long rows, long columns, float* logits, const float* tops, float* sums) {
#pragma omp parallel for schedule(dynamic, 8) num_threads(threads)
  for (long i = 0; i < rows; i++) {
    float* row = logits + i * columns;
    const Vec top = splat(tops[i]);
    double sum = 0;
    for (long start = 0; start < columns; start += 512) {  // One long fp32 sum would lose the small terms.
      Vec part = {};
      for (long j = start; j < std::min(start + 512, columns); j += 8) {
        store(row + j, exponential(load(row + j, columns - j) - top), columns - j);
        part += load(row + j, columns - j);
      }
      sum += total(part);
    }
    sums[i] = sum;
  }
}
