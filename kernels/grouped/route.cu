// Chooses each token's experts, and sorts the choices into tiles (routing.cuh). A block has 32
// warps, and a warp chooses for one token. Only a grid of one block may sort, so more than 32
// tokens take a launch for each part.
//
// An expert's slots come in any order, which changes no result: a row's sums are its own.
#include "../common/pdl.cuh"
#include "routing.cuh"

namespace stepgraph {

struct RouteArguments : Router {
  int* choices;  // [slot]: an expert, or -1
  int* order;    // the sorted slots
  RowTile* tiles;
  int tokens;
  int tile_rows;
  int max_tiles;
  int chooses;
  int sorts;
};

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
  const int lane = threadIdx.x % 32;
  const bool chooses = args.chooses && token < args.tokens;
  const int own = chooses ? choose(args, token, true) : -1;
  if (chooses && lane < args.top_k) args.choices[token * args.top_k + lane] = own;
  if (args.sorts) sort(args, own);
}

}  // namespace stepgraph
