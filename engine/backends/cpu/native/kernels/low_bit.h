// GGUF's low-bit formats. The weights keep the file's codes and scales, rearranged into panels, and are
// unpacked in registers. The activations are int8, with a scale for each slice of 32.
#pragma once

#include "bytes.h"
#include "gguf_blocks.h"
#include "product.h"

namespace rushlight {
namespace {
namespace low_bit {

constexpr int QUADS = SLICE / 4;

// A record holds one slice for a whole panel, as [bits][panel] words and then [panel] pairs of bytes.
// Each of the first four words has two quads' low nibbles, and any others have the high bits.
// A pair is a K format's two factors, or else the scale. Successive records go to successive streams.
struct Records {
  int8_t* base;
  size_t stream;
  int bytes;

  INLINE explicit Records(const Matrix& m)
      : base(m.weights), stream(low_bit_stream_bytes(m, PANEL)), bytes(record_bytes(m.format, PANEL)) {}
  INLINE int8_t* operator[](size_t index) const {
    return base + index % STREAMS * stream + index / STREAMS * bytes;
  }
};

// [panels][superblocks][scale, or min_scale][panel]. Q6_K has no min_scale.
INLINE Half* superblock_scales(const Matrix& m, int panel, int slice) {
  const size_t index = (size_t(panel) * (m.inputs / SLICE) + slice) / SLICES_IN_SUPERBLOCK;
  return m.scales + index * superblock_halves(m.format) * PANEL;
}

// The codes of a quad, from the words of one output or of a vector of them.
template <class Word>
INLINE Word codes_of(int bits, int quad, auto word_at) {
  const Word low = word_at(quad / 2) >> quad % 2 * 4 & 15 * EACH_BYTE;
  if (bits == 4) return low;
  const Word high = word_at(bits == 5 ? 4 : 4 + quad / 4);
  const int from = bits == 5 ? quad : quad % 4 * 2;
  return low | ((from < 4 ? high << (4 - from) : high >> (from - 4)) & (bits == 5 ? 16 : 48) * EACH_BYTE);
}

template <int BITS>
void pack_panel(const Matrix m, int panel, const uint8_t* blocks, int count) {
  const int slices = m.inputs / SLICE;
  const Records records(m);
  for (int index = 0; index < slices; index++) {
    int8_t* record = records[size_t(panel) * slices + index];
    for (int output = 0; output < count; output++) {
      const Slice slice = read_slice(m.format, blocks + output * row_bytes(m.format, m.inputs), index);
      uint32_t words[6] = {};
      UNROLL for (int quad = 0; quad < QUADS; quad++) {
        const uint32_t codes = read<uint32_t>(slice.codes + 4 * quad), high = codes >> 4 & 3 * EACH_BYTE;
        words[quad / 2] |= (codes & 15 * EACH_BYTE) << quad % 2 * 4;
        words[BITS == 6 ? 4 + quad / 4 : 4] |= high << (BITS == 6 ? quad % 4 * 2 : quad);
      }
      UNROLL for (int word = 0; word < BITS; word++) write(record + (word * PANEL + output) * 4, words[word]);
      const uint16_t pair = has_superblocks(m.format) ? slice.first | slice.second << 8 : slice.scale;
      write(record + BITS * PANEL * 4 + 2 * output, pair);
      if (!has_superblocks(m.format)) continue;
      superblock_scales(m, panel, index)[output] = slice.scale;
      if (has_mins(m.format)) superblock_scales(m, panel, index)[PANEL + output] = slice.min_scale;
    }
  }
}

template <class Body>
INLINE void with_bits(Format format, Body body) {
  if (bits_of(format) == 4) return body.template operator()<4>();
  if (bits_of(format) == 5) return body.template operator()<5>();
  body.template operator()<6>();
}

void pack(const Matrix& m, int panel, const uint8_t* blocks, int count) {
  with_bits(m.format, [&]<int BITS>() { pack_panel<BITS>(m, panel, blocks, count); });
}

// A slice's scales for a vector of outputs.
struct Scales {
  Floats first;
  Floats second;  // the last 16 weights' scale in Q6_K, and the min in Q4_K and Q5_K
};

INLINE Scales scales_of(Format format, const int8_t* record, const Half* superblock, int half) {
  const Half* pairs = reinterpret_cast<const Half*>(record + bits_of(format) * PANEL * 4) + half * LANES;
  if (!has_superblocks(format)) return {from_halves(pairs), Floats{}};
  const Bits high_pairs = (Bits)from_bfloats(pairs);
  const Floats first = __builtin_convertvector((Ints)(high_pairs << 8) >> 24, Floats);
  const Floats second = __builtin_convertvector((Ints)high_pairs >> 24, Floats);
  const Floats scale = from_halves(superblock + half * LANES);
  return {first * scale,
          second * (has_mins(format) ? from_halves(superblock + PANEL + half * LANES) : scale)};
}

// A format without mins takes this off each code. Products do so in every format, which keeps sums in 16
// bits.
constexpr int middle_code(int bits) { return 1 << (bits - 1); }

void unpack(const Matrix& m, int output, float factor, float* out) {
  const int panel = output / PANEL, lane = output % PANEL, slices = m.inputs / SLICE;
  for (int index = 0; index < slices; index++) {
    const int8_t* record = Records(m)[size_t(panel) * slices + index];
    const Scales scales = scales_of(m.format, record, superblock_scales(m, panel, index), lane / LANES);
    const float first = scales.first[lane % LANES], second = scales.second[lane % LANES];
    auto word_at = [&](int word) { return read<uint32_t>(record + (word * PANEL + lane) * 4); };
    for (int i = 0; i < SLICE; i++) {
      const int code = codes_of<uint32_t>(bits_of(m.format), i / 4, word_at) >> i % 4 * 8 & 255;
      const float scale = m.format == Format::q6_k && i >= SLICE / 2 ? second : first;
      const float weight =
          has_mins(m.format) ? scale * code - second : scale * (code - middle_code(bits_of(m.format)));
      *out++ = weight * factor;
    }
  }
}

// One slice of one row's activations.
struct Inputs {
  int8_t values[SLICE];
  float scale;
  float negated_sum;  // for a format with mins
  int32_t starts[2];  // what the middle code takes off the dot product, or off each half's in Q6_K
};
static_assert(sizeof(Inputs) <= SLICE * sizeof(int16_t), "it lies where int8's activations would");

// [tiles][slices][TILE]
INLINE Inputs* row_inputs(const Quantized& q, int slices, int row) {
  return reinterpret_cast<Inputs*>(q.values) + size_t(row / q.height) * slices * TILE + row % q.height;
}

void quantize(const Matrix& m, const float* in, const Quantized& q, int row) {
  const int slices = m.inputs / SLICE, middle = middle_code(bits_of(m.format));
  const bool has_halves = m.format == Format::q6_k;
  Inputs* out = row_inputs(q, slices, row);
  Floats faults{};
  for (int index = 0; index < slices; index++, in += SLICE, out += TILE) {
    Floats peak = splat(1e-20f);
    UNROLL for (int i = 0; i < SLICE; i += LANES) {
      peak = max(abs(load(in + i)), peak);
      faults += load(in + i) * 0.f;
    }
    const float step = max_of(peak) / 127, inverse = 1 / step;
    UNROLL for (int i = 0; i < SLICE; i += LANES) {
      to_bytes(out->values + i, rounded(min(max(load(in + i) * inverse, splat(-127)), splat(127))));
    }
    Ints sums[2] = {};
    UNROLL for (int quad = 0; quad < QUADS; quad++) {
      Ints& sum = has_halves && quad >= QUADS / 2 ? sums[1] : sums[0];
      sum = dot_bytes(sum, middle * EACH_BYTE - Bits{}, repeat_quad(out->values + 4 * quad));
    }
    out->scale = step;
    out->negated_sum = step * widened(negated(sums[0]))[0] / middle;
    UNROLL for (int part = 0; part < 2; part++) out->starts[part] = negated(sums[part])[0];
  }
  q.scales[row] = m.factor + sum_of(faults);
}

template <int BITS, int ROWS>
void sum_tile(const Matrix& m, int panel, const Inputs* x, Floats* __restrict totals) {
  constexpr int PARTS = BITS == 6 ? 2 : 1, RECORD_BYTES = (4 * BITS + 2) * PANEL;
  const int slices = m.inputs / SLICE;
  const bool is_k = has_superblocks(m.format), is_offset = BITS < 6 && is_k;
  const Records records(m);
  UNROLL for (int i = 0; i < 2 * ROWS; i++) totals[i] = Floats{};

  for (int index = 0; index < slices; index++, x += TILE) {
    const int8_t* record = records[size_t(panel) * slices + index];
    const Half* superblock = superblock_scales(m, panel, index);
    __builtin_prefetch(superblock + PREFETCH_BYTES / 2 + index % 2 * PANEL);

    UNROLL for (int part = 0; part < PARTS; part++) {
      Ints sums[ROWS][2];
      UNROLL for (int row = 0; row < ROWS; row++) sums[row][0] = sums[row][1] = x[row].starts[part] - Ints{};
      UNROLL for (int quad = part * QUADS / PARTS; quad < (part + 1) * QUADS / PARTS; quad++) {
        // In one burst, the prefetches would stall the core, and then leave memory idle while it computes.
        UNROLL for (int line = quad * LINE_BYTES; line < RECORD_BYTES; line += QUADS * LINE_BYTES) {
          __builtin_prefetch(record + PREFETCH_BYTES + line);
        }
        Bits codes[2];
        UNROLL for (int half = 0; half < 2; half++) {
          auto word_at = [&](int word) { return read<Bits>(record + (2 * word + half) * VECTOR_BYTES); };
          codes[half] = codes_of<Bits>(BITS, quad, word_at);
        }
        UNROLL for (int row = 0; row < ROWS; row++) {
          const Bits inputs = repeat_quad(x[row].values + 4 * quad);
          sums[row][0] = dot_bytes(sums[row][0], codes[0], inputs);
          sums[row][1] = dot_bytes(sums[row][1], codes[1], inputs);
        }
      }
      UNROLL for (int half = 0; half < 2; half++) {
        constexpr Format K = BITS == 4 ? Format::q4_k : BITS == 5 ? Format::q5_k : Format::q6_k;
        constexpr Format PLAIN = BITS == 4 ? Format::q4_0 : Format::q5_0;
        const Scales scales = BITS == 6 || is_k ? scales_of(K, record, superblock, half)
                                                : scales_of(PLAIN, record, superblock, half);
        const Floats scale = part ? scales.second : scales.first;
        const Floats offset = mul_add(scale, splat(-middle_code(BITS)), scales.second);
        UNROLL for (int row = 0; row < ROWS; row++) {
          Floats& total = totals[2 * row + half];
          total =
              mul_add(__builtin_convertvector(widened(sums[row][half]), Floats), scale * x[row].scale, total);
          if (is_offset) total = mul_add(offset, splat(x[row].negated_sum), total);
        }
      }
    }
  }
}

void multiply(const Linear& op, int panel, int first_row, int rows) {
  const Matrix& m = op.matrix;
  for (int row = first_row; row < first_row + rows; row += op.in.height) {
    Floats totals[2 * TILE];
    const int count = min(op.in.height, first_row + rows - row);
    const Inputs* x = row_inputs(op.in, m.inputs / SLICE, row);
    with_bits(m.format, [&]<int BITS>() {
      with_constant(count, [&]<int ROWS>() { sum_tile<BITS, ROWS>(m, panel, x, totals); });
    });
    for (int i = 0; i < count; i++) finish_row(op, panel, row + i, totals + 2 * i);
  }
}

}  // namespace low_bit
}  // namespace
}  // namespace rushlight
