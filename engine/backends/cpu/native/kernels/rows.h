// The small operations, one row at a time.
#pragma once

#include "arithmetic.h"

namespace rushlight {
namespace {

// RMS norm, or layer norm if `center` is set.
void norm(const float* in, int width, const float* weight, const float* bias, float epsilon, bool center,
          float* out) {
  Floats sum{}, squares{};
  if (center) {
    for (int i = 0; i < width; i += LANES) sum += load(in + i, width - i);
  }
  const float mean = sum_of(sum) / width;
  for (int i = 0; i < width; i += LANES) {
    const Floats x = load(in + i, width - i, mean) - mean;
    squares = mul_add(x, x, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_of(squares) / width + epsilon);
  for (int i = 0; i < width; i++) out[i] = (in[i] - mean) * scale * weight[i] + (bias ? bias[i] : 0.f);
}

void add(const float* a, const float* b, int width, float* out) {
  for (int i = 0; i < width; i++) out[i] = a[i] + b[i];
}

void gate(const float* in, int width, const float* gates, int slice, Activation activation, float* out) {
  if (slice == 1) {
    for (int i = 0; i < width; i += LANES) {
      write(out + i, load(in + i, width - i) * activate(load(gates + i, width - i), activation));
    }
    return;
  }
  for (int first = 0; first < width; first += slice) {
    const float factor = activate(splat(gates[first / slice]), activation)[0];
    for (int i = first; i < first + slice; i++) out[i] = in[i] * factor;
  }
}

void soft_cap(float* row, int width, float cap) {
  for (int i = 0; i < width; i += LANES) write(row + i, capped(load(row + i), cap));
}

void rotate(float* __restrict head, const float* __restrict angles, int pairs) {
  for (int i = 0; i < pairs; i++) {
    const float a = head[i], b = head[pairs + i], cosine = angles[i], sine = angles[pairs + i];
    head[i] = a * cosine - b * sine;
    head[pairs + i] = b * cosine + a * sine;
  }
}

}  // namespace
}  // namespace rushlight
