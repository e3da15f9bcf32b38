#include <gmock/gmock.h>

#include "harness/scenario/validation.h"
#include "harness/worker/workloads/network.h"
#include "tests/harness/verdicts.h"
#include "trainer/trainer.h"

namespace misstep::testing {
namespace {

class Workloads : public ::testing::TestWithParam<ModelKind> {
 protected:
  Batch first_samples(std::int64_t count) {
    std::vector<std::int64_t> samples(count);
    std::iota(samples.begin(), samples.end(), 0);
    return *data_.fetch({.samples = samples});
  }

  Workload workload_{.model = GetParam(), .samples = 64, .width = 16};
  Policy policy_{.optimizer = {.lr = 0.01}};
  workloads::Task task_ = workloads::make_task(workload_, 0);
  workloads::TaskData data_{task_, workload_.samples};
  std::unique_ptr<workloads::Network> network_ = workloads::make_network({workload_, task_, 0, at::kCPU});

  double loss_of(const Batch& batch, Observer&& observer = {}) {
    ForwardPass pass(policy_, observer);
    const auto loss = network_->loss(batch, pass).item<double>();
    network_->reset();
    return loss;
  }
};

TEST_P(Workloads, NameTheModulesThatScenariosAreCheckedAgainst) {
  struct Names : Observer {
    explicit Names(std::vector<std::string>& into) : seen(into) {}
    at::Tensor on_output(std::string_view module, at::Tensor output) override {
      seen.emplace_back(module);
      return output;
    }
    std::vector<std::string>& seen;
  };
  std::vector<std::string> seen;
  loss_of(first_samples(2), Names(seen));
  EXPECT_EQ(seen, module_names(workload_));
}

// Splitting a batch, and dealing it out to ranks, both rest on this.
TEST_P(Workloads, HaveALossThatIsAMeanOverUnits) {
  const Batch batch = first_samples(7);
  const auto total = [&](const Batch& part) { return loss_of(part) * static_cast<double>(part.units()); };
  EXPECT_NEAR(total(batch.slice(0, 3)) + total(batch.slice(3, 4)), total(batch), 1e-5 * total(batch));
}

TEST_P(Workloads, Learn) {
  const double before = loss_of(first_samples(64));
  Trainer(policy_, network_->model(), data_, {.batch_size = 16, .epochs = 25}).run();
  EXPECT_LT(loss_of(first_samples(64)), before / 2);
}

INSTANTIATE_TEST_SUITE_P(Each, Workloads,
                         ::testing::Values(ModelKind::mlp, ModelKind::snn, ModelKind::ctc, ModelKind::detector,
                                           ModelKind::lm));

}  // namespace
}  // namespace misstep::testing
