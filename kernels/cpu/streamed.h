// A layer's experts in one call: each is multiplied as it lands, and the results are added in the router's order.
#pragma once

#include "../reader/python.h"
#include "call.h"
#include "weights.h"

namespace firewing {

static_assert(Loader::kSlack == kSlackBytes);

// Where the matrices of each expert lie in its slot: gate, up and down, and then their biases if any expert has them.
// Python writes it as a table of int32 [layers * experts, 3 or 6, 4]. A bias that is missing has the encoding -1.
struct Places {
  struct Place { int32_t encoding, offsets[3]; };
  std::vector<Matrix> encodings;
  std::vector<Place> places;
  Index each;

  Expert expert(Index key, const uint8_t* memory, Index bytes) const {
    const auto matrix = [&](Index i) {
      const Place it = i < each ? places.at(key * each + i) : Place{-1};
      return i >= 3 && it.encoding < 0 ? Matrix{} : placed(encodings.at(it.encoding), memory, bytes, std::span<const int32_t>(it.offsets));
    };
    return {matrix(0), matrix(1), matrix(2), matrix(3), matrix(4), matrix(5)};
  }
};

// For the visit that the loader has begun with `chosen` [rows, top].
inline void mix_streamed(const Kernels& kernels, Loader& loader, const Places& places, const float* x, const int32_t* chosen,
                         const float* weights, Index rows, Index top, Index width, Activation gate, int planes, float* results, float* out) {
  std::vector<std::vector<int32_t>> pairs_of(loader.experts);
  for (Index pair = 0; pair < rows * top; ++pair) pairs_of.at(chosen[pair]).push_back(pair);
  std::vector<const float*> terms(rows * top);
  Index done = 0;
  for (auto heeded = Clock::now(); loader.remaining(); loader.recycle()) {
    std::vector<Expert> experts;
    std::vector<int32_t> sources, numbers;
    for (const Landed& landed : loader.next_wave(heed_signals)) {
      for (int32_t pair : pairs_of[landed.expert]) {
        terms[pair] = results + (done + sources.size()) * width;
        sources.push_back(pair / top), numbers.push_back(experts.size());
      }
      experts.push_back(places.expert(Index(loader.layer()) * loader.experts + landed.expert, landed.memory, landed.size + Loader::kSlack));
      require(fits(experts.back(), experts[0].gate.rows, width), "the input does not match the experts");
    }
    require(!experts.empty(), "the cache has no slot");
    timed([&] { kernels.expert_mlp(x, experts, sources.data(), numbers.data(), sources.size(), gate, planes, results + done * width); });
    done += sources.size();
    if (Clock::now() - heeded > std::chrono::milliseconds(20)) heed_signals(), heeded = Clock::now();
  }
  require(done == rows * top, "the visit is for other experts");
  timed([&] { kernels.mix(terms.data(), weights, rows, top, width, out); });
}

}  // namespace firewing
