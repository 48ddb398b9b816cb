// Holds LoRA adapters' deltas, and gives each row of a product the delta of its own adapter.
#pragma once

#include <algorithm>
#include <vector>

#include "arena.h"
#include "batch.h"
#include "kernels.h"
#include "pool.h"

namespace rushlight {

// One matrix's deltas, by adapter. An adapter that leaves the matrix alone has null, or no entry.
using Deltas = std::vector<const AdapterDelta*>;

// All matrices share its scratch memory.
class Adapters {
 public:
  Adapters(const Kernels& kernels, Pool& pool, int max_rows)
      : kernels_(kernels), pool_(pool), rows_(max_rows) {}

  // `down` is [rank][inputs], and `up` is [outputs][rank]. `scale` and `shift` are [outputs], or null.
  const AdapterDelta* add(const Matrix& matrix, int outputs, int rank, const float* down, const float* up,
                   const float* scale, const float* shift) {
    const int padded_rank = round_up(rank, RANKS_AT_ONCE);
    const size_t stride = round_up(matrix.inputs, MAX_PANEL);
    float* padded_down = arena_.allocate<float>(padded_rank * stride);
    for (int i = 0; i < rank; i++) {
      std::copy_n(down + size_t(i) * matrix.inputs, matrix.inputs, padded_down + i * stride);
    }
    reserve(padded_rank);

    AdapterDelta* delta = arena_.allocate<AdapterDelta>(1);
    *delta = {padded_down, pack_up(matrix, outputs, rank, up), padded(scale, outputs), padded(shift, outputs),
              rank};
    return delta;
  }

  // The first half of the low-rank product. Returns null if no row has a delta.
  const RowDelta* project_down(const Deltas& deltas, Buffer in, const Batch& batch) {
    bool is_adapted = false;
    int highest_rank = 0;
    for (int row = 0; row < batch.size(); row++) {
      const size_t adapter = batch.rows[row].adapter;
      const AdapterDelta* delta = adapter < deltas.size() ? deltas[adapter] : nullptr;
      rows_[row].delta = delta;
      if (!delta) continue;
      is_adapted = true;
      highest_rank = std::max(highest_rank, delta->rank);
    }
    if (!is_adapted) return nullptr;

    const int bands = ceil_div(batch.size(), ROWS_PER_BAND);
    pool_.run(bands * ceil_div(highest_rank, RANKS_AT_ONCE), [&](int task, int) {
      const int first_rank = task / bands * RANKS_AT_ONCE, first_row = task % bands * ROWS_PER_BAND;
      for (int row = first_row; row < std::min(first_row + ROWS_PER_BAND, batch.size()); row++) {
        const AdapterDelta* delta = rows_[row].delta;
        if (!delta || first_rank >= delta->rank) continue;
        kernels_.project_down(rows_[row], first_rank, in[row], in.width);
      }
    });
    return rows_.data();
  }

 private:
  // These rows meet a slice of `down` one after another, while it is in the core's cache.
  static constexpr int ROWS_PER_BAND = 16;

  void reserve(int rank) {
    if (rank <= reserved_rank_) return;
    reserved_rank_ = rank;
    for (RowDelta& row : rows_) row.reduced = arena_.allocate<float>(rank);
  }

  const float* padded(const float* values, int outputs) {
    if (!values) return nullptr;
    float* copy = arena_.allocate<float>(round_up(outputs, MAX_PANEL));
    std::copy_n(values, outputs, copy);
    return copy;
  }

  // A fused matrix's `up` is block-diagonal, so each vector of outputs keeps only the ranks that it uses.
  const UpSlice* pack_up(const Matrix& matrix, int outputs, int rank, const float* up) {
    const int lanes = kernels_.lanes;
    UpSlice* slices = arena_.allocate<UpSlice>(2 * matrix.panels);
    for (int vector = 0; vector * lanes < outputs; vector++) {
      const float* own = up + size_t(vector) * lanes * rank;
      const int count = std::min(lanes, outputs - vector * lanes);
      int first = rank, end = 0;
      for (int at = 0; at < count * rank; at++) {
        if (own[at] == 0) continue;
        first = std::min(first, at % rank);
        end = std::max(end, at % rank + 1);
      }
      if (end == 0) continue;
      float* weights = arena_.allocate<float>((end - first) * lanes);
      for (int lane = 0; lane < count; lane++) {
        for (int i = first; i < end; i++) weights[(i - first) * lanes + lane] = own[lane * rank + i];
      }
      slices[vector] = {weights, first, end - first};
    }
    return slices;
  }

  const Kernels& kernels_;
  Pool& pool_;
  Arena arena_;
  std::vector<RowDelta> rows_;
  int reserved_rank_ = 0;
};

}  // namespace rushlight
