#include "trainer/forward_pass.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>

#include <utility>

namespace misstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Recipe : torch::CustomClassHolder {
  ForwardPass::Block block;
  Precision precision = Precision::fp32;
  BufferSnapshot* buffers = nullptr;
  at::Tensor random_state;

  /// A weight that was cast without a graph must not be handed to later operations, so nothing is cached.
  [[nodiscard]] at::Tensor run(const at::Tensor& input) const {
    const Autocast autocast(input.device().type(), precision, /*cache_weights=*/false);
    return block(input);
  }
};

at::Generator generator_of(const at::Tensor& tensor) { return at::globalContext().defaultGenerator(tensor.device()); }

struct Recompute : torch::autograd::Function<Recompute> {
  /// `anchor` needs a gradient, so that the block's parameters get theirs even if its input needs none.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const at::Tensor& /*anchor*/,
                            const c10::intrusive_ptr<Recipe>& recipe) {
    recipe->random_state = generator_of(input).get_state();
    context->save_for_backward({input});
    context->saved_data["recipe"] = c10::IValue::make_capsule(recipe);
    return recipe->run(input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto capsule = context->saved_data["recipe"].toCapsule();
    const auto& recipe = static_cast<const Recipe&>(*capsule);
    const at::Tensor saved = context->get_saved_variables()[0];
    const at::Tensor input = saved.detach().requires_grad_(saved.requires_grad());

    // The second run must draw the same dropout masks, and must not move running statistics a second time.
    at::Generator generator = generator_of(input);
    const at::Tensor random_state = generator.get_state();
    recipe.buffers->save();
    const auto restore = c10::make_scope_exit([&] {
      generator.set_state(random_state);
      recipe.buffers->restore();
    });
    generator.set_state(recipe.random_state);

    const at::AutoGradMode with_graph(true);
    const at::Tensor output = recipe.run(input);
    if (output.requires_grad()) output.backward(gradients[0]);
    return {input.grad(), at::Tensor(), at::Tensor()};
  }
};

}  // namespace

Autocast::Autocast(at::DeviceType device, Precision precision, bool cache_weights)
    : device_(device),
      was_enabled_(at::autocast::is_autocast_enabled(device)),
      was_caching_(at::autocast::is_autocast_cache_enabled()),
      previous_type_(at::autocast::get_autocast_dtype(device)) {
  at::autocast::set_autocast_enabled(device, precision != Precision::fp32);
  at::autocast::set_autocast_dtype(device, precision == Precision::fp16 ? at::kHalf : at::kBFloat16);
  at::autocast::set_autocast_cache_enabled(cache_weights);
  at::autocast::increment_nesting();
}

Autocast::~Autocast() {
  if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  at::autocast::set_autocast_dtype(device_, previous_type_);
  at::autocast::set_autocast_cache_enabled(was_caching_);
}

at::Tensor ForwardPass::checkpoint(Block block, const at::Tensor& input) {
  if (!policy_.activation_checkpointing || buffers_ == nullptr || !at::GradMode::is_enabled()) return block(input);
  const auto recipe = c10::make_intrusive<Recipe>();
  recipe->block = std::move(block);
  recipe->precision = at::autocast::is_autocast_enabled(input.device().type()) ? policy_.precision : Precision::fp32;
  recipe->buffers = buffers_;
  const at::Tensor anchor = at::empty({0}, input.options().dtype(at::kFloat)).requires_grad_();
  return Recompute::apply(input, anchor, recipe);
}

}  // namespace misstep
