// An fp32 matmul that keeps a core's adders busy beside its multipliers.
//
// Winograd's identity (1968) trades one of two multiplications for two additions:
//
//     a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms belong to one row or one column, so they are summed once, while packing. AMD's cores have
// two adders that an ordinary matmul leaves idle, and using the identity for half of the terms fills them.
//
// Adding a to b is only accurate if they are of one size, so packing divides each stretch of a row or column by
// a power of two near its norm. An output depends on its own row and column alone, whatever the threads. Its
// error is small against the product of their norms, and not, as in a plain matmul, against each term.
#include "simd.h"

namespace {

constexpr long STRETCH = 512;  // Terms that are summed in registers.
constexpr long BLOCK = 160;    // Rows that a thread packs for itself. They stay in its L2 cache.
constexpr long SLAB = 1024;    // Columns that are packed for all the threads,
constexpr long STRIP = 64;     // so many at a time.
static_assert(BLOCK % 40 == 0 && STRIP % 16 == 0, "packing writes whole panels and whole squares");

// Negating a term in both a and b changes no product. It makes the a0 a1 cancel where all values have one sign.
constexpr Vec SIGNS = {1, 1, 1, 1, -1, 1, -1, 1};

// Finds a power of two near a line's norm, with no square that could underflow.
struct Norm {
  Vec top = {}, sum = {};
  void add(Vec v) { v = _mm256_andnot_ps(splat(-0.f), v), top = larger(top, v), sum += v; }
  Norm across_lanes() const { return {splat(largest(top)), splat(total(sum))}; }
  Vec scale() const { return _mm256_and_ps(_mm256_sqrt_ps(top) * _mm256_sqrt_ps(sum), splat(INFINITY)); }
};
inline Vec inverse(Vec scale) { return 1.f / larger(scale, splat(0x1p-126f)); }

// A tile has two halves of eight columns. Of each four terms, half 0 pairs the first two and half 1 the others.
struct RowPanel {
  static constexpr long LINES = 5;
  static constexpr bool ALONG_TERMS = true;
  Vec values[STRETCH / 8][LINES];
  float scale[LINES], paired[LINES][2];

  static void put(RowPanel* panels, long line, long term, const Vec (&square)[8]) {
    UNROLL for (int i = 0; i < 8; i++) panels[(line + i) / LINES].values[term / 8][(line + i) % LINES] = square[i];
  }

  void normalise(long terms) {
    Norm norms[LINES];
    for (long t = 0; t < terms; t += 8) UNROLL for (int i = 0; i < LINES; i++) norms[i].add(values[t / 8][i]);
    Vec factor[LINES], sum[LINES] = {};
    UNROLL for (int i = 0; i < LINES; i++) {
      scale[i] = norms[i].across_lanes().scale()[0];
      factor[i] = inverse(splat(scale[i])) * SIGNS;
    }
    for (long t = 0; t < terms; t += 8)
      UNROLL for (int i = 0; i < LINES; i++) {
        Vec v = values[t / 8][i] *= factor[i];
        sum[i] = fused(v, _mm256_permute_ps(v, 0xb1), sum[i]);  // Each lane times its neighbour.
      }
    UNROLL for (int i = 0; i < LINES; i++) paired[i][0] = sum[i][0] + sum[i][4], paired[i][1] = sum[i][2] + sum[i][6];
  }
};

struct alignas(64) ColumnPanel {
  static constexpr long LINES = 16;
  static constexpr bool ALONG_TERMS = false;
  Vec values[STRETCH][2], scale[2], paired[2];

  static void put(ColumnPanel* panels, long line, long term, const Vec (&square)[8]) {
    UNROLL for (int t = 0; t < 8; t++) panels[line / LINES].values[term + t][line / 8 % 2] = square[t];
  }

  void normalise(long terms) {
    Norm norms[2];
    for (long t = 0; t < terms; t++) UNROLL for (int h = 0; h < 2; h++) norms[h].add(values[t][h]);
    Vec factor[2], sum[2] = {};
    UNROLL for (int h = 0; h < 2; h++) factor[h] = inverse(scale[h] = norms[h].scale());
    for (long t = 0; t < terms; t += 8)
      UNROLL for (int h = 0; h < 2; h++) {
        Vec v[8];
        UNROLL for (int i = 0; i < 8; i++) v[i] = values[t + i][h] *= factor[h] * SIGNS[i];
        sum[h] += fused(v[2 * h], v[2 * h + 1], v[2 * h + 4] * v[2 * h + 5]);
      }
    UNROLL for (int h = 0; h < 2; h++) paired[h] = sum[h];
  }
};

// Copies lines (rows of a, or columns of b) into panels, in the order of the source's memory, and pads them with
// zeros. One of the strides is 1.
template <class Panel>
void pack(Panel* panels, const float* source, long line_stride, long term_stride, long lines, long terms) {
  const bool along_terms = term_stride == 1;
  const long stride = along_terms ? line_stride : term_stride, padded = round_up(lines, Panel::LINES);
  const long height = along_terms ? lines : terms, width = along_terms ? terms : lines;
  for (long y = 0; y < (along_terms ? padded : terms); y += 8)
    for (long x = 0; x < (along_terms ? terms : padded); x += 8) {
      const float* from = source + y * stride + x;
      if (x % 16 == 0) UNROLL for (int i = 8; i < 16; i++) __builtin_prefetch(from + i * stride);
      Vec square[8];
      load_square(square, from, stride, height - y, width - x);
      if (along_terms != Panel::ALONG_TERMS) transpose(square);
      Panel::put(panels, along_terms ? y : x, along_terms ? x : y, square);
    }
  for (long p = 0; p < padded / Panel::LINES; p++) panels[p].normalise(terms);
}

// The inner loop needs all 16 registers, and compilers spill them or lose a tenth to their own order. The sums are
// in 0 to 9, two terms of the paired half in 10 and 11, those of the plain half in 12 and 13, and a's in 14 and 15.
#define ROW(i, t, paired, plain)                       \
  "vbroadcastss 32*" #i "+4*" #t "(%[a]), %%ymm14\n"   \
  "vbroadcastss 32*" #i "+4*" #t "+4(%[a]), %%ymm15\n" \
  "vfmadd231ps %%ymm14, %%ymm12, %%ymm" #plain "\n"    \
  "vfmadd231ps %%ymm15, %%ymm13, %%ymm" #plain "\n"    \
  "vaddps %%ymm11, %%ymm14, %%ymm14\n"                 \
  "vaddps %%ymm10, %%ymm15, %%ymm15\n"                 \
  "vfmadd231ps %%ymm14, %%ymm15, %%ymm" #paired "\n"
#define COLUMNS(t, paired, plain)                        \
  "vmovaps 64*" #t "+32*" #paired "(%[b]), %%ymm10\n"    \
  "vmovaps 64*" #t "+32*" #paired "+64(%[b]), %%ymm11\n" \
  "vmovaps 64*" #t "+32*" #plain "(%[b]), %%ymm12\n"     \
  "vmovaps 64*" #t "+32*" #plain "+64(%[b]), %%ymm13\n"
#define HALF_0(t) COLUMNS(t, 0, 1) ROW(0, t, 0, 1) ROW(1, t, 2, 3) ROW(2, t, 4, 5) ROW(3, t, 6, 7) ROW(4, t, 8, 9)
#define HALF_1(t) COLUMNS(t, 1, 0) ROW(0, t, 1, 0) ROW(1, t, 3, 2) ROW(2, t, 5, 4) ROW(3, t, 7, 6) ROW(4, t, 9, 8)
#define EACH(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) DO(8) DO(9)
#define LOAD(r) "vmovaps 32*" #r "(%[sums]), %%ymm" #r "\n"
#define STORE(r) "vmovaps %%ymm" #r ", 32*" #r "(%[sums])\n"
#define CLOBBER(r) "xmm" #r,

// Meanwhile it fetches two bytes a term from `ahead` on into the cache.
INLINE void accumulate(Vec (&sums)[5][2], const void* a, const void* b, long terms, const char* ahead) {
  asm volatile(EACH(LOAD) ".p2align 5\n1:\n" HALF_0(0) HALF_1(2) HALF_0(4) HALF_1(6)
               "prefetcht1 (%[ahead])\n add $16, %[ahead]\n"
               "add $160, %[a]\n add $512, %[b]\n sub $8, %[terms]\n jg 1b\n" EACH(STORE)
               : [a] "+&r"(a), [b] "+&r"(b), [terms] "+&r"(terms), [ahead] "+&r"(ahead)
               : [sums] "r"(sums)
               : EACH(CLOBBER) "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
}

// Up to five rows by 16 columns of the product.
INLINE void tile(const RowPanel& a, const ColumnPanel& b, long terms, float* c, long stride, long rows, long columns,
                 bool add, const char* ahead) {
  Vec sums[5][2];
  UNROLL for (int i = 0; i < 5; i++) {
    __builtin_prefetch(c + i * stride), __builtin_prefetch(c + i * stride + 15);
    UNROLL for (int h = 0; h < 2; h++) sums[i][h] = -a.paired[i][h] - b.paired[h];
  }
  accumulate(sums, a.values, b.values, terms, ahead);
  UNROLL for (int i = 0; i < 5; i++)
    UNROLL for (int h = 0; h < 2; h++) {
      float* to = c + i * stride + 8 * h;
      const long count = i < rows ? columns - 8 * h : 0;
      store(to, fused(sums[i][h] * b.scale[h], splat(a.scale[i]), add ? load(to, count) : Vec{}), count);
    }
}

// Row i needs only the columns up to `reach` + i.
void multiply(const RowPanel* a, const ColumnPanel* b, long terms, float* c, long stride, long rows, long columns,
              bool add, long reach) {
  for (long j = 0; j < columns; j += 16)
    for (long i = std::max(0L, j - reach) / 5 * 5; i < rows; i += 5) {
      const char* ahead = reinterpret_cast<const char*>(b + j / 16 + 1) + i / 5 * 2 * terms;  // The next panel.
      if (i + 5 <= rows && j + 16 <= columns)  // Compiled apart, without the checks for edges.
        tile(a[i / 5], b[j / 16], terms, c + i * stride + j, stride, 5, 16, add, ahead);
      else
        tile(a[i / 5], b[j / 16], terms, c + i * stride + j, stride, rows - i, columns - j, add, ahead);
    }
}

}  // namespace

// c = a @ b, or c += a @ b. c is contiguous, and no size is zero. Of a `symmetric` c, the lower half is mirrored.
extern "C" void matmul(long threads, long rows, long columns, long terms, const float* a, long a_row, long a_term,
                       const float* b, long b_term, long b_column, float* c, long add, long symmetric) {
  // With two slabs, a thread that is done with one packs the next, and does not wait.
  ColumnPanel* slabs = scratch<ColumnPanel>(2 * SLAB / 16);
  const long tasks = round_up(ceil_div(rows, BLOCK), threads), each = round_up(ceil_div(rows, tasks), 5);
#pragma omp parallel num_threads(threads)
  for (long term = 0, turn = 0; term < terms; term += STRETCH)
    for (long left = 0; left < columns; left += SLAB) {
      ColumnPanel* slab = slabs + turn++ % 2 * (SLAB / 16);
      const long width = std::min(SLAB, columns - left), depth = std::min(STRETCH, terms - term);
#pragma omp for schedule(dynamic)
      for (long j = 0; j < width; j += STRIP)
        pack(slab + j / 16, b + (left + j) * b_column + term * b_term, b_column, b_term, std::min(STRIP, width - j),
             depth);
#pragma omp for schedule(dynamic) nowait
      for (long top = (rows - 1) / each * each; top >= 0; top -= each) {  // A lower half's longest rows go first.
        const long height = std::min(each, rows - top);
        RowPanel* block = scratch<RowPanel>(BLOCK / 5);
        pack(block, a + top * a_row + term * a_term, a_row, a_term, height, depth);
        const long reach = symmetric ? top - left : width;
        multiply(block, slab, depth, c + top * columns + left, columns, height, width, add || term, reach);
      }
    }
  if (!symmetric) return;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (long top = 0; top < rows; top += STRIP)
    for (long j = top; j < columns; j++)
      for (long i = top; i < std::min(top + STRIP, j); i++) c[i * columns + j] = c[j * columns + i];
}
