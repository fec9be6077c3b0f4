// From a tile's products to its scores, with -inf for keys that a query may not see.
#pragma once

#include "split_kv.cuh"

namespace stepgraph::decode {

template <class S>
class TileScores {
  static constexpr int kColumns = 2 * S::kQueryTiles;  // queries that a thread holds
  static constexpr bool kSeveral = S::kQueryTokens > 1;

 public:
  TileScores(const SplitArguments& args, const ThreadCoord<S>& coord, float k_scale)
      : args(args), coord(coord), rule(args.score, k_scale) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      if constexpr (!S::kRowSlopes) slopes[c] = rule.slope_of(args.score, 0, head_of(c));
    }
  }

  void enter(const Segment& segment) {
    row = segment.row;
    begin = segment.begin;
    end = segment.end;
    first_new = segment.length - segment.count;
    unsigned sees = 0;
    if constexpr (S::kTree) {
      // Lane i reads the mask of new token i. Its position is its depth past the cached tokens.
#pragma unroll
      for (int j = 0; j < S::kQueryTokens; ++j) {
        if (max(int(coord.lane), j) >= segment.count || first_new + j < 0) continue;
        sees |= (*locate<char>(args.tree_mask, segment.row, S::token_of(segment) + coord.lane, 0,
                               j) != 0)
                << j;
      }
      new_position = max(first_new, 0) + __popc(sees & ~(1u << coord.lane));
    }
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const int token = kSeveral ? coord.token_of(coord.query(c / 2, c % 2)) : 0;
      int position = first_new + token;
      if constexpr (S::kRowSlopes) slopes[c] = rule.slope_of(args.score, row, head_of(c));
      if constexpr (S::kTree) {
        position = __shfl_sync(kAllLanes, new_position, token);
        new_seen[c] = __shfl_sync(kAllLanes, sees, token);
      }
      positions[c] = !kSeveral || (token < segment.count && first_new + token >= 0) ? position : -1;
    }
  }

  void apply(int first, float (&scores)[S::kQueryTiles][4]) const {
    // Decode is causal, unless a tree takes the place of that rule.
    const Mask mask = {S::kTree ? -kMaxInt - 1 : 0, args.mask.window};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first + coord.lane / 4 + 8 * half;
      int position = token;
      if constexpr (S::kTree) {
        const int in_tree = __shfl_sync(kAllLanes, new_position, token - first_new);
        if (token >= first_new) position = in_tree;
      }
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        float& score = scores[c / 2][2 * half + c % 2];
        const int distance = positions[c] - position;
        score = rule.apply(score, slopes[c], distance);
        // For a lone query the plan has already cut the row to what it sees.
        bool seen = token >= begin && token < end;
        if constexpr (S::kTree) {
          seen &= positions[c] >= 0 &&
                  (token < first_new || new_seen[c] >> (token - first_new & 31) & 1);
        }
        if constexpr (kSeveral) seen &= mask.sees(distance);
        if constexpr (S::kScore) {
          const ScoreSite site = {row, head_of(c), positions[c], position};
          if (seen || !S::kReadsData) score = kLog2E * rule.rewrite(args.score, score, site);
        }
        if (!seen) score = minus_infinity();
      }
    }
  }

 private:
  int head_of(int c) const { return coord.head_of(coord.query(c / 2, c % 2)); }

  const SplitArguments& args;
  const ThreadCoord<S>& coord;
  const ScoreRule<S> rule;
  float slopes[kColumns];
  int row, begin, end, first_new;
  int positions[kColumns];      // of the queries; -1 for one that is not in use
  unsigned new_seen[kColumns];  // a bit for each new token
  int new_position;             // of new token `lane`
};

}  // namespace stepgraph::decode
