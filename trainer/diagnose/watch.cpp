#include "trainer/diagnose/watch.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <string>
#include <utility>

namespace misstep {
namespace {

constexpr std::size_t kRecentWindows = 100;

std::filesystem::path unused_capsule_path(const std::filesystem::path& folder, std::int64_t window, int rank) {
  for (int run = 1;; ++run) {
    const std::string name = "capsule-window" + std::to_string(window) + (run > 1 ? "-" + std::to_string(run) : "");
    std::filesystem::path path = capsule_of_rank(folder / name, rank);
    if (!std::filesystem::exists(path)) return path;
  }
}

}  // namespace

std::filesystem::path capsule_of_rank(const std::filesystem::path& capsule, int rank) {
  const std::string name = capsule.filename();
  return capsule.parent_path() /
         (name.substr(0, name.rfind("-rank")) + "-rank" + std::to_string(rank) + ".safetensors");
}

Watch::Watch(std::filesystem::path folder, const Policy& policy, const Model& model, int rank, Observer& observer)
    : folder_(std::move(folder)),
      policy_(policy),
      model_(model),
      observer_(observer),
      capsule_{.rank = rank, .ranks = policy.ranks, .precision = policy.precision} {
  if (const char* chosen = std::getenv("MISSTEP_WATCH"); chosen != nullptr && *chosen != '\0') folder_ = chosen;
}

void Watch::begin_pass(const Batch& data, std::int64_t batch, std::int64_t first_sample, std::uint64_t seed,
                       double factor) {
  if (!on()) return;
  try {
    // A copy, because a loader may reuse its buffers, and a model may change its batch in place.
    capsule_.passes.push_back({data.clone(), batch, first_sample, seed, factor});
    losses_.emplace_back();
  } catch (const std::exception& error) {
    give_up(error);
  }
}

void Watch::note_loss(const at::Tensor& loss) {
  if (on()) losses_.back() = loss.variable_data();
}

void Watch::forget_pass() {
  if (!on()) return;
  capsule_.passes.pop_back();
  losses_.pop_back();
}

bool Watch::is_routine_overflow(double scale) const {
  if (policy_.precision != Precision::fp16 || !policy_.scaler) return false;
  if (policy_.bad_grads == BadGrads::apply || policy_.bad_grads == BadGrads::stop) return false;
  const ScalerPolicy& scaler = *policy_.scaler;
  const double floor = scaler.min.value_or(0);
  const bool ends_run = scaler.at_min == ScalerPolicy::AtMin::stop && scale * scaler.backoff < floor;
  // A scaler without a floor backs off for ever, and below 1 the scale is not what overflows.
  return scaler.backoff < 1 && scale > std::max(floor, 1.0) && !ends_run;
}

void Watch::inspect(std::int64_t window, const UpdateGuard::Status& status, bool measured,
                    const BufferSnapshot& buffers) {
  capsule_.window = window;
  capsule_.scale = status.state.scale;
  capsule_.bad_loss = status.state.bad_losses > 0;
  const bool bad_gradient = measured && status.found.nonfinite > 0 && !is_routine_overflow(capsule_.scale);
  if (capsule_.passes.empty() || (!capsule_.bad_loss && !bad_gradient)) return;
  try {
    save(buffers);
    turn_off();
  } catch (const std::exception& error) {
    give_up(error);
  }
}

void Watch::save(const BufferSnapshot& buffers) {
  const auto bad = std::ranges::find_if(losses_, [](const at::Tensor& loss) { return nonfinite_kinds(loss) != 0; });
  capsule_.batch = capsule_.passes[std::min<std::size_t>(bad - losses_.begin(), losses_.size() - 1)].batch;
  capsule_.device = c10::DeviceTypeName(model_.parameters[0].tensor.device().type(), /*lower_case=*/true);
  for (RecordedPass& pass : capsule_.passes) pass.gradient = pass.gradient.value_or(1) * capsule_.scale;
  for (const Parameter& parameter : model_.parameters)
    capsule_.model[parameter.name] = parameter.tensor.variable_data();
  for (std::size_t i = 0; i < model_.buffers.size(); ++i) capsule_.model[model_.buffers[i].name] = buffers.saved()[i];

  // A limit on file sizes would otherwise end the process.
  struct sigaction ignore{};
  struct sigaction before{};
  ignore.sa_handler = SIG_IGN;
  sigaction(SIGXFSZ, &ignore, &before);
  const auto restore = c10::make_scope_exit([&] { sigaction(SIGXFSZ, &before, nullptr); });
  std::filesystem::create_directories(folder_);
  const std::filesystem::path path = unused_capsule_path(folder_, capsule_.window, capsule_.rank);
  write_capsule(path, capsule_);
  observer_.on_capsule_saved(path);
}

void Watch::end_window(const WindowResult& result) {
  if (!on()) return;
  capsule_.passes.clear();
  losses_.clear();
  for (auto [recent, value] : {std::pair(&capsule_.losses, result.loss), {&capsule_.norms, result.gradient_norm}}) {
    if (recent->size() == kRecentWindows) recent->erase(recent->begin());
    recent->push_back(value);
  }
}

void Watch::give_up(const std::exception& error) {
  turn_off();
  const std::string cause = error.what();
  observer_.on_capsule_failed(cause.substr(0, cause.find('\n')));
}

void Watch::turn_off() {
  folder_.clear();
  capsule_ = {};
  losses_.clear();
}

}  // namespace misstep
