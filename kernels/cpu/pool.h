// The worker threads and the memory that all kernels share.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace firewing {

void set_thread_count(int count);
int thread_count();

// Calls task(context, i) once for each i below count, on any thread, and returns when all have finished.
// Inside a task, the same thread does them all.
void run_tasks(Index count, void (*task)(const void*, Index), const void* context);

// Memory of the calling thread, 64-byte aligned and kept between calls. Each purpose has its own.
enum class Scratch { inputs, hidden, gated, panel, scales, scores, count };
float* scratch(Scratch purpose, Index floats);

template <class Task>
void parallel_for(Index count, const Task& task) {
  run_tasks(count, [](const void* context, Index i) { (*static_cast<const Task*>(context))(i); }, &task);
}

// parallel_for over light rows: several to a task, so that a task outweighs the cost of handing it out.
template <class Task>
void parallel_rows(Index rows, Index floats_per_row, const Task& task) {
  const Index step = std::max<Index>(1, 16384 / std::max<Index>(1, floats_per_row));
  parallel_for((rows + step - 1) / step, [&](Index i) {
    for (Index row = i * step; row < std::min(rows, (i + 1) * step); ++row) task(row);
  });
}

}  // namespace firewing
