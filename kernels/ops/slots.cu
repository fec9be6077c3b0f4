// Moves tokens between dense rows and slots of the KV cache. Grid: (tokens, keys and any values).
#include "../formats/scaled.cuh"

namespace stepgraph {

struct SlotArguments {
  PagedView pages[2];
  TensorView rows[2];  // [token, -, head, element]
  VectorView scales[2];
  ScaleView slot_scales[2];
  VectorView slots;
  VectorView partners;  // a token moves only if its slot and its partner are both in the cache
  long long slot_count;
  int dims[2];
  int tokens;
  int heads;
  int page_size;
};

template <class Config>
__global__ void move_slots(const __grid_constant__ SlotArguments args) {
  const int token = blockIdx.x, which = blockIdx.y;
  if (token >= args.tokens) return;
  const long long slot = load_index(args.slots, token), partner = load_index(args.partners, token);
  if (min(slot, partner) < 0 || max(slot, partner) >= args.slot_count) return;
  TensorView row = args.rows[which];
  row.data = locate<char>(row, token, 0, 0);
  move_token<typename Config::Given, typename Config::Stored, Config::kGather>(
      row, args.pages[which], {unsigned(slot / args.page_size), int(slot % args.page_size)},
      args.scales[which], args.slot_scales[which], args.heads, args.dims[which]);
}

}  // namespace stepgraph
