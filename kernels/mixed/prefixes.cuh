// Cuts the forest of search.cuh into shared prefixes, in one block.
//
// Rows joined by links of at least some depth have that many keys in common. Each level takes the
// groups that reach well past the last level's, and makes a prefix of each group's further keys. So
// a system prompt is one prefix, and each question behind it another.
#pragma once

#include "../decode/plan.cuh"
#include "balance.cuh"
#include "search.cuh"

namespace stepgraph::mixed {

using decode::RowSlots;
using prefill::Member;
using prefill::Split;

constexpr int kLevels = 8;

// What a row shares.
struct RowPrefix {
  int keys;  // its own work begins here
  int last;  // the innermost of its prefixes, or -1
};

struct Sharing {
  RowPosts* posts;  // null: nothing is shared
  RowPrefix* prefixes;
  RowSlots* slots;
};

struct PrefixTotals {
  int prefixes;  // the first of the plan's splits
  int members;
  int slots;  // at the least, for them and for their rows' own keys
};

// Returns `counters[key]` plus the values of lower threads with that key, and adds all the values.
template <int kThreads>
int scan_by_key(int key, int value, int* counters) {
  int before = 0;
#pragma unroll 8
  for (int lane = 0; lane < 31; ++lane) {
    const int other = __shfl_sync(kAllLanes, key, lane),
              lower = __shfl_sync(kAllLanes, value, lane);
    if (other == key && lane < threadIdx.x % 32) before += lower;
  }
#pragma unroll 1
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    if (warp == threadIdx.x / 32) {
      if (value) before += counters[key];
      __syncwarp();
      if (value) atomicAdd(&counters[key], value);
    }
    __syncthreads();
  }
  return before;
}

template <int kThreads>
class PrefixFinder {
  static constexpr int kEach = kSharingRows / kThreads;
  static constexpr int kCounted = 1 << 20;  // of a row's keys, so that a group's sum fits

  struct Row {
    prefill::Span span;
    int floor;  // the depth of its group in the last level, whether or not that became a prefix
    RowPrefix prefix;
    int leader;  // of its group in this level
    int place;   // of its first token among the group's
  };

  // In shared memory. The links are by row, and the rest by a group's leader.
  struct Storage {
    int depths[kSharingRows];  // of the links, in keys
    short parents[kSharingRows];
    int ends[kSharingRows];  // kMaxInt for a row alone
    int begins[kSharingRows];
    int tokens[kSharingRows];
    int marks[kSharingRows];  // the keys that its rows see between them, then its prefix or -1
  };

 public:
  PrefixFinder(const prefill::PrefillPlanArguments& args, const Sharing& sharing,
               const Costs& costs)
      : args(args), sharing(sharing), costs(costs), count(min(args.rows, kSharingRows)) {}

  // The posts are read and cleared even if the step is `broken`.
  PrefixTotals run(bool broken) {
    __shared__ Storage storage;
    bool any = false;
    each([&](Row& row, int index) {
      const int2 link = sharing.posts[index].linked.await();
      const int keys = link.x * args.page_size;
      storage.depths[index] = costs.chunks ? keys & -prefill::kChunkKeys : keys;
      storage.parents[index] = link.y;
      any |= storage.depths[index] >= kMinSharedKeys;
    });
    any = __syncthreads_or(any && !broken);
    each([&](Row&, int index) { sharing.posts[index] = {}; });
    if (!any) return {};

    each([&](Row& row, int index) { row = {args.plan.spans[index], 0, {0, -1}}; });
#pragma unroll 1
    for (int level = 0; level < kLevels; ++level) {
      // Longer steps keep rows that part one after another from using up the levels.
      if (!form_groups(storage, kMinSharedKeys << level / 2)) break;
      if (level_pays(storage)) add_prefixes(storage);
      each([&](Row& row, int) { row.floor = min(storage.ends[row.leader], kMaxInt / 2); });
      __syncthreads();
    }
    each([&](Row& row, int index) { sharing.prefixes[index] = row.prefix; });
    __syncthreads();
    return totals;
  }

 private:
  template <class Visit>
  __forceinline__ void each(Visit visit) {
#pragma unroll
    for (int i = 0, index = threadIdx.x; i < kEach; ++i, index += kThreads) {
      if (index < count) visit(rows[i], index);
    }
  }

  // For `visit`s in which the whole block must take part. They also get rows that do not exist.
  template <class Visit>
  __forceinline__ void each_together(Visit visit) {
#pragma unroll
    for (int i = 0, index = threadIdx.x; i < kEach; ++i, index += kThreads) {
      if (i * kThreads < count) visit(rows[i], index, index < count);
    }
  }

  static int first_key(const Row& row) { return max(row.span.begin, row.prefix.keys); }

  // Returns whether there is any group.
  __forceinline__ bool form_groups(Storage& storage, int step) {
    each([&](Row&, int index) {
      storage.ends[index] = storage.begins[index] = kMaxInt;
      storage.tokens[index] = storage.marks[index] = 0;
    });
    __syncthreads();
    bool any = false;
    each([&](Row& row, int index) {
      row.leader = index;
      while (storage.depths[row.leader] >= row.floor + step)
        row.leader = storage.parents[row.leader];
      if (row.leader != index)
        any = true, atomicMin(&storage.ends[row.leader], storage.depths[index]);
      atomicMin(&storage.begins[row.leader], first_key(row));
    });
    if (!__syncthreads_or(any)) return false;
    each_together([&](Row& row, int, bool exists) {
      const bool joins = exists && storage.ends[row.leader] < kMaxInt;
      const int seen = joins ? storage.ends[row.leader] - first_key(row) : 0;
      if (seen > 0) atomicAdd(&storage.marks[row.leader], min(seen, kCounted));
      row.place = scan_by_key<kThreads>(row.leader, joins ? row.span.count : 0, storage.tokens);
    });
    return true;
  }

  // How many fewer keys are read if the group has a prefix; 0 if not enough to be worth its tiles.
  float saved_keys(const Storage& storage, int leader) const {
    const int keys = storage.ends[leader] - storage.begins[leader];
    if (!storage.tokens[leader] || keys <= 0) return 0;
    const float read = 1.f * min(keys, kCounted) *
                       ceil_div(storage.tokens[leader] * args.group, args.tile_queries);
    return storage.marks[leader] >= 1.5f * read ? storage.marks[leader] - read : 0;
  }

  // The fewest slots that a token needs for a row's own keys, behind a prefix that ends at `end`.
  int own_slots(const Row& row, int end) const {
    return end ? costs.fewest_parts(max(row.span.begin, end), row.span.length) : 0;
  }

  // Whether the level's prefixes save more time than their merge takes, and fit the workspace.
  __forceinline__ bool level_pays(const Storage& storage) {
    float own_gain = 0, gain = totals.prefixes ? 0 : -2 * costs.item;
    long long own_needed = 0, needed = totals.slots;
    each([&](Row& row, int index) {
      const float saved = saved_keys(storage, row.leader);
      if (!saved) return;
      const int end = storage.ends[row.leader];
      const int parts = costs.fewest_parts(storage.begins[row.leader], end);
      const int slots =
          row.span.count * (parts + own_slots(row, end) - own_slots(row, row.prefix.keys));
      own_needed += slots;
      own_gain -= slots * costs.partial;
      if (row.leader == index) own_gain += saved * costs.stream_key / costs.sms;
    });
    scan<kThreads>(own_gain, gain), scan<kThreads>(own_needed, needed);
    if (gain <= 0 || needed > costs.slots) return false;
    totals.slots = needed;
    return true;
  }

  // A member's `slot` is for now the number of its prefix.
  __forceinline__ void add_prefixes(Storage& storage) {
    const prefill::PrefillPlan& plan = args.plan;
    each_together([&](Row& row, int index, bool exists) {
      const bool leads = exists && row.leader == index && saved_keys(storage, index);
      const int tokens = leads ? storage.tokens[index] : 0;
      const int number = scan<kThreads>(int(leads), totals.prefixes);
      const int first = scan<kThreads>(tokens, totals.members);
      if (exists) storage.marks[index] = leads ? number : -1, storage.tokens[index] = first;
      if (!leads) return;
      const int begin = storage.begins[index], end = storage.ends[index];
      plan.splits[number] = {0, index, begin, end, 0, tokens, first, 0, 0, row.prefix.last};
    });
    __syncthreads();
    each([&](Row& row, int index) {
      const int number = storage.marks[row.leader], first_new = row.span.length - row.span.count;
      if (number < 0) return;
      row.prefix = {storage.ends[row.leader], number};
      Member* const members = plan.members + storage.tokens[row.leader] + row.place;
#pragma unroll 1
      for (int i = 0; i < row.span.count; ++i) {
        members[i] = {index, row.span.start + i, first_new + i, number};
      }
    });
  }

  const prefill::PrefillPlanArguments& args;
  const Sharing& sharing;
  const Costs& costs;
  const int count;
  Row rows[kEach] = {};
  PrefixTotals totals = {};
};

}  // namespace stepgraph::mixed
