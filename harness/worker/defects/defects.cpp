#include "harness/worker/defects/defects.h"

#include <algorithm>
#include <stdexcept>

namespace misstep::defects {

std::vector<Defect> all() {
  std::vector<Defect> defects;
  for (const auto& family : {accumulation_defects(), skipping_defects(), counting_defects(), rank_defects(),
                             resuming_defects(), whole_run_defects()}) {
    defects.insert(defects.end(), family.begin(), family.end());
  }
  return defects;
}

std::unique_ptr<Trainer> make_trainer(const std::optional<std::string>& defect, const Policy& policy, Model model,
                                      DataSource& data, TrainerOptions options) {
  if (!defect) return plant<Trainer>(policy, std::move(model), data, std::move(options));
  const std::vector<Defect> known = all();
  const auto found = std::ranges::find(known, *defect, &Defect::name);
  if (found == known.end()) throw std::invalid_argument("this worker has no defect \"" + *defect + "\"");
  return found->make(policy, std::move(model), data, std::move(options));
}

}  // namespace misstep::defects
