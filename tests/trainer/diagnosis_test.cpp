#include "trainer/diagnose/diagnosis.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "trainer/forward_pass.h"

namespace misstep::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;

/// Four samples of three ones, through an identity layer. Sample 2 is `odd` throughout.
std::optional<Diagnosis> diagnose_loss(double odd, const std::function<at::Tensor(const at::Tensor&)>& loss,
                                       Precision precision = Precision::fp32, double scale = 1) {
  const at::Tensor weight = at::eye(3).requires_grad_();
  const Model model{.parameters = {{"layer.weight", weight}}, .loss = [&](const Batch& batch, ForwardPass& /*pass*/) {
                      return loss(at::linear(batch.tensors[0], weight));
                    }};
  const at::Tensor inputs = at::ones({4, 3});
  inputs[2].fill_(odd);
  return diagnose(model, precision, {.data = {{inputs}}, .gradient = scale}, scale);
}

/// Throws if nothing was found.
Diagnosis must_fail(std::optional<Diagnosis> diagnosis) {
  if (!diagnosis) throw std::runtime_error("the pass stayed finite");
  return std::move(*diagnosis);
}

TEST(Diagnose, ANormAtZeroFailsInTheBackwardPassOfOneSample) {
  const Diagnosis norm = must_fail(diagnose_loss(0, [](auto& x) { return x.square().sum(1).sqrt().mean(); }));
  EXPECT_EQ(norm.culprit.op, "aten::div in SqrtBackward0");
  EXPECT_EQ(norm.culprit.module, "after layer");
  EXPECT_THAT(norm.samples, ElementsAre(2));
  EXPECT_EQ(norm.culprit.inputs.at(1).min, 0);
  EXPECT_FALSE(norm.survives_fp32 || norm.survives_bf16);
}

TEST(Diagnose, AMaskIsNotBlamedHoweverItWasMade) {
  using Masker = at::Tensor (*)(const at::Tensor&);
  const std::vector<Masker> maskers{
      [](const at::Tensor& x) { return x.masked_fill(x < 0, -HUGE_VAL); },
      [](const at::Tensor& x) { return x.clone().masked_fill_(x < 0, -HUGE_VAL); },
      [](const at::Tensor& x) { return at::where(x < 0, -HUGE_VAL, x); },
      [](const at::Tensor& x) { return x + at::where(x < 0, at::full({3}, -HUGE_VAL), 0); },
      [](const at::Tensor& x) { return x + (x >= 0).to(at::kFloat).log(); }};
  for (const Masker mask : maskers) {
    const Diagnosis row = must_fail(diagnose_loss(-1, [&](auto& x) { return mask(x).softmax(1).square().sum(); }));
    EXPECT_EQ(row.culprit.op, "aten::_softmax");
    EXPECT_THAT(row.samples, ElementsAre(2));
    const auto partly_masked = [&](const at::Tensor& x) { return mask(x - at::arange(3)).softmax(1).square().sum(); };
    EXPECT_FALSE(diagnose_loss(1, partly_masked));
  }
}

TEST(Diagnose, AnOverflowBehindAMaskIsBlamedAndWiderTypesSurviveIt) {
  const auto attention = [](const at::Tensor& x) {
    const at::Tensor scores = x.unsqueeze(2).matmul(x.unsqueeze(1)) * 0.1;
    return scores.masked_fill(at::ones({3, 3}, at::kBool).triu(1), -HUGE_VAL).softmax(2).square().mean();
  };
  const Diagnosis overflow = must_fail(diagnose_loss(300, attention, Precision::fp16));
  EXPECT_EQ(overflow.culprit.op, "aten::bmm");
  EXPECT_THAT(overflow.culprit.inputs.at(0), FieldsAre("float16", ElementsAre(4, 3, 1), 1, 300, 0, 0));
  EXPECT_THAT(overflow.samples, ElementsAre(2));
  EXPECT_TRUE(overflow.survives_fp32 && overflow.survives_bf16);
}

TEST(Diagnose, AValueThatWasDroppedIsNotBlamedUntilItDoesHarm) {
  const auto unused_nan_then_log = [](const at::Tensor& x) {
    at::empty_like(x).copy_(x.neg().sqrt().detach());
    return x.log().mean();
  };
  EXPECT_EQ(must_fail(diagnose_loss(0, unused_nan_then_log)).culprit.op, "aten::log");
  const Diagnosis branch = must_fail(diagnose_loss(-1, [](auto& x) { return at::where(x > 0, x.sqrt(), x).mean(); }));
  EXPECT_EQ(branch.culprit.op, "aten::mul in SqrtBackward0");
  EXPECT_EQ(branch.culprit.fed_by, "aten::sqrt");
}

TEST(Diagnose, ANanInTheBatchIsToldFromOneThatTheModelMade) {
  const Diagnosis data = must_fail(diagnose_loss(std::nan(""), [](auto& x) { return x.mean(); }));
  EXPECT_TRUE(data.culprit.inherited);
  EXPECT_EQ(data.culprit.module, "layer");
  EXPECT_THAT(data.samples, ElementsAre(2));
}

TEST(Diagnose, ASampleThatFailsOnlyInCompanyIsFoundByLeavingItOut) {
  const Diagnosis sum = must_fail(diagnose_loss(-3, [](auto& x) { return x.sum().reciprocal(); }));
  EXPECT_EQ(sum.culprit.op, "aten::reciprocal");
  EXPECT_THAT(sum.samples, ElementsAre(0, 1, 2, 3));
}

TEST(Diagnose, ALossScaleThatOverflowsIsLeftOutOfTheWiderTypes) {
  const Diagnosis scaled = must_fail(diagnose_loss(1, [](auto& x) { return x.mean(); }, Precision::fp16, 0x1p20));
  EXPECT_EQ(scaled.culprit.op, "aten::_to_copy in ToCopyBackward0");
  EXPECT_TRUE(scaled.survives_fp32);
}

}  // namespace
}  // namespace misstep::testing
