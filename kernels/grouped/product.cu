// Grouped GEMM: each tile of rows times its own expert's weights [features, depth] transposed, in
// any format of formats.cuh, and then an epilogue (epilogue.cuh). Without routing it is one matrix
// for all rows. Grid: (tiles of rows, up to the tiles of features).
//
// In a pass, a block streams the whole depth of a tile of features through a ring of stages
// (stage.cuh). With few rows it makes several passes, across which the ring stays full, and its
// warps split each stage's depth into slices, which are added in a fixed order, and with many they
// split the features. It asks for its first weights before the previous kernel has ended, unless
// that kernel makes the routing.
#include "../common/async_copy.cuh"
#include "../model/epilogue.cuh"
#include "routing.cuh"
#include "stage.cuh"

namespace stepgraph {

struct GroupedArguments {
  const char* weights;  // [expert][feature][depth]
  const char* scales;   // [expert][group][scale_pitch]
  const float* bias;    // [expert][feature], or null
  const char* inputs;
  const RowTile* tiles;  // or null
  const int* order;
  Epilogue epilogue;  // with routing, its rows are slots
  int kind;           // of the epilogue. kAdd needs few rows, and a part of `squares` a block
  int rows;           // of the output
  int row_tiles;
  int depth;
  int groups;
  int group_shift;  // log2 of a group's depth
  int scale_pitch;  // a multiple of 16
  int fan_out;      // slot s reads row s / fan_out of the inputs
  int follows_routing;
  float limit;  // if not 0, kActivate is gpt-oss's clamped SwiGLU
  float slope;  // of that one's sigmoid
};

// Calls `copy(line, chunk)` for this thread's share of kLines lines.
template <class S, int kLines, int kChunks, class Copy>
void each_chunk(Copy copy) {
#pragma unroll
  for (int i = 0; i < kLines * kChunks; i += S::kThreads) {
    const unsigned at = i + threadIdx.x;
    if (i + S::kThreads <= kLines * kChunks || at < kLines * kChunks)
      copy(at / kChunks, at % kChunks);
  }
}

// A place in a block's sequence of stages.
template <class S>
struct StageCursor {
  int first = blockIdx.y * S::kFeatures;  // feature
  int start = 0;                          // in the depth

  void advance(int depth) {
    if ((start += S::kDepth) < depth) return;
    start = 0;
    first += gridDim.y * S::kFeatures;
  }
};

template <class S>
struct GroupedBlock {
  const GroupedArguments& args;
  const RowTile tile;
  int (&slots)[S::kRows];
  int (&sources)[S::kRows];
  float (&row_scales)[S::kRows];
  const int features = args.epilogue.features;

  void load_weights(char* stage, StageCursor<S> cursor) const {
    using L = typename S::WeightLines;
    const int first = cursor.first, start = cursor.start;
    if (first >= features) return;
    constexpr unsigned kBits = S::Format::kBits;
    const unsigned pitch = args.depth * kBits / 8, at = start * kBits / 8;
    const char* source = args.weights + (1ll * tile.expert * features + first) * pitch + at;
    asm("" : "+l"(source));  // else each chunk's address is worked out from the start
    const int lines = features - first;
    each_chunk<S, S::kFeatures, L::kChunks>([&](int line, int chunk) {
      char* const target = stage + L::offset(line, 16 * chunk);
      const char* const own = source + (line * pitch + 16 * chunk);
      const bool valid = line < lines && at + 16 * chunk < pitch;
      if constexpr (S::kReadOnce) {
        copy_chunk(per_lane(target), own, valid);
      } else {
        copy_or_zero(*reinterpret_cast<uint4*>(target), own, valid);
      }
    });
    if constexpr (S::kFormat != kPlain) load_scales(stage, first, start);
  }

  void load_scales(char* stage, int first, int start) const {
    constexpr int kBytes = S::Format::kScaleBytes;
    each_chunk<S, S::kDepth / S::kRun, S::kRunBytes / 16>([&](int run, int chunk) {
      const int at = start + run * S::kRun, feature = first + 16 / kBytes * chunk;
      const long long line = tile.expert * args.groups + (at >> args.group_shift);
      copy_or_zero(
          *reinterpret_cast<uint4*>(stage + S::kScalesAt + run * S::kRunBytes + 16 * chunk),
          args.scales + (line * args.scale_pitch + feature) * kBytes,
          at < args.depth && feature < features);
    });
  }

  // Ends the stage's group of copies.
  void load_inputs(char* stage, StageCursor<S> cursor) const {
    using L = typename S::InputLines;
    const int pitch = args.depth * sizeof(typename S::T), at = cursor.start * sizeof(typename S::T);
    if (cursor.first < features) {
      each_chunk<S, S::kRows, L::kChunks>([&](int row, int chunk) {
        copy_or_zero(*reinterpret_cast<uint4*>(stage + S::kInputsAt + L::offset(row, 16 * chunk)),
                     args.inputs + 1ll * sources[row] * pitch + at + 16 * chunk,
                     row < tile.rows && at + 16 * chunk < pitch);
      });
    }
    cute::cp_async_fence();
  }

  // They are needed last, when nothing would hide a read from memory.
  void prefetch_vectors() const {
    const int feature = blockIdx.y * S::kFeatures + 32 * threadIdx.x;
    if (32 * threadIdx.x >= S::kFeatures || feature >= features) return;
    const float* const vector =
        args.bias ? args.bias + tile.expert * features : args.epilogue.vector;
    if (vector) prefetch_to_l2(reinterpret_cast<const char*>(vector + feature));
  }

  void find_rows() const {
    if (const int row = threadIdx.x; row < S::kRows) {
      const int at = tile.first + min(row, tile.rows - 1);
      slots[row] = args.tiles ? __ldcg(args.order + at) : at;
      sources[row] = slots[row] / args.fan_out;
    }
    __syncthreads();
  }

  void find_row_scales() const {
#pragma unroll 4
    for (int row = threadIdx.x / 32; row < tile.rows; row += S::kWarps) {
      float scale = 1;
      if (args.kind != kAdd)
        scale = row_scale(args.epilogue, load_squares(args.epilogue, sources[row]));
      if (threadIdx.x % 32 == 0) row_scales[row] = scale;
    }
  }

  // Starts loading what the epilogue needs for a pair, if that exists.
  Pair<typename S::T, kRotate> fetch_pair(int row, int feature) const {
    Pair<typename S::T, kRotate> pair;
    if (row >= tile.rows || feature >= features) return pair;
    if (args.kind == kAdd) {
      Pair<typename S::T, kAdd> added;
      added.fetch(args.epilogue, slots[row], feature);
      return {added.vector, added.other, added.bias};
    }
    if (args.kind == kRotate) pair.fetch(args.epilogue, slots[row], feature);
    if (args.bias) {
      const float* const bias = args.bias + tile.expert * features;
      pair.vector = {__ldg(bias + feature), __ldg(bias + min(feature + 1, features - 1))};
    }
    return pair;
  }

  // Returns the sum of the pair's squares.
  template <int kKind>
  float finish_pair(const Pair<typename S::T, kKind>& pair, const typename S::Slices& slices,
                    int row, int first, int own) const {
    float2 total = {0, 0};
#pragma unroll
    for (const auto& slice : slices) {
      const float2 part = *reinterpret_cast<const float2*>(&slice[row][own]);
      total = {total.x + part.x, total.y + part.y};
    }
    float2 value = pair.scaled(total, row_scales[row]);
    if (kKind == kActivate && args.limit) {
      // x * sigmoid(slope * x) is SiLU(slope * x) / slope. The comparisons keep NaN.
      const float gate = value.x > args.limit ? args.limit : value.x;
      const float up = fabsf(value.y) > args.limit ? copysignf(args.limit, value.y) : value.y;
      value = {gate * args.slope, __fdividef(up + 1, args.slope)};
    }
    pair.store(args.epilogue, slots[row], first + own, value);
    return value.x * value.x + value.y * value.y;
  }

  // Not unrolled, so that every row takes the very same instructions.
  template <int kKind>
  void finish(const typename S::Slices& slices, int first,
              Pair<typename S::T, kRotate> held) const {
#pragma unroll 1
    for (int i = 0; i < tile.rows * S::kFeatures; i += 2 * S::kThreads) {
      const int row = (i + 2 * threadIdx.x) / S::kFeatures, own = 2 * threadIdx.x % S::kFeatures;
      float squares = 0;
      if constexpr (!S::kFewPairs) held = fetch_pair(row, first + own);
      if (row < tile.rows && first + own < features) {
        squares = finish_pair<kKind>({held.vector, held.other, held.bias}, slices, row, first, own);
      }
      if constexpr (kKind == kAdd && S::kFeatures <= 64) {
        squares = sum_lanes<S::kFeatures / 2>(squares);
        if (row < tile.rows && !own)
          args.epilogue.squares[slots[row] * kSquareParts + first / S::kFeatures] = squares;
      }
    }
  }
};

template <class S>
RowTile own_tile(const GroupedArguments& args) {
  const int first = blockIdx.x * S::kRows;
  if (!args.tiles) return {0, first, min(S::kRows, args.rows - first)};
  const int4 tile = __ldcg(reinterpret_cast<const int4*>(args.tiles + blockIdx.x));
  return {tile.x, tile.y, tile.z};
}

template <class Config>
__global__ void __launch_bounds__(32 * Config::kWarps, 2)
    grouped(const __grid_constant__ GroupedArguments args) {
  using S = GroupedShape<Config>;
  static_assert(2 * S::kThreads % S::kFeatures == 0 && S::kRows <= S::kThreads);
  extern __shared__ __align__(128) char ring[];
  __shared__ int slots[S::kRows], sources[S::kRows];
  __shared__ float row_scales[S::kRows];

  if (args.follows_routing) wait_for_previous();
  const GroupedBlock<S> block{args, own_tile<S>(args), slots, sources, row_scales};
  if (!block.tile.rows) return wait_then_release();
  // Loads return in order. With no wait ahead, the inputs should not queue behind a whole ring.
  const int early = args.follows_routing ? 1 : S::kStages;
  StageCursor<S> cursor;
#pragma unroll 1
  for (int i = 0; i < early; ++i, cursor.advance(args.depth)) {
    block.load_weights(ring + i * S::kStageBytes, cursor);
  }
  block.prefetch_vectors();
  block.find_rows();
  wait_then_release();
  cursor = {};
#pragma unroll 1
  for (int i = 0; i < S::kStages; ++i, cursor.advance(args.depth)) {
    if (i >= early) block.load_weights(ring + i * S::kStageBytes, cursor);
    block.load_inputs(ring + i * S::kStageBytes, cursor);
  }

  char* stage = ring;
  const auto refill = [&] {
    block.load_weights(stage, cursor);
    block.load_inputs(stage, cursor);
    cursor.advance(args.depth);
    stage = stage == ring + (S::kStages - 1) * S::kStageBytes ? ring : stage + S::kStageBytes;
  };
#pragma unroll 1
  for (int first = blockIdx.y * S::kFeatures;;) {
    // Asked for now, since at the end of the pass it would wait behind a whole ring.
    Pair<typename S::T, kRotate> held;
    if constexpr (S::kFewPairs) {
      held =
          block.fetch_pair(2 * threadIdx.x / S::kFeatures, first + 2 * threadIdx.x % S::kFeatures);
    }
    if (first == blockIdx.y * S::kFeatures) block.find_row_scales();
    GroupedSums<S> sums;
#pragma unroll 1
    for (int left = args.depth;; left -= S::kDepth) {
      cute::cp_async_wait<S::kStages - 1>();
      __syncthreads();
      sums.add(stage, left);
      __syncthreads();
      if (left <= S::kDepth) break;
      refill();
    }

    auto& slices = *reinterpret_cast<typename S::Slices*>(S::kFewPairs ? stage : ring);
    sums.store(slices);
    __syncthreads();
    if (args.kind == kStore) block.template finish<kStore>(slices, first, held);
    if (args.kind == kRotate) block.template finish<kRotate>(slices, first, held);
    if (args.kind == kActivate) block.template finish<kActivate>(slices, first, held);
    if (args.kind == kAdd) block.template finish<kAdd>(slices, first, held);
    if (args.kind == kGelu) block.template finish<kGelu>(slices, first, held);
    if (!S::kFewPairs || (first += gridDim.y * S::kFeatures) >= block.features) return;
    __syncthreads();
    refill();
  }
}

}  // namespace stepgraph
