// Attention over int16 keys and int8 values, each with a scale for its token. An integer dot product takes
// two terms at once, and the values take half the memory of float16.
// Masked positions add exact zeros, so a query gets the same bits alone as in any tile.
#pragma once

#include "bytes.h"
#include "product.h"
#include "segment.h"

namespace rushlight {
namespace {
namespace integer_kv {

// A key or a query is scaled to this length. A dot product is at most its square, so it fits an int32.
constexpr float LENGTH = 32000;
// A segment's largest weight is scaled to this. Times 127 and SEGMENT, it fits an int32 too.
constexpr float TOP_WEIGHT = 32000;

// One head's share of a block. The two terms of a dot product's pair lie side by side.
struct Stored {
  int16_t* keys;                   // [padded / 2][BLOCK][2]
  int8_t* values;                  // [BLOCK / 2][padded][2]
  float *key_steps, *value_steps;  // [BLOCK]
};

INLINE Stored stored(const HeadCache& cache, int block) {
  int16_t* keys = reinterpret_cast<int16_t*>(cache.base + block * cache.block_stride);
  int8_t* values = reinterpret_cast<int8_t*>(keys + cache.padded * BLOCK);
  float* steps = reinterpret_cast<float*>(values + cache.padded * BLOCK);
  return {keys, values, steps, steps + BLOCK};
}

// Rounds a key or a query into `out`, which is padded to a whole vector. Returns the size of one step.
INLINE float round_head(const float* head, int width, int16_t* out) {
  Floats squares{};
  for (int d = 0; d < width; d += LANES) {
    const Floats x = load(head + d, width - d);
    squares = mul_add(x, x, squares);
  }
  const float step = __builtin_sqrtf(sum_of(squares) + 1e-30f) / LENGTH, inverse = 1 / step;
  for (int d = 0; d < width; d += LANES) to_shorts(out + d, rounded(load(head + d, width - d) * inverse));
  return step;
}

void store_key(const Stored& to, int slot, const float* key, int width) {
  alignas(64) float bounded[MAX_HEAD];
  alignas(64) int16_t shorts[MAX_HEAD];
  for (int d = 0; d < width; d += LANES) write(bounded + d, finite(load(key + d, width - d)));
  to.key_steps[slot] = round_head(bounded, width, shorts);
  for (int d = 0; d < width; d += 2) write(to.keys + d * BLOCK + 2 * slot, read<uint32_t>(shorts + d));
}

void store_value(const Stored& to, int slot, const float* value, int width, int padded) {
  Peak peak;
  for (int d = 0; d < width; d += LANES) peak.add(finite(load(value + d, width - d)));
  const float step = peak.value() / 127, inverse = 1 / step;
  to.value_steps[slot] = step;
  // Another thread may be storing the slot whose bytes lie between these.
  int8_t* out = to.values + slot / 2 * 2 * padded + slot % 2;
  for (int d = 0; d < width; d += LANES) {
    int8_t bytes[LANES];
    to_bytes(bytes, rounded(finite(load(value + d, width - d)) * inverse));
    UNROLL for (int lane = 0; lane < LANES; lane++) out[2 * (d + lane)] = bytes[lane];
  }
}

void store(const HeadCache& cache, int block, int slot, const float* key, const float* value) {
  const Stored to = stored(cache, block);
  store_key(to, slot, key, cache.width);
  store_value(to, slot, value, cache.width, cache.padded);
}

// Rows are a little apart, so that they fall in different cache sets.
constexpr int QUERY_STRIDE = MAX_HEAD + 32, WEIGHT_STRIDE = SEGMENT + 32;

// A tile's numbers, as one phase hands them to the next.
struct alignas(64) Scratch {
  int16_t queries[TILE * QUERY_STRIDE], weights[TILE * WEIGHT_STRIDE];
  float scores[TILE * SEGMENT], value_steps[SEGMENT];
  float query_steps[TILE], weight_steps[TILE];
};

// sums[n] += (low, high) · the pair at pairs[n × stride], for each of N queries
template <int N>
INLINE void accumulate(Ints (&sums)[N][2], const int16_t* pairs, int stride, Weights low, Weights high) {
  UNROLL for (int n = 0; n < N; n++) {
    const Pair pair = repeat(pairs + n * stride);
    sums[n][0] = dot(sums[n][0], low, pair);
    sums[n][1] = dot(sums[n][1], high, pair);
  }
}

// A call's blocks would crowd the first-level cache, so they wait in the second.
INLINE void fetch(const void* line) { __builtin_prefetch(line, 0, 2); }

// The block that the thread's next call will read at this place, or else the one that it reads now.
// Fetching a whole call ahead keeps memory busy through both phases.
INLINE Stored upcoming(const Queries& q, const Lookahead& next, int at, const Stored& current) {
  if (at / BLOCK >= next.count) return current;
  HeadCache cache = q.cache;
  cache.base = next.base;
  return stored(cache, next.blocks[at / BLOCK]);
}

// Scores a panel of positions at a time, and fetches the keys that come next.
template <int N>
void score(const Queries& q, const Reach& reach, const Lookahead& next, Scratch& tile) {
  const int width = q.cache.width;
  for (int at = reach.begin; at < reach.end; at += PANEL) {
    const Stored blocks[2] = {stored(q.cache, block_at(q, reach, at)),
                              stored(q.cache, block_at(q, reach, at + LANES))};
    const int slots[2] = {at % BLOCK, (at + LANES) % BLOCK};
    const int16_t *low = blocks[0].keys + 2 * slots[0], *high = blocks[1].keys + 2 * slots[1];
    const Stored ahead[2] = {upcoming(q, next, at, blocks[0]), upcoming(q, next, at + LANES, blocks[1])};
    Ints sums[N][2];
    // Given an initialiser, GCC would keep a copy of the sums in memory, and store them at every step.
    UNROLL for (int n = 0; n < N; n++) sums[n][0] = sums[n][1] = Ints{};
    for (int d = 0; d < width; d += 2) {
      fetch(ahead[0].keys + d * BLOCK);
      if constexpr (PANEL > BLOCK) fetch(ahead[1].keys + d * BLOCK);
      accumulate(sums, tile.queries + d, QUERY_STRIDE, load_pairs(low + d * BLOCK),
                 load_pairs(high + d * BLOCK));
    }
    UNROLL for (int half = 0; half < 2; half++) {
      const int first = at + half * LANES;
      const Floats key_steps = load(blocks[half].key_steps + slots[half]);
      write(tile.value_steps + first, load(blocks[half].value_steps + slots[half]));
      UNROLL for (int n = 0; n < N; n++) {
        const Floats products = __builtin_convertvector(sums[n][half], Floats);
        write(tile.scores + n * SEGMENT + first, products * key_steps * tile.query_steps[n]);
      }
    }
  }
}

// Each weight takes in its value's step, so that one scale serves the whole sum.
INLINE void round_weights(Scratch& tile, int n, const Reach& reach) {
  const float* weights = tile.scores + n * SEGMENT;
  auto scaled = [&](int at) { return load(weights + at) * load(tile.value_steps + at); };
  Floats peak = splat(1e-30f);
  for (int at = reach.begin; at < reach.end; at += LANES) peak = max(scaled(at), peak);
  const float step = max_of(peak) / TOP_WEIGHT, inverse = 1 / step;
  for (int at = reach.begin; at < reach.end; at += LANES) {
    to_shorts(tile.weights + n * WEIGHT_STRIDE + at, rounded(scaled(at) * inverse));
  }
  tile.weight_steps[n] = step;
}

// Sums the weighted values a panel of dimensions at a time, and fetches the values that come next.
template <int N>
void mix(const Queries& q, const Reach& reach, const Scratch& tile, const Lookahead& next, Partial* out) {
  const int padded = q.cache.padded, end = min(reach.end, (reach.last_block + 1) * BLOCK - reach.origin);
  for (int d = 0; d < q.cache.width; d += PANEL) {
    Ints sums[N][2];
    UNROLL for (int n = 0; n < N; n++) sums[n][0] = sums[n][1] = Ints{};
    for (int at = reach.begin; at < end; at += BLOCK) {
      const Stored block = stored(q.cache, block_at(q, reach, at));
      const int8_t* values = block.values + 2 * d;
      const Stored ahead = upcoming(q, next, at, block);
      fetch(ahead.key_steps);
      fetch(ahead.value_steps);
      _Pragma("GCC unroll 1") for (int slot = 0; slot < BLOCK; slot += 2, values += 2 * padded) {
        fetch(ahead.values + d * BLOCK + slot * PANEL);
        accumulate(sums, tile.weights + at + slot, WEIGHT_STRIDE, widen(values), widen(values + 2 * LANES));
      }
    }
    UNROLL for (int n = 0; n < N; n++) {
      UNROLL for (int half = 0; half < 2; half++) {
        const Floats sum = __builtin_convertvector(sums[n][half], Floats);
        write(out[n].sum + d + half * LANES, sum * tile.weight_steps[n]);
      }
    }
  }
}

void attend(const Queries& q, const Reach& reach, const Lookahead& next, Partial* out) {
  Scratch tile;
  for (int n = 0; n < q.count; n++) {
    tile.query_steps[n] = q.scale * round_head(q.values[n], q.cache.width, tile.queries + n * QUERY_STRIDE);
  }
  with_constant(q.count, [&]<int N>() { score<N>(q, reach, next, tile); });
  for (int n = 0; n < q.count; n++) weigh(tile.scores + n * SEGMENT, q, n, reach, out[n]);
  for (int n = 0; n < q.count; n++) round_weights(tile, n, reach);
  with_constant(q.count, [&]<int N>() { mix<N>(q, reach, tile, next, out); });
}

}  // namespace integer_kv
}  // namespace
}  // namespace rushlight
