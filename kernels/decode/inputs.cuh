// A segment's small inputs, its queries and new tokens, on their way to shared memory. The whole
// block fetches them into registers, a segment ahead if they are few (see loader.cuh).
#pragma once

#include "split_kv.cuh"

namespace stepgraph::decode {

template <class S>
class Inputs {
  using Query = typename S::Query;
  using Stored = typename S::Stored;
  static constexpr int kPerWord = 4 / sizeof(Query);

  // This thread's words of [kRows][kDim] elements.
  template <int kRows, int kDim, class Word = unsigned>
  struct Words {
    static constexpr int kPerWord = sizeof(Word) / sizeof(Query);
    static constexpr int kRowWords = kDim / kPerWord;
    static constexpr int kCount = ceil_div(kRows * kRowWords, S::kThreads);
    static constexpr int kRegisters = kCount * sizeof(Word) / 4;
    Word held[kCount];

    // Calls `visit(word, row, first element)`.
    template <class Visit>
    void each(Visit visit) {
      const unsigned thread = unhoisted<(kRegisters > 12 || S::kWide)>(threadIdx.x);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const unsigned index = thread + i * S::kThreads;
        if (index < kRows * kRowWords)
          visit(held[i], index / kRowWords, index % kRowWords * kPerWord);
      }
    }
  };
  using QueryWord = Either<S::kWide && S::kLayout != kStrided, uint4, unsigned>;
  using QueryWords = Words<S::kBlockQueries, S::kPaddedHeadDim, QueryWord>;
  using KeyWords = Words<S::kQueryTokens, S::kHeadDim>;
  using ValueWords = Words<S::kQueryTokens, S::kValueDim>;

 public:
  static constexpr bool kFew =
      !S::kWide && QueryWords::kRegisters + KeyWords::kCount + ValueWords::kCount <= 12;

  Inputs(const SplitArguments& args, const ThreadCoord<S>& coord, typename S::Staged& staged)
      : args(args), coord(coord), staged(staged) {}

  // Only starts the loads.
  void fetch(const Segment& segment) {
    // Else the last segment's words, which a skipped load would keep, hold registers throughout.
    queries = {}, keys = {}, values = {}, page = 0;
    const int row = segment.row;
    pages_needed = args.plan.pages_needed[row];
    if (S::place_of(segment) >= args.batch) return;
    queries.each([&](QueryWord& word, int index, int element) {
      const int query = coord.block_query + index;
      if (query < S::kQueries && element < S::kHeadDim) {
        word = load<QueryWord>(args.q, row, S::token_of(segment) + coord.token_of(query),
                               coord.head_of(query), element);
      }
    });
    if (!has_new_tokens(segment)) return;
    keys.each([&](unsigned& word, int token, int element) {
      word = load(args.new_k, row, token, coord.kv_head, element);
    });
    if constexpr (!S::kLatent) {
      values.each([&](unsigned& word, int token, int element) {
        word = load(args.new_v, row, token, coord.kv_head, element);
      });
    }
    const int token = segment.length - segment.count + min(int(threadIdx.x), segment.count - 1);
    page = args.plan.slot_of(row, max(token, 0), S::kPageSize).page;
  }

  // Writes what was fetched to shared memory. Returns whether the row is one that can be served.
  bool stage(const Segment& segment, float k_scale, float v_scale) {
    if (is_bad(pages_needed, S::place_of(segment), args.page_count, args.batch)) return false;
    queries.each([&](QueryWord& word, int query, int element) {
      *reinterpret_cast<QueryWord*>(&staged.queries[query][element]) = word;
    });
    if (!has_new_tokens(segment)) return true;
    keys.each([&](unsigned& word, int token, int element) {
      store(word, &staged.new_keys[token][element], k_scale);
    });
    if constexpr (!S::kLatent) {
      values.each([&](unsigned& word, int token, int element) {
        store(word, &staged.new_values[token][element], v_scale);
      });
    }
    if (threadIdx.x < S::kQueryTokens) staged.new_pages[threadIdx.x] = page;
    return true;
  }

  // Puts the new tokens of the tile at `first` over whatever the cache held for them, and stores
  // them in the cache. A token is in one segment and one tile, so exactly one team stores it.
  void insert_new_tokens(const Segment& segment, int first, char* stage, float k_scale,
                         float v_scale) const {
    const int first_new = segment.length - segment.count;
    const int stop = min(first + kTileTokens, segment.end);
#pragma unroll 1
    for (int token = max(max(first, first_new), segment.begin); token < stop; ++token) {
      const int index = token - first_new;
      const unsigned page = staged.new_pages[index];
      if constexpr (S::kScaled) {
        quantize<false>(staged.new_keys[index], stage, k_scale, page, token);
        if constexpr (!S::kLatent)
          quantize<true>(staged.new_values[index], stage, v_scale, page, token);
      } else {
        insert<typename S::KeyTile>(staged.new_keys[index], stage, args.k_pages, page, token);
        if constexpr (!S::kLatent) {
          insert<typename S::ValueTile>(staged.new_values[index], stage + S::kValueOffset,
                                        args.v_pages, page, token);
        }
      }
    }
    coord.sync_team();
  }

 private:
  bool has_new_tokens(const Segment& segment) const {
    return !S::kRagged && args.new_k.data && segment.end > segment.length - segment.count;
  }

  template <class Word = unsigned>
  static Word load(const TensorView& rows, int row, int token, int head, int element) {
    const char* first = locate<char>(rows, row, token, head, element);
    if constexpr (S::kLayout != kStrided || kPerWord == 1) {
      return *reinterpret_cast<const Word*>(first);
    } else {
      return *reinterpret_cast<const unsigned short*>(first) |
             *reinterpret_cast<const unsigned short*>(first + rows.element) << 16;
    }
  }

  template <class New>
  static void store(unsigned word, New* target, float scale) {
    if constexpr (kSame<Query, New>) {
      *reinterpret_cast<unsigned*>(target) = word;
    } else {
      target[0] = S::Format::encode(Query::bitcast(word), scale);
      target[1] = S::Format::encode(Query::bitcast(word >> 16), scale);
    }
  }

  template <class Tile>
  void insert(const Stored* source, char* tile, const PagedView& cache, unsigned page,
              unsigned token) const {
    using Unit = Either<S::kLayout == kContiguous, uint4, Stored>;
    constexpr int kPerUnit = sizeof(Unit) / sizeof(Stored);
    for (int element = unhoisted<S::kWide>(coord.thread) * kPerUnit; element < Tile::kDim;
         element += S::kTeamThreads * kPerUnit) {
      const Unit unit = *reinterpret_cast<const Unit*>(source + element);
      *reinterpret_cast<Unit*>(tile + Tile::offset(token % kTileTokens, element)) = unit;
      if (coord.block_query > 0) continue;
      *reinterpret_cast<Unit*>(
          locate<Stored>(cache, page, token % S::kPageSize, coord.kv_head, element)) = unit;
    }
  }

  // `insert` for a format whose scales come from the token itself. One warp of the team does it.
  template <bool kValues>
  void quantize(const Query* source, char* stage, float scale, unsigned page,
                unsigned token) const {
    using Tile = Either<kValues, typename S::ValueTile, typename S::KeyTile>;
    using Scale = typename S::Format::Scale;
    if (coord.thread >= 32) return;
    char* const tile = stage + (kValues ? S::kValueOffset : 0);
    char* const scale_tile = stage + (kValues ? S::kValueScales : S::kKeyScales);
    const PagedView& cache = kValues ? args.v_pages : args.k_pages;
    const ScaleView& scales = kValues ? args.v_slot_scales : args.k_slot_scales;
    const unsigned within = token % kTileTokens, slot = token % S::kPageSize;
    const bool stores = coord.block_query == 0;
    char* const head = locate<char>(cache, page, slot, coord.kv_head);
    S::Format::quantize(
        Tile::kDim * S::kPacked, scale, [&](int element) { return float(source[element]); },
        [&](int i, Stored byte) {
          *reinterpret_cast<Stored*>(tile + Tile::offset(within, i)) = byte;
          if (stores) *reinterpret_cast<Stored*>(head + i * cache.element) = byte;
        },
        [&](int i, Scale own) {
          *reinterpret_cast<Scale*>(scale_tile + S::KeyScales::offset(within, i * sizeof(Scale))) =
              own;
          if (stores) reinterpret_cast<Scale*>(locate(scales, page, slot, coord.kv_head))[i] = own;
        });
  }

  const SplitArguments& args;
  const ThreadCoord<S>& coord;
  typename S::Staged& staged;
  QueryWords queries;
  KeyWords keys;
  ValueWords values;
  unsigned pages_needed, page;
};

}  // namespace stepgraph::decode
