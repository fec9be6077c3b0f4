// A warp's QK and PV MMAs over a tile: S^T = K Q^T, then O^T += V^T P^T. Tokens and value columns
// fill the M axis of mma.m16n8k16 and queries its N axis, so eight queries waste nothing.
//
// With g = lane / 4 and t = lane % 4, in each tile n of eight queries a thread holds
//   scores[n][i]   token g + 8 * (i / 2),           query 2t + i % 2
//   sums[n][j][i]  column value_column(j, i / 2),   query 2t + i % 2
#pragma once

#include "../common/mma.cuh"
#include "split_kv.cuh"

namespace stepgraph::decode {

template <class S>
struct Fragments {
  static constexpr int kValueTiles = ceil_div(S::ValueTile::kPaddedDim * S::kPacked, 16);
  using Scores = float[S::kQueryTiles][4];
  using Sums = float[S::kQueryTiles][kValueTiles][4];
};

template <class S>
class TensorCoreMma : public Fragments<S> {
  using Query = typename S::Query;
  using KeyTile = typename S::KeyTile;
  using ValueTile = typename S::ValueTile;
  using F = Fragments<S>;
  static constexpr bool kBytes = S::Format::kBits == 8, kNibbles = S::Format::kBits == 4;
  static constexpr int kPerLoad = 16 / S::Format::kBits;  // A operands from one ldmatrix
  using Operand = typename S::Operand;
  static constexpr int kSteps = KeyTile::kPaddedDim * S::kPacked / 16;
  // Wide values leave registers for only some of a query, and the rest is read for each tile.
  static constexpr int kMostHeld = S::kFlushKeys && kBytes ? 3 : 8;
  static constexpr int kHeldSteps = F::kValueTiles > 16 && kSteps > 8 ? kMostHeld : kSteps;

 public:
  explicit TensorCoreMma(const ThreadCoord<S>& coord) : coord(coord) {}

  int value_column(int tile, int half) const {
    const int g = coord.lane / 4;
    if constexpr (kNibbles) return 32 * (tile / 2) + 4 * g + 2 * (tile % 2) + half;
    return 16 * tile + (kBytes && !ValueTile::kTransposed ? 2 * g + half : g + 8 * half);
  }

  void read_queries(const typename S::Staged& staged) {
#pragma unroll
    for (int n = 0; n < S::kQueryTiles; ++n) {
      // Columns past the last query repeat it, and are never written out.
      const int query = coord.warp_query - coord.block_query + 8 * n + coord.lane / 4;
      staged_queries[n] = staged.queries[min(query, S::kBlockQueries - 1)];
      if constexpr (!kSame<Operand, Query>) {
        Fp16Fit& fit = fits[n] = {};
#pragma unroll
        for (int i = 0; i < 2 * kSteps; ++i) fit.see(staged_pair(n, i));
        fit.agree<4>();
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          undo[n][which] =
              __shfl_sync(kAllLanes, fit.inverse(), 4 * (2 * (coord.lane % 4) + which));
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kHeldSteps; ++i) queries[n][i] = operand_pair(n, i);
    }
  }

  void qk(const char* tile, typename F::Scores& scores) const {
    constexpr int kChains = S::kQueryTiles == 1 ? 2 : 1;  // two independent sums at the least
    typename F::Scores chains[kChains] = {};
#pragma unroll
    for (int pair = 0; pair < KeyTile::kPaddedChunks / 2; ++pair) {
      unsigned k[4], numbers[4][4];
      ldmatrix(tile + KeyTile::chunk_offset(coord.lane % 16, 2 * pair + coord.lane / 16), k);
      if constexpr (kNibbles) {
        widen(k, BlockScales::of_keys(tile + S::kKeyScales, pair, coord.lane), numbers);
      }
#pragma unroll
      for (int part = 0; part < kPerLoad; ++part) {
        const int step = kPerLoad * pair + part;
        unsigned a[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (kNibbles) {
            a[i] = numbers[part / 2 * 2 + i % 2][part % 2 * 2 + i / 2];
          } else {
            a[i] = kBytes ? widen(k[2 * part + i % 2] >> 16 * (i / 2)) : k[i];
          }
        }
#pragma unroll
        for (int n = 0; n < S::kQueryTiles; ++n) {
          const auto b = [&](int i) {
            return i < 2 * kHeldSteps ? queries[n][i] : operand_pair(n, i);
          };
          mma_m16n8k16<Operand>(chains[step % kChains][n], a, b(2 * step), b(2 * step + 1));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * S::kQueryTiles; ++i) {
      scores[i / 4][i % 4] = chains[0][i / 4][i % 4];
      if constexpr (kChains == 2) scores[i / 4][i % 4] += chains[1][i / 4][i % 4];
      if constexpr (!kSame<Operand, Query>) scores[i / 4][i % 4] *= undo[i / 4][i % 2];
    }
  }

  void pv(const char* tile, Range valid, const typename F::Scores& weights,
          typename F::Sums& sums) const {
    unsigned p[S::kQueryTiles][2];
#pragma unroll
    for (int i = 0; i < 2 * S::kQueryTiles; ++i) {
      const float* pair = weights[i / 2] + 2 * (i % 2);
      cute::SM75_U32x1_MOVM_T::copy(pack<Operand>(pair[0], pair[1]), p[i / 2][i % 2]);
    }
#pragma unroll
    for (int pair = 0; pair < ValueTile::kPaddedChunks / 2; ++pair) {
      unsigned a[kPerLoad][4];
      load_values(tile, pair, valid, a);
#pragma unroll
      for (int part = 0; part < kPerLoad; ++part) {
#pragma unroll
        for (int n = 0; n < S::kQueryTiles; ++n) {
          mma_m16n8k16<Operand>(sums[n][kPerLoad * pair + part], a[part], p[n][0], p[n][1]);
        }
      }
    }
  }

 private:
  static unsigned widen(unsigned bits) { return S::Format::template decode<Operand>(bits); }

  static void widen(const unsigned (&words)[4], const BlockScales& scales,
                    unsigned (&numbers)[4][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) S::Format::decode(words[i], scales.of[i], numbers[i]);
  }

  // An ldmatrix of bytes gives each thread four adjacent elements, so the query follows suit.
  unsigned staged_pair(int n, int i) const {
    const int t = coord.lane % 4;
    if constexpr (kNibbles) {  // eight, in pairs four apart
      const uint4 x = *reinterpret_cast<const uint4*>(staged_queries[n] + 32 * (i / 4) + 8 * t);
      return __byte_perm(i % 4 < 2 ? x.x : x.y, i % 4 < 2 ? x.z : x.w, i % 2 ? 0x7632 : 0x5410);
    }
    const int element = 16 * (i / 2) + (kBytes ? 4 * t + 2 * (i % 2) : 2 * t + 8 * (i % 2));
    return *reinterpret_cast<const unsigned*>(staged_queries[n] + element);
  }
  unsigned operand_pair(int n, int i) const {
    return kSame<Operand, Query> ? staged_pair(n, i) : fits[n].apply(staged_pair(n, i));
  }

  // V^T as A operands, for the columns in one pair of chunks.
  template <int kTiles>
  void load_values(const char* tile, int pair, Range valid, unsigned (&a)[kTiles][4]) const {
    const unsigned lane = coord.lane;
    if constexpr (kNibbles) {
      unsigned v[4], numbers[4][4];
      ldmatrix<true>(tile + ValueTile::chunk_offset(lane % 16, 2 * pair + lane / 16), v);
      const char* scales = tile - S::kValueOffset + S::kValueScales;
      widen(v, BlockScales::of_values(scales, pair, lane), numbers);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        a[i / 4][i % 4] = numbers[i / 8 * 2 + i % 4 / 2][i / 4 % 2 * 2 + i % 2];
    } else if constexpr (!ValueTile::kTransposed) {
      unsigned v[4];
      ldmatrix<true>(tile + ValueTile::chunk_offset(lane % 16, 2 * pair + lane / 16), v);
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        // Transposed as 16-bit units, bytes arrive as two columns of two tokens.
        a[i / 4][i % 4] = kBytes ? widen(__byte_perm(v[i / 2], 0, 0x3120) >> 16 * (i % 2))
                                 : v[i / 2 + 2 * (i % 2)];
      }
    } else {
      if constexpr (!kBytes) {
        ldmatrix(tile + ValueTile::offset(lane / 16 * 8, 16 * pair + lane % 16), a[0]);
      }
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        const int token = 2 * (lane % 4) + 8 * (i % 4 / 2);
        if constexpr (kBytes) {
          const int offset = ValueTile::offset(token, value_column(2 * pair + i / 4, i % 2));
          a[i / 4][i % 4] = widen(*reinterpret_cast<const unsigned short*>(tile + offset));
        }
        a[i / 4][i % 4] &=
            (valid.has(token) ? 0xffff : 0) | (valid.has(token + 1) ? 0xffff0000 : 0);
      }
    }
  }

  const ThreadCoord<S>& coord;
  const Query* staged_queries[S::kQueryTiles];
  unsigned queries[S::kQueryTiles][2 * kHeldSteps];  // Q^T as B operands
  Fp16Fit fits[S::kQueryTiles];
  float undo[S::kQueryTiles][2];  // the inverse of those, for the queries whose scores it holds
};

// The same fragments from float32 multiply-adds, since tensor cores would round the operands.
template <class S>
class SimtMma : public Fragments<S> {
  using F = Fragments<S>;
  static_assert(S::kQueryTiles == 1);

 public:
  explicit SimtMma(const ThreadCoord<S>& coord) : coord(coord) {}

  int value_column(int tile, int half) const { return 16 * tile + coord.lane / 4 + 8 * half; }

  // The queries do not fit in registers, and are read again for each tile.
  void read_queries(const typename S::Staged& staged) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int query = min(coord.query(0, which) - coord.block_query, S::kBlockQueries - 1);
      queries[which] = reinterpret_cast<const float4*>(staged.queries[query]);
    }
  }

  void qk(const char* tile, typename F::Scores& scores) const {
    float4 chains[4] = {};
#pragma unroll 2
    for (int chunk = 0; chunk < S::KeyTile::kChunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int offset = S::KeyTile::chunk_offset(coord.lane / 4 + 8 * (i / 2), chunk);
        const float4 k = *reinterpret_cast<const float4*>(tile + offset);
        const float4 q = queries[i % 2][chunk];
        chains[i] = {fmaf(k.x, q.x, chains[i].x), fmaf(k.y, q.y, chains[i].y),
                     fmaf(k.z, q.z, chains[i].z), fmaf(k.w, q.w, chains[i].w)};
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[0][i] = (chains[i].x + chains[i].y) + (chains[i].z + chains[i].w);
    }
  }

  void pv(const char* tile, Range valid, const typename F::Scores& weights,
          typename F::Sums& sums) const {
#pragma unroll 1
    for (int first = 0; first < kTileTokens; first += 4) {
      float p[4][2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float held = first < 8 ? weights[0][i % 2] : weights[0][2 + i % 2];
        p[i / 2][i % 2] = __shfl_sync(kAllLanes, held, (first % 8 + i / 2) * 4 + coord.lane % 4);
      }
#pragma unroll
      for (int j = 0; j < S::kValueDim / 8; ++j) {
        float partial[2] = {};  // summed apart first, so that long rows lose less to rounding
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int offset = S::ValueTile::offset(first + i, value_column(j / 2, j % 2));
          float v = *reinterpret_cast<const float*>(tile + offset);
          if (S::ValueTile::kTransposed && !valid.has(first + i)) v = 0;
          partial[0] = fmaf(p[i][0], v, partial[0]);
          partial[1] = fmaf(p[i][1], v, partial[1]);
        }
        sums[0][j / 2][2 * (j % 2)] += partial[0];
        sums[0][j / 2][2 * (j % 2) + 1] += partial[1];
      }
    }
  }

 private:
  const ThreadCoord<S>& coord;
  const float4* queries[2];
};

template <class S>
using Mma = Either<kSame<typename S::Query, float>, SimtMma<S>, TensorCoreMma<S>>;

}  // namespace stepgraph::decode
