#include "loader.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace firewing {
namespace {

// A wave's slots come free only when all of it has been multiplied, so in prefill waves are kept short.
constexpr int kWaveUses = 64;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

}  // namespace

Loader::Loader(std::shared_ptr<Reader> reader, int layers, int experts, std::vector<Run> runs, std::vector<int64_t> starts,
               std::vector<int64_t> sizes)
    : layers(layers), experts(experts), reader_(std::move(reader)), runs_(std::move(runs)), starts_(std::move(starts)),
      sizes_(std::move(sizes)) {
  require(layers > 0 && experts > 0 && starts_.size() == size_t(layers) * experts + 1, "each expert needs a record");
  require(starts_[0] == 0 && std::is_sorted(starts_.begin(), starts_.end()) && starts_.back() == int64_t(runs_.size()),
          "the records must share out the runs");
  require(sizes_.size() == size_t(layers), "each layer needs a size");
  for (int layer = 0; layer < layers; ++layer) {
    const int64_t first = starts_[layer * experts], end = starts_[(layer + 1) * experts], size = sizes_[layer];
    require(reader_->reach(std::span(runs_).subspan(first, end - first)) <= size, "a record is larger than its layer's size");
    largest = std::max(largest, size), free_.try_emplace(size);
  }
  held.resize(starts_.size() - 1), slot_of_.resize(held.size(), -1), uses_.resize(experts), stays_.resize(experts);
}

Loader::~Loader() { settle(); }

int Loader::key_of(int layer, int expert) const {
  require(0 <= layer && layer < layers && 0 <= expert && expert < experts, "there is no such expert");
  return layer * experts + expert;
}

void Loader::add(int number, uint8_t* memory, int64_t size) {
  require(free_.contains(size), "no layer has this size");
  require(number >= 0 && size_t(number) <= held.size(), "a slot's number is out of range");
  slots_.resize(std::max<size_t>(slots_.size(), number + 1));
  require(!slots_[number], "a slot has this number already");
  slots_[number].reset(new Slot{number, memory, size, {}});
  set_free(number);
}

int Loader::take_free(int64_t size) {
  std::vector<int>& free = free_.at(size);
  if (free.empty()) return -1;
  const int number = free.back();
  free.pop_back(), slots_[number].reset();
  return number;
}

void Loader::release(int layer, int expert) {
  const int key = key_of(layer, expert);
  require(held[key], "the expert is not held");
  set_free(slot_of_[key]), slot_of_[key] = -1, held[key] = false;
}

// A miss that will stay goes to a slot of its layer's size, if one is free. Any other read needs a staging slot.
bool Loader::start(int key, bool urgent) {
  std::vector<int>& own = free_.at(sizes_[key / experts]);
  std::vector<int>& free = urgent && stays_[key % experts] && !own.empty() ? own : free_.at(largest);
  if (free.empty()) return false;
  Slot& slot = *slots_[free.back()];
  reader_->start(slot.transfer, std::span(runs_).subspan(starts_[key], starts_[key + 1] - starts_[key]), slot.memory, urgent);
  slot_of_[key] = slot.number, free.pop_back();
  return true;
}

// Copies an expert out of a staging slot that is too large for it, unless no slot of its own size is free.
bool Loader::move_home(int key) {
  const int64_t size = sizes_[key / experts];
  std::vector<int>& own = free_.at(size);
  if (own.empty()) return false;
  std::memcpy(slots_[own.back()]->memory, slots_[slot_of_[key]]->memory, size);
  set_free(slot_of_[key]), slot_of_[key] = own.back(), own.pop_back();
  return true;
}

// The disk may still be writing to the slot, which is not free until it has stopped.
void Loader::abandon(int key) {
  reader_->cancel(transfer_of(key));
  abandoned_.push_back(slot_of_[key]), slot_of_[key] = -1;
}

// Gives every free slot a read: demands first, which may also take the slots of prefetches.
void Loader::feed() {
  const std::vector<int>& staging = free_.at(largest);
  for (; missing_.size() > staging.size() + abandoned_.size() && !prefetched_.empty(); prefetched_.pop_back())
    abandon(prefetched_.back()), predicted_.push_front(prefetched_.back());
  std::erase_if(abandoned_, [&](int slot) { return slots_[slot]->transfer.over() && (set_free(slot), true); });
  for (; !missing_.empty() && start(missing_.front(), true); missing_.pop_front()) arriving_.push_back(missing_.front());
  for (; missing_.empty() && !predicted_.empty() && !staging.empty(); predicted_.pop_front())
    if (slot_of_[predicted_.front()] < 0) start(predicted_.front(), false), prefetched_.push_back(predicted_.front());
}

int Loader::begin(int layer, std::span<const int32_t> chosen, std::span<const double> scores, int share) {
  if (reader_->forked()) throw std::runtime_error("a model that streams cannot be used after fork(); load it in the child");
  require(int(scores.size()) == experts && share >= 0, "each expert needs a score");
  for (int expert : chosen) key_of(layer, expert);
  if (remaining()) settle();
  recycle();
  const int first = key_of(layer, 0);
  layer_ = layer, uses_.assign(experts, 0), stays_.assign(experts, false), predicted_.clear();
  for (int expert : chosen) ++uses_[expert];

  std::vector<int> candidates;
  for (int expert = 0; expert < experts; ++expert)
    if (held[first + expert] || uses_[expert]) candidates.push_back(expert);
  std::stable_sort(candidates.begin(), candidates.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  for (int i = 0; i < std::min<int>(share, candidates.size()); ++i) stays_[candidates[i]] = true;

  for (int key : prefetched_) {
    const bool right = key / experts == layer && uses_[key - first];
    if (right) reader_->hurry(transfer_of(key)), arriving_.push_back(key);
    else abandon(key);
  }
  prefetched_.clear();
  for (int expert = 0; expert < experts; ++expert) {
    const int key = first + expert;
    if (held[key] && uses_[expert]) ready_.push_back(key);
    else if (held[key] && !stays_[expert]) release(layer, expert);
    else if (uses_[expert] && slot_of_[key] < 0) missing_.push_back(key);
  }
  feed();
  return ready_.size();
}

void Loader::prefetch(int layer, std::span<const int32_t> predicted) {
  require(layer != layer_ || !remaining(), "this layer is being visited");
  for (int expert : predicted) predicted_.push_back(key_of(layer, expert));
  feed();
}

std::vector<Landed> Loader::next_wave(const Pause& pause, size_t least) {
  const auto has_landed = [&](int key) { return transfer_of(key).over(); };
  const auto has_stopped = [&](int slot) { return slots_[slot]->transfer.over(); };
  for (;;) {
    feed();
    for (size_t i = 0; i < arriving_.size();) {
      const int key = arriving_[i];
      if (!has_landed(key) && ++i) continue;
      if (const Failure& it = transfer_of(key).failure(); it.cause) throw Failure{it.cause, it.descriptor, it.offset, key, it.run};
      held[key] = true, ready_.push_back(key), arriving_.erase(arriving_.begin() + i);
    }
    const bool wants_slot = !missing_.empty() || !predicted_.empty();
    if (ready_.size() >= least || (arriving_.empty() && (!ready_.empty() || missing_.empty() || abandoned_.empty()))) break;
    const ptrdiff_t more = std::clamp<size_t>(arriving_.size(), 1, least - ready_.size());
    reader_->wait([&] {
      return std::count_if(arriving_.begin(), arriving_.end(), has_landed) >= more ||
             (wants_slot && std::any_of(abandoned_.begin(), abandoned_.end(), has_stopped));
    }, pause);
  }
  // Those that will not stay go first, since each frees a slot.
  std::stable_partition(ready_.begin(), ready_.end(), [&](int key) { return !stays_[key % experts]; });
  std::vector<Landed> wave;
  for (int uses = 0; wave.size() < ready_.size() && uses < kWaveUses; uses += uses_[wave.back().expert]) {
    const int key = ready_[wave.size()];
    const Slot& slot = *slots_[slot_of_[key]];
    wave.push_back({key % experts, slot.number, slot.memory, slot.size});
    if (!stays_[key % experts] || misplaced(key)) passing_.push_back(key);
  }
  ready_.erase(ready_.begin(), ready_.begin() + wave.size());
  return wave;
}

void Loader::recycle() {
  std::erase_if(passing_, [&](int key) { return !stays_[key % experts] && (release(key / experts, key % experts), true); });
  for (int key : passing_)
    if (!move_home(key)) release(key / experts, key % experts);
  passing_.clear();
  feed();
}

void Loader::settle() {
  if (reader_->forked()) return;
  for (const auto* keys : {&arriving_, &prefetched_})
    for (int key : *keys) abandon(key);
  for (int key : ready_)
    if (misplaced(key)) passing_.push_back(key);
  ready_.clear(), arriving_.clear(), prefetched_.clear(), missing_.clear(), predicted_.clear();
  reader_->wait([&] {
    return std::all_of(abandoned_.begin(), abandoned_.end(), [&](int slot) { return slots_[slot]->transfer.over(); });
  });
  recycle();
}

}  // namespace firewing
