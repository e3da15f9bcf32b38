#include "trainer/checkpoint.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <vector>

namespace misstep {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Progress, batch, window, updates, schedule_step)
namespace kernels {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GuardState, patience, clean_windows, credit, windows_outside_band)
}

namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "1";
constexpr std::string_view kPrefix = "window-";
constexpr std::string_view kExtension = ".safetensors";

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
    if (!digits.empty() && digits.size() < 19 && digits.find_first_not_of("0123456789") == std::string::npos) {
      found.emplace(std::stoll(digits), entry.path());
    }
  }
  return found;
}

Checkpoint parse(TensorFile file) {
  if (file.metadata["misstep_checkpoint"] != kFormat) {
    throw std::runtime_error("it is not a misstep checkpoint of format " + std::string(kFormat));
  }
  Checkpoint stored{.tensors = std::move(file.tensors)};
  nlohmann::json::parse(file.metadata["progress"]).get_to(stored.progress);
  nlohmann::json::parse(file.metadata["guard"]).get_to(stored.guard);
  stored.guard.scale = static_cast<float>(std::stod(file.metadata["loss_scale"]));
  if (const auto name = first_nonfinite(stored)) throw std::runtime_error("\"" + *name + "\" is not finite");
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
  return std::nullopt;
}

fs::path write_checkpoint(const fs::path& folder, const Checkpoint& checkpoint, std::int64_t keep) {
  const std::int64_t window = checkpoint.progress.window;
  std::string number = std::to_string(window);
  number.insert(0, 8 - std::min<std::size_t>(number.size(), 8), '0');
  fs::path path = folder / (std::string(kPrefix) + number + std::string(kExtension));
  const float scale = checkpoint.guard.scale;

  fs::create_directories(folder);
  write_safetensors(path, {checkpoint.tensors,
                           {{"misstep_checkpoint", std::string(kFormat)},
                            {"progress", nlohmann::json(checkpoint.progress).dump()},
                            {"guard", nlohmann::json(checkpoint.guard).dump()},
                            {"loss_scale", std::isfinite(scale) ? nlohmann::json(scale).dump() : "inf"}}});

  // Later checkpoints are another run's, and must neither be removed nor push this one out.
  auto earlier = checkpoints_in(folder);
  earlier.erase(earlier.upper_bound(window), earlier.end());
  for (; std::ssize(earlier) > keep; earlier.erase(earlier.begin())) fs::remove(earlier.begin()->second);
  return path;
}

void read_checkpoint(const fs::path& path, Checkpoint& checkpoint) {
  TensorFile file = read_safetensors(path);
  try {
    const Checkpoint stored = parse(std::move(file));
    for (const auto& [name, tensor] : stored.tensors) {
      if (!checkpoint.tensors.contains(name)) throw std::runtime_error("this run has no \"" + name + "\"");
    }
    for (const auto& [name, tensor] : checkpoint.tensors) {
      const auto found = stored.tensors.find(name);
      if (found == stored.tensors.end()) throw std::runtime_error("it has no \"" + name + "\"");
      if (found->second.sizes() != tensor.sizes()) throw std::runtime_error("\"" + name + "\" has another shape");
    }
    for (const auto& [name, tensor] : checkpoint.tensors) tensor.copy_(stored.tensors.at(name));
    checkpoint.guard = stored.guard;
    checkpoint.progress = stored.progress;
  } catch (const std::exception& error) {
    throw std::runtime_error(path.string() + ": cannot resume from this checkpoint: " + error.what());
  }
}

std::optional<fs::path> latest_checkpoint(const fs::path& folder) {
  const auto found = checkpoints_in(folder);
  return found.empty() ? std::nullopt : std::optional(found.rbegin()->second);
}

}  // namespace misstep
