#include "trainer/storage/checkpoint.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <vector>

namespace misstep {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Progress, batch, window, updates, schedule_step, exhausted_epoch)
namespace kernels {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GuardState, patience, clean_windows, credit, windows_outside_band)
}

namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "1";
constexpr std::string_view kPrefix = "window-";
constexpr std::string_view kExtension = ".safetensors";
/// Padded to this width, names sort by their window in a folder's listing.
constexpr std::size_t kPaddedDigits = 8;
/// Any number of this many digits fits an int64.
constexpr std::size_t kMostDigits = 18;

/// A plain loop, because a tensor operation would allocate, and a save may come when memory is short.
template <typename Element>
bool all_finite(const at::Tensor& tensor) {
  const auto* data = tensor.const_data_ptr<Element>();
  return std::all_of(data, data + tensor.numel(), [](Element value) { return std::isfinite(double{value}); });
}

bool is_finite(const at::Tensor& tensor) {
  const at::Tensor host = tensor.cpu().contiguous();
  switch (host.scalar_type()) {
    case at::kFloat:
      return all_finite<float>(host);
    case at::kDouble:
      return all_finite<double>(host);
    case at::kHalf:
      return all_finite<at::Half>(host);
    case at::kBFloat16:
      return all_finite<at::BFloat16>(host);
    default:
      return true;
  }
}

/// By the number of windows behind them.
std::map<std::int64_t, fs::path> checkpoints_in(const fs::path& folder) {
  std::map<std::int64_t, fs::path> found;
  if (!fs::is_directory(folder)) return found;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string stem = entry.path().stem().string();
    if (entry.path().extension() != kExtension || !stem.starts_with(kPrefix)) continue;
    const std::string digits = stem.substr(kPrefix.size());
    if (!digits.empty() && digits.size() <= kMostDigits &&
        digits.find_first_not_of("0123456789") == std::string::npos) {
      found.emplace(std::stoll(digits), entry.path());
    }
  }
  return found;
}

/// Rank 0's keys and tensors have none.
std::string prefix_of(std::size_t rank) { return rank == 0 ? "" : "rank" + std::to_string(rank) + "."; }

void put_counters(TensorFile& file, std::size_t rank, const kernels::GuardState& guard, const Progress& progress) {
  const std::string prefix = prefix_of(rank);
  file.metadata[prefix + "progress"] = nlohmann::json(progress).dump();
  file.metadata[prefix + "guard"] = nlohmann::json(guard).dump();
  file.metadata[prefix + "loss_scale"] = std::isfinite(guard.scale) ? nlohmann::json(guard.scale).dump() : "inf";
}

std::string to_text(const TrackRecord& record) {
  nlohmann::json keys{{"norms", record.norms},
                      {"evaluations_since_best", record.evaluations_since_best},
                      {"batches_at_evaluation", record.batches_at_evaluation}};
  if (record.best_loss) keys["best_loss"] = *record.best_loss;
  return keys.dump();
}

TrackRecord parse_record(const std::string& text) {
  const auto keys = nlohmann::json::parse(text);
  return {keys.at("norms").get<std::vector<double>>(),
          keys.contains("best_loss") ? std::optional(keys.at("best_loss").get<float>()) : std::nullopt,
          keys.at("evaluations_since_best").get<std::int64_t>(), keys.at("batches_at_evaluation").get<std::int64_t>()};
}

Checkpoint parse(TensorFile file, std::size_t rank) {
  if (file.metadata["misstep_checkpoint"] != kFormat) {
    throw std::runtime_error("it is not a misstep checkpoint of format " + std::string(kFormat));
  }
  // Every rank tests all of the file, so that they all take it or all refuse it.
  if (const auto name = first_nonfinite({.tensors = file.tensors})) {
    throw std::runtime_error("\"" + *name + "\" is not finite");
  }
  const std::string own = file.metadata.contains(prefix_of(rank) + "progress") ? prefix_of(rank) : "";
  Checkpoint stored;
  for (const auto& [name, tensor] : file.tensors) {
    if (name.starts_with("rank")) continue;
    const auto found = file.tensors.find(own + name);
    stored.tensors[name] = found != file.tensors.end() ? found->second : tensor;
  }
  nlohmann::json progress = Progress{};
  progress.update(nlohmann::json::parse(file.metadata[own + "progress"]));
  progress.get_to(stored.progress);
  nlohmann::json::parse(file.metadata[own + "guard"]).get_to(stored.guard);
  stored.guard.scale = static_cast<float>(std::stod(file.metadata[own + "loss_scale"]));
  if (!std::isfinite(stored.guard.scale)) throw std::runtime_error("\"loss_scale\" is not finite");
  if (file.metadata.contains("record")) stored.record = parse_record(file.metadata["record"]);
  if (std::min({stored.progress.batch, stored.progress.window, stored.progress.updates}) < 0) {
    throw std::runtime_error("its position in the run is negative");
  }
  return stored;
}

}  // namespace

Checkpoint describe_state(const Model& model, const FlatState& flat, const kernels::GuardState& guard,
                          const Progress& progress) {
  Checkpoint checkpoint{.guard = guard, .progress = progress};
  const auto add = [&](const std::string& prefix, const at::Tensor& buffer) {
    const std::vector<at::Tensor> views = flat.views(buffer);
    for (std::size_t i = 0; i < views.size(); ++i) checkpoint.tensors[prefix + model.parameters[i].name] = views[i];
  };
  add("model.", flat.weights);
  add("optimizer.first_moment.", flat.first_moment);
  add("optimizer.second_moment.", flat.second_moment);
  add("ema.", flat.ema);
  for (const Buffer& buffer : model.buffers) checkpoint.tensors["model." + buffer.name] = buffer.tensor.variable_data();
  return checkpoint;
}

std::optional<std::string> first_nonfinite(const Checkpoint& checkpoint) {
  if (!std::isfinite(checkpoint.guard.scale)) return "loss_scale";
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (!is_finite(tensor)) return name;
  }
  for (std::size_t i = 0; i < checkpoint.peers.size(); ++i) {
    const RankState& peer = checkpoint.peers[i];
    if (const auto name = first_nonfinite({peer.buffers, peer.guard})) return prefix_of(i + 1) + *name;
  }
  return std::nullopt;
}

TensorFile to_tensor_file(const Checkpoint& checkpoint) {
  TensorFile file{checkpoint.tensors, {{"misstep_checkpoint", std::string(kFormat)}}};
  put_counters(file, 0, checkpoint.guard, checkpoint.progress);
  if (checkpoint.record != TrackRecord{}) file.metadata["record"] = to_text(checkpoint.record);
  for (std::size_t rank = 1; rank <= checkpoint.peers.size(); ++rank) {
    const RankState& peer = checkpoint.peers[rank - 1];
    put_counters(file, rank, peer.guard, peer.progress);
    for (const auto& [name, tensor] : peer.buffers) file.tensors[prefix_of(rank) + name] = tensor;
  }
  return file;
}

fs::path checkpoint_path(const fs::path& folder, std::int64_t windows) {
  std::string number = std::to_string(windows);
  number.insert(0, kPaddedDigits - std::min(number.size(), kPaddedDigits), '0');
  return folder / (std::string(kPrefix) + number + std::string(kExtension));
}

fs::path best_checkpoint_path(const fs::path& folder) { return folder / ("best" + std::string(kExtension)); }

fs::path write_checkpoint(const fs::path& folder, const Checkpoint& checkpoint, std::int64_t keep,
                          const WriteProgress& progress) {
  const std::int64_t window = checkpoint.progress.window;
  fs::path path = checkpoint_path(folder, window);
  fs::create_directories(folder);
  write_safetensors(path, to_tensor_file(checkpoint), progress);

  // Later checkpoints are another run's, and must neither be removed nor push this one out.
  auto earlier = checkpoints_in(folder);
  earlier.erase(earlier.upper_bound(window), earlier.end());
  for (; std::ssize(earlier) > keep; earlier.erase(earlier.begin())) fs::remove(earlier.begin()->second);
  return path;
}

void read_checkpoint(const fs::path& path, Checkpoint& checkpoint, int rank) {
  TensorFile file = read_safetensors(path);
  try {
    const Checkpoint stored = parse(std::move(file), rank);
    if (const auto misfit = find_misfit(stored.tensors, checkpoint.tensors)) throw std::runtime_error(*misfit);
    for (const auto& [name, tensor] : checkpoint.tensors) tensor.copy_(stored.tensors.at(name));
    checkpoint.guard = stored.guard;
    checkpoint.progress = stored.progress;
    checkpoint.record = stored.record;
  } catch (const std::exception& error) {
    throw std::runtime_error(path.string() + ": cannot resume from this checkpoint: " + error.what());
  }
}

std::vector<fs::path> list_checkpoints(const fs::path& folder) {
  std::vector<fs::path> paths;
  for (const auto& [windows, path] : checkpoints_in(folder)) paths.push_back(path);
  return paths;
}

std::optional<fs::path> latest_checkpoint(const fs::path& folder) {
  const auto found = checkpoints_in(folder);
  return found.empty() ? std::nullopt : std::optional(found.rbegin()->second);
}

}  // namespace misstep
