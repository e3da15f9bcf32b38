#include "harness/native/shadow/raw_renames.h"

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <ucontext.h>

#include <atomic>
#include <csignal>
#include <cstddef>
#include <iterator>

#include "harness/native/shadow/operations.h"

namespace misstep::shadow {
namespace {

/// No rename has a sixth argument, so this one marks the file shadow's own calls.
constexpr unsigned kOwnCall = 0x6d737470;
constexpr unsigned kTrapMark = 0x6d73;

#if defined(__x86_64__)
constexpr unsigned kArchitecture = AUDIT_ARCH_X86_64;
constexpr int kPlainRename = SYS_rename;
long argument(const mcontext_t& machine, int index) {
  constexpr int kRegisters[] = {REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8};
  return machine.gregs[kRegisters[index]];
}
void set_result(mcontext_t& machine, long result) { machine.gregs[REG_RAX] = result; }
#elif defined(__aarch64__)
constexpr unsigned kArchitecture = AUDIT_ARCH_AARCH64;
constexpr int kPlainRename = 0xffff;  // There is none.
long argument(const mcontext_t& machine, int index) { return static_cast<long>(machine.regs[index]); }
void set_result(mcontext_t& machine, long result) { machine.regs[0] = result; }
#else
#error "The file shadow supports x86-64 and AArch64."
#endif

void on_trap(int signal, siginfo_t* cause, void* context) {
  if (cause->si_errno != kTrapMark) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
    return;
  }
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  const auto number = [&](int index) { return static_cast<int>(argument(machine, index)); };
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto path = [&](int index) { return reinterpret_cast<const char*>(argument(machine, index)); };
  const unsigned flags = cause->si_syscall == SYS_renameat2 ? number(4) : 0;
  set_result(machine, cause->si_syscall == kPlainRename ? rename_at(AT_FDCWD, path(0), AT_FDCWD, path(1), 0)
                                                        : rename_at(number(0), path(1), number(2), path(3), flags));
}

void handle_traps() {
  struct sigaction action = {};
  action.sa_sigaction = on_trap;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSYS, &action, nullptr);
}

/// A filter outlives exec, and a handler does not.
[[gnu::constructor]] void handle_inherited_traps() {
  if (sys(SYS_prctl, PR_GET_SECCOMP) == SECCOMP_MODE_FILTER) handle_traps();
}

}  // namespace

void trap_raw_renames() {
  static std::atomic<bool> trapping;
  if (trapping.load(std::memory_order_relaxed) || trapping.exchange(true)) return;
  sock_filter steps[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kArchitecture, 0, 7),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kPlainRename, 2, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_renameat, 1, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_renameat2, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[5])),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kOwnCall, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP | kTrapMark),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const sock_fprog filter = {std::size(steps), steps};
  handle_traps();
  sys(SYS_prctl, PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L);
  // Without SPEC_ALLOW, older kernels slow a filtered process down with a mitigation meant for sandboxes.
  sys(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC | SECCOMP_FILTER_FLAG_SPEC_ALLOW, &filter);
}

long rename_entry(int from_folder, const char* from, int to_folder, const char* to, unsigned flags) {
  const long result = sys(flags != 0 ? SYS_renameat2 : SYS_renameat, from_folder, from, to_folder, to, flags, kOwnCall);
  // The mark must not linger in its register, where it would let the next raw rename pass.
  sys(SYS_getpid, 0L, 0L, 0L, 0L, 0L, 0L);
  return result;
}

}  // namespace misstep::shadow
