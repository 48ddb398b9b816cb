// Owns the KV blocks of one block table, and shares a step's attention out among the threads.
#pragma once

#include <atomic>
#include <vector>

#include "arena.h"
#include "batch.h"
#include "kernels.h"
#include "pool.h"

namespace rushlight {

struct LayerShape {
  int heads, width;

  int padded() const { return round_up(width, MAX_PANEL); }
  size_t head_halves() const { return size_t(2) * BLOCK * padded(); }
  size_t halves() const { return head_halves() * heads; }
};

// A block holds these layers one after another, and then some padding.
size_t block_halves(const std::vector<LayerShape>& layers);

struct AttentionOp {
  Buffer queries, out;
  int layer;   // among those of its table
  int window;  // how many positions a query sees, itself included; 0 for all
  float scale;
  float soft_cap;      // 0 for none
  bool bidirectional;  // a query also sees the later positions of its span
};

class PagedAttention {
 public:
  PagedAttention(const Kernels& kernels, Pool& pool, int table, std::vector<LayerShape> layers, int blocks,
                 KVFormat format);

  int blocks() const { return blocks_; }
  size_t block_stride() const { return block_stride_; }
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
  Lookahead blocks_ahead(const AttentionOp& op, const Tile& tile, int segment) const;
  void run_task(const AttentionOp& op, int index);

  const Kernels& kernels_;
  Pool& pool_;
  int table_;
  KVFormat format_;
  std::vector<LayerShape> layers_;
  std::vector<size_t> layer_offsets_;  // within a block
  size_t block_stride_;
  int blocks_;
  Arena arena_;
  Half* storage_;

  std::vector<Tile> tiles_;
  std::vector<Task> tasks_;
  std::vector<Partial> partials_;
  std::vector<std::atomic<int>> arrived_;  // per split tile
};

}  // namespace rushlight
