// The mask policy for a draft tree, in a kernel that holds many of a row's queries. A query sees
// the new tokens that its line of the tree mask names, and a new token's position is its depth.
#pragma once

#include "mask.cuh"

namespace stepgraph {

constexpr int kMaxTreeTokens = 64;

// A row's last `count` tokens, which are new, numbered from 0. Its queries begin at token `start`.
class TreeLines {
 public:
  TreeLines(const TensorView& mask, int row, int start, int count, int length)
      : count(count),
        origin(length - count),
        mask(mask),
        first(locate<char>(mask, row, start, 0)) {}

  // A bit for each token that `query` sees. One before the row's start sees nothing, and is unseen.
  unsigned long long line(int query) const {
    unsigned long long bits = 0;
    if (query >= count || origin + query < 0) return 0;
#pragma unroll 4
    for (int token = max(-origin, 0); token < count; ++token) {
      bits |= (first[query * mask.token + token * mask.element] ? 1ull : 0) << token;
    }
    return bits;
  }

  static int depth(unsigned long long line, int query) {
    return __popcll(line & ~(1ull << query % 64));
  }

  const int count, origin;

 private:
  const TensorView& mask;
  const char* const first;
};

// Where a row's new tokens stand, held by a whole warp.
struct TreePositions {
  int origin = kMaxInt / 2;  // the key that is token 0. By default no key is new
  unsigned depths = 0;       // a byte for each token that equals the lane modulo 32

  TreePositions() = default;
  explicit TreePositions(const TreeLines& lines) : origin(lines.origin) {
    for (int token = threadIdx.x % 32; token < lines.count; token += 32) {
      depths |= lines.depth(lines.line(token), token) << token / 32 * 8;
    }
  }

  // For the whole warp.
  int of(int token) const {
    return max(origin, 0) + (__shfl_sync(kAllLanes, depths, token & 31) >> (token & 32) / 4 & 255);
  }

  // For the whole warp: `line` without the tokens that a query at `position` has left behind.
  unsigned long long in_window(unsigned long long line, int count, int position, int window) const {
#pragma unroll 1
    for (int token = 0; token < count; ++token) {
      if (position - of(token) >= window) line &= ~(1ull << token);
    }
    return line;
  }
};

}  // namespace stepgraph
