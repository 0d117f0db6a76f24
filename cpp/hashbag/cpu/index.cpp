#include "hashbag/cpu/index.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <random>
#include <span>

#include "hashbag/cpu/scratch.h"

namespace hashbag {
namespace {

/// A lone first segment doubles until it has this size; from then on segments split.
constexpr uint32_t kSegmentBuckets = 2048;
constexpr size_t kSegmentBytes = kSegmentBuckets * sizeof(Bucket);
/// A segment splits at this load, which makes the mean load 0.58 and the index 22 bytes a row.
constexpr uint32_t kSegmentIds = kSegmentBuckets * Bucket::kSlots * 84 / 100;
constexpr uint32_t kSparseSegmentIds = kSegmentIds * 2 / 3;

uint64_t new_salt() {
  static std::atomic<uint64_t> counter = uint64_t{std::random_device{}()} << 32;
  return mix64(counter++);
}

}  // namespace

Index::Index(bool sparse)
    : buckets_(sizeof(Bucket)),
      directory_(1),
      segments_(1),
      segment_ids_(sparse ? kSparseSegmentIds : kSegmentIds) {
  view_.salt = new_salt();
  refresh_view();
}

Index::Index(const Index& other)
    : buckets_(other.buckets_.copy(other.bucket_count() * sizeof(Bucket))),
      directory_(other.directory_),
      segments_(other.segments_),
      view_(other.view_),
      segment_ids_(other.segment_ids_) {
  refresh_view();
}

size_t Index::bytes() const {
  return bucket_count() * sizeof(Bucket) + directory_.size() * sizeof(uint32_t) +
         segments_.size() * sizeof(Segment);
}

void Index::add(Id id, Row row) {
  uint32_t home = view_.home(id);
  while (is_full(segments_[home / kSegmentBuckets])) {
    if (view_.mask + 1 < kSegmentBuckets) {
      widen();
    } else {
      split(view_.entry(view_.hash(id)));
    }
    home = view_.home(id);
  }
  place(id, row, home);
}

Row Index::erase(Id id) noexcept {
  const uint32_t home = view_.home(id);
  uint32_t at = home;
  const Row row = view_.search(id, at);
  if (row == kNoRow) return kNoRow;

  auto* buckets = buckets_.as<Bucket>();
  for (uint32_t b = home; b != at; b = view_.next(b)) --buckets[b].passed;
  Bucket& bucket = buckets[at];
  const auto slot = std::find(bucket.ids, bucket.ids + bucket.used, id) - bucket.ids;
  const uint32_t last = --bucket.used;
  bucket.ids[slot] = bucket.ids[last];
  bucket.rows[slot] = bucket.rows[last];
  bucket.ids[last] = 0;
  bucket.rows[last] = kNoRow;
  --segments_[home / kSegmentBuckets].ids;
  return row;
}

Row* Index::slot(Id id) noexcept {
  uint32_t at = view_.home(id);
  if (view_.search(id, at) == kNoRow) return nullptr;
  Bucket& bucket = buckets_.as<Bucket>()[at];
  return bucket.rows + (std::find(bucket.ids, bucket.ids + bucket.used, id) - bucket.ids);
}

// Placing the others anew also brings them back towards their home buckets.
void Index::erase_where(Row mask, Row bits) noexcept {
  const size_t size = size_t{view_.mask} + 1;
  for (size_t s = 0; s < segments_.size(); ++s) {
    Bucket* const segment = buckets_.as<Bucket>() + s * size;
    std::array<Id, kSegmentIds + 1> ids;
    std::array<Row, kSegmentIds + 1> rows;
    size_t kept = 0;
    for (const Bucket& bucket : std::span(segment, size)) {
      for (uint32_t slot = 0; slot < Bucket::kSlots; ++slot) {
        ids[kept] = bucket.ids[slot];
        const Row row = rows[kept] = bucket.rows[slot];
        kept += static_cast<size_t>(row != kNoRow) & static_cast<size_t>((row & mask) != bits);
      }
    }
    std::memset(segment, 0, size * sizeof(Bucket));
    segments_[s].ids = 0;
    for (size_t i = 0; i < kept; ++i) place(ids[i], rows[i], view_.home(ids[i]));
  }
}

bool Index::is_full(const Segment& segment) const {
  // A small index is kept sparse: it costs little, and nearly every id is then in its home bucket.
  const uint32_t buckets = view_.mask + 1;
  return segment.ids >= (buckets < kSegmentBuckets ? 2 * buckets : segment_ids_);
}

void Index::place(Id id, Row row, uint32_t home) {
  auto* buckets = buckets_.as<Bucket>();
  uint32_t at = home;
  for (; buckets[at].used == Bucket::kSlots; at = view_.next(at)) ++buckets[at].passed;
  Bucket& bucket = buckets[at];
  bucket.ids[bucket.used] = id;
  bucket.rows[bucket.used] = row;
  ++bucket.used;
  ++segments_[home / kSegmentBuckets].ids;
}

void Index::widen() {
  const size_t count = bucket_count();
  const Pages old = std::exchange(buckets_, Pages(2 * count * sizeof(Bucket)));
  view_.mask = 2 * view_.mask + 1;
  segments_[0].ids = 0;
  refill(old.as<Bucket>(), count);
}

void Index::split(uint32_t entry) {
  const uint32_t first = directory_[entry];
  const uint32_t depth = segments_[first / kSegmentBuckets].depth;
  const auto added = static_cast<uint32_t>(bucket_count());

  // Every allocation comes first, and each leaves a valid index if the next one fails.
  const Scratch<Bucket> old(kSegmentBuckets);
  buckets_.reserve((segments_.size() + 1) * kSegmentBytes);
  refresh_view();
  if (depth == view_.depth) {
    std::vector<uint32_t> doubled(2 * directory_.size());
    for (size_t i = 0; i < doubled.size(); ++i) doubled[i] = directory_[i / 2];
    directory_ = std::move(doubled);
    ++view_.depth;
    entry *= 2;
    refresh_view();
  }
  segments_.push_back({.ids = 0, .depth = depth + 1});

  segments_[first / kSegmentBuckets] = segments_.back();
  const uint32_t half = 1U << (view_.depth - depth - 1);
  std::fill_n(directory_.begin() + ((entry & ~(half - 1)) | half), half, added);
  Bucket* segment = buckets_.as<Bucket>() + first;
  std::memcpy(old.data(), segment, kSegmentBytes);
  std::memset(segment, 0, kSegmentBytes);
  refill(old.data(), kSegmentBuckets);
}

void Index::refill(const Bucket* old, size_t count) {
  refresh_view();
  visit(old, count, [&](Id id, Row row) { place(id, row, view_.home(id)); });
}

void Index::refresh_view() {
  view_.buckets = buckets_.as<Bucket>();
  view_.directory = directory_.data();
}

}  // namespace hashbag
