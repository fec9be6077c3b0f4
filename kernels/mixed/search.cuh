// Finds, for each row, the earlier row whose block table begins with the most of the same pages.
// Those links make a forest, from which prefixes.cuh cuts the groups.
//
// A row's block waits only for blocks that were started before it, as in a decoupled look-back.
#pragma once

#include "../prefill/spans.cuh"

namespace stepgraph::mixed {

constexpr int kSharingRows = 1024;   // later rows share nothing
constexpr int kMinSharedKeys = 256;  // fewer cost less to read again than to merge
constexpr int kMaxComparisons = 8;   // of whole rows, for each row

// Two numbers that one block posts for others, the first not negative. It is 0 between kernels.
struct Post {
  long long word;

  void write(int first, int second) {
    __threadfence();
    const long long both = (first + 1ll) << 32 | unsigned(second);
    *static_cast<volatile long long*>(&word) = both;
  }
  int2 await() const {
    long long both;
    for (int polls = 0; !(both = *static_cast<const volatile long long*>(&word)); ++polls) {
      if (polls == 1 << 24) __trap();  // another update of the same plan, run at once, cleared it
      __nanosleep(20);
    }
    __threadfence();
    return {int(both >> 32) - 1, int(both)};
  }
};

struct RowPosts {
  Post stored;  // how many of its pages it may share, and the first of them
  Post linked;  // how many pages it has in common with an earlier row, and that row
};

// For the whole block.
template <int kThreads>
int lowest_of(int value) {
  __shared__ int warp_lowest[kThreads / 32];
  value = __reduce_min_sync(kAllLanes, value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warp_lowest[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_min_sync(kAllLanes, warp_lowest[threadIdx.x % (kThreads / 32)]);
}

// For the whole block: the first of `stop` columns in which two rows differ, or `stop`.
template <int kThreads>
int common_pages(const unsigned* one, const unsigned* other, int stop) {
  int first = stop;
#pragma unroll 4
  for (int column = threadIdx.x; column < stop; column += kThreads) {
    if (__ldcg(one + column) != __ldcg(other + column)) first = min(first, column);
  }
  return lowest_of<kThreads>(first);
}

// For a block that has just stored `row`. Only whole pages of old tokens are shared, and only by a
// row whose own queries leave room in a tile. A step with `key_ranges` shares nothing.
template <int kThreads>
void link_row(const prefill::PrefillPlanArguments& args, RowPosts* posts, int row) {
  constexpr int kEach = kSharingRows / kThreads;
  const auto pages_of = [&](int index) {
    return args.plan.table + 1ll * index * args.plan.columns;
  };
  const KeySpan span = read_row(args, row);
  const int old = span.length - span.count;
  const bool may = old >= kMinSharedKeys && 2ll * span.count * args.group <= args.tile_queries &&
                   !is_ranged(args);
  const int limit = may ? old / args.page_size : 0;
  const unsigned* own = pages_of(row);
  const int first_page = limit ? __ldcg(own) : 0;
  if (threadIdx.x == 0) posts[row].stored.write(limit, first_page);

  int limits[kEach] = {};  // of this thread's candidates; 0 for none
#pragma unroll
  for (int i = 0, other = threadIdx.x; i < kEach; ++i, other += kThreads) {
    if (!limit || other >= row) continue;
    const int2 stored = posts[other].stored.await();
    if (stored.y == first_page) limits[i] = stored.x;
  }

  // The lowest candidate is compared in full. Those that may do better agree where it first
  // differs.
  int parent = row, common = 0;
#pragma unroll 1
  for (int round = 0; round < kMaxComparisons && common < limit; ++round) {
    int lowest = kMaxInt;
#pragma unroll
    for (int i = kEach - 1; i >= 0; --i) {
      if (limits[i]) lowest = threadIdx.x + i * kThreads;
    }
    if ((lowest = lowest_of<kThreads>(lowest)) == kMaxInt) break;
    const int stop = min(limit, posts[lowest].stored.await().x);
    const int found = common_pages<kThreads>(own, pages_of(lowest), stop);
    if (found > common) common = found, parent = lowest;
#pragma unroll
    for (int i = 0, other = threadIdx.x; i < kEach; ++i, other += kThreads) {
      const bool longer = other != lowest && min(limits[i], limit) > common;
      if (!longer || __ldcg(pages_of(other) + common) != __ldcg(own + common)) limits[i] = 0;
    }
  }
  __syncthreads();  // the planner clears the posts once all rows are linked
  if (threadIdx.x == 0) posts[row].linked.write(common, parent);
}

}  // namespace stepgraph::mixed
