#include "harness/engine/interrupt.h"

#include <sys/eventfd.h>

#include <atomic>
#include <csignal>

namespace misstep::engine {
namespace {

std::atomic<bool> raised = false;
std::atomic<int> descriptor = -1;

void on_signal(int /*signal*/) {
  raised = true;
  eventfd_write(descriptor, 1);
}

}  // namespace

void catch_interrupts() {
  descriptor = eventfd(0, EFD_CLOEXEC);
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  // nohup asks for a hang-up to be ignored.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
  // A reader that closes the pipe, such as head, must not cost the report.
  std::signal(SIGPIPE, SIG_IGN);
}

bool interrupted() { return raised; }

int interrupt_descriptor() { return descriptor; }

}  // namespace misstep::engine
