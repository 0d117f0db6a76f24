#include "hashbag/store/deal.h"

#include <algorithm>
#include <array>

#include "hashbag/cpu/parallel.h"

namespace hashbag {
namespace {

constexpr size_t kChunkIds = 8192;

/// Some bags of one contribution.
struct Chunk {
  const Deal::Request* request;
  const Contribution* contribution;
  uint32_t first_bag;
  uint32_t end_bag;
  size_t first_cursor;  ///< It has one for each part: first a count, then where its occurrences go.
  size_t ranks_at;      ///< Where its contribution's ranks begin.
};

/// Unrelated to the sieve's hashes, which must still tell apart the ids of one part.
uint32_t part_of(Id id, uint32_t parts) {
  const uint64_t hash = static_cast<uint64_t>(id) * 0xD6E8FEB86659FD93;
  return static_cast<uint32_t>(((hash >> 32) * parts) >> 32);
}

}  // namespace

Deal::Deal(std::span<const Request> requests) {
  if (requests.empty()) return;
  std::vector<Chunk> chunks;
  size_t cursor_count = 0;
  size_t total = 0;
  for (const Request& request : requests) {
    for (const Contribution& contribution : request.gradient->contributions) {
      const size_t bags = contribution.output->bag_count;
      const size_t pieces = std::min(bags, (contribution.output->id_count + kChunkIds - 1) / kChunkIds);
      for (size_t p = 0; p < pieces; ++p, cursor_count += request.parts) {
        chunks.push_back({&request, &contribution, static_cast<uint32_t>(bags * p / pieces),
                          static_cast<uint32_t>(bags * (p + 1) / pieces), cursor_count, total});
      }
      total += contribution.output->id_count;
    }
  }
  ids_ = Scratch<Id>(total);
  rows_ = Scratch<Row>(total);
  terms_ = Scratch<Term>(total);
  const Scratch<size_t> cursors(cursor_count);
  // Each occurrence's rank within its chunk and part, noted while counting, as in the sieve.
  const Scratch<uint32_t> all_ranks(total);

  parallel_for(chunks.size(), total / 4, [&](size_t c, int) {
    const Chunk& chunk = chunks[c];
    const Output& output = *chunk.contribution->output;
    const uint32_t parts = chunk.request->parts;
    const uint32_t end = output.bags.begin(chunk.end_bag);
    std::array<uint32_t, kMaxParts> counts{};
    const Id* ids = output.ids;
    uint32_t* ranks = &all_ranks[chunk.ranks_at];
    for (uint32_t i = output.bags.begin(chunk.first_bag); i < end; ++i)
      ranks[i] = counts[part_of(ids[i], parts)]++;
    std::copy_n(counts.begin(), parts, &cursors[chunk.first_cursor]);
  });

  size_t next = 0;
  for (auto first = chunks.begin(); first != chunks.end();) {
    const auto last =
        std::find_if(first, chunks.end(), [&](const Chunk& c) { return c.request != first->request; });
    for (uint32_t part = 0; part < first->request->parts; ++part) {
      const size_t begin = next;
      for (auto chunk = first; chunk != last; ++chunk)
        next += std::exchange(cursors[chunk->first_cursor + part], next);
      hands_.push_back({static_cast<uint32_t>(next - begin), &ids_[begin], &rows_[begin], &terms_[begin]});
    }
    first = last;
  }

  parallel_for(chunks.size(), total, [&](size_t c, int) {
    const Chunk& chunk = chunks[c];
    const Output& output = *chunk.contribution->output;
    const uint32_t parts = chunk.request->parts;
    const Row valid = output.erasures == chunk.request->erasures ? ~Row{0} : kNoRow;
    chunk.contribution->for_each_term(
        chunk.first_bag, chunk.end_bag,
        [at = &cursors[chunk.first_cursor], ranks = &all_ranks[chunk.ranks_at], parts, valid,
         from_ids = output.ids, from_rows = output.rows, ids = ids_.data(), rows = rows_.data(),
         terms = terms_.data()](uint32_t i, Term term) {
          const Id id = from_ids[i];
          const size_t to = at[part_of(id, parts)] + ranks[i];
          ids[to] = id;
          rows[to] = from_rows[i] & valid;
          terms[to] = term;
        });
  });
}

}  // namespace hashbag
