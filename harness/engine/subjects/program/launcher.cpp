#include "harness/engine/subjects/program/launcher.h"

#include <fmt/format.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdlib>
#include <system_error>

#include "harness/engine/subjects/program/environment.h"
#include "harness/engine/subjects/program/prepared_start.h"
#include "harness/support/installation.h"
#include "harness/support/json_writer.h"
#include "harness/support/secrets.h"

namespace misstep::engine::program {
namespace {

/// No connection if the server has died, which shows as a process that could not be started.
Descriptor ask_server(const std::filesystem::path& socket, const std::string& request) {
  try {
    Descriptor connection = connect_to(socket);
    std::ignore = connection.send(request + '\n');
    return connection;
  } catch (const std::system_error&) {
    return {};
  }
}

/// One that the kernel has just had free on the loopback interface, or 0.
int free_port() {
  const Descriptor probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot make a socket");
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* any = reinterpret_cast<sockaddr*>(&address);
  return bind(probe.number(), any, size) == 0 && getsockname(probe.number(), any, &size) == 0 ? ntohs(address.sin_port)
                                                                                              : 0;
}

}  // namespace

Launcher::Launcher(const Scenario& scenario)
    : command_(parse_command(reveal_secrets(scenario.program.command), scenario.program.directory)),
      program_(scenario.program),
      ranks_(program_.declares("ranks") ? scenario.trainer.ranks : command_.ranks.value_or(1)) {}

std::filesystem::path Launcher::output_of(const std::filesystem::path& folder, int rank) {
  return folder / fmt::format("rank{}.log", rank);
}

std::filesystem::path Launcher::server_socket(int rank) const {
  return folder_.path() / fmt::format("{}.socket", rank);
}

Variables Launcher::variables_of(int rank, const std::filesystem::path& folder,
                                 const std::filesystem::path& shadow) const {
  Variables variables = guarded_entry("misstep.probe", shadow, folder);
  const std::filesystem::path kernels = folder_.path() / "kernels";
  leave_unguarded(kernels, variables);
  variables.merge(Variables{
      {"PWD", program_.directory},
      {"MISSTEP_FOLD_LIBRARY", (installation_prefix() / "lib/misstep/libmisstep-fold.so").string()},
      {"MISSTEP_ALLOCATOR_LIBRARY", (installation_prefix() / "lib/misstep/libmisstep-allocator.so").string()},
      {"PYTHONUNBUFFERED", "1"},
      {"MPLBACKEND", "agg"},
      {"GLOO_SOCKET_IFNAME", "lo"},
      {"NCCL_SOCKET_IFNAME", "lo"},
      // All runs share the kernels. A pool of compilers would keep a run from being forked.
      {"TORCHINDUCTOR_CACHE_DIR", kernels.string()},
      {"TORCHINDUCTOR_COMPILE_THREADS", "1"},
      // Otherwise asking whether there is a GPU starts CUDA, which does not survive a fork.
      {"PYTORCH_NVML_BASED_CUDA_CHECK", "1"},
      // The number of threads stays, as sums depend on it. Idle ones must not spin while another case needs the core.
      {"OMP_WAIT_POLICY", "passive"},
      {"KMP_BLOCKTIME", "0"},
  });
  // cuBLAS is deterministic only with a fixed workspace, and reads this when it starts.
  if (std::getenv("CUBLAS_WORKSPACE_CONFIG") == nullptr) variables["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8";
  if (program_.hides_gpu) variables["CUDA_VISIBLE_DEVICES"] = "";
  if (ranks_ == 1 && !command_.ranks && !program_.declares("ranks")) return variables;
  for (const char* name : {"RANK", "LOCAL_RANK", "ROLE_RANK"}) variables[name] = std::to_string(rank);
  for (const char* name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"})
    variables[name] = std::to_string(ranks_);
  // A script's ranks meet through a file, so for them the port is only there to be read.
  variables.merge(Variables{{"GROUP_RANK", "0"},
                            {"GROUP_WORLD_SIZE", "1"},
                            {"MASTER_ADDR", "127.0.0.1"},
                            {"MASTER_PORT", "29500"},
                            {"TORCHELASTIC_RUN_ID", "misstep"},
                            {"TORCHELASTIC_RESTART_COUNT", "0"},
                            {"TORCHELASTIC_MAX_RESTARTS", "0"}});
  if (ranks_ > 1 && std::getenv("OMP_NUM_THREADS") == nullptr) variables["OMP_NUM_THREADS"] = "1";
  return variables;
}

/// One for each rank, because a framework may fix its rank as it is imported.
void Launcher::start_servers() {
  const std::lock_guard lock(starting_servers_);
  if (std::ssize(servers_) == ranks_) return;
  servers_.clear();
  std::vector<std::string> words = command_.python;
  words.insert(words.end(), {"-m", "misstep.probe"});
  words.insert(words.end(), command_.program.begin(), command_.program.end());
  for (int rank = 0; rank < ranks_; ++rank) {
    const Invocation server{words, program_.directory, variables_of(rank, folder_.path(), folder_.path() / "shadow")};
    std::filesystem::remove(server_socket(rank));
    servers_.push_back(
        std::make_unique<Process>(server, output_of(folder_.path(), rank), listen_at(server_socket(rank))));
  }
}

void Launcher::hide_gpus() {
  program_.hides_gpu = true;
  servers_.clear();
}

std::vector<std::unique_ptr<Process>> Launcher::start(const std::filesystem::path& folder, const Plan& plan) {
  const bool forks = plan.prepared || (plan.fork && !command_.python.empty());
  if (plan.prepared) copy_prepared_files(*plan.prepared, folder);
  if (forks && !plan.prepared) start_servers();
  // A LibTorch program does listen on it, and cases run side by side.
  const int port = ranks_ > 1 && command_.python.empty() ? free_port() : 0;
  std::vector<std::unique_ptr<Process>> processes;
  for (int rank = 0; rank < ranks_; ++rank) {
    Variables variables = variables_of(rank, folder, plan.resumes.value_or(folder) / "shadow");
    if (port > 0) variables["MASTER_PORT"] = std::to_string(port);
    variables["MISSTEP_RUN"] = folder.string();
    variables["MISSTEP_SEED"] = std::to_string(plan.seed);
    std::vector<std::string> arguments = plan.resumes ? reveal_secrets(program_.resume) : std::vector<std::string>{};
    if (command_.takes_local_rank) arguments.push_back(fmt::format("--local-rank={}", rank));
    if (!forks) {
      std::vector<std::string> words = command_.whole();
      words.insert(words.end(), arguments.begin(), arguments.end());
      processes.push_back(
          std::make_unique<Process>(Invocation{words, program_.directory, variables}, output_of(folder, rank)));
      continue;
    }
    JsonWriter request;
    request.object([&] {
      request.field("output", output_of(folder, rank).string());
      request.field("journal", plan.learned ? *plan.learned + "/imports" : "");
      request.field("arguments", arguments);
      request.key("environment").object([&] {
        for (const auto& [name, value] : variables) request.field(name, value);
      });
    });
    const std::filesystem::path server = plan.prepared ? *plan.prepared / kPreparedSocket : server_socket(rank);
    processes.push_back(std::make_unique<Process>(ask_server(server, request.take())));
  }
  return processes;
}

}  // namespace misstep::engine::program
