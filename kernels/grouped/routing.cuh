// A step's routing. A slot is one of a token's choices: token * top_k + rank. The slots are sorted
// by expert, and each expert's are cut into tiles. One token needs no sort, and so no kernel for
// its routing: each slot is a tile, and the blocks that take it find its expert for themselves.
#pragma once

#include "../common/numeric.cuh"

namespace stepgraph {

constexpr int kMaxExperts = 256;
constexpr int kMaxChoices = 32;  // of a token: one for each lane

struct alignas(16) RowTile {
  int expert;
  int first;  // among the sorted slots
  int rows;   // 0 in the tiles that a step does not need
};

struct Router {
  const float* logits;  // [token][pitch]
  const int* lengths;   // a token of length 0 chooses nothing
  float* shares;        // [slot]
  int* totals;          // of the chosen experts and of the slots, for the profiler
  int experts;
  int pitch;
  int top_k;
  int normalised;  // the softmax is over the chosen experts alone
};

constexpr int kLaneExperts = kMaxExperts / 32;

// Keys are in the order of their floats, and above 0. So even NaN gives distinct, real experts.
inline unsigned key_of(float logit) {
  const unsigned bits = __float_as_uint(logit);
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

inline float logit_of(unsigned key) { return __uint_as_float(key >> 31 ? key ^ 0x80000000 : ~key); }

// For a whole warp: returns the expert of the lane's rank, or -1, and stores its share if asked to.
// Of equal logits, the first expert wins.
inline int choose(const Router& router, int token, bool stores) {
  const int lane = threadIdx.x % 32, length = __ldcg(router.lengths + token);
  float logits[kLaneExperts];
  unsigned keys[kLaneExperts];
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    const bool real = 32 * i + lane < router.experts;
    logits[i] =
        real ? __ldcg(router.logits + token * router.pitch + 32 * i + lane) : minus_infinity();
    keys[i] = real ? key_of(logits[i]) : 0;
  }
  int expert = 0;
  float logit = minus_infinity();
  for (int rank = 0; rank < router.top_k; ++rank) {
    unsigned best = 0, own = 0;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      if (keys[i] > best) best = keys[i], own = 32 * i + lane;
    }
    const unsigned top = __reduce_max_sync(kAllLanes, best);
    const int winner = __reduce_min_sync(kAllLanes, best == top ? own : unsigned(kMaxExperts));
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) keys[i] = 32 * i + lane == winner ? 0 : keys[i];
    if (lane == rank) expert = winner, logit = logit_of(top);
  }
  const float largest = __shfl_sync(kAllLanes, logit, 0), weight = __expf(logit - largest);
  float all = 0;
#pragma unroll
  for (const float each : logits) all += __expf(each - largest);
  const float total = sum_lanes(router.normalised ? weight : all);
  if (lane >= router.top_k) return -1;
  if (stores) router.shares[token * router.top_k + lane] = length > 0 ? weight / total : 0;
  return length > 0 ? expert : -1;
}

}  // namespace stepgraph
