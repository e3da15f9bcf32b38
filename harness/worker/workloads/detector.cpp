#include <ATen/ops/log_sigmoid.h>

#include "harness/worker/workloads/transformer.h"

namespace misstep::workloads {
namespace {

/// The head's outputs are near 1, and boxes are measured in hundreds of pixels.
constexpr double kPixels = 100;
/// CenterNet's clamp on the heat map, which keeps a log finite in fp32.
constexpr double kLeastChance = 1e-4;
/// An area's error is several times a side's, and would otherwise swamp it.
constexpr double kAreaDiscount = 10;

/// Attention over voxels, with a heat map of object centres and a box for each.
class Detector : public Network {
 public:
  explicit Detector(const Blueprint& blueprint)
      : Network(blueprint),
        input_(add_linear("input", task.features, workload.width)),
        transformer_(*this),
        heatmap_head_(add_linear("heatmap_head", workload.width, 1)),
        box_head_(add_linear("box_head", workload.width, 4)) {}

  at::Tensor loss(const Batch& batch, ForwardPass& pass) override {
    const at::Tensor valid = valid_positions(batch);
    const at::Tensor centres = (batch.tensors[kLabels] == 1) & valid;
    const at::Tensor stream = pass.output("input", input_(inputs(batch))).to(at::kFloat);
    const at::Tensor hidden = transformer_(stream, valid.view({-1, 1, 1, task.positions}), pass);

    // Each scene is normalised by its own objects, so that a batch's loss is the mean of its scenes'.
    const auto per_object = [&](const at::Tensor& terms) { return divide(terms.sum(1), centres.sum(1)).mean(); };
    const at::Tensor heat = pass.output("heatmap_head", heatmap_head_(hidden)).squeeze(2);
    const at::Tensor heatmap_loss = pass.output("heatmap_loss", per_object(focal(heat, centres, valid & ~centres)));
    const at::Tensor boxes = pass.output("box_head", box_head_(hidden));
    const at::Tensor wanted = batch.tensors[kTargets].view_as(boxes);
    return heatmap_loss + pass.output("box_loss", per_object(box_error(boxes, wanted) * centres));
  }

 private:
  [[nodiscard]] at::Tensor focal(const at::Tensor& heat, const at::Tensor& centres,
                                 const at::Tensor& background) const {
    // In half precision the upper clamp rounds to 1, and leaves a log of zero.
    const at::Tensor score = workload.guards ? heat.to(at::kFloat) : heat;
    const at::Tensor chance = workload.guards ? score.sigmoid() : score.sigmoid().clamp(kLeastChance, 1 - kLeastChance);
    const at::Tensor log_hit = workload.guards ? at::log_sigmoid(score) : chance.log();
    const at::Tensor log_miss = workload.guards ? at::log_sigmoid(-score) : (1 - chance).log();
    return -(log_hit * (1 - chance).square() * centres + log_miss * chance.square() * background).to(at::kFloat);
  }

  /// L1 on a box's four numbers and on its area. In fp16 an area overflows from 256 by 256 pixels.
  [[nodiscard]] at::Tensor box_error(const at::Tensor& output, const at::Tensor& wanted) const {
    const at::Tensor boxes = (workload.guards ? output.to(at::kFloat) : output) * kPixels;
    const auto area = [](const at::Tensor& box) { return box.select(2, 2) * box.select(2, 3); };
    return (boxes - wanted).abs().sum(2) / kPixels +
           (area(boxes) - area(wanted)).abs() / (kAreaDiscount * kPixels * kPixels);
  }

  Linear input_;
  Transformer transformer_;
  Linear heatmap_head_;
  Linear box_head_;
};

}  // namespace

std::unique_ptr<Network> make_detector(const Blueprint& blueprint) { return std::make_unique<Detector>(blueprint); }

}  // namespace misstep::workloads
