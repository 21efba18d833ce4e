// Direct reads that Linux carries out by itself, with no thread to wake and no core to take from the kernels.
#pragma once

#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <mutex>

namespace firewing {

// One read. Its memory must outlive it, and it does not end before the disk has finished with that memory.
class Read {
 public:
  Read() = default;
  Read(const Read&) = delete;
  ~Read() { wait(); }

  // False if the queue is full or the system refuses, and then nothing was started.
  bool start(int descriptor, int64_t offset, void* into, size_t size) {
    iocb request{}, *list = &request;
    request.aio_data = uint64_t(this), request.aio_lio_opcode = IOCB_CMD_PREAD, request.aio_fildes = descriptor;
    request.aio_buf = uint64_t(into), request.aio_nbytes = size, request.aio_offset = offset;
    if (queue().in_flight >= kDepth) collect(false);
    running_ = true;
    if (++queue().in_flight <= kDepth && syscall(SYS_io_submit, queue().context, 1, &list) == 1) return true;
    --queue().in_flight;
    return running_ = false;
  }

  bool done() {
    if (running_) collect(false);
    return !running_;
  }

  // The bytes read, or minus an error number.
  int64_t wait() {
    while (running_) collect(true);
    return result_;
  }

 private:
  static constexpr int kDepth = 48;  // a layer's experts and the guesses at the next, at two reads each

  // One for the process, because closing one takes tens of milliseconds.
  struct Queue {
    aio_context_t context = 0;
    std::atomic<int> in_flight{0};
    std::mutex collecting;
    Queue() { syscall(SYS_io_setup, kDepth, &context); }
  };

  static Queue& queue() {
    static Queue* instance = new Queue;
    return *instance;
  }

  // Marks the reads that have ended, whoever started them.
  void collect(bool patient) {
    std::unique_lock lock(queue().collecting, std::defer_lock);
    patient ? lock.lock() : void(lock.try_lock());
    if (!lock || (patient && !running_)) return;
    io_event events[kDepth];
    timespec at_once{};
    const long count = syscall(SYS_io_getevents, queue().context, long(patient), long(kDepth), events, patient ? nullptr : &at_once);
    if (count < 0 && errno != EINTR) result_ = -errno, running_ = false;  // a forked child, which has no queue
    for (long i = 0; i < count; ++i, --queue().in_flight) {
      Read& read = *reinterpret_cast<Read*>(events[i].data);
      read.result_ = events[i].res;
      read.running_ = false;
    }
  }

  std::atomic<bool> running_{false};
  int64_t result_ = 0;
};

}  // namespace firewing
