#include "hashbag/store/plan.h"

#include <algorithm>

#include "hashbag/cpu/parallel.h"
#include "hashbag/cpu/sieve.h"
#include "hashbag/store/deal.h"

namespace hashbag {
namespace {

/// A part's occurrences: dealt, or else a table's only contribution, read where it lies.
struct Source {
  Deal::Hand hand;
  const Contribution* contribution;
};

void group(const Source& source, Sieve& sieve, Plan::Part& part) {
  const Deal::Hand& hand = source.hand;
  const uint32_t distinct = sieve.run(hand.ids, hand.count, part.starts);

  const uint32_t* firsts = sieve.firsts();
  uint32_t unplaced = 0;
  for (uint32_t g = 0; g < distinct; ++g) {
    const Row row = part.rows[g] = hand.rows[firsts[g]];
    unplaced += row == kNoRow ? 1 : 0;
  }
  for (uint32_t g = 0; unplaced > 0 && g < distinct; ++g) part.ids[g] = hand.ids[firsts[g]];
  part.distinct = distinct;
  part.unplaced = unplaced;

  const auto place = [to = sieve.placer(), terms = part.terms](uint32_t i, Term term) {
    terms[to(i)] = term;
  };
  if (source.contribution != nullptr) {
    source.contribution->for_each_term(0, source.contribution->output->bag_count, place);
  } else {
    for (uint32_t i = 0; i < hand.count; ++i) place(i, hand.terms[i]);
  }
}

}  // namespace

Plan::Plan(std::span<const Table> tables, std::span<const TableGradient> gradients,
           std::span<const uint32_t> chosen)
    : chosen_(chosen.begin(), chosen.end()) {
  size_t total = 0;
  erasures_.reserve(chosen.size());
  for (const uint32_t t : chosen) {
    total += gradients[t].ids;
    erasures_.push_back(tables[t].erasures());
  }

  const size_t part_ids = std::clamp<size_t>(total / 8, 4096, 65536);
  std::vector<Source> sources;
  std::vector<Deal::Request> requests;
  sources.reserve(chosen.size());
  parts_.reserve(chosen.size());
  for (const uint32_t t : chosen) {
    const TableGradient& gradient = gradients[t];
    if (gradient.ids == 0) continue;
    const auto parts =
        static_cast<uint32_t>(std::min<size_t>((gradient.ids + part_ids - 1) / part_ids, kMaxParts));
    const Contribution& first = gradient.contributions.front();
    if (parts == 1 && gradient.contributions.size() == 1 && first.output->erasures == tables[t].erasures()) {
      sources.push_back({{first.output->id_count, first.output->ids, first.output->rows, nullptr}, &first});
    } else {
      requests.push_back({&gradient, tables[t].erasures(), parts});
      sources.resize(sources.size() + parts);
    }
    parts_.resize(sources.size(), {.table = t});
  }
  const Deal deal(requests);

  ids_ = Scratch<Id>(total);
  rows_ = Scratch<Row>(total);
  starts_ = Scratch<uint32_t>(total + parts_.size());
  terms_ = Scratch<Term>(total);
  auto hand = deal.hands().begin();
  size_t next = 0;
  for (size_t p = 0; p < parts_.size(); ++p) {
    if (sources[p].contribution == nullptr) sources[p].hand = *hand++;
    parts_[p].ids = &ids_[next];
    parts_[p].rows = &rows_[next];
    parts_[p].starts = &starts_[next + p];
    parts_[p].terms = &terms_[next];
    next += sources[p].hand.count;
  }

  std::vector<Sieve> sieves(static_cast<size_t>(num_threads()));
  parallel_for(parts_.size(), total / 2, [&](size_t p, int worker) {
    group(sources[p], sieves[static_cast<size_t>(worker)], parts_[p]);
  });
  cut_tasks(tables);
}

void Plan::cut_tasks(std::span<const Table> tables) {
  // A row's update costs about as much as adding four terms.
  const auto cost = [&](const Part& part, uint32_t rows) {
    return (part.starts[rows] + size_t{4} * rows) * vector_cost(tables[part.table].dim()) / 2;
  };
  for (const Part& part : parts_) work_ += cost(part, part.distinct);
  const size_t target = std::clamp<size_t>(work_ / 32, 512, 16384);
  tasks_.reserve(parts_.size() + work_ / target);
  for (const Part& part : parts_) {
    const size_t whole = cost(part, part.distinct);
    const size_t pieces = (whole + target - 1) / target;
    uint32_t begin = 0;
    for (size_t p = 1; p <= pieces; ++p) {
      const auto early = [&](const uint32_t& start) {
        return cost(part, static_cast<uint32_t>(&start - part.starts)) < whole * p / pieces;
      };
      const uint32_t* last = part.starts + part.distinct;
      if (p < pieces) last = std::partition_point<const uint32_t*>(part.starts + begin, last, early);
      const auto end = static_cast<uint32_t>(last - part.starts);
      if (end == begin) continue;
      tasks_.push_back(
          {part.table,
           {tables[part.table].dim(), end - begin, part.rows + begin, part.starts + begin, part.terms}});
      begin = end;
    }
  }
}

bool Plan::serves(std::span<const Table> tables, std::span<const uint32_t> chosen) const {
  return std::ranges::equal(chosen, chosen_) &&
         std::ranges::equal(chosen, erasures_, {}, [&](uint32_t t) { return tables[t].erasures(); });
}

}  // namespace hashbag
