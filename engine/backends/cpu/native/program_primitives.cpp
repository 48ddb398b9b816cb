// The primitives of a traced network. They are light beside its matrix products, so they are plain loops.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "program.h"

namespace rushlight {
namespace {

// Evenly spaced columns of one source. With a step of 0, one column is repeated.
struct Run {
  Buffer source;
  int first, step, count;
};

std::vector<Run> runs_of(const std::vector<Buffer>& sources, const std::vector<int>& columns) {
  std::vector<Run> runs;
  size_t run_source = 0;
  for (int column : columns) {
    size_t source = 0;
    while (source < sources.size() && column >= sources[source].width) column -= sources[source++].width;
    if (column < 0 || source == sources.size()) throw std::out_of_range("no such column");
    if (!runs.empty() && source == run_source) {
      Run& run = runs.back();
      if (run.count == 1) run.step = column - run.first;
      if (column == run.first + run.count * run.step) {
        run.count++;
        continue;
      }
    }
    runs.push_back({sources[source], column, 0, 1});
    run_source = source;
  }
  return runs;
}

void copy_run(const Run& run, int row, float* out) {
  const float* from = run.source[row] + run.first;
  if (run.step == 0) {
    std::fill_n(out, run.count, *from);
  } else if (run.step == 1) {
    std::copy_n(from, run.count, out);
  } else {
    for (int i = 0; i < run.count; i++) out[i] = from[i * run.step];
  }
}

// A function takes as many of `a`, `b` and `c` as it needs.
void apply(const Kernels& kernels, Function function, const float* a, const float* b, const float* c,
           int width, float* __restrict out) {
  auto each = [&](auto value_at) {
    for (int i = 0; i < width; i++) out[i] = value_at(i);
  };
  switch (function) {
    case Function::tanh:  // hand-written GELUs use it on wide rows, so it takes the vector kernel
      each([=](int i) { return std::clamp(a[i], -20.f, 20.f); });
      return kernels.soft_cap(out, width, 1);
    case Function::erf:
      return each([=](int i) { return std::erf(a[i]); });
    case Function::exp:
      return each([=](int i) { return std::exp(a[i]); });
    case Function::expm1:
      return each([=](int i) { return std::expm1(a[i]); });
    case Function::log:
      return each([=](int i) { return std::log(a[i]); });
    case Function::log1p:
      return each([=](int i) { return std::log1p(a[i]); });
    case Function::sqrt:
      return each([=](int i) { return std::sqrt(a[i]); });
    case Function::sin:
      return each([=](int i) { return std::sin(a[i]); });
    case Function::cos:
      return each([=](int i) { return std::cos(a[i]); });
    case Function::abs:
      return each([=](int i) { return std::abs(a[i]); });
    case Function::add:
      return kernels.add(a, b, width, out);
    case Function::subtract:
      return each([=](int i) { return a[i] - b[i]; });
    case Function::multiply:
      return each([=](int i) { return a[i] * b[i]; });
    case Function::divide:
      return each([=](int i) { return a[i] / b[i]; });
    case Function::maximum:  // as in torch, a NaN on either side comes through
      return each([=](int i) { return a[i] > b[i] || std::isnan(a[i]) ? a[i] : b[i]; });
    case Function::minimum:
      return each([=](int i) { return a[i] < b[i] || std::isnan(a[i]) ? a[i] : b[i]; });
    case Function::power:
      return each([=](int i) { return std::pow(a[i], b[i]); });
    case Function::greater:
      return each([=](int i) { return float(a[i] > b[i]); });
    case Function::greater_equal:
      return each([=](int i) { return float(a[i] >= b[i]); });
    case Function::where:
      return each([=](int i) { return a[i] != 0 ? b[i] : c[i]; });
  }
}

size_t inputs_of(Function function) {
  if (function == Function::where) return 3;
  return function < Function::add ? 1 : 2;
}

}  // namespace

void Program::lookup(Buffer table, bool by_position, Buffer out) {
  int& limit = by_position ? position_limit_ : token_limit_;
  limit = std::min(limit, table.width / out.width);
  record_per_row([=, this](int row) {
    const size_t index = by_position ? batch_.rows[row].position : batch_.rows[row].token;
    std::copy_n(table.data + index * out.width, out.width, out[row]);
  });
}

void Program::gather(std::vector<Buffer> sources, const std::vector<int>& columns, Buffer out) {
  if (int(columns.size()) != out.width) throw std::invalid_argument("the columns do not fill the output");
  record_per_row([out, runs = runs_of(sources, columns)](int row) {
    float* to = out[row];
    for (const Run& run : runs) {
      copy_run(run, row, to);
      to += run.count;
    }
  });
}

void Program::elementwise(Function function, std::vector<Buffer> in, Buffer out) {
  if (in.size() != inputs_of(function) || std::ranges::count(in, out.width, &Buffer::width) != ssize(in)) {
    throw std::invalid_argument("the inputs do not suit the function");
  }
  const Buffer a = in.front(), b = in[in.size() / 2], c = in.back();
  record_per_row([=, this](int row) { apply(kernels_, function, a[row], b[row], c[row], out.width, out[row]); });
}

void Program::sums(Buffer in, Buffer out) {
  if (in.width % out.width) throw std::invalid_argument("the slices do not divide the input");
  const int slice = in.width / out.width;
  record_per_row([=](int row) {
    for (int i = 0; i < out.width; i++) {
      out[row][i] = float(std::accumulate(in[row] + i * slice, in[row] + (i + 1) * slice, 0.0));
    }
  });
}

void Program::call(std::function<void(int rows)> callback) {
  record_across_rows([this, callback = std::move(callback)] { callback(batch_.size()); });
}

}  // namespace rushlight
