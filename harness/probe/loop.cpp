#include "harness/probe/loop.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iterator>
#include <set>
#include <utility>

#include "harness/probe/program_plan.h"
#include "trainer/distributed/communicator.h"
#include "trainer/random.h"

namespace misstep::probe {
namespace {

// Work is estimated from sizes, in seconds of one core, as the probe for scripts does it.
constexpr double kWorkPerWeight = 1.2e-8;    // The step, and the sketches of gradients and state.
constexpr double kWorkPerProduct = 1.2e-10;  // A multiply-add forward and two backward, at 50 GFLOP/s.

/// The file is named as the compiler was given it or, if it lies under the working folder, from there.
std::string text_of(const Loop::Line& line) {
  static const std::string kHere = (std::filesystem::current_path() / "").string();
  std::string_view file = line.file_name();
  if (file.starts_with(kHere)) file.remove_prefix(kHere.size());
  return std::string(file) + ":" + std::to_string(line.line());
}

bool catches_sigterm() {
  struct sigaction action{};
  return sigaction(SIGTERM, nullptr, &action) == 0 && action.sa_handler != SIG_DFL;
}

std::vector<at::Tensor> state_of(const Subject& subject) {
  std::vector<at::Tensor> tensors = subject.parameters;
  for (const Subject::Tensors* part : {&subject.first_moments, &subject.other_optimizer_state, &subject.ema}) {
    if (*part) std::ranges::copy((*part)(), std::back_inserter(tensors));
  }
  return tensors;
}

}  // namespace

struct Loop::Session {
  Session(const std::filesystem::path& folder, Subject subject, at::Device device)
      : folder(folder),
        subject(std::move(subject)),
        plan(ProgramPlan::load(folder)),
        link(link_from_program({folder}, place.rank, place.size)),
        probe(plan.faults, place.rank, device, *link),
        meter(device.is_cuda() ? cuda_memory_meter(device) : cpu_memory_meter()) {
    if (plan.worsens) probe.injector().worsen_metrics();
  }

  void start() {
    count_earlier_memory();
    for (const at::Tensor& parameter : subject.parameters) weights += static_cast<double>(parameter.numel());
    const MemoryMeter::Aside aside(meter);
    if (subject.loss_scale.defined()) subject.loss_scale.mul_(plan.scale_factor);
    for (const std::size_t starved : plan.spoilt) subject.parameters.at(starved).variable_data().fill_(NAN);
    probe.start(subject);
  }

  /// The model is built before its loop, and so before the meter is there.
  void count_earlier_memory() {
    std::vector<at::Tensor> tensors = state_of(subject);
    for (const auto& [name, tensor] : subject.model_parameters) tensors.push_back(tensor);
    if (subject.buffers) std::ranges::copy(subject.buffers(), std::back_inserter(tensors));
    std::set<const c10::StorageImpl*> storages;
    for (const at::Tensor& tensor : tensors) {
      if (tensor.defined() && tensor.has_storage()) storages.insert(tensor.storage().unsafeGetStorageImpl());
    }
    for (const c10::StorageImpl* storage : storages) meter.adopt(*storage);
  }

  /// Gives the digest of the whole batch.
  std::string list_samples(const at::Tensor& inputs) {
    const MemoryMeter::Aside aside(meter);
    const at::Tensor host = inputs.detach().cpu().contiguous();
    const std::string_view bytes(static_cast<const char*>(host.const_data_ptr()), host.nbytes());
    std::vector<std::int64_t> rows;
    for (std::int64_t row = 0; row < host.size(0) && probe.lists_samples(); ++row) {
      const std::size_t size = bytes.size() / host.size(0);
      rows.push_back(static_cast<std::int64_t>(hash_bytes(bytes.substr(row * size, size)) >> kBitsBeyondJson));
    }
    probe.drew(batches, rows);
    return std::to_string(hash_bytes(bytes));
  }

  void finish(history::End end) {
    if (place.rank == 0) ProgramPlan::mark_starved(folder, probe.starved());
    if (catches_sigterm()) end.catches_sigterm = true;
    const bool leaves_peers = place.size > 1 && (end.cut || end.ending != history::Ending::completed);
    std::fflush(nullptr);
    probe.finish(std::move(end));
    // They would fail on a broken connection.
    if (leaves_peers) link->halt();
  }

  /// An exception that nothing catches unwinds nothing, so its kind can be seen only from here.
  [[noreturn]] static void on_terminate() {
    try {
      if (current != nullptr && std::current_exception()) std::rethrow_exception(std::current_exception());
    } catch (const c10::OutOfMemoryError&) {
      current->finish({history::Ending::out_of_memory, "an allocation failed"});
    } catch (const c10::Error& error) {
      current->finish({history::Ending::crashed, error.msg().substr(0, error.msg().find('\n'))});
    } catch (const std::exception& error) {
      current->finish({history::Ending::stopped, error.what()});
    }
    std::abort();
  }

  /// A JSON reader may keep only 53 bits of a number.
  static constexpr int kBitsBeyondJson = 11;
  static inline Session* current = nullptr;
  std::filesystem::path folder;
  Subject subject;
  Placement place = torchrun_placement();
  ProgramPlan plan;
  std::unique_ptr<Link> link;
  Probe probe;
  MemoryMeter& meter;
  double weights = 0;
  double work = 0;
  std::int64_t batches = 0;
  std::int64_t updates = 0;
  std::optional<std::int64_t> epoch;
  std::int64_t batches_at_evaluation = 0;
  std::int64_t refusals_before_batch = 0;
  std::terminate_handler earlier_handler = nullptr;
};

Loop::Loop(Subject subject) {
  const char* folder = std::getenv("MISSTEP_RUN");
  if (folder == nullptr || *folder == '\0') return;
  const at::Device device = subject.parameters.at(0).device();
  session_ = std::make_unique<Session>(folder, std::move(subject), device);
  Session::current = session_.get();
  session_->earlier_handler = std::set_terminate(&Session::on_terminate);
}

Loop::~Loop() {
  if (!session_) return;
  std::set_terminate(session_->earlier_handler);
  Session::current = nullptr;
  // After any other exception, the engine goes by how the process exits.
  if (std::uncaught_exceptions() == 0) {
    session_->finish({history::Ending::completed});
  } else if (session_->meter.refusals() > session_->refusals_before_batch) {
    session_->finish({history::Ending::out_of_memory, "an allocation failed"});
  }
}

void Loop::epoch(Order order, Line line) {
  if (!session_) return;
  session_->epoch = session_->epoch.value_or(-1) + 1;
  session_->probe.at(text_of(line));
  session_->probe.end_epoch();
  session_->probe.begin_epoch({.shuffles = order != Order::fixed, .replacement = order == Order::with_replacement});
}

void Loop::batch(const at::Tensor& inputs, std::optional<std::int64_t> units, Line line) {
  if (!session_) return;
  Session& session = *session_;
  if (session.batches == 0) session.start();
  if (session.plan.is_spent(session.batches, session.updates, session.work)) {
    session.finish({.ending = history::Ending::completed, .cut = true});
    _exit(0);
  }
  session.refusals_before_batch = session.meter.refusals();
  const std::int64_t samples = inputs.size(0);
  history::Batch batch{.batch = session.batches,
                       .samples = samples,
                       .units = units.value_or(samples),
                       .data = session.list_samples(inputs),
                       .epoch = session.epoch,
                       .random = session.probe.generator_digest()};
  ++session.batches;
  session.work += session.weights * (kWorkPerWeight + kWorkPerProduct * static_cast<double>(batch.units));
  session.probe.at(text_of(line));
  session.probe.begin_batch(std::move(batch));
  session.probe.begin_forward(0, samples, units.value_or(samples));
}

at::Tensor Loop::output(std::string_view module, at::Tensor value) {
  return session_ ? session_->probe.module_output(module, std::move(value)) : value;
}

at::Tensor Loop::loss(at::Tensor mean, Line line) {
  if (!session_) return mean;
  session_->probe.at(text_of(line));
  return session_->probe.loss(std::move(mean));
}

void Loop::backward(const at::Tensor& loss, Line line) {
  if (!session_) return loss.backward();
  session_->probe.at(text_of(line));
  session_->probe.begin_backward();
  loss.backward();
  session_->probe.end_backward();
}

void Loop::step(double lr, const std::function<void()>& update, Line line) {
  if (!session_) return update();
  Probe& probe = session_->probe;
  probe.at(text_of(line));
  const bool rewrites_gradient = session_->subject.loss_scale.defined() || session_->place.size > 1;
  rewrites_gradient ? probe.gradients_complete() : probe.gradients_final();
  update();
  probe.end_window(/*multiplier=*/1, /*clip=*/1, lr);
  ++session_->updates;
}

void Loop::collective(std::string op, const at::Tensor& tensor, const std::function<void()>& enter, Line line) {
  if (session_ && session_->place.size > 1) {
    session_->probe.at(text_of(line));
    session_->probe.collective(std::move(op), /*purpose=*/"", tensor);
  }
  enter();
}

double Loop::evaluate(const std::function<double()>& measure, Line line) {
  if (!session_ || session_->batches == 0) return measure();
  Session& session = *session_;
  session.probe.begin_evaluation();
  const double loss = measure();
  session.probe.at(text_of(line));
  return session.probe.validation_loss(loss, /*units=*/1, std::exchange(session.batches_at_evaluation, session.batches),
                                       session.batches - 1);
}

void Loop::saved(const std::filesystem::path& file, Line line) {
  if (!session_ || session_->batches == 0) return;
  Probe& probe = session_->probe;
  if (probe.injector().kills_in_save()) std::filesystem::resize_file(file, std::filesystem::file_size(file) / 2);
  probe.files_tidied();
  probe.saving();
  probe.at(text_of(line));
  probe.file_saved(file, text_of(line), [this] { return state_of(session_->subject); });
}

void Loop::stop(std::string reason, Line line) {
  if (session_)
    session_->finish({.ending = history::Ending::stopped, .reason = std::move(reason), .source = text_of(line)});
}

}  // namespace misstep::probe
