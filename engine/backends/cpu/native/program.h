// A network as a list of operations, recorded once and replayed for every step.
// It knows operations, never model families. One thread uses it at a time.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "arena.h"
#include "batch.h"
#include "kernels.h"
#include "paged_attention.h"
#include "pool.h"

namespace rushlight {

class Program {
 public:
  Program(const Kernels& kernels, int threads, int max_rows);

  const Kernels& kernels() const { return kernels_; }
  PagedAttention& cache() { return cache_.value(); }
  int max_rows() const { return max_rows_; }

  // Memory, which lives as long as the program.
  Buffer buffer(int width);
  Buffer constant(const float* values, int width);
  Matrix matrix(int outputs, int inputs, const float* bias);
  void pack(const Matrix& matrix, int first_output, const float* weights, int outputs);
  void reserve_cache(CacheShape shape, int blocks);

  // Recording.
  void embed(const Matrix& table, bool by_position, float scale, Buffer out);
  void angles(Buffer frequencies, float scale, Buffer out);
  void norm(Buffer in, Buffer weight, std::optional<Buffer> bias, float epsilon, bool center, Buffer out);
  void add(Buffer a, Buffer b, Buffer out);
  void affine(Buffer in, Buffer scale, std::optional<Buffer> shift, Buffer out);
  void rotate(Buffer heads, int head_width, Buffer angles);
  // `common` is a row of weights that every output has beside its own, kept in float32.
  void linear(Buffer in, const Matrix& matrix, Activation activation, bool gated,
              std::optional<Buffer> residual, Buffer out, std::optional<Buffer> common = std::nullopt);
  void attention(Buffer queries, Buffer keys, Buffer values, int layer, int window, float scale, Buffer out);
  void keep_sampled(Buffer in, Buffer out);

  // Running.
  void run(std::vector<Span> spans);
  std::vector<int> sample(const std::vector<const float*>& logits, int count,
                          const std::vector<SampleParams>& params);

 private:
  using RowOp = std::function<void(int row)>;

  // Neighbouring operations on single rows run in one pass, while the row is in the nearest cache.
  // An operation across rows follows when all rows are done.
  struct Stage {
    std::vector<RowOp> per_row;
    std::function<void()> across_rows;
  };

  void record_per_row(RowOp op);
  void record_across_rows(std::function<void()> op);
  void lay_out(std::vector<Span> spans);
  void multiply(const Linear& op);

  const Kernels& kernels_;
  const int max_rows_;
  Pool pool_;
  Arena weights_, scratch_;
  std::optional<PagedAttention> cache_;
  std::vector<Stage> stages_{1};

  Quantized quantized_{};  // the input of the product in progress
  float* offsets_;         // and what its common weights give, for each row
  int quantized_groups_ = 0;
  int token_limit_, position_limit_;  // the sizes of the embedding tables
  std::vector<std::vector<float>> sample_scratch_;
  Batch batch_{};
};

}  // namespace rushlight
