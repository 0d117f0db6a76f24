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
  const IdFilter* urgent;
  bool needs_ids;
};

/// Moves to the front, in order, the positions whose ids `filter` may hold, and counts them. The others keep
/// their order too. `spare` has room for all.
uint32_t bring_forward(std::span<uint32_t> positions, const Id* ids, const IdFilter& filter,
                       uint32_t* spare) {
  const auto holds = filter.tester();
  uint32_t front = 0;
  uint32_t back = 0;
  for (const uint32_t position : positions) {
    const uint32_t held = holds(ids[position]) ? 1 : 0;
    positions[front] = spare[back] = position;
    front += held;
    back += 1 - held;
  }
  std::copy_n(spare, back, positions.begin() + front);
  return front;
}

void group(const Source& source, Sieve& sieve, Plan::Part& part) {
  const Deal::Hand& hand = source.hand;
  const std::span<uint32_t> firsts = sieve.run(hand.ids, hand.count);
  const auto distinct = static_cast<uint32_t>(firsts.size());
  part.urgent =
      source.urgent != nullptr ? bring_forward(firsts, hand.ids, *source.urgent, part.starts) : distinct;
  sieve.group(part.starts);

  uint32_t unplaced = 0;
  for (uint32_t g = 0; g < distinct; ++g) {
    const Row row = part.rows[g] = hand.rows[firsts[g]];
    unplaced += row == kNoRow ? 1 : 0;
  }
  for (uint32_t g = 0; (unplaced > 0 || source.needs_ids) && g < distinct; ++g)
    part.ids[g] = hand.ids[firsts[g]];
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

/// Plans that were made together, and their memory.
class Plans {
 public:
  explicit Plans(std::span<const PlanRequest> requests);

  const Plan& operator[](size_t i) const { return plans_[i]; }

 private:
  void cut_tasks();
  void cut_tasks(const Plan& plan, const Plan::Part& part, bool urgent, size_t target);

  std::vector<Plan> plans_;
  std::vector<Contribution> contributions_;
  std::vector<Plan::Part> parts_;
  std::vector<Plan::Task> tasks_;
  Scratch<Id> ids_;
  Scratch<Row> rows_;
  Scratch<uint32_t> starts_;
  Scratch<Term> terms_;
};

Plans::Plans(std::span<const PlanRequest> requests) {
  size_t total = 0;
  size_t contribution_count = 0;
  for (const PlanRequest& request : requests) {
    total += request.gradient->ids;
    contribution_count += request.gradient->contributions.size();
  }
  const size_t part_ids = std::clamp<size_t>(total / 8, 4096, 65536);
  const auto parts_of = [&](const TableGradient& gradient) {
    return static_cast<uint32_t>(std::min<size_t>((gradient.ids + part_ids - 1) / part_ids, kMaxParts));
  };
  size_t part_count = 0;
  for (const PlanRequest& request : requests) part_count += parts_of(*request.gradient);

  std::vector<Source> sources;
  std::vector<Deal::Request> deals;
  sources.reserve(part_count);
  parts_.resize(part_count);
  plans_.reserve(requests.size());
  contributions_.reserve(contribution_count);
  for (const PlanRequest& request : requests) {
    const std::vector<Contribution>& given = request.gradient->contributions;
    const uint32_t parts = parts_of(*request.gradient);
    plans_.push_back(
        {.table = request.table,
         .erasures = request.erasures,
         .contributions = {contributions_.insert(contributions_.end(), given.begin(), given.end()),
                           given.size()},
         .parts = std::span(parts_).subspan(sources.size(), parts)});
    if (parts == 0) continue;
    const Output& first = *given.front().output;
    if (std::ranges::all_of(given, [&](const Contribution& c) { return c.output->version == first.version; }))
      plans_.back().found_at = first.version;
    const bool needs_ids = first.format != Format::kFp32;
    if (parts == 1 && given.size() == 1 && first.erasures == request.erasures) {
      sources.push_back(
          {{first.id_count, first.ids, first.rows, nullptr}, given.data(), request.urgent, needs_ids});
    } else {
      deals.push_back({request.gradient, request.erasures, parts});
      sources.resize(sources.size() + parts, {{}, nullptr, request.urgent, needs_ids});
    }
  }
  const Deal deal(deals);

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
  cut_tasks();
}

uint32_t dim_of(const Plan& plan) { return plan.contributions.front().output->dim; }

/// Of a part's first `rows` rows. A row's update costs about as much as adding four terms.
size_t cost(const Plan& plan, const Plan::Part& part, uint32_t rows) {
  return (part.starts[rows] + size_t{4} * rows) * vector_cost(dim_of(plan)) / 2;
}

void Plans::cut_tasks() {
  size_t work = 0;
  for (const Plan& plan : plans_) {
    for (const Plan::Part& part : plan.parts) work += cost(plan, part, part.distinct);
  }
  const size_t target = std::clamp<size_t>(work / 32, 512, 16384);
  tasks_.reserve(2 * parts_.size() + work / target);  // never outgrown, so that the spans hold
  for (Plan& plan : plans_) {
    const size_t first = tasks_.size();
    for (const Plan::Part& part : plan.parts) {
      for (const bool urgent : {true, false}) cut_tasks(plan, part, urgent, target);
    }
    plan.tasks = std::span(tasks_).subspan(first);
  }
}

void Plans::cut_tasks(const Plan& plan, const Plan::Part& part, bool urgent, size_t target) {
  uint32_t begin = urgent ? 0 : part.urgent;
  const uint32_t last = urgent ? part.urgent : part.distinct;
  const size_t before = cost(plan, part, begin);
  const size_t whole = cost(plan, part, last) - before;
  const size_t pieces = (whole + target - 1) / target;
  for (size_t p = 1; p <= pieces; ++p) {
    const auto early = [&](const uint32_t& start) {
      return cost(plan, part, static_cast<uint32_t>(&start - part.starts)) < before + whole * p / pieces;
    };
    const uint32_t* stop = part.starts + last;
    if (p < pieces) stop = std::partition_point<const uint32_t*>(part.starts + begin, stop, early);
    const auto end = static_cast<uint32_t>(stop - part.starts);
    if (end == begin) continue;
    tasks_.push_back(
        {plan.table,
         urgent,
         whole / pieces,
         {dim_of(plan), end - begin, part.ids + begin, part.rows + begin, part.starts + begin, part.terms}});
    begin = end;
  }
}

}  // namespace

bool Plan::serves(const TableGradient& gradient, uint64_t erasures_now) const {
  return erasures == erasures_now && std::ranges::equal(contributions, gradient.contributions,
                                                        [](const Contribution& a, const Contribution& b) {
                                                          return a.output == b.output &&
                                                                 a.values == b.values && a.scale == b.scale;
                                                        });
}

std::vector<SharedPlan> make_plans(std::span<const PlanRequest> requests) {
  std::vector<SharedPlan> shared;
  if (requests.empty()) return shared;
  const auto plans = std::make_shared<const Plans>(requests);
  shared.reserve(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) shared.emplace_back(plans, &(*plans)[i]);
  return shared;
}

}  // namespace hashbag
