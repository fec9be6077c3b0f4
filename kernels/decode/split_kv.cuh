// The split kernel's arguments, and the shapes that follow from its Config.
#pragma once

#include "../attention/call.cuh"
#include "scales.cuh"

namespace stepgraph::decode {

struct SplitArguments : CallParams {
  Plan plan;
  Partials partials;
  int batch;  // rows of q, or its tokens if it is ragged
  int workers;
  int chained;  // the previous call may still be running; see can_chain in launch.py
};

template <class Config>
struct SplitShape : Config {
  using Stored = typename Config::Stored;
  using Format = KvFormat<Stored>;
  using Operand = typename Format::template Operand<typename Config::Query>;  // of the MMAs

  // Wide heads have few warps, and many elements for each between one segment and the next.
  static constexpr bool kWide = Config::kHeadDim > 256;
  // Wide values of their own, with sums to flush, leave no registers for what can be found again.
  static constexpr bool kCrowded =
      Config::kValueDim > 256 && Config::kFlushKeys && !Config::kLatent;
  static constexpr int kThreads = 32 * Config::kWarps;
  static constexpr int kTeamThreads = 32 * Config::kTeamWarps;
  static constexpr int kTeams = Config::kWarps / Config::kTeamWarps;

  // A KV head's queries are numbered token * kGroup + head within the GQA group.
  static constexpr int kQueries = Config::kQueryTokens * Config::kGroup;
  static constexpr int kWarpQueries = 8 * Config::kQueryTiles;
  static constexpr int kBlockQueries =
      kQueries < kWarpQueries * Config::kTeamWarps ? kQueries : kWarpQueries * Config::kTeamWarps;
  static constexpr int kBlocksPerHead = ceil_div(kQueries, kBlockQueries);

  static constexpr bool kScaled = kScaling<Stored> != kByHead;
  static constexpr int kPacked = Format::kBits == 4 ? 2 : 1;  // numbers in an element of a tile

  template <template <class, int, int> class Classic, int kDim>
  using Tile = Either<Config::kLayout == kClassic, Classic<Stored, kDim, kTeamThreads>,
                      Either<Config::kLayout == kWords, TokenWords<Stored, kDim, kTeamThreads>,
                             TokenMajor<Stored, kDim, kTeamThreads>>>;
  using KeyTile = Tile<ChunkMajor, Config::kHeadDim / kPacked>;
  using ValueTile = Either<Config::kLatent, LeadingColumns<KeyTile, Stored, Config::kValueDim>,
                           Tile<ElementMajor, Config::kValueDim / kPacked>>;
  using KeyScales = ScaleTile<Stored, Config::kHeadDim>;
  using ValueScales = ScaleTile<Stored, Config::kValueDim>;

  static constexpr int kValueOffset = Config::kLatent ? 0 : KeyTile::kBytes;  // in a stage
  static constexpr int kKeyScales = KeyTile::kBytes + (Config::kLatent ? 0 : ValueTile::kBytes);
  static constexpr int kValueScales = kKeyScales + (Config::kLatent ? 0 : KeyScales::kBytes);
  static constexpr int kStageBytes = round_up(kValueScales + ValueScales::kBytes, 128);
  static constexpr int kPaddedHeadDim = round_up(Config::kHeadDim, 32 * kPacked);
  // Rows are padded by 16 bytes, so that the eight of a fragment fall in different banks.
  static constexpr int kQueryPitch = kPaddedHeadDim + 16 / sizeof(typename Config::Query);
  static constexpr int kStatePitch = round_up(Config::kValueDim, 32 * kPacked) + 4;

  // Where a segment's queries are: its first token, and what must be below `batch`.
  static int token_of(const Segment& segment) { return Config::kRagged ? segment.token : 0; }
  static int place_of(const Segment& segment) {
    return Config::kRagged ? segment.token : segment.row;
  }

  // The current segment's small inputs; see inputs.cuh.
  struct Staged {
    using New = Either<kScaled, typename Config::Query, Stored>;

    alignas(16) typename Config::Query queries[kBlockQueries][kQueryPitch];
    alignas(16) New new_keys[Config::kQueryTokens][kPaddedHeadDim];
    alignas(16) New new_values[Config::kQueryTokens][kStatePitch - 4];
    unsigned new_pages[round_up(Config::kQueryTokens, 4)];
  };

  struct Shared {
    char rings[kTeams][Config::kStages][kStageBytes];
    // What the teams have flushed: the columns, then the maximum and the total in the padding.
    float states[kTeams][kBlockQueries][kStatePitch];
    Staged staged;
    float sinks[round_up(kBlockQueries, 4)];
  };
  static_assert(sizeof(Shared) == Config::kSharedBytes);
};

// The same value. Else the compiler works out all that follows from it before the main loop, and
// may spill that.
template <bool kOn>
unsigned unhoisted(unsigned value) {
  if constexpr (kOn) asm volatile("" : "+r"(value));
  return value;
}

// Where a thread stands in the grid.
template <class S>
struct ThreadCoord {
  const unsigned lane = threadIdx.x % 32;
  const unsigned thread = threadIdx.x % S::kTeamThreads;  // in its team
  // The shuffle tells the compiler that a warp never diverges on this.
  const unsigned team = __shfl_sync(kAllLanes, threadIdx.x / S::kTeamThreads, 0);
  const int kv_head = blockIdx.x / S::kBlocksPerHead;
  const int block_query = blockIdx.x % S::kBlocksPerHead * S::kBlockQueries;
  const int warp_query = block_query + thread / 32 * S::kWarpQueries;

  // The queries whose scores and sums this thread holds: two in each of the warp's tiles of eight.
  int query(int tile, int which) const { return warp_query + 8 * tile + 2 * (lane % 4) + which; }
  int head_of(int query) const { return kv_head * S::kGroup + query % S::kGroup; }
  static int token_of(int query) { return query / S::kGroup; }

  // Teams take a segment's tiles in turn.
  static constexpr int kTileStep = S::kTeams * kTileTokens;
  int first_tile(int begin) const { return (begin & -kTileTokens) + team * kTileTokens; }

  void sync_team() const {
    if constexpr (S::kTeamWarps == 1) {
      __syncwarp();
    } else {
      // CUTLASS's NamedBarrier is only for sm_90 and later.
      asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(S::kTeamThreads) : "memory");
    }
  }
};

}  // namespace stepgraph::decode
