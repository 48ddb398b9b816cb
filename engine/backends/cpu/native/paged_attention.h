// Owns the KV blocks, and shares a step's attention out among the threads.
#pragma once

#include <atomic>
#include <vector>

#include "arena.h"
#include "batch.h"
#include "kernels.h"
#include "pool.h"

namespace rushlight {

struct CacheShape {
  int layers, heads, width;

  int padded() const { return round_up(width, MAX_PANEL); }
  size_t head_halves() const { return size_t(2) * BLOCK * padded(); }
  // An odd number of 4 KB pages, or one head's blocks would all compete for the same cache sets.
  size_t block_halves() const { return ((head_halves() * heads * layers + 2047) / 2048 | 1) * 2048; }
};

struct AttentionOp {
  Buffer queries, out;
  int layer;
  int window;  // how many positions a query sees, itself included; 0 for all
  float scale;
};

class PagedAttention {
 public:
  PagedAttention(const Kernels& kernels, Pool& pool, CacheShape shape, int blocks);

  int blocks() const { return blocks_; }
  const CacheShape& shape() const { return shape_; }
  Half* storage() const { return storage_; }

  void store(int layer, const Row& row, const float* keys, const float* values) const;
  void attend(const AttentionOp& op, const Batch& batch);

 private:
  // Some queries of one span that share a KV head: query i is head i % group of row i / group.
  struct Tile {
    const Span* span;
    int first_row, head, first_query, count;
    int first_segment, segments;
    int partials;  // where its segments' results wait for each other, if it is split
  };

  // All of a tile's segments, or one segment of a split tile.
  struct Task {
    int tile, first_segment, segments;
  };

  HeadCache head_cache(int layer, int head) const;
  void plan(const AttentionOp& op, const Batch& batch);
  Lookahead keys_ahead(const AttentionOp& op, const Tile& tile, int segment) const;
  void run_task(const AttentionOp& op, int index);

  const Kernels& kernels_;
  Pool& pool_;
  CacheShape shape_;
  int blocks_;
  Arena arena_;
  Half* storage_;

  std::vector<Tile> tiles_;
  std::vector<Task> tasks_;
  std::vector<Partial> partials_;
  std::vector<std::atomic<int>> arrived_;  // per split tile
};

}  // namespace rushlight
