// What one step works on.
#pragma once

#include <cstddef>
#include <vector>

namespace rushlight {

// Consecutive tokens of one sequence.
struct Span {
  std::vector<int> tokens;
  int start;                // the position of the first
  std::vector<int> blocks;  // the sequence's KV blocks, up to the last
  int sampled;              // how many of the last tokens need logits
};

// A token of a span, and so a row of every buffer.
struct Row {
  int token, position, block;
  bool sampled;
};

struct Batch {
  std::vector<Span> spans;
  std::vector<Row> rows;
  int live;  // rows in the buffers: all of them, until only the sampled ones are kept
};

// A float32 buffer with a row per token, or some of its columns.
struct Buffer {
  float* data;
  size_t stride;
  int width;

  float* operator[](int row) const { return data + row * stride; }
};

}  // namespace rushlight
