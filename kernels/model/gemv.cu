// GEMV: inputs [rows, depth] times weights [features, depth] transposed, for up to 32 rows, and
// then an epilogue (epilogue.cuh). Its time is that of reading the weights. Any grid.
//
// A pass is `pass_features` features over the whole depth, and blocks take passes in turn. A block
// streams them through a ring of stages, each a range of the depth for the weights and the inputs.
// The weights of the first stages are asked for before the previous kernel has ended. Features fill
// the M axis of mma.m16n8k16 and rows its N axis. A warp owns 16 features of one slice of each
// stage, and at the end of a pass the slices are added through shared memory in a fixed order.
#include "../common/async_copy.cuh"
#include "../common/mma.cuh"
#include "epilogue.cuh"

namespace stepgraph {

struct GemvArguments {
  const char* weights;
  const char* inputs;
  const int* lengths;     // a row of length 0 is taken as zeros. The previous kernel writes none
  const char* following;  // the next GEMV's weights
  Epilogue epilogue;
  int depth_bytes;
  int pass_features;
  int lead;  // the next kernel may start once this many stages are left
  int following_spans;
};

template <class Config>
struct GemvShape : Config {
  static constexpr int kThreads = 32 * Config::kWarps;
  static constexpr int kFeatures = 16 * Config::kTiles;
  static constexpr int kSlices = Config::kWarps / Config::kTiles;
  static constexpr int kLineBytes = kSlices * Config::kSliceBytes;
  static constexpr int kLineChunks = kLineBytes / 16;
  static constexpr int kLinesAtOnce = kThreads / kLineChunks;
  static constexpr int kStageBytes = (kFeatures + Config::kRows) * kLineBytes;
  static constexpr int kRowTiles = ceil_div(Config::kRows, 8);
  static constexpr int kPairs = ceil_div(Config::kRows * kFeatures / 2, kThreads);  // per thread

  // Padded, so that the elements of a fragment fall in different banks.
  using Slices = float[kSlices][Config::kRows][kFeatures + 4];
  static_assert(sizeof(Slices) <= kStageBytes);

  // A stage has a line for each feature, then one for each row.
  static int offset(unsigned line, unsigned chunk) {
    return line * kLineBytes + (chunk ^ line % 8) * 16;
  }
};

// A place in the block's sequence of stages.
template <class S>
struct StageIterator {
  const GemvArguments& args;
  int first = blockIdx.x * args.pass_features;
  int byte = 0;

  bool done() const { return first >= args.epilogue.features; }
  int features() const { return min(args.pass_features, args.epilogue.features - first); }

  void advance() {
    byte += S::kLineBytes;
    if (byte < args.depth_bytes) return;
    byte = 0;
    first += gridDim.x * args.pass_features;
  }

  void load_weights(char* stage) const {
    if (done()) return;
    const unsigned chunk = threadIdx.x % S::kLineChunks, line = threadIdx.x / S::kLineChunks;
    const int at = byte + 16 * chunk, lines = at < args.depth_bytes ? features() : 0;
    const char* source = args.weights + 1ll * (first + line) * args.depth_bytes + at;
#pragma unroll
    for (int i = 0; i < S::kFeatures; i += S::kLinesAtOnce) {
      copy_chunk(per_lane(stage + S::offset(line + i, chunk)), source + i * args.depth_bytes,
                 line + i < lines);
    }
  }

  void load_inputs(char* stage, unsigned live_rows) const {
    if (done()) return;
    const unsigned chunk = threadIdx.x % S::kLineChunks;
    const int at = byte + 16 * chunk;
#pragma unroll
    for (int i = 0; i < S::kRows; i += S::kLinesAtOnce) {
      const unsigned row = threadIdx.x / S::kLineChunks + i;
      if (row >= S::kRows) break;
      copy_or_zero(*reinterpret_cast<uint4*>(stage + S::offset(S::kFeatures + row, chunk)),
                   args.inputs + row * args.depth_bytes + at,
                   at < args.depth_bytes && live_rows >> row & 1);
    }
  }
};

// With g = lane / 4 and t = lane % 4, held[n][i] is feature g + 8 * (i / 2) of row 8n + 2t + i % 2.
template <class S>
struct Sums {
  const unsigned lane = threadIdx.x % 32;
  const unsigned tile = threadIdx.x / 32 % S::kTiles, slice = threadIdx.x / 32 / S::kTiles;
  float held[S::kRowTiles][4] = {};

  int feature(int i) const { return 16 * tile + lane / 4 + 8 * (i / 2); }
  int row(int n, int i) const { return 8 * n + 2 * (lane % 4) + i % 2; }
  // Rows past the last repeat it, and are never stored.
  static int input_line(int row) { return S::kFeatures + min(row, S::kRows - 1); }

  void add(const char* stage) {
#pragma unroll
    for (int i = 0; i < S::kSliceBytes / 16; i += 4) {
      const int chunk = slice * (S::kSliceBytes / 16) + i;
      if constexpr (kSame<typename S::Element, float>) {
#pragma unroll 1
        for (int j = 0; j < 4; ++j) add_exactly(stage, chunk + j);
      } else {
        add_on_tensor_cores(stage, chunk);
      }
    }
  }

  void add_on_tensor_cores(const char* stage, int chunk) {
    unsigned a[2][4], b[4];
    ldmatrix(stage + S::offset(16 * tile + lane % 16, chunk + lane / 16), a[0]);
    ldmatrix(stage + S::offset(16 * tile + lane % 16, chunk + lane / 16 + 2), a[1]);
#pragma unroll
    for (int n = 0; n < S::kRowTiles; ++n) {
      ldmatrix(stage + S::offset(input_line(8 * n + lane % 8), chunk + lane / 8), b);
      mma_m16n8k16<Bfloat16>(held[n], a[0], b[0], b[1]);
      mma_m16n8k16<Bfloat16>(held[n], a[1], b[2], b[3]);
    }
  }

  // Tensor cores would round float32 operands.
  void add_exactly(const char* stage, int chunk) {
#pragma unroll
    for (int j = 0; j < 4 * S::kRowTiles; ++j) {
      const int n = j / 4, i = j % 4;
      const auto w = *reinterpret_cast<const float4*>(stage + S::offset(feature(i), chunk));
      const auto x =
          *reinterpret_cast<const float4*>(stage + S::offset(input_line(row(n, i)), chunk));
      held[n][i] += w.x * x.x + w.y * x.y + w.z * x.z + w.w * x.w;
    }
  }

  void store(typename S::Slices& slices) const {
#pragma unroll
    for (int j = 0; j < 4 * S::kRowTiles; ++j) {
      const int n = j / 4, i = j % 4;
      if (row(n, i) < S::kRows) slices[slice][row(n, i)][feature(i)] = held[n][i];
    }
  }
};

// Calls `visit(index, row, feature within the pass)` for each pair that this thread ends.
template <class S, class Visit>
void each_pair(int features, Visit visit) {
#pragma unroll
  for (int i = 0; i < S::kPairs; ++i) {
    const unsigned at = 2 * (threadIdx.x + i * S::kThreads);
    const int row = at / S::kFeatures, feature = at % S::kFeatures;
    if (row < S::kRows && feature < features) visit(i, row, feature);
  }
}

template <class S>
void find_scales(const Epilogue& epilogue, float (&scales)[S::kRows]) {
  constexpr int kEach = ceil_div(S::kRows, S::kWarps);
  const auto row = [](int i) { return min(int(threadIdx.x / 32) + i * S::kWarps, S::kRows); };
  float4 parts[kEach] = {};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (row(i) < S::kRows) parts[i] = load_squares(epilogue, row(i));
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float scale = row_scale(epilogue, parts[i]);
    if (row(i) < S::kRows && threadIdx.x % 32 == 0) scales[row(i)] = scale;
  }
}

// Each block owns one part of every row's sum of squares.
template <class S>
void store_squares(const Epilogue& epilogue, float (&squares)[S::kPairs]) {
  static_assert(S::kFeatures / 2 <= 32);
#pragma unroll
  for (float& each : squares) each = sum_lanes<S::kFeatures / 2>(each);
  each_pair<S>(1, [&](int i, int row, int) {
    epilogue.squares[row * kSquareParts + blockIdx.x] = squares[i];
  });
}

// Brings the start of each span of the next GEMV's weights into L2, while memory would idle.
// Spread like this, they leave it something to read from memory throughout.
template <class S>
void prefetch_following(const GemvArguments& args) {
#if __CUDA_ARCH__ >= 900
  const int span = (threadIdx.x % 32 * S::kWarps + threadIdx.x / 32) * gridDim.x + blockIdx.x;
  if (span >= args.following_spans) return;
  asm volatile(
      "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(args.following + span * S::kSpanBytes),
      "n"(S::kPrefetchBytes));
#endif
}

template <class Config>
__global__ void __launch_bounds__(32 * Config::kWarps, 2)
    product(const __grid_constant__ GemvArguments args) {
  using S = GemvShape<Config>;
  extern __shared__ __align__(128) char ring[];
  __shared__ float scales[S::kRows];
  const Epilogue& epilogue = args.epilogue;
  const int length = threadIdx.x % 32 < S::kRows ? __ldcg(args.lengths + threadIdx.x % 32) : 0;

  StageIterator<S> early{args}, cursor{args};
#pragma unroll 1
  for (int i = 0; i < S::kStages; ++i, early.advance()) {
    early.load_weights(ring + i * S::kStageBytes);
  }
  const unsigned live_rows = __ballot_sync(kAllLanes, length > 0);
  const int stages = ceil_div(args.depth_bytes, S::kLineBytes);
  const int stride = gridDim.x * args.pass_features;
  int left = stages * ceil_div(epilogue.features - cursor.first, stride);
  const int prefetch_at = min(left, S::kPrefetchLead);
  wait_for_previous();
  if (left <= args.lead) release_next();
#pragma unroll 1
  for (int i = 0; i < S::kStages; ++i, cursor.advance()) {
    cursor.load_inputs(ring + i * S::kStageBytes, live_rows);
    cute::cp_async_fence();
  }

  float squares[S::kPairs] = {};
  char* stage = ring;
  for (int first = blockIdx.x * args.pass_features; first < epilogue.features; first += stride) {
    const int features = min(args.pass_features, epilogue.features - first);
    // Asked for now, since at the end of the pass they would wait behind a whole ring.
    Pair<typename S::Element, S::kEpilogue> pairs[S::kPairs];
    each_pair<S>(features, [&](int i, int row, int feature) {
      pairs[i].fetch(epilogue, row, first + feature);
    });
    if (S::kEpilogue != kAdd && first < stride) find_scales<S>(epilogue, scales);

    const auto refill = [&] {
      cursor.load_weights(stage);
      cursor.load_inputs(stage, live_rows);
      cute::cp_async_fence();
      cursor.advance();
      stage = stage == ring + (S::kStages - 1) * S::kStageBytes ? ring : stage + S::kStageBytes;
    };
    Sums<S> sums;
#pragma unroll 1
    for (int i = 1;; ++i) {
      if (left == prefetch_at) prefetch_following<S>(args);
      if (left-- == args.lead) release_next();
      cute::cp_async_wait<S::kStages - 1>();
      __syncthreads();
      sums.add(stage);
      __syncthreads();
      if (i == stages) break;
      refill();
    }

    auto& slices = *reinterpret_cast<typename S::Slices*>(stage);
    sums.store(slices);
    __syncthreads();
    each_pair<S>(features, [&](int i, int row, int feature) {
      float2 total = {};
#pragma unroll
      for (const auto& slice : slices) {
        const float2 part = *reinterpret_cast<const float2*>(&slice[row][feature]);
        total = {total.x + part.x, total.y + part.y};
      }
      const float2 value = pairs[i].scaled(total, S::kEpilogue == kAdd ? 1 : scales[row]);
      pairs[i].store(epilogue, row, first + feature, value);
      squares[i] += value.x * value.x + value.y * value.y;
    });
    if (!left) break;
    __syncthreads();
    refill();
  }
  if constexpr (S::kEpilogue == kAdd) store_squares<S>(epilogue, squares);
}

}  // namespace stepgraph
