// Steers a loop on the GPU. One block runs before the first step and after each one: it advances
// the lengths, decides whether another step runs, and tells the host.
#include "edges.cuh"
#include "operands.cuh"

// The driver supplies it when the module loads.
extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned value);

namespace stepgraph {

// In the order of REASONS in twins/loop.py.
enum Reason { kRunning, kStopped, kRanAllSteps, kCancelled, kOutOfPages };

// The pages that one attention object's rows were given.
struct Room {
  const unsigned* table;
  const int* table_shape;
  int columns;
  int page_size;
  int max_length;
  int query_tokens;
};

struct Run {
  long long number;  // counts the loop's launches from 1
  int limit;
  int steps;
};

struct LoopArguments {
  Run start;  // `number` is 0 after a step, which goes on from `run`
  Run* run;
  Values lengths;
  const char* stop;
  long long* status;           // host memory: run number << 35 | reason << 32 | steps
  const long long* cancelled;  // host memory: runs up to this number are cancelled
  long long condition;         // of the WHILE node
  int stop_bytes;
  int rows;
  int advance;
  int room_count;
  Room rooms[64];
};

inline void store_index(const Values& values, int i, long long value) {
  char* address = const_cast<char*>(values.data) + i * values.stride;
  if (values.kind == kInt64) {
    *reinterpret_cast<long long*>(address) = value;
  } else {
    *reinterpret_cast<int*>(address) = value;
  }
}

// Whether the row's new tokens have pages. A negative entry is stored as kLargestInt.
inline bool fits(const Room& room, int row, long long length) {
  if (length > room.max_length) return false;
  const int first = max(int(length) - room.query_tokens, 0) / room.page_size;
  const int last = (int(length) - 1) / room.page_size;
  bool found = (row < room.table_shape[0]) & (last < room.table_shape[1]);
  for (int column = first; column <= last; ++column) {
    found &= room.table[1ll * row * room.columns + column] != kLargestInt;
  }
  return found;
}

inline void report(const LoopArguments& args, const Run& run, Reason reason) {
  *static_cast<volatile long long*>(args.status) =
      run.number % (1 << 28) << 35 | 1ll * reason << 32 | run.steps;
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads)
    steer(const __grid_constant__ LoopArguments args) {
  // Trips over the bus overlap the step's last kernel, so progress is reported a step late.
  const bool starting = args.start.number, leader = threadIdx.x == 0;
  Run run = args.start;
  long long cancelled = 0;
  if (leader) {
    if (!starting) run = *args.run;
    report(args, run, kRunning);
    cancelled = *static_cast<const volatile long long*>(args.cancelled);
  }
  wait_then_release();

  const bool stop = threadIdx.x < args.stop_bytes && args.stop[threadIdx.x];
  bool full = false;
  for (int row = threadIdx.x; row < args.rows; row += Config::kThreads) {
    long long length = load_index(args.lengths, row);
    if (length <= 0) continue;
    if (!starting) store_index(args.lengths, row, length += args.advance);
    for (int i = 0; i < args.room_count; ++i) full |= !fits(args.rooms[i], row, length);
  }
  const bool stopped = __syncthreads_or(stop), out_of_pages = __syncthreads_or(full);
  if (!leader) return;

  run.steps += !starting;
  const Reason reason = stopped                   ? kStopped
                        : run.steps >= run.limit  ? kRanAllSteps
                        : run.number <= cancelled ? kCancelled
                        : out_of_pages            ? kOutOfPages
                                                  : kRunning;
  *args.run = run;
  if (reason != kRunning) report(args, run, reason);
  cudaGraphSetConditional(args.condition, reason == kRunning);
}

}  // namespace stepgraph
