// Fills a team's ring with its tiles, in order, running ahead of the products and across segments,
// so that memory stays busy while a row is being finished.
#pragma once

#include "split.cuh"

namespace stepgraph {

template <class S>
class Loader {
  using Stored = typename S::Stored;
  using Keys = typename S::Keys;
  using Vals = typename S::Vals;
  static constexpr unsigned kPageSize = S::kPageSize;

  // Tokens [first, first + 16) of a row, of which [begin, end) are wanted.
  struct Upcoming {
    const unsigned* table;
    int first, begin, end;
    unsigned key_pages[Keys::kLookups], value_pages[Vals::kLookups];
  };

 public:
  Loader(const SplitArguments& args, const Place<S>& place, const Share& share)
      : args(args), place(place), next(share.next), stop(share.stop) {
    enter(share.first);
    settle();
  }

  // Starts loading the next tile, if there is one. Either way it is one cp.async group.
  void load(char* stage) {
    if (upcoming.first < upcoming.end) {
      // The next tile's pages are asked for first, so that they do not queue behind this one's
      // data.
      const Upcoming tile = upcoming;
      upcoming.first += place.kTileStep;
      settle();
      copy<Keys>(stage, args.k_pages, tile, tile.key_pages);
      copy<Vals>(stage + Keys::kBytes, args.v_pages, tile, tile.value_pages);
    }
    cute::cp_async_fence();
  }

 private:
  void enter(const Segment& segment) {
    upcoming.table = args.plan.table + 1ll * segment.row * args.plan.columns;
    upcoming.first = place.first_tile(segment.begin);
    upcoming.begin = segment.begin;
    upcoming.end = segment.end;
    if (next < stop) following = args.plan.segments[next];
  }

  // Moves on to a segment in which the team has a tile left, and looks up that tile's pages.
  void settle() {
    while (upcoming.first >= upcoming.end) {
      if (next >= stop) return;
      ++next;
      enter(Segment(following));
    }
    if constexpr (S::kLayout != kAny) {
      look_up<Keys>(upcoming.key_pages);
      look_up<Vals>(upcoming.value_pages);
    }
  }

  template <class Tile>
  void look_up(unsigned (&pages)[Tile::kLookups]) const {
#pragma unroll
    for (int lookup = 0; lookup < Tile::kLookups; ++lookup) {
      int token = upcoming.first;
      if constexpr (kPageSize % kTileTokens) {  // else a tile lies in one page
        token =
            min(max(token + Tile::token(place.thread, lookup), upcoming.begin), upcoming.end - 1);
      }
      pages[lookup] = upcoming.table[token / kPageSize];
    }
  }

  template <class Tile>
  void copy(char* target, const Pages& cache, const Upcoming& tile,
            const unsigned (&pages)[Tile::kLookups]) const {
    if constexpr (S::kLayout == kAny) {
#pragma unroll 4
      for (int i = place.thread; i < kTileTokens * Tile::kPaddedDim; i += S::kTeamThreads) {
        const int within = i / Tile::kPaddedDim, element = i % Tile::kPaddedDim;
        const int token = tile.first + within;
        const bool wanted = token >= tile.begin && token < tile.end && element < Tile::kDim;
        const unsigned page = wanted ? tile.table[token / kPageSize] : kBadRow;
        *reinterpret_cast<Stored*>(target + Tile::offset(within, element)) =
            page < args.page_count
                ? *locate<Stored>(cache, page, token % kPageSize, place.kv_head, element)
                : Stored(0.f);
      }
    } else {
#pragma unroll
      for (int lookup = 0; lookup < Tile::kLookups; ++lookup) {
        const int within = Tile::token(place.thread, lookup), token = tile.first + within;
        const int slot =
            kPageSize % kTileTokens ? token % kPageSize : tile.first % kPageSize + within;
        const bool wanted = token + Tile::kChunkTokens > tile.begin && token < tile.end &&
                            pages[lookup] < args.page_count;
        Tile::copy(target, locate<char>(cache, pages[lookup], slot, place.kv_head), cache,
                   place.thread, lookup, wanted);
      }
    }
  }

  const SplitArguments& args;
  const Place<S>& place;
  int next;
  const int stop;
  Segment following = {};
  Upcoming upcoming;
};

// Puts the tile's new tokens into the stage, over whatever the cache held, and into the cache.
// Each token is in one segment and one tile, so exactly one team stores it.
template <class S>
class NewTokens {
  using Given = typename S::Query;
  using Stored = typename S::Stored;

  // This thread's elements of one token's key or value.
  template <class Tile>
  struct Elements {
    Given given[ceil_div(Tile::kDim, S::kTeamThreads)];

    Elements(const Rows& rows, const Place<S>& place, int row, int token) {
#pragma unroll
      for (int i = 0; i < ceil_div(Tile::kDim, S::kTeamThreads); ++i) {
        const int element = min(place.thread + i * S::kTeamThreads, Tile::kDim - 1);
        given[i] = *locate<Given>(rows, row, token, place.kv_head, element);
      }
    }

    void store(char* tile, const Pages& cache, const Place<S>& place, unsigned page, unsigned token,
               float scale) const {
#pragma unroll
      for (int i = 0; i < ceil_div(Tile::kDim, S::kTeamThreads); ++i) {
        const int element = place.thread + i * S::kTeamThreads;
        if (element >= Tile::kDim) continue;
        const Stored stored = to_stored<Stored>(given[i], scale);
        *reinterpret_cast<Stored*>(tile + Tile::offset(token % kTileTokens, element)) = stored;
        if (place.block_query == 0) {
          *locate<Stored>(cache, page, token % S::kPageSize, place.kv_head, element) = stored;
        }
      }
    }
  };

 public:
  static void insert(const SplitArguments& args, const Place<S>& place, const Segment& segment,
                     int first, char* stage, float k_scale, float v_scale) {
    const int first_new = segment.length - segment.count;
    const int stop = min(first + kTileTokens, segment.end);
    const unsigned* table = args.plan.table + 1ll * segment.row * args.plan.columns;
#pragma unroll 1
    for (int token = max(max(first, first_new), segment.begin); token < stop; ++token) {
      const unsigned page = table[token / S::kPageSize];
      const Elements<typename S::Keys> key(args.new_k, place, segment.row, token - first_new);
      const Elements<typename S::Vals> value(args.new_v, place, segment.row, token - first_new);
      key.store(stage, args.k_pages, place, page, token, k_scale);
      value.store(stage + S::Keys::kBytes, args.v_pages, place, page, token, v_scale);
    }
    place.sync_team();
  }
};

}  // namespace stepgraph
