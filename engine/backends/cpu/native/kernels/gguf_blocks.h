// Reads the blocks of GGUF's low-bit formats, a slice of 32 weights at a time.
#pragma once

#include "vector.h"

namespace rushlight {
namespace {

// In Q4_0 and Q5_0:  weight = scale × (code - half the range)
// In Q4_K and Q5_K:  weight = scale × first × code - min_scale × second
// In Q6_K:           weight = scale × (first, or for the last 16 weights second) × (code - 32)
struct Slice {
  uint8_t codes[SLICE];
  Half scale, min_scale;  // in a K format, eight slices share these
  uint8_t first, second;
};

INLINE Slice plain_slice(const uint8_t* block, int bits) {
  Slice slice{.scale = read<Half>(block)};
  const uint32_t high_bits = bits == 5 ? read<uint32_t>(block + 2) : 0;
  const uint8_t* nibbles = block + (bits == 5 ? 6 : 2);
  for (int i = 0; i < SLICE; i++) {
    slice.codes[i] = (nibbles[i % 16] >> i / 16 * 4 & 15) | (high_bits >> i & 1) << 4;
  }
  return slice;
}

// The sixteen factors have six bits each, in twelve bytes.
INLINE Slice slice_with_min(const uint8_t* block, int bits, int index) {
  Slice slice{.scale = read<Half>(block), .min_scale = read<Half>(block + 2)};
  const uint8_t *factors = block + 4, *high_bits = block + 16;
  if (index < 4) {
    slice.first = factors[index] & 63;
    slice.second = factors[index + 4] & 63;
  } else {
    slice.first = (factors[index + 4] & 15) | factors[index - 4] >> 6 << 4;
    slice.second = factors[index + 4] >> 4 | factors[index] >> 6 << 4;
  }
  const uint8_t* nibbles = block + (bits == 5 ? 48 : 16) + index / 2 * SLICE;
  for (int i = 0; i < SLICE; i++) slice.codes[i] = nibbles[i] >> index % 2 * 4 & 15;
  if (bits == 5) {
    for (int i = 0; i < SLICE; i++) slice.codes[i] |= (high_bits[i] >> index & 1) << 4;
  }
  return slice;
}

INLINE Slice six_bit_slice(const uint8_t* block, int index) {
  Slice slice{
      .scale = read<Half>(block + 208), .first = block[192 + 2 * index], .second = block[193 + 2 * index]};
  const int half = index / 4, quarter = index % 4;
  const uint8_t *nibbles = block + 64 * half + quarter % 2 * SLICE, *high_bits = block + 128 + half * SLICE;
  for (int i = 0; i < SLICE; i++) {
    slice.codes[i] = (nibbles[i] >> quarter / 2 * 4 & 15) | (high_bits[i] >> 2 * quarter & 3) << 4;
  }
  return slice;
}

// `row` is one output's blocks.
INLINE Slice read_slice(Format format, const uint8_t* row, int index) {
  const int bits = bits_of(format);
  if (!has_superblocks(format)) return plain_slice(row + index * block_bytes(format), bits);
  const uint8_t* block = row + index / SLICES_IN_SUPERBLOCK * block_bytes(format);
  const int within = index % SLICES_IN_SUPERBLOCK;
  return bits == 6 ? six_bit_slice(block, within) : slice_with_min(block, bits, within);
}

}  // namespace
}  // namespace rushlight
