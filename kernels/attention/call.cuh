// The arguments of one layer's call that every attention kernel takes.
#pragma once

#include "../formats/scaled.cuh"
#include "block_table.cuh"
#include "mask.cuh"
#include "score.cuh"
#include "softmax.cuh"

namespace stepgraph {

struct CallParams {
  TensorView q;
  PagedView k_pages;
  PagedView v_pages;
  TensorView new_k;  // optional, with new_v unless the values are latent
  TensorView new_v;
  TensorView tree_mask;  // optional: bytes, with the new token for the element
  Results results;
  VectorView k_scale;
  VectorView v_scale;
  ScaleView k_slot_scales;
  ScaleView v_slot_scales;
  ScoreParams score;
  Mask mask;
  int page_count;
  int page_size;
  int kv_heads;
  int query_heads;
};

}  // namespace stepgraph
