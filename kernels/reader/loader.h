// Which expert is in which slot, and the reads that change that. One thread uses it, and the reader's do the reading.
// nbs/storage/loaders.ipynb explains the steps of a visit, and has the same class in Python.
#pragma once

#include <map>

#include "reader.h"

namespace firewing {

// An expert that is ready to be multiplied.
struct Landed {
  int expert, slot;
  const uint8_t* memory;
  int64_t size;
};

class Loader {
 public:
  // The record of key `layer * experts + expert` is runs [starts[key], starts[key + 1]). Each layer keeps its experts
  // in slots of its own of the `sizes`. Slots of the largest size are also the staging slots of all layers.
  Loader(std::shared_ptr<Reader> reader, int layers, int experts, std::vector<Run> runs, std::vector<int64_t> starts,
         std::vector<int64_t> sizes);
  Loader(const Loader&) = delete;
  ~Loader();

  // A slot has `size` bytes, and `kSlack` more. The caller numbers it, and keeps its memory until `take_free` gives it back.
  static constexpr int64_t kSlack = 128;
  void add(int number, uint8_t* memory, int64_t size);
  int take_free(int64_t size);  // or -1
  int slot_of(int layer, int expert) const { return slot_of_[key_of(layer, expert)]; }
  void release(int layer, int expert);

  // Starts a visit. Of the experts that are held or chosen, the `share` with the best scores stay. Returns the hits.
  int begin(int layer, std::span<const int32_t> chosen, std::span<const double> scores, int share);
  // Prefetches these experts of a layer, likeliest first, whenever the disk and a slot are not needed for a miss.
  void prefetch(int layer, std::span<const int32_t> predicted);
  // Waits for `least` of the chosen experts, or for all that have slots. There are none only if all have been given, or
  // if `recycle` is due.
  std::vector<Landed> next_wave(const Pause& pause = {}, size_t least = 1);
  // Frees the slots of the waves so far, except for experts that stay. Those leave the staging slots.
  void recycle();
  // Comes to rest from any state: whatever is not held is free.
  void settle();

  int layer() const { return layer_; }
  int remaining() const { return ready_.size() + arriving_.size() + missing_.size(); }
  const std::map<int64_t, std::vector<int>>& free() const { return free_; }

  const int layers, experts;
  int64_t largest = 0;
  std::vector<uint8_t> held;  // [layers, experts]

 private:
  struct Slot {
    int number;
    uint8_t* memory;
    int64_t size;
    Transfer transfer;
  };

  int key_of(int layer, int expert) const;
  Transfer& transfer_of(int key) { return slots_[slot_of_[key]]->transfer; }
  bool misplaced(int key) const { return slots_[slot_of_[key]]->size != sizes_[key / experts]; }
  void set_free(int slot) { free_.at(slots_[slot]->size).push_back(slot); }
  bool start(int key, bool urgent);
  bool move_home(int key);
  void abandon(int key);
  void feed();

  std::shared_ptr<Reader> reader_;
  std::vector<Run> runs_;
  std::vector<int64_t> starts_, sizes_;
  std::vector<std::unique_ptr<Slot>> slots_;
  std::vector<int> slot_of_, abandoned_;  // numbers of slots
  std::map<int64_t, std::vector<int>> free_;  // by size
  std::vector<int> ready_, arriving_, passing_, prefetched_;  // keys
  std::deque<int> missing_, predicted_;
  std::vector<int> uses_;  // of each expert, in this visit
  std::vector<uint8_t> stays_;
  int layer_ = 0;
};

}  // namespace firewing
