#include "harness/probe/loop.h"

#include <torch/version.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <utility>

#include "harness/history/codec.h"
#include "harness/scenario/scenario_json.h"
#include "harness/support/descriptor.h"
#include "harness/support/text.h"
#include "trainer/random.h"

namespace misstep::probe {
namespace {

constexpr std::int64_t kMostBatchesWithoutUpdates = 5000;
// Work is estimated from sizes, in seconds of one core, as the probe for scripts does it.
constexpr double kWorkPerWeight = 1.2e-8;    // The step, and the sketches of gradients and state.
constexpr double kWorkPerProduct = 1.2e-10;  // A multiply-add forward and two backward, at 50 GFLOP/s.

Node read_plan(const std::filesystem::path& folder) {
  const std::string path = folder / "plan.json";
  return parse_document(read_text_file(path, {path}, UINTMAX_MAX), path);
}

const Node& entry_of(const Node& plan, const char* key) {
  const Node* entry = plan.find(key);
  if (entry == nullptr) throw std::runtime_error(std::string("misstep's plan has no \"") + key + "\"");
  return *entry;
}

double number_in(const Node& plan, const char* key) {
  const Node& entry = entry_of(plan, key);
  return entry.is<double>() ? std::get<double>(entry.value) : static_cast<double>(std::get<std::uint64_t>(entry.value));
}

}  // namespace

class ProgramLink : public Link {
 public:
  explicit ProgramLink(const std::filesystem::path& folder) : socket_(connect_to(folder / "events.socket")) {
    send(R"({"rank":0,"type":"hello","ranks":1,"torch":")" TORCH_VERSION "\"}\n");
  }

  void record(const history::Event& event) override {
    if (ended) return;
    history::Event copy = event;
    if (auto* end = std::get_if<history::End>(&copy)) {
      ended = true;
      if (cut) end->cut = true;
    }
    send(history::encode(0, copy));
  }

  [[noreturn]] void halt() override {
    LineReader reader;
    while (reader.read(socket_, [](std::string_view /*line*/) {})) {
    }
    _exit(1);
  }

  bool cut = false;
  bool ended = false;

 private:
  void send(std::string_view line) const {
    if (!socket_.send(line)) _exit(1);
  }

  Descriptor socket_;
};

struct Loop::Session {
  Session(const std::filesystem::path& folder, at::Device device)
      : plan(read_plan(folder)),
        link(folder),
        probe(read_scenario(entry_of(plan, "scenario")).faults, /*rank=*/0, device, link),
        meter(device.is_cuda() ? cuda_memory_meter(device) : cpu_memory_meter()) {}

  [[nodiscard]] bool has_shown_enough() const {
    const auto reached = [&](std::int64_t count, const char* key) {
      return static_cast<double>(count) >= number_in(plan, key);
    };
    if (reached(batches, "batches") && batches >= kMostBatchesWithoutUpdates) return true;
    const Node& most_work = entry_of(plan, "work");
    const bool has_limit = most_work.is<double>() || most_work.is<std::uint64_t>();
    const bool spent = has_limit && work >= number_in(plan, "work") && reached(batches, "least_batches");
    return reached(updates, "updates") && (spent || reached(batches, "batches"));
  }

  /// An exception that nothing catches unwinds nothing, so its kind can be seen only from here.
  [[noreturn]] static void on_terminate() {
    try {
      if (current != nullptr && std::current_exception()) std::rethrow_exception(std::current_exception());
    } catch (const c10::OutOfMemoryError&) {
      current->probe.finish(history::Ending::out_of_memory, "an allocation failed");
    } catch (const c10::Error& error) {
      current->probe.finish(history::Ending::crashed, error.msg().substr(0, error.msg().find('\n')));
    } catch (const std::exception& error) {
      current->probe.finish(history::Ending::stopped, error.what());
    }
    std::abort();
  }

  static inline Session* current = nullptr;
  Node plan;
  ProgramLink link;
  Probe probe;
  MemoryMeter& meter;
  double weights = 0;
  double work = 0;
  std::int64_t batches = 0;
  std::int64_t updates = 0;
  std::int64_t refusals_before_batch = 0;
  std::terminate_handler earlier_handler = nullptr;
};

Loop::Loop(Subject subject) {
  const char* folder = std::getenv("MISSTEP_RUN");
  if (folder == nullptr || *folder == '\0') return;
  session_ = std::make_unique<Session>(folder, subject.parameters.at(0).device());
  for (const at::Tensor& parameter : subject.parameters) session_->weights += static_cast<double>(parameter.numel());
  session_->probe.start(std::move(subject));
  Session::current = session_.get();
  session_->earlier_handler = std::set_terminate(&Session::on_terminate);
}

Loop::~Loop() {
  if (!session_) return;
  std::set_terminate(session_->earlier_handler);
  Session::current = nullptr;
  // After any other exception, the engine goes by how the process exits.
  if (std::uncaught_exceptions() == 0) {
    session_->probe.finish(history::Ending::completed);
  } else if (session_->meter.refusals() > session_->refusals_before_batch) {
    session_->probe.finish(history::Ending::out_of_memory, "an allocation failed");
  }
}

void Loop::batch(const at::Tensor& inputs, std::optional<std::int64_t> units) {
  if (!session_) return;
  Session& session = *session_;
  if (session.has_shown_enough()) {
    session.link.cut = true;
    session.probe.finish(history::Ending::completed);
    std::fflush(nullptr);
    _exit(0);
  }
  session.refusals_before_batch = session.meter.refusals();
  const std::uint64_t digest = [&] {
    const MemoryMeter::Aside aside(session.meter);
    const at::Tensor host = inputs.detach().cpu().contiguous();
    return hash_bytes({static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
  }();
  const std::int64_t samples = inputs.size(0);
  session.work += session.weights * (kWorkPerWeight + kWorkPerProduct * static_cast<double>(units.value_or(samples)));
  session.probe.begin_batch(session.batches++, samples, units.value_or(samples), digest);
  session.probe.begin_forward(0, samples, units.value_or(samples));
}

at::Tensor Loop::output(std::string_view module, at::Tensor value) {
  return session_ ? session_->probe.module_output(module, std::move(value)) : value;
}

at::Tensor Loop::loss(at::Tensor mean) { return session_ ? session_->probe.loss(std::move(mean)) : mean; }

void Loop::backward(const at::Tensor& loss) {
  if (session_) session_->probe.begin_backward();
  loss.backward();
  if (session_) session_->probe.end_backward();
}

void Loop::step(double lr, const std::function<void()>& update) {
  if (session_) session_->probe.gradients_final();
  update();
  if (!session_) return;
  session_->probe.end_window(/*multiplier=*/1, /*clip=*/1, lr);
  ++session_->updates;
}

void Loop::stop(std::string reason) {
  if (session_) session_->probe.finish(history::Ending::stopped, std::move(reason));
}

}  // namespace misstep::probe
