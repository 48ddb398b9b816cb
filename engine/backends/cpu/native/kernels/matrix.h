// Hands each call on a matrix to the kernels of its format.
#pragma once

#include "int8.h"
#include "low_bit.h"
#include "w8a8.h"

namespace rushlight {
namespace {

void pack(const Matrix& m, int panel, const void* weights, int count) {
  if (is_low_bit(m.format)) return low_bit::pack(m, panel, static_cast<const uint8_t*>(weights), count);
  (m.format == Format::int8 ? int8::pack : w8a8::pack)(m, panel, static_cast<const float*>(weights), count);
}

void unpack(const Matrix& m, int output, float scale, float* out) {
  (is_low_bit(m.format) ? low_bit::unpack : int8::unpack)(m, output, scale, out);
}

void quantize(const Matrix& m, const float* in, const Quantized& q, int row) {
  if (is_low_bit(m.format)) return low_bit::quantize(m, in, q, row);
  (m.format == Format::int8 ? int8::quantize : w8a8::quantize)(m, in, q, row);
}

void multiply(const Linear& op, int panel, int first_row, int rows) {
  if (is_low_bit(op.matrix.format)) return low_bit::multiply(op, panel, first_row, rows);
  (op.matrix.format == Format::int8 ? int8::multiply : w8a8::multiply)(op, panel, first_row, rows);
}

}  // namespace
}  // namespace rushlight
