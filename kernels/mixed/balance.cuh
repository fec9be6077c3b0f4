// Divides a mixed step among the SMs: how many decode's stream-K workers get, and into how many
// parts the keys of the other work are split. Each thread of a block estimates one choice.
#pragma once

#include "../common/numeric.cuh"
#include "../prefill/plan.cuh"

namespace stepgraph::mixed {

constexpr int kWaves = 3;       // a split aims at up to this many work items for each block
constexpr int kMaxParts = 128;  // of a tile
constexpr int kMinPartKeys = 256;

// Times are in microseconds; see plan.py.
struct Costs {
  float tile_key;    // for a block to take one key past a tile of queries
  float item;        // to start and finish a work item
  float partial;     // to merge one token's part, with the whole GPU
  float stream_key;  // for an SM to read one key of every KV head
  float memory_key;  // the same, at the GPU's bandwidth
  float worker_sms;  // that one stream-K worker fills
  int sms;
  int overlap;  // whether the two kernels can run side by side
  int kv_heads;
  int slots;   // for partial results, besides those of the rows that stream-K splits
  int chunks;  // whether keys can be split only into batch invariance's chunks, and then into all

  int fewest_parts(int begin, int end) const {
    return chunks ? (end - 1) / prefill::kChunkKeys - begin / prefill::kChunkKeys + 1 : 1;
  }
};

// A row or a shared prefix that the prefill kernel takes.
struct TiledRow {
  int tokens;
  int tiles;
  int fewest_keys;  // of its first tile
  int most_keys;    // of its last
  int keys;         // of all of them together
  int chunks;       // if it is split into those
  bool partial;     // whether it has partial results even if it is not split
};

struct Choice {
  int workers;      // of stream-K
  int blocks;       // of the prefill kernel
  float part_keys;  // the fewest in a part
  float time;
};

inline int parts_of(const Costs& costs, const TiledRow& row, float part_keys) {
  const int parts = min(max(int(__fdividef(row.most_keys, part_keys)), 1), kMaxParts);
  return costs.chunks && (row.partial || parts > 1) ? row.chunks : parts;
}

// What the choices are about. The `count` rows stand for `scale` times as many.
struct Work {
  const TiledRow* rows;
  int count;
  float scale;
  float streamed_keys;
  int free_slots;
};

// For a whole warp.
inline Choice estimate(const Costs& costs, const Work& work, int workers, bool side_by_side,
                       int waves) {
  const int taken = side_by_side ? int(ceilf(workers * costs.worker_sms)) : 0;
  Choice choice = {workers, max(costs.sms - taken, 1), 0x1p40f};
  const float heads = costs.kv_heads * work.scale;
  float tile_keys = 0, read_keys = 0;
  for (int i = threadIdx.x % 32; i < work.count; i += 32) {  // the same for every choice
    const TiledRow& row = work.rows[i];
    tile_keys += 0.5f * (row.fewest_keys + row.most_keys) * row.tiles * heads;
    read_keys += row.keys * work.scale;
  }
  tile_keys = sum_lanes<32>(tile_keys), read_keys = sum_lanes<32>(read_keys);
  if (waves) choice.part_keys = fmaxf(tile_keys / (waves * choice.blocks), kMinPartKeys);

  float items = 0, slots = 0, shortest = 0x1p40f, longest = 0;
  for (int i = 0; i < work.count; ++i) {
    const TiledRow& row = work.rows[i];
    const float parts = parts_of(costs, row, choice.part_keys);
    items += parts * row.tiles * heads;
    // Sharing has set aside the slots of the fewest parts.
    if (!row.partial ? parts > 1 : !costs.chunks) slots += (parts - row.partial) * row.tokens;
    shortest = fminf(shortest, __fdividef(row.fewest_keys, parts));
    longest = fmaxf(longest, __fdividef(row.most_keys, parts));
  }
  const auto item_time = [&](float keys) { return keys * costs.tile_key + costs.item; };
  // No block ends before the average, the longest item, or the most items that one must take.
  const float average = (tile_keys * costs.tile_key + items * costs.item) / choice.blocks;
  const float rounds = ceilf(items / choice.blocks) * item_time(shortest);
  const float tiled = fmaxf(fmaxf(average, rounds), item_time(longest));
  const float on_sms = work.streamed_keys * costs.stream_key / (workers * costs.worker_sms);
  const float streamed = fmaxf(on_sms, work.streamed_keys * costs.memory_key);
  // Once memory is the limit, the choice with the most slack on both kernels' SMs is the safest.
  const float slower = fmaxf(tiled, on_sms);
  const float together = fmaxf(slower, (work.streamed_keys + read_keys) * costs.memory_key);
  choice.time = side_by_side ? 0.9f * together + 0.1f * slower : tiled + streamed;
  choice.time += slots * costs.partial;
  if (slots > work.free_slots || taken >= costs.sms || (waves && work.scale > 1))
    choice.time = 0x1p100f;
  return choice;
}

// For the whole block. Thread 0's choice, the two kernels in turn and no split, always fits.
template <int kThreads>
Choice choose(const Costs& costs, const Work& work, int all_workers) {
  constexpr int kShares = kThreads / (kWaves + 1);
  __shared__ unsigned best;
  __shared__ Choice chosen;
  const int share = threadIdx.x % kShares, waves = threadIdx.x / kShares;
  const bool side_by_side = share && costs.overlap && work.streamed_keys > 0;
  const int workers = side_by_side ? ceil_div(share * all_workers, kShares) : all_workers;
  const Choice own = estimate(costs, work, workers, side_by_side, waves);
  // Positive floats order as their bits do, and the lowest bits say whose time it is.
  const unsigned rank = __float_as_uint(own.time) / kThreads * kThreads + threadIdx.x;
  if (threadIdx.x == 0) best = rank;
  __syncthreads();
  const unsigned lowest = __reduce_min_sync(kAllLanes, rank);
  if (threadIdx.x % 32 == 0) atomicMin(&best, lowest);
  __syncthreads();
  if (best == rank) chosen = own;
  __syncthreads();
  return chosen;
}

}  // namespace stepgraph::mixed
