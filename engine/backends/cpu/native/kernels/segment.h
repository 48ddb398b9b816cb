// What attention does with a segment in every KV format: its reach, its softmax, and folding it in.
#pragma once

#include "arithmetic.h"
#include "rows.h"

namespace rushlight {
namespace {

// Stored numbers are finite, so that zero times a stale slot is zero. The bound is float16's.
INLINE Floats finite(Floats x) { return min(max(x, splat(-65504.f)), splat(65504.f)); }

// The part of a segment that some query of a tile sees.
struct Reach {
  int origin;      // the segment's first position
  int begin, end;  // whole panels, counted from the origin
  int last_block;  // the last one that the sequence is sure to own
};

INLINE Reach reach_of(const Queries& q, int segment) {
  constexpr int UNIT = PANEL > BLOCK ? PANEL : BLOCK;
  const int origin = segment * SEGMENT, last = q.last[q.count - 1];
  return {origin, max(q.first[0] - origin, 0) / UNIT * UNIT, min(round_up(last + 1 - origin, UNIT), SEGMENT),
          last / BLOCK};
}

// A panel may end past the sequence's last block. That block then stands in, and its scores are masked.
INLINE int block_at(const Queries& q, const Reach& reach, int at) {
  return q.blocks[min((reach.origin + at) / BLOCK, reach.last_block)];
}

// Turns the scores of query `n` into weights, in place.
INLINE void weigh(float* scores, const Queries& q, int n, const Reach& reach, Partial& out) {
  const int first = q.first[n] - reach.origin, last = q.last[n] - reach.origin;
  if (q.soft_cap) soft_cap(scores + reach.begin, reach.end - reach.begin, q.soft_cap);
  for (int at = reach.begin; at < min(first, reach.end); at++) scores[at] = -INF;
  for (int at = max(last + 1, reach.begin); at < reach.end; at++) scores[at] = -INF;
  Floats peak = splat(-INF), total{};
  for (int at = reach.begin; at < reach.end; at += LANES) peak = max(load(scores + at), peak);
  const float top = max_of(peak);
  for (int at = reach.begin; at < reach.end; at += LANES) {
    const Floats weight = exp(load(scores + at) - top);
    write(scores + at, weight);
    total += weight;
  }
  out.peak = top;
  out.total = sum_of(total);
}

// A segment that the query does not see has a peak of -inf, so a factor of exactly 0 beside 1.
void fold(Partial& into, const Partial& next, int width) {
  const float peak = max(into.peak, next.peak);
  const Floats factors = exp((lane_numbers() == 0 ? splat(into.peak) : splat(next.peak)) - peak);
  const float kept = factors[0], added = factors[1];
  for (int d = 0; d < width; d += LANES) {
    write(into.sum + d, load(into.sum + d) * kept + load(next.sum + d) * added);
  }
  into.total = into.total * kept + next.total * added;
  into.peak = peak;
}

}  // namespace
}  // namespace rushlight
