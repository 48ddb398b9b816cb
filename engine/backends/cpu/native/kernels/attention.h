// Hands each call on the KV cache to the kernels of its format.
#pragma once

#include "attention_float16.h"
#include "attention_integer.h"

namespace rushlight {
namespace {

void store(const HeadCache& cache, int block, int slot, const float* key, const float* value) {
  (cache.format == KVFormat::integer ? integer_kv::store : float16_kv::store)(cache, block, slot, key, value);
}

void attend(const Queries& q, int segment, const Lookahead& next, Partial* out) {
  const Reach reach = reach_of(q, segment);
  (q.cache.format == KVFormat::integer ? integer_kv::attend : float16_kv::attend)(q, reach, next, out);
}

}  // namespace
}  // namespace rushlight
