// The shapes that follow from the forward kernel's Config, and its shared memory.
#pragma once

#include "mma.cuh"
#include "scheduler.cuh"

namespace stepgraph::prefill {

template <class Config>
struct ForwardShape : Config {
  using Stored = typename Config::Stored;
  using Format = KvFormat<Stored>;
  static constexpr bool kTokenScales = kScaling<Stored> == kByToken;
  // Of the MMAs. Times its token's scale, an element needs the queries' range.
  using Operand = Either<kTokenScales, typename Config::Query,
                         typename Format::template Operand<typename Config::Query>>;
  using P = Mma<Operand>;

  using QueryTile = SmemTile<typename Config::Query, Config::kHeld, Config::kHeadDim>;
  using KeyTile = SmemTile<Operand, Config::kStreamed, Config::kHeadDim>;
  using ValueTile = SmemTile<Operand, Config::kStreamed, Config::kValueDim>;

  // Whether a tile of the KV cache is complete once its copies land.
  static constexpr bool kCopied = Config::kAligned && kSame<Stored, Operand>;
  static constexpr bool kScaled = kScaling<Stored> != kByHead;  // see dequantize.cuh

  // Wide values have too many sums for one consumer's registers. Two then hold the same queries:
  // the first takes the first columns, and the second as many of the last, to the end of a block.
  static constexpr bool kWide = Config::kHeld < 64 * Config::kConsumers;
  static constexpr int kColumns = kWide ? round_up(Config::kValueDim, 128) / 2 : Config::kValueDim;
  static constexpr int kSums = sums_for(kColumns), kScores = Config::kStreamed / 2;
  using Weights = FragmentA<Operand, kScores>;

  static int first_block() {
    return kWide ? consumer_index() * (ValueTile::kBlocks - kColumns / kBlockColumns) : 0;
  }
  static int first_column() { return first_block() * kBlockColumns; }

  // With batch invariance, tiles start at the same keys whichever queries are held.
  static int first_key(const WorkTile& work) {
    const bool aligns = Config::kInvariant && work.begin < work.end;
    return aligns ? work.begin & -Config::kStreamed : work.begin;
  }

 private:
  static constexpr int kBlockColumns = 8 * ValueTile::kPerChunk;
};

// What the first consumer of wide values hands the second for each tile, from thread to thread.
template <class S>
struct Handover {
  static constexpr int kChunks = sizeof(typename S::Weights) / 16;
  uint4 weights[kChunks][kWarpgroup];
  float4 states[kWarpgroup];  // the maxima and totals of the thread's two queries
};

struct Absent {};

template <class S>
struct ForwardShared {
  typename S::QueryTile queries[S::kHeldStages];
  typename S::KeyTile keys[S::kStages];
  Either<S::kLatent, Absent, typename S::ValueTile[S::kStages]> values;
  Either<S::kWide, Handover<S>, Absent> handover;
  // The consumers read their work to its end, by when they have released its queries.
  WorkTile work[S::kHeldStages + 1];
  Barriers<S::kHeldStages> query_barriers;
  Barriers<S::kStages> key_barriers, value_barriers;
  Barriers<1> handover_barriers;
  int mailbox[2];
  alignas(
      8) float mantissas[S::kTokenScales ? S::kStages * S::kStreamed : 1];  // see dequantize.cuh

  void init_barriers() {
    query_barriers.init(S::kConsumers);
    key_barriers.init(S::kConsumers, 1);
    value_barriers.init(S::kConsumers, 1);
    handover_barriers.init(1, 1);
  }

  static int work_after(int index) { return index < S::kHeldStages ? index + 1 : 0; }

  // Latent values are the first columns of the keys.
  const auto& values_in(int stage) const {
    if constexpr (S::kLatent) {
      return keys[stage];
    } else {
      return values[stage];
    }
  }
};

}  // namespace stepgraph::prefill
