#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "trainer/model.h"

namespace misstep {

/// Tells which module an operation belongs to. LibTorch's modules have no hooks, so it goes by the outputs that the
/// model names, and failing that by the parameters that operations read.
class ModuleMap {
 public:
  /// When a forward operation ran. A backward operation has only the `node` of the forward one behind it.
  struct Moment {
    std::int64_t ordinal = -1;
    std::int64_t node = 0;  ///< The number of the newest autograd node.
  };

  explicit ModuleMap(const std::vector<Parameter>& parameters) {
    for (const Parameter& parameter : parameters) {
      owners_[parameter.tensor.const_data_ptr()] = {parameter.name.substr(0, parameter.name.rfind('.'))};
    }
  }

  void name_output(std::string_view module, Moment now) { outputs_.push_back({now, std::string(module)}); }

  /// `cast` is defined if the operation only copies `input`, as autocast does with a weight.
  void note_read(const at::Tensor& input, const at::Tensor& cast, Moment now) {
    const auto found = owners_.find(input.const_data_ptr());
    if (found == owners_.end() || input.numel() == 0) return;
    reads_.push_back({now, found->second.module});
    if (cast.defined()) owners_[cast.const_data_ptr()] = {found->second.module, cast};
  }

  [[nodiscard]] std::string module_at(Moment moment) const {
    const auto offset = [&](const Entry& entry) {
      return moment.ordinal >= 0 ? entry.moment.ordinal - moment.ordinal : entry.moment.node - moment.node;
    };
    for (const Entry& output : outputs_) {
      if (offset(output) >= 0) return output.module;
    }
    if (!outputs_.empty()) return "loss";
    for (auto read = reads_.rbegin(); read != reads_.rend(); ++read) {
      if (offset(*read) <= 0) return offset(*read) == 0 ? read->module : "after " + read->module;
    }
    return "";
  }

 private:
  struct Entry {
    Moment moment;
    std::string module;
  };
  struct Owner {
    std::string module;
    at::Tensor cast;  ///< Held, so that no other tensor gets its address.
  };

  std::map<const void*, Owner> owners_;
  std::vector<Entry> outputs_;
  std::vector<Entry> reads_;
};

}  // namespace misstep
