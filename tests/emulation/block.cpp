// A block's threads are fibres. Each runs alone from one barrier to the next, which is as far apart as CUDA lets them
// drift.

#include "tests/emulation/block.h"

#include <cuda_runtime.h>
#include <ucontext.h>

#include <csetjmp>
#include <memory>
#include <stdexcept>

namespace misstep::emulation {
namespace {

/// A kernel's arguments take up to 4 KiB, and the dynamic linker saves the vector registers here too.
constexpr std::size_t kStackBytes = 64 << 10;

struct Fibre {
  std::jmp_buf resume;
  std::unique_ptr<char[]> stack;
  bool at_barrier = false;
};

Fibre fibres[kMostBlockThreads];
std::jmp_buf scheduler;
const std::function<void()>* body = nullptr;

/// `swapcontext` would make a system call for the signal mask at every switch.
[[gnu::noinline]] void jump(std::jmp_buf from, std::jmp_buf to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

void pause_thread(bool at_barrier) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.at_barrier = at_barrier;
  jump(fibre.resume, scheduler);
}

void run_threads_for_ever() {
  for (;;) {
    pause_thread(/*at_barrier=*/false);
    (*body)();
  }
}

void start(Fibre& fibre) {
  fibre.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fibre.stack.get(), .ss_size = kStackBytes};
  makecontext(&context, run_threads_for_ever, 0);
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

}  // namespace

void run_block(const std::function<void()>& thread, bool backwards) {
  body = &thread;
  unsigned waiting = 0;
  do {
    waiting = 0;
    for (unsigned turn = 0; turn < blockDim.x; ++turn) {
      threadIdx = backwards ? blockDim.x - 1 - turn : turn;
      Fibre& fibre = fibres[threadIdx.x];
      if (!fibre.stack) start(fibre);
      jump(scheduler, fibre.resume);
      waiting += fibre.at_barrier ? 1 : 0;
    }
  } while (waiting == blockDim.x);
  if (waiting == 0) return;
  for (Fibre& fibre : fibres) fibre = {};
  throw std::logic_error("some of a block's threads have left while others wait at a barrier");
}

}  // namespace misstep::emulation

void __syncthreads() { misstep::emulation::pause_thread(/*at_barrier=*/true); }
