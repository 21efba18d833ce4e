// The reader and the loader on a made-up disk that is slow, short and faulty at random. test_reads.py builds it with sanitizers.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <set>

#include "loader.cpp"
#include "reader.cpp"

using namespace firewing;

#define CHECK(holds) ((holds) ? void() : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #holds), std::abort()))

constexpr int kPage = 64, kLayers = 3, kExperts = 12, kRecord = 700, kSecond = 512, kSlot = 1024;
const std::vector<int64_t> kSizes{896, kSlot, 896};
std::atomic<bool> faulty{false};

uint8_t byte_at(int64_t offset) { return offset * 2654435761u >> 13; }

ssize_t disk(int, void* into, size_t size, off_t offset) {
  thread_local std::minstd_rand random(std::hash<std::thread::id>()(std::this_thread::get_id()));
  CHECK(offset % kPage == 0 && size % kPage == 0);
  if (random() % 4 == 0) usleep(random() % 200);
  if (random() % 4 == 0 && size > kPage) size = kPage + random() % (size - kPage);
  for (size_t i = 0; i < size; ++i) static_cast<uint8_t*>(into)[i] = byte_at(offset + i);
  if (faulty && random() % 150 == 0) return errno = EIO, random() % 2 ? -1 : 0;
  if (faulty && random() % 150 == 0) std::memset(into, 0, size);
  return size;
}

uint64_t checksum(const void* bytes, size_t size) { return std::hash<std::string_view>()({static_cast<const char*>(bytes), size}); }

Run run_of(int64_t offset, int64_t size, int64_t place, bool moved) {
  std::vector<uint8_t> bytes;
  for (int64_t i = 0; i < size; ++i) bytes.push_back(byte_at(offset + i));
  return {0, offset, size, place, moved, true, int64_t(checksum(bytes.data(), size))};
}

void check_bytes(int key, const uint8_t* memory) {
  for (int i = 0; i < 400; ++i) CHECK(memory[key * kRecord % kPage + i] == byte_at(key * kRecord + i));
  for (int i = 0; i < 300; ++i) CHECK(memory[kSecond + i] == byte_at(key * kRecord + 400 + i));
}

// Returns how many visits failed.
int visit_at_random(unsigned seed) {
  std::minstd_rand random(seed);
  const int slots = 2 + random() % 20, share = (slots - 2) / kLayers, small = 2 * share;
  std::vector<Run> runs;
  std::vector<int64_t> starts{0};
  for (int key = 0; key < kLayers * kExperts; ++key) {
    runs.insert(runs.end(), {run_of(key * kRecord, 400, 0, false), run_of(key * kRecord + 400, 300, kSecond, true)});
    starts.push_back(runs.size());
  }
  std::vector<std::vector<uint8_t>> memory;
  for (int slot = 0; slot < slots; ++slot) memory.emplace_back(kSizes[slot >= small]);
  const auto reader = std::make_shared<Reader>(Reader::Settings{1 + int(random() % 6), 2, kPage, 2 * kPage, checksum, disk});
  Loader loader(reader, kLayers, kExperts, runs, starts, kSizes);
  for (int slot = 0; slot < slots; ++slot) loader.add(slot, memory[slot].data(), memory[slot].size());
  const auto some = [&] {
    std::vector<int32_t> experts(1 + random() % 8);
    for (int32_t& expert : experts) expert = random() % kExperts;
    return experts;
  };
  int failures = 0;
  for (int visit = 0; visit < 60; ++visit) {
    const int layer = visit % kLayers;
    std::vector<double> scores(kExperts);
    for (double& score : scores) score = random() % 5;
    const auto chosen = some();
    std::set<int> due(chosen.begin(), chosen.end());
    loader.begin(layer, chosen, scores, share);
    loader.prefetch((layer + 1) % kLayers, some());
    try {
      while (loader.remaining() && random() % 40) {  // or else the visit is broken off
        const auto wave = loader.next_wave({}, 1 + random() % 4);
        CHECK(!wave.empty());
        if (random() % 4 == 0) usleep(100);
        for (const Landed& it : wave) CHECK(due.erase(it.expert)), check_bytes(layer * kExperts + it.expert, it.memory);
        loader.recycle();
      }
      CHECK(int(due.size()) == loader.remaining());
    } catch (const Failure& failure) {
      CHECK(faulty && due.count(failure.key - layer * kExperts) && !loader.held[failure.key]), ++failures;
    }
    if (!loader.remaining()) continue;
    loader.settle();
    int held = 0;
    for (int key = 0; key < kLayers * kExperts; ++key) {
      if (loader.held[key]) CHECK((loader.slot_of(key / kExperts, key % kExperts) >= small) == (key / kExperts == 1));
      if (loader.held[key]) check_bytes(key, memory[loader.slot_of(key / kExperts, key % kExperts)].data());
      if (loader.held[key] && key / kExperts == layer) loader.release(layer, key % kExperts);
      held += loader.held[key];
    }
    CHECK(held + int(loader.free().at(kSizes[0]).size() + loader.free().at(kSlot).size()) == slots);
  }
  if (seed % 2) reader->close();  // with prefetches in flight
  return failures;
}

// On one thread, a demand that comes during a long prefetch waits for a single chunk of it.
void check_that_demands_go_first() {
  static std::vector<off_t> order;
  static std::atomic<bool> begun{false}, demanded{false};
  const Pread noting = [](int, void*, size_t size, off_t offset) -> ssize_t {
    for (begun = true; !demanded;) usleep(100);
    return order.push_back(offset), size;
  };
  Reader reader({1, 1, kPage, kPage, nullptr, noting});
  const Run long_run{0, 0, 3 * kPage, 0, 0, 0, 0}, short_run{0, 9 * kPage, kPage, 3 * kPage, 0, 0, 0};
  uint8_t memory[4 * kPage];
  Transfer prefetch, demand;
  reader.start(prefetch, {&long_run, 1}, memory, false);
  while (!begun) usleep(100);
  reader.start(demand, {&short_run, 1}, memory, true), demanded = true;
  reader.wait([&] { return prefetch.over() && demand.over(); });
  CHECK((order == std::vector<off_t>{0, 9 * kPage, kPage, 2 * kPage}));
}

int main() {
  check_that_demands_go_first();
  int failures = 0;
  for (unsigned seed = 1; seed <= 40; ++seed) faulty = seed > 20, failures += visit_at_random(seed);
  CHECK(failures > 0);
}
