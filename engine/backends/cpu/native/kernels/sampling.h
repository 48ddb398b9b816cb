// Sampling a token. Each filter is a floor on the tokens' weights, found without sorting.
#pragma once

#include "arithmetic.h"

namespace rushlight {
namespace {

// The tokens that can still be sampled, in order of id, and zeros up to a whole vector.
// The likeliest has a weight of exactly 1.
struct Candidates {
  float* weights;
  int32_t* ids;
  int count;
};

Candidates gather(const float* weights, int count, float floor, float* room) {
  Candidates kept{room, reinterpret_cast<int32_t*>(room + count + MAX_PANEL), 0};
  for (int i = 0; i < count; i += LANES) {
    if (max_of(load(weights + i)) < floor) continue;
    for (int id = i; id < i + LANES; id++) {
      kept.weights[kept.count] = weights[id];
      kept.ids[kept.count] = id;
      kept.count += weights[id] >= floor;
    }
  }
  write(kept.weights + kept.count, Floats{});
  return kept;
}

// The number or the weight of the candidates from `floor` up.
INLINE float measure(const Candidates& kept, float floor, bool by_number) {
  Floats sum{};
  for (int i = 0; i < kept.count; i += LANES) {
    const Floats weight = load(kept.weights + i);
    sum += weight >= floor ? (by_number ? splat(1.f) : weight) : Floats{};
  }
  return sum_of(sum);
}

// The highest floor that leaves `wanted`, or else `floor`. Positive floats sort like their bits.
INLINE float raise_floor(const Candidates& kept, float floor, float wanted, bool by_number) {
  const float one = 1;
  uint32_t low = read<uint32_t>(&floor), high = read<uint32_t>(&one);
  while (low < high) {
    const uint32_t middle = low + (high - low + 1) / 2;
    if (measure(kept, read<float>(&middle), by_number) >= wanted) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return read<float>(&low);
}

int first_at(const float* logits, int count, float peak) {
  for (int i = 0; i < count; i += LANES) {
    if (max_of(load(logits + i, count - i, -INF)) < peak) continue;
    for (int id = i; id < min(i + LANES, count); id++) {
      if (logits[id] == peak) return id;
    }
  }
  return 0;
}

bool can_sample(const float* logits, int count) {
  Ints any_invalid{}, any_finite{};
  for (int i = 0; i < count; i += LANES) {
    const Floats x = load(logits + i, count - i, -INF);
    any_invalid |= ~(x < INF);  // which NaN is not
    any_finite |= x > -INF;
  }
  bool is_invalid = false, has_finite = false;
  for (int lane = 0; lane < LANES; lane++) {
    is_invalid |= any_invalid[lane] != 0;
    has_finite |= any_finite[lane] != 0;
  }
  return has_finite && !is_invalid;
}

int sample(const float* logits, int count, const SampleParams& params, float* scratch) {
  Floats peaks = splat(-INF), sums{};
  for (int i = 0; i < count; i += LANES) peaks = max(load(logits + i, count - i, -INF), peaks);
  const float peak = max_of(peaks);
  if (params.temperature == 0) return first_at(logits, count, peak);

  const float sharpness = 1 / params.temperature;
  for (int i = 0; i < count; i += LANES) {
    const Floats weight = exp((load(logits + i, count - i, -INF) - peak) * sharpness);
    write(scratch + i, weight);
    sums += weight;
  }
  // Tokens under this floor together weigh less than top_p leaves out, or than a float can tell.
  const float total = sum_of(sums), spare = params.top_k ? 0 : 1 - params.top_p;
  float floor = max(spare, 1e-7f) * total / count;
  const Candidates kept = gather(scratch, count, min(floor, 1.f), scratch + count + MAX_PANEL);

  if (params.top_k) floor = raise_floor(kept, floor, params.top_k, true);
  if (params.top_p < 1) {
    floor =
        raise_floor(kept, floor, params.top_p * (params.top_k ? measure(kept, floor, false) : total), false);
  }
  floor = min(max(floor, params.min_p), 1.f);

  double left = params.uniform * measure(kept, floor, false);
  int chosen = 0;
  for (int i = 0; i < kept.count && left >= 0; i++) {
    if (kept.weights[i] < floor) continue;
    chosen = kept.ids[i];
    left -= kept.weights[i];
  }
  return chosen;
}

}  // namespace
}  // namespace rushlight
