// An adapter's low-rank product, in float32. Each row is summed alone, in one fixed order.
#pragma once

#include "arithmetic.h"

namespace rushlight {
namespace {

void project_down(const RowDelta& row, int first_rank, const float* in, int width) {
  const size_t stride = (width + MAX_PANEL - 1) / MAX_PANEL * MAX_PANEL;
  const float* down = row.delta->down + first_rank * stride;
  Floats sums[RANKS_AT_ONCE] = {};
  for (int i = 0; i < width; i += LANES) {
    const Floats x = load(in + i, width - i);
    UNROLL for (int rank = 0; rank < RANKS_AT_ONCE; rank++) {
      sums[rank] = mul_add(x, load(down + rank * stride + i), sums[rank]);
    }
  }
  UNROLL for (int rank = 0; rank < RANKS_AT_ONCE; rank++) row.reduced[first_rank + rank] = sum_of(sums[rank]);
}

// Applies a row's delta to one vector of its outputs.
INLINE Floats adapted(Floats y, const RowDelta& row, int vector) {
  const AdapterDelta& delta = *row.delta;
  if (delta.scale) y *= load(delta.scale + vector * LANES);
  if (delta.shift) y += load(delta.shift + vector * LANES);
  const UpSlice& up = delta.up[vector];
  const float* reduced = row.reduced + up.first_rank;
  Floats sum{};
  for (int rank = 0; rank < up.ranks; rank++) {
    sum = mul_add(splat(reduced[rank]), load(up.weights + rank * LANES), sum);
  }
  return y + sum;
}

}  // namespace
}  // namespace rushlight
