// A step's routing. A slot is one of a token's choices: token * top_k + rank. The slots are sorted
// by expert, and each expert's are cut into tiles.
#pragma once

namespace stepgraph {

constexpr int kMaxExperts = 256;
constexpr int kMaxChoices = 32;  // of a token: one for each lane

struct alignas(16) RowTile {
  int expert;
  int first;  // among the sorted slots
  int rows;   // 0 in the tiles that a step does not need
};

}  // namespace stepgraph
