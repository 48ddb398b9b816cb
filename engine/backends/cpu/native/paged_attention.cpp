#include "paged_attention.h"

#include <algorithm>

namespace rushlight {
namespace {

// With fewer tiles than this per thread, tiles are split by segment to keep every thread busy.
constexpr int TILES_PER_THREAD = 8;

int first_seen(int position, int window) { return window ? std::max(position - window + 1, 0) : 0; }

int last_seen(const AttentionOp& op, const Span& span, int offset) {
  return span.start + (op.bidirectional ? int(span.tokens.size()) - 1 : offset);
}

}  // namespace

size_t block_halves(const std::vector<LayerShape>& layers) {
  size_t halves = 0;
  for (const LayerShape& layer : layers) halves += layer.halves();
  // An odd number of 4 KB pages, or one head's blocks would all compete for the same cache sets.
  return halves ? ((halves + 2047) / 2048 | 1) * 2048 : 0;
}

PagedAttention::PagedAttention(const Kernels& kernels, Pool& pool, int table, std::vector<LayerShape> layers,
                               int blocks, KVFormat format)
    : kernels_(kernels),
      pool_(pool),
      table_(table),
      format_(format),
      layers_(std::move(layers)),
      block_stride_(block_halves(layers_)),
      blocks_(blocks),
      storage_(arena_.allocate<Half>(block_stride_ * blocks)),
      arrived_(TILES_PER_THREAD * pool.threads()) {
  size_t offset = 0;
  for (const LayerShape& layer : layers_) {
    layer_offsets_.push_back(offset);
    offset += layer.halves();
  }
}

HeadCache PagedAttention::head_cache(int layer, int head) const {
  const LayerShape& shape = layers_[layer];
  Half* base = storage_ + layer_offsets_[layer] + head * shape.head_halves();
  return {base, block_stride_, shape.width, shape.padded(), format_};
}

void PagedAttention::store(int layer, const Row& row, const float* keys, const float* values) const {
  for (int head = 0; head < layers_[layer].heads; head++) {
    const int at = head * layers_[layer].width;
    kernels_.store(head_cache(layer, head), row.blocks[table_], row.position % BLOCK, keys + at, values + at);
  }
}

void PagedAttention::attend(const AttentionOp& op, const Batch& batch) {
  plan(op, batch);
  pool_.run(int(tasks_.size()), [&](int task, int) { run_task(op, task); });
}

// Tiles go head by head, so a thread finds a head's keys, and any shared prefix, in its cache.
void PagedAttention::plan(const AttentionOp& op, const Batch& batch) {
  const LayerShape& shape = layers_[op.layer];
  const int group = op.queries.width / shape.width / shape.heads;
  tiles_.clear();
  for (int head = 0; head < shape.heads; head++) {
    int row = 0;
    for (const Span& span : batch.spans) {
      const int queries = int(span.tokens.size()) * group;
      for (int query = 0; query < queries; query += kernels_.tile) {
        const int count = std::min(kernels_.tile, queries - query);
        const int first = first_seen(span.start + query / group, op.window) / SEGMENT;
        const int last = last_seen(op, span, (query + count - 1) / group) / SEGMENT;
        tiles_.push_back({&span, row, head, query, count, first, last - first + 1, 0});
      }
      row += int(span.tokens.size());
    }
  }

  tasks_.clear();
  size_t partials = 0;
  for (int index = 0; index < int(tiles_.size()); index++) {
    Tile& tile = tiles_[index];
    if (tiles_.size() > arrived_.size() || tile.segments == 1) {
      tasks_.push_back({index, tile.first_segment, tile.segments});
      continue;
    }
    for (int i = 0; i < tile.segments; i++) tasks_.push_back({index, tile.first_segment + i, 1});
    tile.partials = int(partials);
    partials += tile.segments * tile.count;
    arrived_[index].store(0, std::memory_order_relaxed);
  }
  if (partials > partials_.size()) partials_.resize(partials);
}

Lookahead PagedAttention::blocks_ahead(const AttentionOp& op, const Tile& tile, int segment) const {
  const int first = segment * SEGMENT / BLOCK;
  const std::vector<int>& blocks = tile.span->blocks[table_];
  return {head_cache(op.layer, tile.head).base, blocks.data() + first, int(blocks.size()) - first};
}

void PagedAttention::run_task(const AttentionOp& op, int index) {
  const Task& task = tasks_[index];
  const Tile& tile = tiles_[task.tile];
  const int width = layers_[op.layer].width, group = op.queries.width / width / layers_[op.layer].heads;

  Queries queries{head_cache(op.layer, tile.head),
                  tile.span->blocks[table_].data(),
                  tile.count,
                  op.scale,
                  op.soft_cap,
                  {},
                  {},
                  {}};
  float* outs[MAX_TILE];
  for (int i = 0; i < tile.count; i++) {
    const int offset = (tile.first_query + i) / group;
    const int column = (tile.head * group + (tile.first_query + i) % group) * width;
    queries.values[i] = op.queries[tile.first_row + offset] + column;
    outs[i] = op.out[tile.first_row + offset] + column;
    queries.last[i] = last_seen(op, *tile.span, offset);
    queries.first[i] = first_seen(tile.span->start + offset, op.window);
  }

  auto attend_to = [&](int segment, Partial* out) {
    Lookahead next{};
    if (segment + 1 < task.first_segment + task.segments) {
      next = blocks_ahead(op, tile, segment + 1);
    } else if (index + 1 < int(tasks_.size())) {
      next = blocks_ahead(op, tiles_[tasks_[index + 1].tile], tasks_[index + 1].first_segment);
    }
    kernels_.attend(queries, segment, next, out);
  };
  auto fold = [&](Partial* into, const Partial* next) {
    for (int i = 0; i < tile.count; i++) kernels_.fold(into[i], next[i], width);
  };

  Partial own[2][MAX_TILE];
  Partial* whole = own[0];
  if (task.segments == tile.segments) {
    attend_to(task.first_segment, whole);
    for (int i = 1; i < task.segments; i++) {
      attend_to(task.first_segment + i, own[1]);
      fold(whole, own[1]);
    }
  } else {
    // The last segment to arrive folds them all, in the same order as an unsplit tile would.
    whole = &partials_[tile.partials];
    attend_to(task.first_segment, whole + (task.first_segment - tile.first_segment) * tile.count);
    if (++arrived_[task.tile] < tile.segments) return;
    for (int i = 1; i < tile.segments; i++) fold(whole, whole + i * tile.count);
  }
  for (int i = 0; i < tile.count; i++) {
    const float inverse = 1 / whole[i].total;
    for (int d = 0; d < width; d++) outs[i][d] = whole[i].sum[d] * inverse;
  }
}

}  // namespace rushlight
