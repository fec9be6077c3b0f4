// Where a token is: the block table, from its position in a row to its slot in the KV cache.
#pragma once

#include "../common/operands.cuh"

namespace stepgraph {

struct Slot {
  unsigned page;
  int offset;  // -1 for no token

  template <class T = char>
  T* in(const PagedView& cache, int head, int element = 0) const {
    return offset < 0 ? nullptr : locate<T>(cache, page, offset, head, element);
  }

  // Of an entry in a list of tokens, which is a table whose pages are single slots of the cache.
  Slot listed(unsigned page_size) const {
    return {page / page_size, offset < 0 ? -1 : int(page % page_size)};
  }
};

// The part of a plan that describes its rows' pages. All zeros is a table of empty rows.
struct BlockTable {
  unsigned* table;         // [max_batch, columns]
  int* table_shape;        // the rows and columns that were last given
  unsigned* pages_needed;  // per row: 0 if empty, kBadRow, or its highest visible page + 1
  int* errors;             // per row: set by the kernels, cleared by check()
  int max_batch;
  int columns;

  Slot slot_of(int row, unsigned position, unsigned page_size) const {
    const unsigned column = position / page_size;
    return {table[row * columns + column], int(position - column * page_size)};
  }
};

// A new table, or the entries that changed. A block stores one row of it.
struct TableChange {
  int given;  // 0: the table stays as it is
  int rows;   // with `width`, laid out as `table_shape`
  int width;
  int count;                    // of listed entries
  VectorView whole;             // the first row; null if the entries are listed
  long long row_stride;         // bytes
  const long long* row_starts;  // if not null, `whole` is all rows end to end, with these offsets
  // `count` ascending positions in the flattened table, as many pages, and for each row and the
  // end the index of its first position. Null: `few` holds the positions and pages.
  const long long* listed;
  long long few[64];
};

// No cache has kMaxInt + 1 pages, so an id that does not fit stays out of range.
inline unsigned page_id(long long page) { return page < 0 || page > kMaxInt ? kMaxInt : page; }

// The source may be in host memory, so a thread asks for several entries before it stores one.
template <int kThreads, class Entry>
void copy_row(const char* source, long long stride, int width, unsigned* pages) {
  constexpr int kBatch = 8;
#pragma unroll 1
  for (int first = threadIdx.x; first < width; first += kBatch * kThreads) {
    Entry held[kBatch] = {};
#pragma unroll
    for (int i = 0, column = first; i < kBatch; ++i, column += kThreads) {
      if (column < width) held[i] = *reinterpret_cast<const Entry*>(source + column * stride);
    }
#pragma unroll
    for (int i = 0, column = first; i < kBatch; ++i, column += kThreads) {
      if (column < width) pages[column] = page_id(held[i]);
    }
  }
}

template <int kThreads>
void store_row(const TableChange& change, int row, unsigned* pages) {
  if (!change.given || row >= change.rows) return;
  const VectorView& whole = change.whole;
  if (whole.data) {
    const char* source = whole.data + row * change.row_stride;
    int width = change.width;
    if (change.row_starts) {
      const long long start = change.row_starts[row];
      source += start * whole.stride;
      width = min(change.row_starts[row + 1] - start, 1ll * width);
      for (int i = width + threadIdx.x; i < change.width; i += kThreads) pages[i] = page_id(-1);
    }
    // A uint32 that is too large reads as a negative int.
    return whole.kind == kInt64 ? copy_row<kThreads, long long>(source, whole.stride, width, pages)
                                : copy_row<kThreads, int>(source, whole.stride, width, pages);
  }
  const long long* positions = change.listed ? change.listed : change.few;
  int first = 0, stop = change.count;
  if (change.listed) {
    first = positions[2 * change.count + row];
    stop = positions[2 * change.count + row + 1];
  }
  for (int i = first + threadIdx.x; i < stop; i += kThreads) {
    const unsigned column = int(positions[i]) - row * change.width;
    const unsigned page = page_id(positions[change.count + i]);
    if (column < change.width) pages[column] = page;
  }
}

}  // namespace stepgraph
