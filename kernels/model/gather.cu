// Copies the tokens whose logits are read out of a mixed step, after its last attention, so that
// the rest of that layer runs on them alone. Grid: rows. It must be launched without PDL.
#include "epilogue.cuh"

namespace stepgraph {

struct GatherArguments {
  const int* chosen;  // each row's token
  const char* all_attended;
  const char* all_residual;
  char* attended;
  char* residual;
  float* squares;  // cleared, since an epilogue writes only the parts that it uses
  int rows;
  int tokens;
  int attended_bytes;  // of a row: a multiple of 16, as is the next
  int residual_bytes;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads)
    gather(const __grid_constant__ GatherArguments args) {
  static_assert(Config::kThreads >= kSquareParts);
  release_next();
  const int row = blockIdx.x, token = min(max(args.chosen[row], 0), args.tokens - 1);
  const auto copy = [&](char* target, const char* source, long long bytes) {
    for (int at = 16 * threadIdx.x; at < bytes; at += 16 * Config::kThreads) {
      *reinterpret_cast<uint4*>(target + row * bytes + at) =
          *reinterpret_cast<const uint4*>(source + token * bytes + at);
    }
  };
  copy(args.attended, args.all_attended, args.attended_bytes);
  copy(args.residual, args.all_residual, args.residual_bytes);
  if (threadIdx.x < kSquareParts) args.squares[row * kSquareParts + threadIdx.x] = 0;
}

}  // namespace stepgraph
