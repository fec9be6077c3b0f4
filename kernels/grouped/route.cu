// Chooses each token's experts, and sorts the choices into tiles (routing.cuh). A block has 32
// warps, and a warp chooses for one token. Only a grid of one block may sort, so more than 32
// tokens take a launch for each part.
//
// An expert's slots come in any order, which changes no result: a row's sums are its own.
#include "../common/numeric.cuh"
#include "../common/pdl.cuh"
#include "routing.cuh"

namespace stepgraph {

struct RouteArguments {
  const float* logits;  // [token][pitch]
  const int* lengths;   // a token of length 0 chooses nothing
  int* choices;         // [slot]: an expert, or -1
  float* shares;        // [slot]
  int* order;           // the sorted slots
  RowTile* tiles;
  int* totals;  // of the chosen experts and of the slots, for the profiler
  int tokens;
  int experts;
  int pitch;
  int top_k;
  int normalised;  // the softmax is over the chosen experts alone
  int tile_rows;
  int max_tiles;
  int chooses;
  int sorts;
};

constexpr int kLaneExperts = kMaxExperts / 32;

// Keys are in the order of their floats, and above 0. So even NaN gives distinct, real experts.
inline unsigned key_of(float logit) {
  const unsigned bits = __float_as_uint(logit);
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}

inline float logit_of(unsigned key) { return __uint_as_float(key >> 31 ? key ^ 0x80000000 : ~key); }

// Returns the lane's choice. Of equal logits, the first expert wins.
inline int choose(const RouteArguments& args, int token) {
  const int lane = threadIdx.x % 32, length = __ldcg(args.lengths + token);
  float logits[kLaneExperts];
  unsigned keys[kLaneExperts];
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    const bool real = 32 * i + lane < args.experts;
    logits[i] = real ? __ldcg(args.logits + token * args.pitch + 32 * i + lane) : minus_infinity();
    keys[i] = real ? key_of(logits[i]) : 0;
  }
  int expert = 0;
  float logit = minus_infinity();
  for (int rank = 0; rank < args.top_k; ++rank) {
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
  const float total = sum_lanes(args.normalised ? weight : all);
  if (lane >= args.top_k) return -1;
  args.choices[token * args.top_k + lane] = length > 0 ? expert : -1;
  args.shares[token * args.top_k + lane] = length > 0 ? weight / total : 0;
  return length > 0 ? expert : -1;
}

// The sum over the lanes before this one.
inline int sum_before(int value) {
  int sum = value;
#pragma unroll
  for (int i = 1; i < 32; i *= 2) {
    const int other = __shfl_up_sync(kAllLanes, sum, i);
    if (threadIdx.x % 32 >= i) sum += other;
  }
  return sum - value;
}

// Calls `visit(slot, expert)` for this thread's share of the choices. If this launch has made them,
// that is the thread's `own`, which spares it a trip to memory.
template <class Visit>
void each_choice(const RouteArguments& args, int own, Visit visit) {
  if (args.chooses) {
    if (own >= 0) visit(threadIdx.x / 32 * args.top_k + threadIdx.x % 32, own);
    return;
  }
#pragma unroll 4
  for (int slot = threadIdx.x; slot < args.tokens * args.top_k; slot += blockDim.x) {
    if (const int expert = __ldcg(args.choices + slot); expert >= 0) visit(slot, expert);
  }
}

// A counting sort, in which thread e looks after expert e.
inline void sort(const RouteArguments& args, int own) {
  __shared__ int cursors[kMaxExperts], warp_slots[32], warp_tiles[32], warp_experts[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  if (threadIdx.x < kMaxExperts) cursors[threadIdx.x] = 0;
  __syncthreads();
  each_choice(args, own, [&](int, int expert) { atomicAdd(cursors + expert, 1); });
  __syncthreads();

  const int count = threadIdx.x < kMaxExperts ? cursors[threadIdx.x] : 0;
  const int tiles = ceil_div(count, args.tile_rows);
  const int chosen = __popc(__ballot_sync(kAllLanes, count > 0));
  int first = sum_before(count), first_tile = sum_before(tiles);
  if (lane == 31) {
    warp_slots[warp] = first + count;
    warp_tiles[warp] = first_tile + tiles;
    warp_experts[warp] = chosen;
  }
  __syncthreads();
  first += __reduce_add_sync(kAllLanes, lane < warp ? warp_slots[lane] : 0);
  first_tile += __reduce_add_sync(kAllLanes, lane < warp ? warp_tiles[lane] : 0);
  const int all_tiles = __reduce_add_sync(kAllLanes, warp_tiles[lane]);
  const int all_experts = __reduce_add_sync(kAllLanes, warp_experts[lane]);
  if (threadIdx.x == blockDim.x - 1) args.totals[0] = all_experts, args.totals[1] = first;
  if (threadIdx.x < kMaxExperts) cursors[threadIdx.x] = first;
  for (int i = 0; i < tiles; ++i) {
    const int done = i * args.tile_rows;
    args.tiles[first_tile + i] = {int(threadIdx.x), first + done,
                                  min(args.tile_rows, count - done)};
  }
  for (int i = all_tiles + threadIdx.x; i < args.max_tiles; i += blockDim.x) {
    args.tiles[i] = {0, 0, 0};
  }
  __syncthreads();
  each_choice(args, own,
              [&](int slot, int expert) { args.order[atomicAdd(cursors + expert, 1)] = slot; });
}

template <class Config>
__global__ void __launch_bounds__(1024) route(const __grid_constant__ RouteArguments args) {
  wait_then_release();
  const int token = 32 * blockIdx.x + threadIdx.x / 32;
  const int own = args.chooses && token < args.tokens ? choose(args, token) : -1;
  if (args.sorts) sort(args, own);
}

}  // namespace stepgraph
