// Causal attention within documents, a tile at a time, as FlashAttention does it.
//
// A task is one document and one key head. Scores are held as [key][query], so that the softmax runs down the
// lanes and no vector is summed across. The matmuls are ordinary ones: a later token changes no bit of an
// earlier one's output.
#include "simd.h"

namespace {

constexpr long QUERIES = 32, KEYS = 96, VECS = QUERIES / 8;

// [tokens, heads, width], with the last stride 1.
struct Heads {
  float* data;
  long token, head;
  float* at(long t, long h) const { return data + t * token + h * head; }
};

struct Problem {
  long threads, documents, heads, kv_heads, width, window;
  const long* bounds;
  Heads q, k, v, out, lse, grad, grad_q, grad_k, grad_v;
};

// c (+)= a @ b on ROWS rows and 16 columns. a has any strides; b and c have rows of `stride` floats.
template <int ROWS>
INLINE void tile(const float* a, long a_row, long a_term, const float* b, float* c, long stride, long terms, bool add) {
  Vec sums[ROWS][2];
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int h = 0; h < 2; h++) sums[i][h] = add ? load(c + i * stride + 8 * h) : Vec{};
#pragma GCC unroll 4
  for (long t = 0; t < terms; t++, a += a_term, b += stride) {
    const Vec left = load(b), right = load(b + 8);
    UNROLL for (int i = 0; i < ROWS; i++) {
      const Vec x = splat(a[i * a_row]);
      sums[i][0] = fused(x, left, sums[i][0]), sums[i][1] = fused(x, right, sums[i][1]);
    }
  }
  UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int h = 0; h < 2; h++) store(c + i * stride + 8 * h, sums[i][h]);
}

// `rows` is a multiple of four, and `columns` of 16.
void product(const float* a, long a_row, long a_term, const float* b, float* c, long rows, long columns, long terms,
             bool add) {
  for (long i = 0, step; i < rows; i += step) {
    step = rows - i == 4 || rows - i == 8 ? 4 : 6;
    for (long j = 0; j < columns; j += 16)
      if (step == 6) tile<6>(a + i * a_row, a_row, a_term, b + j, c + i * columns + j, columns, terms, add);
      else tile<4>(a + i * a_row, a_row, a_term, b + j, c + i * columns + j, columns, terms, add);
  }
}

// to[row][column] = factor * from[row][column], padded with zeros to `height` rows of `stride`.
void copy_in(float* to, long height, long stride, const float* from, long from_stride, long rows, long columns,
             float factor = 1) {
  for (long i = 0; i < height; i++)
    for (long j = 0; j < stride; j += 8)
      store(to + i * stride + j, factor * load(from + i * from_stride + j, i < rows ? columns - j : 0));
}

void copy_out(float* to, long to_stride, const float* from, long stride, long rows, long columns, float factor = 1) {
  for (long i = 0; i < rows; i++)
    for (long j = 0; j < columns; j += 8)
      store(to + i * to_stride + j, factor * load(from + i * stride + j), columns - j);
}

void flip(float* to, const float* from, long rows, long columns) {
  for (long i = 0; i < rows; i += 8)
    for (long j = 0; j < columns; j += 8) {
      Vec square[8];
      load_square(square, from + i * columns + j, columns, 8, 8);
      transpose(square);
      UNROLL for (int r = 0; r < 8; r++) store(to + (j + r) * rows + i, square[r]);
    }
}

struct alignas(64) Line {
  float values[16];
};

// One document's keys and values for one head, padded, and room for a block of its queries.
struct Task {
  const Problem& p;
  const long kv_head, first, length, height = round_up(length, 4), width = round_up(p.width, 16);
  const float scale = 1 / std::sqrt(float(p.width));
  float *keys, *values, *grad_keys, *grad_values;  // [height][width]
  float *q, *grad;                                 // [QUERIES][width]
  float *q_t, *grad_t, *sum_t;                     // [width][QUERIES]
  alignas(64) Vec scores[KEYS][VECS], grad_scores[KEYS][VECS];

  Task(const Problem& p, long document, long kv_head)
      : p(p), kv_head(kv_head), first(p.bounds[document]), length(p.bounds[document + 1] - first) {
    float* next = scratch<Line>((4 * height + 5 * QUERIES) * width / 16)->values;
    for (float** part : {&keys, &values, &grad_keys, &grad_values}) *part = next, next += height * width;
    for (float** part : {&q, &grad, &q_t, &grad_t, &sum_t}) *part = next, next += QUERIES * width;
    copy_in(keys, height, width, p.k.at(first, kv_head), p.k.token, length, p.width);
    copy_in(values, height, width, p.v.at(first, kv_head), p.v.token, length, p.width);
  }

  // Loads a block of queries, or of their gradients, both ways round.
  void read(float* to, float* flipped, Heads from, long head, long query, float factor) {
    copy_in(to, QUERIES, width, from.at(first + query, head), from.token, length - query, p.width, factor);
    flip(flipped, to, QUERIES, width);
  }

  void write_sum(Heads to, long head, long query, float factor) {
    flip(q, sum_t, width, QUERIES);
    copy_out(to.at(first + query, head), to.token, q, width, std::min(QUERIES, length - query), p.width, factor);
  }

  // Fills `scores` for the keys from `key` on that the block can see, and returns how many those are.
  long score(long query, long key) {
    const long count = std::min({KEYS, query + QUERIES - key, height - key});
    product(keys + key * width, width, 1, q_t, (float*)scores, count, QUERIES, width, false);
    for (long i = std::max(query - key + 1, 0L); i < count; i++)
      std::fill_n((float*)scores[i], key + i - query, -INFINITY);
    for (long i = 0, lane = key + p.window - query; i < count && lane < QUERIES; i++, lane++)
      std::fill((float*)scores[i] + std::max(lane, 0L), (float*)scores[i] + QUERIES, -INFINITY);
    return count;
  }

  // The keys that a block of queries goes through. Each of the queries sees one of the first KEYS.
  long first_key(long query) const { return std::max(query - p.window + 1, 0L) / 4 * 4; }
  long end_key(long query) const { return std::min(query + QUERIES, height); }

  void forward(long head, long query) {
    read(q, q_t, p.q, head, query, scale);
    Vec top[VECS], weight[VECS] = {}, (*sum)[VECS] = (Vec(*)[VECS])sum_t;
    std::fill_n(top, VECS, splat(-INFINITY));
    for (long key = first_key(query), later = false; key < end_key(query); key += KEYS, later = true) {
      const long count = score(query, key);
      Vec before[VECS], kept[VECS];
      UNROLL for (int j = 0; j < VECS; j++) before[j] = top[j];
      for (long i = 0; i < count; i++) UNROLL for (int j = 0; j < VECS; j++) top[j] = larger(top[j], scores[i][j]);
      UNROLL for (int j = 0; j < VECS; j++) weight[j] *= kept[j] = exponential(before[j] - top[j]);
      for (long i = 0; i < count; i++)
        UNROLL for (int j = 0; j < VECS; j++) weight[j] += scores[i][j] = exponential(scores[i][j] - top[j]);
      if (later) for (long i = 0; i < width; i++) UNROLL for (int j = 0; j < VECS; j++) sum[i][j] *= kept[j];
      product(values + key * width, 1, width, (float*)scores, sum_t, width, QUERIES, count, later);
    }
    for (long i = 0; i < width; i++) UNROLL for (int j = 0; j < VECS; j++) sum[i][j] *= 1.f / weight[j];
    write_sum(p.out, head, query, 1);
    for (long i = 0; i < std::min(QUERIES, length - query); i++)
      *p.lse.at(first + query + i, head) = top[i / 8][i % 8] + std::log(weight[i / 8][i % 8]);
  }

  void backward(long head, long query) {
    read(q, q_t, p.q, head, query, scale);
    read(grad, grad_t, p.grad, head, query, 1);
    const long queries = std::min(QUERIES, length - query);
    Vec lse[VECS] = {}, expected[VECS] = {};  // The second is each query's mean of the weights' gradients.
    for (long i = 0; i < queries; i++) {
      Vec dot = {};
      for (long j = 0; j < p.width; j += 8)
        dot = fused(load(p.out.at(first + query + i, head) + j, p.width - j), load(grad + i * width + j), dot);
      expected[i / 8][i % 8] = total(dot), lse[i / 8][i % 8] = *p.lse.at(first + query + i, head);
    }
    for (long key = first_key(query), later = false; key < end_key(query); key += KEYS, later = true) {
      const long count = score(query, key), at = key * width;
      product(values + at, width, 1, grad_t, (float*)grad_scores, count, QUERIES, width, false);
      for (long i = 0; i < count; i++)
        UNROLL for (int j = 0; j < VECS; j++) {
          scores[i][j] = exponential(scores[i][j] - lse[j]);
          grad_scores[i][j] = scores[i][j] * (grad_scores[i][j] - expected[j]);
        }
      product((float*)scores, QUERIES, 1, grad, grad_values + at, count, width, queries, true);
      product((float*)grad_scores, QUERIES, 1, q, grad_keys + at, count, width, queries, true);
      product(keys + at, 1, width, (float*)grad_scores, sum_t, width, QUERIES, count, later);
    }
    write_sum(p.grad_q, head, query, scale);
  }

  void run(bool backwards, long share, long shares) {
    const long group = p.heads / p.kv_heads;
    if (backwards) std::fill_n(grad_keys, 2 * height * width, 0.f);  // And grad_values, which follows it.
    for (long head = kv_head * group; head < (kv_head + 1) * group; head++)
      for (long query = share * QUERIES; query < length; query += shares * QUERIES)
        backwards ? backward(head, query) : forward(head, query);
    if (!backwards) return;
    copy_out(p.grad_k.at(first, kv_head), p.grad_k.token, grad_keys, width, length, p.width);
    copy_out(p.grad_v.at(first, kv_head), p.grad_v.token, grad_values, width, length, p.width);
  }
};

}  // namespace

// Fills out and lse or, given their gradient, the gradients of q, k and v.
extern "C" void attention(const Problem* p) {
  // Only the forward pass can share a task among idle threads: its blocks of queries write nothing in common.
  const bool backwards = p->grad.data;
  const long shares = backwards ? 1 : ceil_div(p->threads, p->documents * p->kv_heads);
#pragma omp parallel for collapse(3) schedule(dynamic) num_threads(p->threads)
  for (long document = 0; document < p->documents; document++)
    for (long kv_head = 0; kv_head < p->kv_heads; kv_head++)
      for (long share = 0; share < shares; share++) Task(*p, document, kv_head).run(backwards, share, shares);
}
