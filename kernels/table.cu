// Takes a snapshot of a block table, or of the entries that changed. One thread an entry.
#include "plan.cuh"

namespace stepgraph {

struct TableArguments {
  Plan plan;
  Values entries;
  const int* positions;  // of the entries in the flattened table; null: all of it, row by row
  long long row_stride;  // bytes, for a whole table
  int count;
  int rows;
  int width;
};

template <class Config>
__global__ void store_table(const __grid_constant__ TableArguments args) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index == 0) {
    args.plan.table_shape[0] = args.rows;
    args.plan.table_shape[1] = args.width;
  }
  if (index >= args.count) return;
  const int position = args.positions ? args.positions[index] : index;
  const int row = position / args.width, column = position % args.width;
  Values entries = args.entries;
  if (!args.positions) entries.data += row * args.row_stride;
  const long long page = load_index(entries, args.positions ? index : column);
  // No cache has kLargestInt + 1 pages, so an id that does not fit stays out of range.
  args.plan.table[1ll * row * args.plan.columns + column] =
      page < 0 || page > kLargestInt ? kLargestInt : page;
}

}  // namespace stepgraph
