#pragma once

// Each planted defect is the trainer with a step replaced. harness/scenario/defects.h describes them.

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "trainer/trainer.h"

namespace misstep::defects {

struct Defect {
  std::string_view name;
  std::unique_ptr<Trainer> (*make)(const Policy&, Model, DataSource&, TrainerOptions);
};

template <typename Loop>
std::unique_ptr<Trainer> plant(const Policy& policy, Model model, DataSource& data, TrainerOptions options) {
  return std::make_unique<Loop>(policy, std::move(model), data, std::move(options));
}

std::vector<Defect> accumulation_defects();
std::vector<Defect> skipping_defects();
std::vector<Defect> counting_defects();
std::vector<Defect> rank_defects();
std::vector<Defect> resuming_defects();
std::vector<Defect> whole_run_defects();

std::vector<Defect> all();

/// The sound trainer if there is no defect.
std::unique_ptr<Trainer> make_trainer(const std::optional<std::string>& defect, const Policy& policy, Model model,
                                      DataSource& data, TrainerOptions options);

}  // namespace misstep::defects
