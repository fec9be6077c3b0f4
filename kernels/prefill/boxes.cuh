// Loads tiles of the KV cache with Hopper's tensor memory accelerator (TMA), a box of 16 tokens and
// 128 bytes at a time. No box may cross a page.
//
// A tensor map normally holds its array's address, which a replay may change. These cover all of
// memory instead: two of their four axes step through the distance from a fixed origin, and the
// TMA's addresses wrap around at 2^64.
#pragma once

#include "problem.cuh"
#include "smem_tile.cuh"

namespace stepgraph::prefill {

constexpr int kBoxRows = 16;
constexpr int kLowBits = 34;  // of a distance, in the third axis, which counts 16 bytes

struct alignas(64) TensorMap {
  long long words[16];
  long long origin;
};

struct ForwardArguments : Problem {
  TensorMap key_map;  // only if the kernel is `kBoxed`
  TensorMap value_map;
};

inline void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// For the whole producer, each thread of which arrives at `landed`. `own` is the address of the
// tile's `own_row` or null, and only `left` tokens from there on exist. The others are put past the
// end of the map's token axis, and so become zeros. Rows that are read `once` are evicted first.
template <class Stored, class Tile>
void fetch_boxes(Tile& tile, const char* own, int left, const TensorMap& map,
                 long long token_stride, bool once, Barrier& landed) {
  constexpr int kBoxes = ceil_div(Tile::kDim * sizeof(Stored), 128);  // along a row
  if (threadIdx.x >= Tile::kRows / kBoxRows) return landed.arrive();
  const int missing = own ? max(kBoxRows - left, 0) : kBoxRows;
  const unsigned long long distance =
      own ? reinterpret_cast<long long>(own) - missing * token_stride - map.origin : 0;
  const unsigned low = distance % (1ull << kLowBits) / 16, high = distance >> kLowBits;
  unsigned long long policy;
  if (once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  landed.arrive_expecting(kBoxes * kBoxRows * 128);
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    const int block = sizeof(Stored) == 1 ? Tile::narrow_block(box) : box;
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(
            cute::cast_smem_ptr_to_uint(tile.chunks[block][kBoxRows * threadIdx.x])),
        "l"(&map), "r"(128 * box), "r"(missing), "r"(low), "r"(high), "r"(landed.address()),
        "l"(policy)
        : "memory");
  }
}

}  // namespace stepgraph::prefill
