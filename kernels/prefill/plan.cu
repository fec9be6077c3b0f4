// Plans a prefill step. Grid: 1 + up to max_batch blocks. Block 0 numbers the rows' tiles, and the
// others prepare a row each.
#include "spans.cuh"

namespace stepgraph::prefill {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 2)
    plan_prefill(const __grid_constant__ PrefillPlanArguments args) {
  if (blockIdx.x == 0) return number_tiles<Config::kThreads>(args);
  prepare_prefill_rows<Config::kThreads>(args, blockIdx.x - 1);
}

}  // namespace stepgraph::prefill
