// What the decode and the prefill plans share: reading a step's lengths, and preparing its rows.
// `Arguments` is either kernel's, and each has a `read_row` of its own.
#pragma once

#include "block_table.cuh"
#include "mask.cuh"

namespace stepgraph {

constexpr unsigned kBadRow = 0xffffffff;  // in `pages_needed`

struct StepParams {
  VectorView lengths;   // null: they are in `few_lengths`
  VectorView queries;   // decode's counts, or prefill's `rows` + 1 starts or null
  long long* progress;  // host memory that learns of this kernel's start, or null
  long long position;   // what it learns
  int rows;
  int max_length;
  int page_size;
  int window;
  int few_lengths[256];
  TableChange table;
};

struct KeySpan {
  int begin;   // the first token that any query sees
  int length;  // 0 if the row is empty or bad
  int count;
  bool bad;
};

// -1 if it is negative, or more than the table holds.
template <class Arguments>
int read_length(const Arguments& args, int row) {
  if (row >= args.rows) return 0;
  VectorView lengths = args.lengths;
  if (!lengths.data) lengths.data = reinterpret_cast<const char*>(args.few_lengths);
  const long long length = load_index(lengths, row);
  const int* table = args.table.given ? &args.table.rows : args.plan.table_shape;
  const long long room =
      row < table[0] ? min(1ll * table[1] * args.page_size, 1ll * args.max_length) : 0;
  return length < 0 || length > room ? -1 : length;
}

inline KeySpan key_span(int length, int count, int window) {
  if (length <= 0 || count == 0) return {0, 0, 0, length < 0};
  return {max(0, Mask{0, window}.keys(length - count, length).begin), length, count, false};
}

// Returns `running` plus the values of lower threads, and adds all threads' values to `running`.
template <int kThreads, class T>
T scan(T value, T& running) {
  __shared__ T warp_sums[kThreads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  T through = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += lower;
  }
  __syncthreads();
  if (lane == 31) warp_sums[warp] = through;
  __syncthreads();
  T before = running + through - value;
#pragma unroll
  for (int other = 0; other < kThreads / 32; ++other) {
    if (other < warp) before += warp_sums[other];
    running += warp_sums[other];
  }
  return before;
}

// For all blocks but one, numbered from 0, which take a row each: stores what changed in its table,
// and finds the highest page that it reads.
template <int kThreads, class Arguments>
void prepare_rows(const Arguments& args, int block) {
  constexpr int kLeader = kThreads - 1;  // the least likely to have table entries to store
  __shared__ KeySpan row;
  __shared__ unsigned needed;
  const auto& plan = args.plan;
  if (block == 0 && threadIdx.x == 0) {
    if (args.progress) *args.progress = args.position;
    if (args.table.given) {
      plan.table_shape[0] = args.table.rows;
      plan.table_shape[1] = args.table.width;
    }
  }
  for (int index = block; index < plan.max_batch; index += gridDim.x - 1) {
    if (threadIdx.x == kLeader) {
      row = read_row(args, index);
      needed = 0;
    }
    unsigned* pages = plan.table + 1ll * index * plan.columns;
    store_row<kThreads>(args.table, index, pages);
    __syncthreads();
    const int stop = ceil_div(row.length, args.page_size);
    unsigned highest = 0;
#pragma unroll 8
    for (int column = row.begin / args.page_size + threadIdx.x; column < stop; column += kThreads) {
      highest = max(highest, pages[column] + 1);
    }
    highest = __reduce_max_sync(kAllLanes, highest);
    if (threadIdx.x % 32 == 0) atomicMax(&needed, highest);
    __syncthreads();
    if (threadIdx.x == kLeader) {
      plan.pages_needed[index] = row.bad ? kBadRow : needed;
      if (row.bad) plan.errors[index] = 1;
    }
  }
}

}  // namespace stepgraph
